"""Moving 1 GiB out of a worker, beside loky, a Manager and the one write that it cannot beat."""

from __future__ import annotations

import multiprocessing
import os
import re
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.table import Row
from benchmarks.timing import median, notebook, seconds
from tests.support.kernels import Kernel
from tfalloc_magic.system.syscalls import new_fd

GIB = 1 << 30
MAKE = f"big = np.ones({GIB}, 'u1')"


def _make() -> np.ndarray:
    return np.ones(GIB, "u1")


def _make_and_drop() -> None:
    _make()


def _put(shared: dict) -> None:
    shared["big"] = _make()


def _in_use() -> int:
    """The whole machine's private and shared memory, so run this when it is otherwise idle."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[name].split()[0]) << 10 for name in ("AnonPages", "Shmem"))


def _peak_gib(action: Callable[[], object]) -> float:
    before = _in_use()
    thread = threading.Thread(target=action)
    thread.start()
    peak = before
    while thread.is_alive():
        peak = max(peak, _in_use())
        time.sleep(0.003)
    return (peak - before) / GIB


def _held_gib(kernel: Kernel) -> float:
    """Returns the kernel's private memory, and the files in memory that it has mapped."""
    pid = kernel.eval("__import__('os').getpid()")
    text = Path(f"/proc/{pid}/smaps").read_text()
    private = sum(map(int, re.findall(r"^Anonymous: *(\d+)", text, re.MULTILINE)))
    files = dict(re.findall(r"(\d+) +/memfd:tfalloc.*\nSize: *(\d+)", text))
    return (private + sum(map(int, files.values()))) / (1 << 20)


def _one_write() -> float:
    rest, fd = memoryview(_make()), new_fd()
    began = time.perf_counter()
    while rest:
        rest = rest[os.write(fd, rest) :]
    elapsed = time.perf_counter() - began
    os.close(fd)
    return elapsed


def _through_a_manager() -> float:
    context = multiprocessing.get_context("fork")

    def run(target: Callable[..., None], *args: object) -> None:
        process = context.Process(target=target, args=args)
        process.start()
        process.join()

    with context.Manager() as manager:
        shared = manager.dict()
        whole = seconds(lambda: (run(_put, shared), shared["big"]))
    return whole - seconds(lambda: run(_make_and_drop))


def measure() -> list[Row]:
    """Each figure is the time with the array returned, less the time with it only made."""
    from loky import ProcessPoolExecutor

    manager = _through_a_manager()
    with ProcessPoolExecutor(1) as pool:
        pool.submit(_make_and_drop).result()
        making = median(lambda: pool.submit(_make_and_drop).result(), 3)
        loky = median(lambda: pool.submit(_make).result(), 3) - making
        loky_peak = _peak_gib(lambda: pool.submit(_make).result())

    with notebook() as kernel:
        kernel.ok("import numpy as np\n%tfalloc gpu=none")
        kernel.isolated("pass")
        costs, writes = [], []
        for _ in range(9):
            making = seconds(lambda: kernel.isolated(MAKE, "out=none"))
            costs.append(seconds(lambda: kernel.isolated(MAKE)) - making)
            kernel.ok("del big")
            writes.append(_one_write())
        ours, write = statistics.median(costs), statistics.median(writes)
        peak = _peak_gib(lambda: kernel.isolated(MAKE))
        unchanged = median(lambda: kernel.isolated("n = big[-1]"), 5)
        changed = median(lambda: kernel.isolated("big += 1"), 3)
        held = _held_gib(kernel)
        kernel.ok("big += 1")
        later = _held_gib(kernel)
    what = "Returning 1 GiB"
    return [
        Row(what, ours, loky, "loky", goal="8x faster", met=ours * 8 <= loky),
        Row(what, ours, manager, "`multiprocessing` with a Manager"),
        Row(what, ours, write, "one `write()`", goal="at most 1.3x", met=ours <= 1.3 * write),
        Row(f"{what}, peak memory", peak, loky_peak, "loky", "GiB", "2.2 GiB", peak <= 2.2),
        Row(
            "A cell that changes that array",
            changed,
            unchanged,
            "one that only reads it",
            goal="at most 2x",
            met=changed <= 2 * unchanged,
        ),
        Row("The kernel's memory for it then", held, 1, "the array", "GiB", "once", held < 1.2),
        Row("After it changes it itself", later, 1, "the array", "GiB", "once", later < 1.2),
    ]
