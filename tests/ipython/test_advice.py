"""A mistyped action or value gets advice, and each test follows it."""

import re

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel


@pytest.fixture(scope="module")
def kernel(new_machine, tmp_path_factory):
    env = {**new_machine().env, **WITHOUT_TENSORFLOW}
    with Kernel(tmp_path_factory.mktemp("notebook"), env=env) as kernel:
        yield kernel


@pytest.mark.parametrize(
    ("line", "advised"),
    [
        ("info", ["status"]),
        ("List gpus", ["status"]),
        ("stauts", ["status"]),
        ("clear", ["reset", "suspend", "release"]),
        ("off", ["reset"]),
        ("on", ["gpu=auto frac=0.5"]),
        ("free", ["suspend", "release"]),
        ("isolate", ["isolate=all"]),
        ("mem", ["mem=4GB"]),
        ("farc", ["frac=0.5"]),
        ("auto", ["gpu=auto"]),
        ("kep", ["help"]),
        ("frac=150%", ["frac=5%", "frac=1"]),
        ("mem=0.5", ["frac=0.5"]),
        ("gpu=one", ["gpu=auto", "gpu=0"]),
        ("gpu=Two", ["gpu=auto:2", "gpu=0"]),
        ("gpu=second", ["gpu=1"]),
    ],
)
def test_the_advice_works(kernel, line, advised):
    refusal = kernel.fails(f"%tfalloc {line}").text
    forms = (
        r"(?:[Ww]rite|mean|as in|or) (?:%tfalloc (\w+(?:=\S*\w)?(?: \w+=\S*\w)?)|(\w+=\S*[\w%]))"
    )
    assert ["".join(found) for found in re.findall(forms, refusal)] == advised, refusal
    for advice in advised:
        assert "CPU" not in kernel.ok(f"%tfalloc {advice}").stdout or advice == "help"
        kernel.ok("%tfalloc reset")


def test_status_shows_what_the_bare_magic_and_the_command_do(kernel):
    kernel.ok("%tfalloc gpu=1 mem=2GB")
    shown = kernel.ok("%tfalloc status").text
    assert "of 24 GiB" in shown and "gpu=1 mem=2GiB" in shown
    assert re.search(r"Reserved.*\n.* 0 MiB +2 GiB", kernel.ok("%tfalloc status --by-user").text)
    assert '"reserved": 2147483648' in kernel.ok("%tfalloc status --by-user --json").stdout
    assert "%tfalloc monitor" in kernel.fails("%tfalloc status --watch").text
