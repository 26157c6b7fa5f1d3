"""A mistyped action or value gets advice, and each test follows it."""

import re
import warnings

import nbformat
import pytest
from nbconvert import MarkdownExporter

from tests.gpusim.driver import holder
from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel
from tfalloc_magic.notebook.help import ACTIONS


@pytest.fixture(scope="module")
def machine(new_machine):
    return new_machine()


@pytest.fixture(scope="module")
def kernel(machine, tmp_path_factory):
    env = {**machine.env, **WITHOUT_TENSORFLOW, "PATH": ""}
    with Kernel(tmp_path_factory.mktemp("notebook"), env=env) as kernel:
        yield kernel


@pytest.mark.parametrize(
    ("line", "advised"),
    [
        ("stauts", ["status"]),
        ("stats", ["status"]),
        ("isolated", ["isolate=all"]),
        ("isolate", ["isolate=all"]),
        ("mem", ["mem=4GB"]),
        ("farc", ["frac=0.5"]),
        ("auto", ["gpu=auto"]),
        ("kep", ["gpu=auto frac=0.5", "help"]),
        ("frac=102%", ["frac=1", "frac=1.02 unified=on"]),
        ("suspend=2 minuts", ["suspend=2m"]),
        ("release now", ["release"]),
        ("logfile=.", ["logfile=./run.log"]),
        ("on=slurm", ["on=local"]),
        ("mem=0.5", ["frac=0.5"]),
        ("gpu=one", ["gpu=auto", "gpu=auto:2", "gpu=0"]),
        ("gpu=Two", ["gpu=auto", "gpu=auto:2", "gpu=0"]),
        ("gpu=second", ["gpu=auto", "gpu=auto:2", "gpu=0"]),
    ],
)
def test_the_advice_works(kernel, line, advised):
    refusal = kernel.fails(f"%tfalloc {line}").text
    forms = (
        r"(?:[Ww]rite|mean|as in|or) (?:%tfalloc (\w+(?:=\S*\w)?(?: \w+=\S*\w)?)"
        r"|(\w+=\S*[\w%](?: \w+=on)?))"
    )
    assert ["".join(found) for found in re.findall(forms, refusal)] == advised, refusal
    for advice in advised:
        assert "CPU" not in kernel.ok(f"%tfalloc {advice}").stdout or advice == "help"
        kernel.ok("%tfalloc reset")


@pytest.mark.parametrize("line", ["info", "List gpus", "off", "on", "free", "pause", "set"])
def test_a_word_that_is_like_no_action_gets_them_all_with_what_each_does(kernel, line):
    refusal = kernel.fails(f"%tfalloc {line}").text
    assert all(re.search(rf"{name} +{re.escape(text)}", refusal) for name, text in ACTIONS.items())
    assert "%tfalloc gpu=auto frac=0.5" in refusal


def test_status_shows_what_the_bare_magic_and_the_command_do(kernel):
    kernel.ok("%tfalloc gpu=1 mem=2GB")
    shown = kernel.ok("%tfalloc status").text
    assert "of 24 GiB" in shown and "gpu=1 mem=2GiB" in shown
    assert re.search(r"Reserved.*\n.* 0 MiB +2 GiB", kernel.ok("%tfalloc status --by-user").text)
    assert '"reserved": 2147483648' in kernel.ok("%tfalloc status --by-user --json").stdout
    assert "%tfalloc monitor" in kernel.fails("%tfalloc status --watch").text
    assert "} 2.147483648e+09" in kernel.ok("%tfalloc status --prometheus").stdout
    kernel.ok("%tfalloc reset")


def test_a_cells_setting_is_sent_to_its_magic(kernel):
    advised = kernel.fails("%tfalloc keep").error.partition("write ")[2]
    assert kernel.ok(f"{advised}\n1").displays[-1]["text/plain"].endswith("kept")
    kernel.ok("%tfalloc reset")


def test_the_monitor_can_be_turned_off(kernel):
    kernel.ok("%tfalloc monitor")
    assert kernel.ok("%tfalloc monitor off").of("comm_close")


@pytest.mark.parametrize("settings", ["isolate=off", "isolate=all"])
def test_comments_may_stand_above_a_cell_magic(kernel, settings):
    kernel.ok(f"%tfalloc {settings}")
    failed = kernel.fails(
        "#@title Train\n\n  # it\n%%tf_isolated\nimport os; pid = os.getpid()\n1/0"
    )
    assert "-> 6 1/0" in failed.error and kernel.eval("pid") != kernel.pid
    assert "Wall time" in kernel.ok("# timed\n%%tf_isolated\n%%time\npass").stdout
    kernel.ok("%tfalloc reset")


def test_code_above_a_cell_magic_is_named_as_the_cause(kernel):
    assert "%%tf_isolated must begin its cell" in kernel.fails("x = 1\n%%tf_isolated\nx").error


@pytest.mark.parametrize(
    "code", ["%tfalloc gpu=0 mem=9GB wait=5m", "tfalloc_magic.allocate(0, mem='9GB', wait='5m')"]
)
def test_a_wait_is_quiet_and_its_interrupt_shows_only_the_users_frames(machine, kernel, code):
    with holder(machine, 9000):
        cell = kernel.start(f"import tfalloc_magic\ndef mine():\n    {code}\nmine()")
        kernel.read_until(cell, lambda result: "Waiting" in result.text)
        kernel.interrupt()
        kernel.finish(cell)
    assert cell.reply["ename"] == "KeyboardInterrupt" and "in mine()" in cell.error
    assert "tfalloc_magic/" not in cell.error and cell.stderr + cell.stdout == ""


def test_an_isolated_cell_converts_to_markdown_without_a_warning(kernel):
    outputs = {}
    result = kernel.isolated("print('hello')")
    for at, shown in enumerate(result.of("display_data", "update_display_data")):
        name = shown["transient"].get("display_id", at)
        outputs[name] = nbformat.v4.new_output("display_data", shown["data"])
    cell = nbformat.v4.new_code_cell(outputs=list(outputs.values()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        text, _ = MarkdownExporter().from_notebook_node(nbformat.v4.new_notebook(cells=[cell]))
    assert len(outputs) == 2 and text.count("released") == 1
