"""What an isolated cell costs, from the request to the reply, as a notebook sees it."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys

from benchmarks.table import Row
from benchmarks.timing import median, notebook, seconds
from tests.support.needs import real_gpu

ON_GPU = real_gpu() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""

ONE_OP = "import tensorflow as tf\nprint(float(tf.reduce_sum(tf.ones((8, 8)))))"

FLOOR = f"""
import os, time, tensorflow
for _ in range(9):
    time.sleep(0.5)
    began = time.perf_counter()
    if not (pid := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        exec({ONE_OP!r})
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    print(time.perf_counter() - began, flush=True)
"""


def _bare_fork() -> float:
    lines = subprocess.check_output([sys.executable, "-c", FLOOR], stderr=subprocess.DEVNULL)
    return statistics.median(map(float, lines.split()))


def _load_ext() -> float:
    with notebook(load=False) as kernel:
        return seconds(lambda: kernel.ok("%load_ext tfalloc_magic"))


def measure() -> list[Row]:
    where, factor = ("GPU", 10) if ON_GPU else ("CPU", 20)
    with notebook() as kernel:
        kernel.isolated(ONE_OP)
        one_op = median(lambda: kernel.isolated(ONE_OP), 9, pause=1)
        new_process = median(lambda: kernel.ok(f"%%python\n{ONE_OP}"), 3)
        empty = median(lambda: kernel.isolated("pass"), 15, pause=0.5)
        ordinary = median(lambda: kernel.ok("pass"), 15, pause=0.1)
        kernel.ok("n = 0")
        run_all = seconds(lambda: [kernel.isolated("n += 1", "gpu=none") for _ in range(50)]) / 50
        run_all_ordinary = seconds(lambda: [kernel.ok("n += 1") for _ in range(50)]) / 50
    floor = _bare_fork()
    load = statistics.median(_load_ext() for _ in range(5))
    return [
        Row(
            f"One-op cell on the {where}, warm",
            one_op,
            new_process,
            "`%%python`",
            goal=f"{factor}x faster",
            met=one_op * factor <= new_process,
        ),
        Row(
            f"One-op cell on the {where}, warm",
            one_op,
            floor,
            "bare fork",
            goal="at most 1.2x" if ON_GPU else "",
            met=one_op <= 1.2 * floor if ON_GPU else None,
        ),
        Row("Empty cell", empty, ordinary, "ordinary cell", "s", "+0.1 s", empty - ordinary <= 0.1),
        Row(
            "Run All on the CPU, each cell",
            run_all,
            run_all_ordinary,
            "ordinary cell",
            goal="+0.2 s",
            met=run_all - run_all_ordinary <= 0.2,
        ),
        Row("`%load_ext`", load, ordinary, "ordinary cell", "s", "0.1 s", load <= 0.1),
    ]
