"""No process that a cell starts outlives its worker, or answers in its place."""

import os
import signal

from tests.support.kernels import (
    WITHOUT_TENSORFLOW,
    isolated,
    wait_until,
)
from tests.support.processes import alive, helpers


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
    pids += [process.pid for process in helpers(kernel.pid).all]
    assert len(pids) >= 4
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)), timeout=10)
