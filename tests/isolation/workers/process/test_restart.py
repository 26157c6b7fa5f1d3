"""When the kernel ends, its kept worker's files are flushed and its exit handlers run."""

import gzip
import os
import signal
import sys

import pexpect
import pytest

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, environment, isolated, wait_until
from tests.support.processes import PID, alive

WRITE = f"""
import atexit, gzip, pathlib, signal, tempfile, time
scratch = tempfile.TemporaryDirectory(prefix="scratch", dir=".")
rows, packed = open("rows", "w"), gzip.open("rows.gz", "wt")
for file in rows, packed: file.write("row\\n" * 100)

@atexit.register
def bye():
    print("goodbye", flush=True)
    rows.write("last\\n")
    with open("handlers", "a") as file: file.write("ran\\n")
{PID}
"""
STUCK_VALUE = """
class Stuck:
    def __getstate__(self):
        pathlib.Path("releasing").touch()
        time.sleep(300)
stuck = Stuck()
"""


def assert_saved(folder):
    assert (folder / "rows").read_text() == "row\n" * 100 + "last\n"
    assert gzip.decompress((folder / "rows.gz").read_bytes()) == b"row\n" * 100
    assert (folder / "handlers").read_text() == "ran\n"


class Notebook:
    """A kernel whose kept worker has run `WRITE`."""

    def __init__(self, new_kernel, mode):
        self.kernel = new_kernel(env=CPU_ONLY | WITHOUT_TENSORFLOW)
        self._wrap = (lambda code: isolated(code, "keep")) if mode == "keep" else str
        if mode == "all":
            self.kernel.ok("%tfalloc isolate=all")
        self.worker = int(self.kernel.ok(self._wrap(WRITE)).value)

    def begin(self, code):
        """Returns when the cell has printed something."""
        self.kernel.read_until(self.kernel.start(self._wrap(code)), lambda cell: cell.stdout)

    def shut_down(self):
        """Does what Jupyter's Restart does, and expects the kernel to end by itself."""
        process = self.kernel.manager.provisioner.process
        self.kernel.manager.shutdown_wait_time = 120  # So a crowded machine does not matter.
        self.kernel.manager.shutdown_kernel()
        assert process.returncode == 0 and not alive(self.worker)


@pytest.mark.core
@pytest.mark.parametrize(("mode", "running"), [("all", False), ("all", True), ("keep", True)])
def test_a_shutdown(new_kernel, tmp_path, mode, running):
    notebook = Notebook(new_kernel, mode)
    if running:
        notebook.begin("print('training'); time.sleep(300)")
    assert list(tmp_path.glob("scratch*"))
    notebook.shut_down()
    assert_saved(tmp_path)
    assert not list(tmp_path.glob("scratch*"))


def test_a_shutdown_does_not_wait_for_an_idle_release(new_kernel, tmp_path):
    notebook = Notebook(new_kernel, "all")
    notebook.kernel.ok(STUCK_VALUE)
    notebook.kernel.ok("%tfalloc idle=0.1s")
    wait_until((tmp_path / "releasing").exists)
    notebook.shut_down()
    assert_saved(tmp_path)


@pytest.mark.core
def test_a_kernel_that_is_terminated_under_a_cell_that_ignores_interrupts(new_kernel, tmp_path):
    notebook = Notebook(new_kernel, "keep")
    notebook.begin("signal.signal(signal.SIGINT, signal.SIG_IGN); print('deaf'); time.sleep(300)")
    notebook.kernel.manager.shutdown_wait_time = 0.4
    notebook.kernel.manager.shutdown_kernel()
    wait_until(lambda: not alive(notebook.worker))
    assert_saved(tmp_path)


def test_a_handler_that_hangs_costs_no_file_and_holds_no_gpu(new_kernel, tmp_path):
    notebook = Notebook(new_kernel, "all")
    notebook.kernel.ok("atexit.register(time.sleep, 300)")
    os.kill(notebook.kernel.pid, signal.SIGKILL)
    wait_until(lambda: not alive(notebook.worker))
    assert (tmp_path / "rows").read_text() == "row\n" * 100


def test_leaving_terminal_ipython(tmp_path):
    (tmp_path / "write.py").write_text(WRITE)
    arguments = ["-m", "IPython", "--ext=tfalloc_magic", "--simple-prompt"]
    env = environment({"IPYTHONDIR": tmp_path / "ipython", **CPU_ONLY, **WITHOUT_TENSORFLOW})
    with pexpect.spawn(sys.executable, arguments, cwd=tmp_path, env=env, timeout=120) as ipython:
        for line in ("%tfalloc isolate=all", "exec(open('write.py').read())"):
            ipython.expect_exact("In [")
            ipython.sendline(line)
        ipython.expect_exact("In [")
        ipython.sendeof()
        ipython.expect_exact("really want to exit")
        ipython.sendline("y")
        ipython.expect_exact("goodbye")
        ipython.expect(pexpect.EOF)
    assert_saved(tmp_path)
