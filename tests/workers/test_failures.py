"""Errors, interrupts, timeouts and crashes."""

import os
import signal

import pytest

from tests.support.kernels import WITHOUT_TENSORFLOW, isolated, wait_until
from tests.support.processes import alive, helpers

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
    assert f"Cell In[{defined + 1}], line 3" in result.error and "> 3 half(0)" in result.error
    assert f"Cell In[{defined}], line 2" in result.error and "return 1 / n" in result.error
    assert "tfalloc_magic" not in result.error
    assert kernel.eval("(done, 'never' in dir())") == ("so far", False)


@pytest.mark.core
def test_an_error_stops_run_all(kernel):
    cells = [kernel.start(isolated("1 / 0")), kernel.start("x = 1")]
    assert [kernel.finish(cell).reply["status"] for cell in cells] == ["error", "aborted"]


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


@pytest.mark.core
def test_the_worker_and_its_descendants_are_gone_when_the_cell_returns(kernel):
    kernel.isolated("""
        import os, subprocess
        daemon = subprocess.getoutput("setsid sleep 300 >/dev/null 2>&1 & echo $!")
        pids = [os.getpid(), subprocess.Popen(["sleep", "300"]).pid, int(daemon)]
    """)
    assert not any(map(alive, kernel.eval("pids")))


def test_a_child_that_a_cell_forks_does_not_answer_for_it(kernel):
    result = kernel.isolated("import os\nif pid := os.fork(): os.waitpid(pid, 0)\nparent = pid > 0")
    assert len(result.of("error")) == 0 and kernel.eval("parent")


def test_multiprocessing_works_in_a_cell(kernel):
    result = kernel.isolated("""
        import multiprocessing
        def square(n): return n * n
        with multiprocessing.get_context("fork").Pool(2) as pool: print(pool.map(square, [2, 3]))
        del pool
    """)
    assert result.stdout == "[4, 9]\n"


def test_a_killed_spare_costs_nothing(kernel):
    kernel.isolated("pass")
    (spare,) = wait_until(lambda: helpers(kernel.pid)[2])
    spare.kill()
    assert kernel.isolated("1 + 1").value == "2"


def test_a_killed_template_takes_its_worker_and_returns(kernel):
    cell = kernel.start(
        isolated(
            "import subprocess\nprint((p := subprocess.Popen(['sleep', '300'])).pid); p.wait()"
        )
    )
    grandchild = int(kernel.read_until(cell, lambda r: r.stdout).stdout)
    helpers(kernel.pid)[1][0].kill()
    assert "template" in kernel.finish(cell).error
    assert not alive(grandchild)
    assert kernel.isolated("1 + 1").value == "2"


def test_nothing_outlives_a_killed_kernel(new_kernel):
    kernel = new_kernel(env=WITHOUT_TENSORFLOW)
    cell = kernel.start(
        isolated("""
        import subprocess, time
        print(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
        time.sleep(300)
        """)
    )
    pids = [int(kernel.read_until(cell, lambda r: r.stdout).stdout)]
    pids += [process.pid for group in helpers(kernel.pid) for process in group]
    assert len(pids) >= 4
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)), timeout=10)


def test_an_idle_template_exits_and_returns_on_demand(new_kernel):
    kernel = new_kernel(env={**WITHOUT_TENSORFLOW, "_TFALLOC_TEMPLATE_IDLE": "1"})
    assert kernel.isolated("import time; time.sleep(1.5); 1").value == "1"
    wait_until(lambda: not any(helpers(kernel.pid)))
    assert kernel.isolated("2").value == "2"
