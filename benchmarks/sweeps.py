"""Many short tasks, each in a new process."""

from __future__ import annotations

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.table import Row
from benchmarks.timing import seconds
from tfalloc_magic import Executor

WORKERS = 2


def short_task(n: int) -> float:
    import tensorflow as tf

    return float(tf.reduce_sum(tf.ones((8, 8)) * n))


def _twenty(executor: Executor | ProcessPoolExecutor) -> None:
    with executor:
        assert list(executor.map(short_task, range(20))) == [64.0 * n for n in range(20)]


def _footprint_after(executor: Executor, tasks: int) -> tuple[float, int]:
    assert sum(executor.map(abs, range(tasks))) == sum(range(tasks))
    gc.collect()
    return psutil.Process().memory_info().rss / (1 << 20), psutil.Process().num_fds()


def measure() -> list[Row]:
    def ours() -> None:
        _twenty(Executor(WORKERS, gpu="none"))

    cold, warm = seconds(ours), seconds(ours)
    with Executor(WORKERS, gpu="none") as executor:
        _footprint_after(executor, 900)  # The queue of 1,000 futures is itself memory.
        memory_before, files_before = _footprint_after(executor, 100)
        memory, files = _footprint_after(executor, 1000)

    environment = dict(os.environ)
    os.environ.update(CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
    try:
        spawn = multiprocessing.get_context("spawn")
        pool = seconds(lambda: _twenty(ProcessPoolExecutor(WORKERS, spawn, max_tasks_per_child=1)))
    finally:
        os.environ.clear()
        os.environ.update(environment)

    name, parent = "`ProcessPoolExecutor`, spawn", "Parent after 1,000 more tasks"
    return [
        Row(
            "20 short tasks, template ready", warm, pool, name, "s", "10x faster", warm * 10 <= pool
        ),
        Row(
            "20 short tasks, with the import",
            cold,
            pool,
            name,
            "s",
            "10x faster",
            cold * 10 <= pool,
        ),
        Row(parent, memory, memory_before, "before", "MiB", "flat", memory < memory_before + 2),
        Row(parent, files, files_before, "before", "files", "flat", files <= files_before),
    ]
