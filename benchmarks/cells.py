"""A cell with one TensorFlow op, from the request to the reply, as a notebook sees it."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys

from benchmarks.table import Row
from benchmarks.timing import median, notebook
from tests.support.needs import real_gpu

ON_GPU = real_gpu() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

ONE_OP = "import tensorflow as tf\nprint(float(tf.reduce_sum(tf.ones((8, 8)))))"

FLOOR = """
import os, time, {module}
for _ in range(9):
    time.sleep(0.5)
    began = time.perf_counter()
    if not (pid := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        exec({cell!r})
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    print(time.perf_counter() - began, flush=True)
"""


def bare_fork(module: str, cell: str) -> float:
    """Returns the seconds that a cell takes in a fork of a process that has imported the module."""
    source = FLOOR.format(module=module, cell=cell)
    lines = subprocess.check_output([sys.executable, "-c", source], stderr=subprocess.DEVNULL)
    return statistics.median(map(float, lines.split()))


def measure() -> list[Row]:
    where, factor = ("GPU", 10) if ON_GPU else ("CPU", 20)
    with notebook() as kernel:
        kernel.isolated(ONE_OP)
        ours = median(lambda: kernel.isolated(ONE_OP), 9, pause=1)
        python = median(lambda: kernel.ok(f"%%python\n{ONE_OP}"), 3)
    floor = bare_fork("tensorflow", ONE_OP)
    what = f"One-op cell on the {where}, warm"
    near_floor = ("at most 1.2x", ours <= 1.2 * floor) if ON_GPU else ()
    return [
        Row(what, ours, python, "`%%python`", "s", f"{factor}x faster", ours * factor <= python),
        Row(what, ours, floor, "bare fork", "s", *near_floor),
    ]
