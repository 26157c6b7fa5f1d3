"""A routine line is quiet in Jupyter, and never lands among a program's own output."""

import subprocess
import sys

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW, Kernel, environment

pytestmark = pytest.mark.core

MENTION = "from tfalloc_magic.system.notices import mention; mention('<b>Resumed</b>')"
LINE = "tfalloc: <b>Resumed</b>"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notices"), WITHOUT_TENSORFLOW) as kernel:
        yield kernel


@pytest.mark.parametrize("heading", ["", "%%tf_isolated\n"])
def test_a_mention_is_small_text_in_a_notebook(kernel, heading):
    result = kernel.ok(heading + MENTION)
    [shown] = [data for data in result.displays if data["text/plain"] == LINE]
    assert "&lt;b&gt;" in shown["text/html"]
    assert LINE not in result.stdout + result.stderr


def test_a_mention_goes_to_stderr_in_hidden_code_and_in_a_fork(kernel):
    hidden = kernel.finish(kernel.start(MENTION, store_history=False))
    assert (hidden.stderr, hidden.stdout, hidden.displays) == (LINE + "\n", "", [])
    forked = kernel.start(f"""
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=exec, args=({MENTION!r},)).start()
    """)
    kernel.read_until(forked, lambda result: LINE in result.stderr, timeout=30)


def test_a_mention_stays_out_of_a_scripts_stdout():
    command = [sys.executable, "-c", MENTION]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", LINE + "\n")
