"""What isolation adds to a cell that does next to nothing, on the CPU."""

from __future__ import annotations

import statistics

from benchmarks.table import Row
from benchmarks.timing import median, notebook, seconds


def _load_ext() -> float:
    with notebook(load=False) as kernel:
        return seconds(lambda: kernel.ok("%load_ext tfalloc_magic"))


def measure() -> list[Row]:
    with notebook() as kernel:
        kernel.ok("%tfalloc gpu=none\nn = 0")
        kernel.isolated("pass")
        empty = median(lambda: kernel.isolated("pass"), 15, pause=0.5)
        plain = median(lambda: kernel.ok("pass"), 15, pause=0.1)
        each = seconds(lambda: [kernel.isolated("n += 1") for _ in range(50)]) / 50
        each_plain = seconds(lambda: [kernel.ok("n += 1") for _ in range(50)]) / 50
    load, name = statistics.median(_load_ext() for _ in range(5)), "ordinary cell"
    return [
        Row("Empty cell", empty, plain, name, "s", "+0.1 s", empty - plain <= 0.1),
        Row("Run All, each cell", each, each_plain, name, "s", "+0.2 s", each - each_plain <= 0.2),
        Row("`%load_ext`", load, plain, name, "s", "0.1 s", load <= 0.1),
    ]
