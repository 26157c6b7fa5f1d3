"""No limit, interrupt, typo or timer costs a worker's results."""

import os
import signal

import psutil
import pytest

from tests.support.kernels import isolated, wait_until
from tests.support.processes import PID, alive, drop_garbage, limited, short_of_memory, waiting_for

MIB = 1 << 20
BIG = "np.full(100 << 20, 7, 'uint8')"
TROUBLE = """
    import os, pathlib, time
    KERNEL = os.getpid()
    def block(where):
        pathlib.Path(where).touch()
        time.sleep(300)
    class Box:
        v, blocks = 0, None
        def __getstate__(self):
            if self.blocks == "get": block(self.mark)
            return dict(vars(self), known=True)
        def __setstate__(self, state):
            if os.getpid() == KERNEL and state.get("blocks") == "set": block(state["mark"])
            if os.getpid() == KERNEL and state.get("blocks") == "raise": raise ValueError("no")
            vars(self).update(state)
    b = Box()
"""


@pytest.fixture
def kernel(bare_kernel):
    bare_kernel.ok("import os, resource, numpy as np")
    bare_kernel.isolated("pass")  # A template that started under a limit would inherit it.
    drop_garbage(bare_kernel)
    return bare_kernel


@pytest.fixture
def mark(kernel, tmp_path):
    """Gives the kernel a `Box` called `b`. This file appears when that blocks."""
    kernel.ok(TROUBLE)
    kernel.ok(f"b.mark = {str(tmp_path / 'blocked')!r}")
    return tmp_path / "blocked"


def run_in_worker(kernel, code, settings=""):
    """Runs an isolated cell that succeeds. Returns its result and the worker's pid."""
    result = kernel.isolated(f"print({PID})\n{code}", settings)
    return result, int(result.stdout.split()[0])


def check_held(result, pid, name, reason):
    assert f"{name} could not be brought back" in result.stderr and reason in result.stderr
    assert "holds its GPU until" in result.stderr and "%tfalloc release" in result.stderr
    assert alive(pid)


def check_saving(kernel, pid, size="len(big)"):
    saved = kernel.isolated(f"size = {size}; del big")
    assert saved.stderr == "" and not alive(pid)
    assert kernel.eval("(score, size, 'big' in dir())") == (0.97, 100 * MIB, False)


@pytest.mark.parametrize("big", [BIG, "bytes(100 << 20)"])
def test_a_value_too_large_for_the_kernel_costs_only_itself(kernel, big):
    with short_of_memory(kernel.pid, 70 * MIB):
        result, pid = run_in_worker(kernel, f"score = .97; big = {big}")
        check_held(result, pid, "big", "the kernel is short of memory (ulimit -v)")
        assert "held" in result.displays[-1]["text/plain"].split(" · ")
        assert "%%tf_isolated" in kernel.fails("big[0]").error
        check_saving(kernel, pid)


def test_many_small_parts_that_are_too_large_together(kernel):
    # Far more than the room, since small parts also fit in what malloc has reserved.
    code = "score = .97; big = [np.ones(1 << 18, 'uint8') for _ in range(1200)]; few = [np.ones(9)]"
    with short_of_memory(kernel.pid, 70 * MIB):
        result, pid = run_in_worker(kernel, code)
        check_held(result, pid, "big", "ulimit -v")
        assert kernel.eval("len(few[0])") == 9
        check_saving(kernel, pid, "sum(map(len, big)) // 3")


@pytest.mark.core
def test_a_held_value_arrives_whole_once_there_is_room(kernel):
    kernel.ok("log = []; alias = log; old = np.zeros(100 << 20, 'uint8')")
    code = f"old[5] = 5; log.append(1); d = {{'score': .97, 'big': {BIG}}}; big = d['big']"
    kernel.isolated("old", "keep")
    with short_of_memory(kernel.pid, 70 * MIB):
        result, pid = run_in_worker(kernel, code)
        check_held(result, pid, "old, d, big", "ulimit -v")
        assert kernel.eval("(alias, d['score'], int(old[5]))") == ([1], 0.97, 0)
    assert kernel.ok("%tfalloc release").stderr == "" and not alive(pid)
    assert kernel.eval("(int(old[5]), int(big[-1]), d['big'] is big)") == (5, 7, True)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 12,) * 2)", "ulimit -f"),
        ("resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))", "ulimit -n"),
        (
            "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
            "resource.setrlimit(resource.RLIMIT_AS, (used + (60 << 20),) * 2)",
            "ulimit -v",
        ),
    ],
    ids=["file size", "descriptors", "memory"],
)
def test_a_worker_at_a_limit_returns_what_it_can(kernel, limit, reason):
    hog = "\ntry:\n    while True: os.dup(0)\nexcept OSError: pass" * ("NOFILE" in limit)
    code = f"score = .97; medium = np.ones(1 << 17); big = bytearray(100 << 20)\n{limit}{hog}"
    result, pid = run_in_worker(kernel, code)
    check_held(result, pid, "big", reason)
    assert kernel.eval("float(medium.sum())") == 1 << 17
    check_saving(kernel, pid)


def test_a_held_worker_goes_only_when_it_is_given_up(kernel):
    with short_of_memory(kernel.pid, 70 * MIB):
        _, pid = run_in_worker(kernel, f"big = {BIG}", "gpu=none")
        refused = kernel.fails(isolated("ran = 1", "threads=1"))
        assert "has not run" in refused.error and "held for big" in refused.error
        assert "stays loaded" in kernel.fails("%unload_ext tfalloc_magic").error
        check_held(kernel.isolated("n = 1", "out=n"), pid, "big", "ulimit -v")
        assert "big would be lost" in kernel.ok("%tfalloc release --dry-run").stdout
        released = kernel.ok("%tfalloc release")
    assert "big did not come back" in released.stderr and not alive(pid)
    assert "Make it again" in kernel.fails("big[0]").error
    assert kernel.eval("('ran' in dir(), n)") == (False, 1)


def test_no_timer_releases_a_worker_whose_values_do_not_fit(kernel):
    kernel.ok("%tfalloc isolate=all idle=0.2s")
    with short_of_memory(kernel.pid, 70 * MIB):
        code = f"import random; random.seed(1); score = .97; big = {BIG}\n{PID}"
        pid = int(kernel.ok(code).value)
        wait_until(lambda: waiting_for(pid))
        assert waiting_for(pid) == "big to be saved"
        # The user has not seen the timer's notice yet, so this gives nothing up.
        check_held(kernel.ok("%tfalloc release"), pid, "big", "ulimit -v")
        kernel.ok("size = len(big); del big")
        wait_until(lambda: not alive(pid))
    assert kernel.eval("(score, size, random.random())") == (0.97, 100 * MIB, 0.13436424411240122)


@pytest.mark.parametrize("side", ["kernel", "worker"])
def test_inputs_that_do_not_fit_leave_a_kept_worker_as_it_was(kernel, side):
    kernel.ok("log = []")
    _, pid = run_in_worker(kernel, "numbers = (n for n in range(9)); log", "keep")
    kernel.ok("log.append(1); x = np.ones(1 << 20); np.random.seed(1)")
    cell = isolated("print(next(numbers), log, x.sum(), np.random.randint(99))", "keep")
    file_size = limited(kernel.pid, psutil.RLIMIT_FSIZE, MIB)
    with file_size if side == "kernel" else short_of_memory(pid, 4 * MIB):
        assert "ulimit" in kernel.fails(cell).error
    assert kernel.ok(cell).stdout == "0 [1] 1048576.0 37\n"


def test_a_failed_update_costs_only_itself(kernel, mark):
    result, pid = run_in_worker(kernel, "b.v = 1; b.blocks = 'raise'; n = 1")
    check_held(result, pid, "b", "ValueError: no")
    assert kernel.eval("(b.v, n)") == (0, 1)
    assert kernel.isolated("b.blocks = None").stderr == "" and not alive(pid)
    assert kernel.eval("b.v") == 1


def test_a_failed_update_after_an_idle_release_is_parked(kernel, mark):
    kernel.ok("%tfalloc isolate=all idle=0.2s")
    pid = int(kernel.ok(f"b.v = 1; b.blocks = 'raise'\n{PID}").value)
    wait_until(lambda: not alive(pid))
    result = kernel.ok("b.v")
    assert "b could not be updated in place" in result.stderr and result.value == "1"


def interrupt_when(kernel, cell, mark):
    wait_until(mark.exists)
    kernel.read_until(cell, lambda r: r.of("execute_input"))
    kernel.interrupt()
    return kernel.finish(cell)


@pytest.mark.parametrize(("hook", "method"), [("get", "__getstate__"), ("set", "__setstate__")])
def test_an_interrupt_abandons_only_the_value_that_blocks(kernel, mark, hook, method):
    cell = kernel.start(isolated(f"b.v = 1; b.blocks = {hook!r}; n = {PID}"))
    result = interrupt_when(kernel, cell, mark)
    assert "Interrupt again" in result.stderr
    check_held(result, pid := kernel.eval("n"), "b", method)
    assert "b did not come back" in kernel.ok("%tfalloc release").stderr and not alive(pid)


MARK_THE_WAIT = """
    import sys, threading, traceback
    def mark_the_wait(main=threading.get_ident()):
        while not (os.path.exists(b.mark) and any(
            frame.f_code.co_name == "wake"
            for frame, _ in traceback.walk_stack(sys._current_frames()[main])
        )): time.sleep(0.01)
        pathlib.Path(b.mark + ".waiting").touch()
    threading.Thread(target=mark_the_wait, daemon=True).start()
"""


@pytest.mark.core
def test_an_interrupt_frees_a_cell_from_an_idle_release_that_blocks(kernel, mark):
    kernel.ok(MARK_THE_WAIT)  # Any earlier, the interrupt would land in IPython.
    kernel.ok("%tfalloc isolate=all idle=0.2s")
    pid = int(kernel.ok(f"b.v = 1; b.blocks = 'get'\n{PID}").value)
    wait_until(mark.exists)
    result = interrupt_when(kernel, kernel.start("ran = 1"), mark.with_suffix(".waiting"))
    assert "Interrupt again" in result.stderr and result.reply["ename"] == "KeyboardInterrupt"
    check_held(result, pid, "b", "__getstate__")
    assert kernel.ok("b.blocks = None; b.v, 'ran' in dir()").value == "(1, False)"


@pytest.mark.core
def test_an_interrupt_frees_the_kernel_from_a_released_value_that_blocks(kernel, mark):
    kernel.ok("%tfalloc isolate=all idle=0.2s")
    pid = int(kernel.ok(f"c = Box(); c.v, c.blocks, c.mark = 1, 'set', b.mark\n{PID}").value)
    wait_until(lambda: not alive(pid))
    result = interrupt_when(kernel, kernel.start("c.v"), mark)
    assert "c stays parked" in result.stderr and "__setstate__" in result.stderr
    assert kernel.ok("c.blocks = None; c.v").value == "1"


def test_an_interrupt_names_the_input_that_blocks_and_spares_a_kept_worker(kernel, mark):
    _, pid = run_in_worker(kernel, "pass", "keep")
    kernel.ok("b.blocks = 'get'")
    result = interrupt_when(kernel, kernel.start(isolated("b", "keep")), mark)
    assert "while b was being copied" in result.error and alive(pid)


SLOW = """
    def dawdle(): pathlib.Path(b.mark).touch(); time.sleep(0.002)
    class Slow:
        def __getstate__(self):
            if slow == "get": dawdle()
            return 1
        def __setstate__(self, state):
            if os.getpid() == KERNEL: dawdle()
            self.built = True
"""


def test_the_first_interrupt_of_a_release_says_what_the_second_costs(kernel, mark):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok(SLOW)
    kernel.ok("slow, rows = 'get', [Slow() for _ in range(100_000)]")
    cell = kernel.start("%tfalloc release")
    wait_until(mark.exists)
    kernel.interrupt()
    kernel.read_until(cell, lambda r: "Interrupt again" in r.stderr)
    assert "kill the worker, and lose" in cell.stderr and "rows" in cell.stderr
    kernel.interrupt()
    assert "Lost with the kept worker: Slow, dawdle, rows" in kernel.finish(cell).error


def test_two_interrupts_of_a_long_commit_leave_the_rest_parked(kernel, mark):
    kernel.ok(SLOW)
    cell = kernel.start(isolated("slow, rows = 'set', [Slow() for _ in range(5000)]"))
    wait_until(mark.exists)
    kernel.interrupt()
    kernel.read_until(cell, lambda r: "Interrupt again" in r.stderr)
    kernel.interrupt()
    assert "A part of rows stays parked" in kernel.finish(cell).stderr
    assert kernel.isolated("sum(row.built for row in rows)", "out=none").value == "5000"


@pytest.mark.parametrize(
    ("settings", "words"),
    [("out=modle", "did you mean model?"), ("in=dtaa", "did you mean data?"), ("out=q", "no such")],
)
def test_a_misspelt_name_is_refused_before_the_cell_runs(kernel, settings, words):
    kernel.ok("data = [1]")
    result = kernel.fails(isolated("print('ran')\n%time model = data", settings))
    assert words in result.error and result.stdout == ""


@pytest.mark.core
@pytest.mark.parametrize(
    "code",
    [
        "make()",
        "globals()['ma' + 'de'] = 1",
        "%%capture made\npass",
        "from math import *; exec('ma' + 'de = 1')",
    ],
)
def test_a_name_that_is_bound_indirectly_is_not_refused(kernel, code):
    kernel.ok("def make():\n    global made\n    made = 1")
    assert kernel.isolated(code, "out=made").stderr == "" and kernel.eval("'made' in dir()")


@pytest.mark.core
def test_names_in_a_kept_worker_count(kernel):
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("hidden = 1")
    assert kernel.isolated("pass", "in=hidden out=hidden").stderr == ""


def test_a_mistake_that_shows_only_afterwards_keeps_the_results(kernel):
    result = kernel.isolated("model = 1\nif not model: best = 2", "out=best")
    assert "out=best" in result.stderr and kernel.eval("model") == 1


def test_a_syntax_error_does_not_end_a_kept_worker(kernel):
    kernel.isolated("numbers = (n for n in range(9))", "keep")
    assert "SyntaxError" in kernel.fails(isolated("n = = next(numbers)", "out=n")).error
    assert kernel.isolated("next(numbers)").value == "0"


THREAD = (
    "import threading, time; threading.Thread(target=time.sleep, args=[300], name='nap').start()"
)


def test_a_dry_run_foretells_a_release_and_changes_nothing(kernel):
    assert "No worker" in kernel.ok("%tfalloc release --dry-run").stdout
    kernel.ok("%tfalloc isolate=all")
    kernel.ok("import random; random.seed(1); x = [1]")
    assert "lose no value" in kernel.ok("%tfalloc release --dry-run").stdout
    kernel.ok(f"numbers = (n for n in range(9))\n{THREAD}")
    forecast = kernel.ok("%tfalloc release --dry-run").stdout
    assert "numbers (generator) would be lost" in forecast and "nap" in forecast
    assert kernel.ok("next(numbers)").value == "0"
    released = kernel.ok("%tfalloc release").stderr
    assert "numbers (generator) did not come back" in released
    assert "nap" in released and "keep" not in released
    assert kernel.eval("(x, random.random())") == ([1], 0.13436424411240122)


@pytest.mark.parametrize("by_timer", [True, False])
def test_advice_names_the_release_that_cost_a_value(kernel, by_timer):
    kernel.ok("""
        from tfalloc_magic.isolation.values.records import NotTransferable
        class Tape:
            def __reduce__(self): raise NotTransferable("it is live; use `keep`")
    """)
    _, pid = run_in_worker(kernel, "tape = Tape()", "keep" + " idle=0.2s" * by_timer)
    if not by_timer:
        os.kill(pid, signal.SIGURG)
    wait_until(lambda: not alive(pid))
    result = kernel.fails("tape.gradient")
    for text in (result.stderr, result.error):
        assert "released" in text and "keep" not in text and ("idle=" in text) == by_timer


def test_the_idle_release_needs_no_new_thread(kernel):
    """Root ignores `ulimit -u`, so a stack that cannot be had stands in for that."""
    kernel.isolated("pass", "keep")
    kernel.ok("%tfalloc release\nimport threading; threading.stack_size(1 << 50)")
    try:
        assert "can't start new thread" in kernel.fails("threading.Thread().start()").error
        _, pid = run_in_worker(kernel, "x = 1", "keep idle=0.2s")
        wait_until(lambda: not alive(pid))
        kernel.ok("%tfalloc reset")
    finally:
        kernel.ok("threading.stack_size(0)")
