"""In an ordinary kernel, each kind of work is found while it lasts, and housekeeping never is."""

import sys
from ast import literal_eval

import pexpect
import pytest

from tests.support.background import HOUSEKEEPING, PRELUDE, WORK, open_gate, prepare
from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, Kernel, environment, wait_until

POLL = """
from tfalloc_magic.activity import unfinished_work

def report():
    while True:
        pathlib.Path("next").write_text(repr(sorted(unfinished_work())))
        os.replace("next", "found")
        time.sleep(0.02)

threading.Thread(target=report, daemon=True).start()
"""
"""Asks from a thread between cells, as suspension does."""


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
    """A kernel full of housekeeping. On the way, it checks the work from before `%load_ext`."""
    with Kernel(folder, env=CPU_ONLY | WITHOUT_TENSORFLOW, load=False) as kernel:
        kernel.ok(PRELUDE)
        kernel.ok("""
            library.start(library.heartbeat), library.keep_alive()
            services = [library.service()]
            child = subprocess.Popen(["sleep", "300"])
            task = asyncio.create_task(asyncio.sleep(300))
            timer = threading.Timer(300, print)
            timer.name = "early"
            timer.start()
            threading.Thread(target=job, name="unnamed", daemon=True).start()
        """)
        kernel.ok("%load_ext tfalloc_magic")
        kernel.ok(POLL)
        await_finding(folder, "process ", "task sleep", "thread early", "thread unnamed")
        kernel.ok("child.kill(), task.cancel(), timer.cancel()")
        open_gate(folder)
        kernel.ok(HOUSEKEEPING)
        await_finding(folder)
        yield kernel


@pytest.mark.core
@pytest.mark.parametrize("name", [name for name in WORK if name != "nohup"])  # Init adopts that.
def test_work_is_found_until_it_finishes(notebook, folder, name):
    cell, phrase = WORK[name]
    notebook.ok(cell)
    try:
        await_finding(folder, phrase)
    finally:
        open_gate(folder)
    await_finding(folder)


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
