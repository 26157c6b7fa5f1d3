"""What the benchmarks of cells share: a real kernel, and a median."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tests.support.kernels import Kernel


@contextmanager
def notebook(load: bool = True) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder, load=load)
        try:
            yield kernel
        finally:
            kernel.close()


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median(action: Callable[[], object], runs: int, pause: float = 0) -> float:
    """A `pause` before each run is the time in which a user reads or types."""
    times = []
    for _ in range(runs):
        time.sleep(pause)
        times.append(seconds(action))
    return statistics.median(times)
