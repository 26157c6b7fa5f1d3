"""Each kind of work is found while it lasts, and housekeeping never is.

A worker of cells knows who started what. A kernel, which is not patched, has to guess.
"""

import sys
from ast import literal_eval

import pexpect
import pytest

from tests.support.background import HOUSEKEEPING, PRELUDE, WORK, open_gate, prepare
from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, Kernel, environment, wait_until

POLL = """
from tfalloc_magic.isolation.activity import unfinished_work

def report():
    while True:
        pathlib.Path("next").write_text(repr(sorted(unfinished_work())))
        os.replace("next", "found")
        time.sleep(0.02)

threading.Thread(target=report, daemon=True).start()
"""
"""Asks from a thread between cells, as the sidebar does."""


def await_finding(folder, *beginnings):
    """Waits until `POLL` finds just the work whose phrases begin so."""
    found = []

    def matches():
        found[:] = literal_eval((folder / "found").read_text())
        return len(found) == len(beginnings) and all(map(str.startswith, found, beginnings))

    wait_until((folder / "found").exists)
    try:
        wait_until(matches, timeout=20)
    except AssertionError:
        pytest.fail(f"found {found}, and not {beginnings}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("notebook"))


@pytest.fixture(scope="module")
def notebook(folder):
    """A kept worker full of housekeeping."""
    with Kernel(folder, env=CPU_ONLY | WITHOUT_TENSORFLOW) as kernel:
        kernel.ok("%tfalloc isolate=all idle=never")
        kernel.ok(PRELUDE)
        kernel.ok(POLL)
        kernel.ok(HOUSEKEEPING)
        await_finding(folder)
        yield kernel


@pytest.mark.core
@pytest.mark.parametrize("name", WORK)
def test_work_is_found_until_it_finishes(notebook, folder, name):
    cell, phrase = WORK[name]
    notebook.ok(cell)
    try:
        await_finding(folder, phrase)
    finally:
        open_gate(folder)
    await_finding(folder)


@pytest.mark.core
def test_a_kernel_names_its_work_without_knowing_origins(new_kernel, tmp_path):
    folder = prepare(tmp_path)
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    kernel.ok(PRELUDE + POLL)
    kernel.ok("""
        library.start(library.heartbeat), library.keep_alive()
        pools = mp.Pool(1), cf.ProcessPoolExecutor(1, mp.get_context("spawn"))
        assert pools[0].apply(abs, [-1]) == pools[1].submit(abs, -1).result()
        children = [subprocess.Popen(["sleep", "300"])]
        fork = mp.Process(target=time.sleep, args=[300], daemon=True)
        fork.start()
        task = asyncio.create_task(asyncio.sleep(300))
        timer = threading.Timer(300, print)
        timer.name = "named"
        timer.start()
        threading.Thread(target=job, name="unnamed", daemon=True).start()
        done = threading.Event()
        threading.Thread(target=done.wait, name="waiting").start()
    """)
    threads = "thread named", "thread unnamed", "thread waiting"
    await_finding(folder, "process ", "process ", "task sleep", *threads)
    kernel.ok("children[0].kill(), fork.kill(), task.cancel(), timer.cancel(), done.set()")
    open_gate(folder)
    await_finding(folder)


@pytest.mark.core
def test_in_a_kernel_a_thread_of_unknown_origin_may_be_at_work(new_kernel, tmp_path):
    folder = prepare(tmp_path)
    kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
    kernel.ok(PRELUDE + "from tfalloc_magic.isolation.activity import any_side_work")
    wait_until(lambda: not kernel.eval("any_side_work()"))
    kernel.ok("threading.Thread(target=library.save, daemon=True).start()")
    assert kernel.eval("any_side_work()")
    open_gate(folder)
    wait_until(lambda: not kernel.eval("any_side_work()"))


def test_in_terminal_ipython(tmp_path):
    folder = prepare(tmp_path)
    (folder / "setup.py").write_text(PRELUDE + POLL)
    arguments = ["-m", "IPython", "--no-banner", "--ext=tfalloc_magic", "-i", "setup.py"]
    env = environment({"IPYTHONDIR": folder / "ipython", "TERM": "dumb", **WITHOUT_TENSORFLOW})
    ipython = pexpect.spawn(sys.executable, arguments, cwd=folder, env=env, timeout=120)
    try:
        ipython.expect("In ")
        ipython.sendline("threading.Thread(target=library.save, name='train').start()")
        await_finding(folder, "thread train")
        open_gate(folder)
        await_finding(folder)
    finally:
        ipython.close(force=True)
