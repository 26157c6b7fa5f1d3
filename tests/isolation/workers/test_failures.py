"""Errors, interrupts, timeouts and crashes."""

import IPython
import pytest

from tests.support.kernels import isolated, wait_until

STUBBORN = """
    import signal, time
    x = 2
    signal.signal(signal.SIGINT, lambda *_: print("ignored", flush=True))
    print("ready")
    while True: time.sleep(1)
"""


@pytest.mark.core
def test_a_traceback_shows_the_cells_own_lines_once(kernel):
    defined = kernel.ok("def half(n):\n    return 1 / n").reply["execution_count"]
    result = kernel.fails(isolated("done = 'so far'\nhalf(0)\nnever = 1"))
    assert len(result.of("error")) == 1
    assert (result.reply["ename"], result.reply["evalue"]) == (
        "ZeroDivisionError",
        "division by zero",
    )
    assert "> 3 half(0)" in result.error and "return 1 / n" in result.error
    if IPython.version_info >= (8,):  # IPython 7 names files, in an ordinary cell too.
        assert f"Cell In[{defined + 1}], line 3" in result.error
        assert f"Cell In[{defined}], line 2" in result.error
    assert "tfalloc_magic" not in result.error
    assert kernel.eval("(done, 'never' in dir())") == ("so far", False)


@pytest.mark.core
def test_an_error_stops_run_all(kernel):
    cells = [kernel.start(isolated("1 / 0"), stop_on_error=True), kernel.start("x = 1")]
    assert [kernel.finish(cell).reply["status"] for cell in cells] == ["error", "aborted"]
    wait_until(lambda: kernel.run("pass").reply["status"] == "ok")  # It aborts for a moment more.


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("x = = 1", "SyntaxError", "x = = 1"),
        ("%nosuchmagic", "UsageError", "nosuchmagic"),
        ("%%tf_isolated\npass", "UsageError", "already runs in a worker"),
        ("raise SystemExit(3)", "SystemExit", "SystemExit"),
        ("raise OSError(24, 'mine')", "OSError", "mine"),
    ],
)
def test_other_kinds_of_error(kernel, code, name, words):
    result = kernel.fails(isolated(code))
    assert name in result.text and words in result.text
    assert "tfalloc_magic" not in result.text


@pytest.mark.core
def test_an_interrupt_keeps_what_was_done(kernel):
    cell = kernel.start(isolated("import time\nx = 2\nprint('ready')\ntime.sleep(300)"))
    kernel.read_until(cell, lambda r: "ready" in r.stdout)
    kernel.interrupt()
    result = kernel.finish(cell)
    assert result.reply["ename"] == "KeyboardInterrupt"
    assert kernel.eval("x") == 2


def test_a_cell_can_catch_the_interrupt(kernel):
    cell = kernel.start(
        isolated("""
        import time
        try:
            print("ready"); time.sleep(300)
        except KeyboardInterrupt:
            x = "caught"
        """)
    )
    kernel.read_until(cell, lambda r: "ready" in r.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).reply["status"] == "ok"
    assert kernel.eval("x") == "caught"


@pytest.mark.core
def test_a_second_interrupt_kills(kernel):
    kernel.ok("x = 1")
    cell = kernel.start(isolated(STUBBORN))
    kernel.read_until(cell, lambda r: "ready" in r.stdout)
    kernel.interrupt()
    kernel.read_until(cell, lambda r: "ignored" in r.stdout)
    kernel.interrupt()
    result = kernel.finish(cell)
    assert "killed" in result.error and "as they were" in result.error
    assert kernel.eval("x") == 1


def test_a_timeout_interrupts_and_says_where(kernel):
    result = kernel.fails(isolated("import time\nx = 2\ntime.sleep(300)", "timeout=1s"))
    assert result.reply["ename"] == "WorkerTimeoutError"
    assert "time.sleep(300)" in result.error and "timeout of 1 s" in result.error
    assert kernel.eval("x") == 2


def test_a_timeout_escalates_to_a_kill(kernel):
    kernel.ok("x = 1")
    result = kernel.fails(isolated(STUBBORN, "timeout=2"))
    assert "timeout of 2 s" in result.error and "killed" in result.error
    assert kernel.eval("x") == 1


@pytest.mark.parametrize(
    ("crash", "words"),
    [
        ("os.kill(os.getpid(), 9)", ["SIGKILL", "out of memory"]),
        ("os.abort()", ["SIGABRT", "line 5 of the cell"]),
        ("import ctypes; ctypes.string_at(0)", ["SIGSEGV", "Native code crashed"]),
        ("os._exit(7)", ["code 7"]),
    ],
)
def test_a_crash_is_named_and_changes_nothing(kernel, crash, words):
    kernel.ok("x = [1]")
    result = kernel.fails(isolated(f"import os\nx.append(2); y = 3\nprint('last words')\n{crash}"))
    assert result.stdout == "last words\n"
    assert all(word in result.error for word in words), result.error
    assert kernel.eval("(x, 'y' in dir())") == ([1], False)
    assert kernel.isolated("x + [5]").value == "[1, 5]"


def test_a_failure_to_create_a_thread_is_recognised(kernel):
    result = kernel.fails(isolated('raise RuntimeError("can\'t start new thread")'))
    assert "threads=" in result.error
