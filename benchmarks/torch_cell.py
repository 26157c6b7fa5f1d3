"""A cell with one PyTorch op, against a bare fork of a process that has imported PyTorch."""

from __future__ import annotations

import importlib.util

from benchmarks.cells import ON_GPU, bare_fork
from benchmarks.table import Row
from benchmarks.timing import median, notebook

DEVICE = "cuda" if ON_GPU else "cpu"
ONE_OP = f"import torch\nprint(float(torch.ones(8, 8, device='{DEVICE}').sum()))"


def measure() -> list[Row]:
    if importlib.util.find_spec("torch") is None:
        return []
    with notebook() as kernel:
        kernel.ok("%tfalloc mem=4GB cap=all")
        kernel.isolated(ONE_OP)
        ours = median(lambda: kernel.isolated(ONE_OP), 7, pause=1)
    floor = bare_fork("torch", ONE_OP)
    what = f"One-op PyTorch cell on the {'GPU' if ON_GPU else 'CPU'}, warm, under `cap=all`"
    goal = ("at most 1.2x", ours <= 1.2 * floor) if ON_GPU else ()
    return [Row(what, ours, floor, "bare fork", "s", *goal)]
