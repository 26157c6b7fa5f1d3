"""Training in a worker, beside the same code in an ordinary kernel."""

from __future__ import annotations

import statistics

from benchmarks.table import Row
from benchmarks.timing import notebook, seconds

BUILD = """
import time, numpy as np
from tensorflow import keras
keras.utils.set_random_seed(0)
x, y = np.random.rand(8192, 256).astype("float32"), np.random.randint(10, size=8192)
layers = [keras.layers.Dense(512, activation="relu") for _ in range(3)]
model = keras.Sequential([keras.Input((256,)), *layers, keras.layers.Dense(10, "softmax")])
model.compile("sgd", "sparse_categorical_crossentropy")
"""
# With no progress bar, whose redrawing costs an ordinary kernel more than it does a worker.
FIT = "history = model.fit(x, y, batch_size=128, epochs={}, verbose=2)"
TIMED = f"began = time.perf_counter()\n{FIT}\ntook = time.perf_counter() - began"


def _steady_training() -> tuple[float, float, float]:
    """Short fits take turns, so that a drift in the machine's speed falls on both."""
    with notebook(load=False) as plain, notebook() as ours:
        ours.ok("%tfalloc frac=0.4\n%tfalloc monitor")
        ours.isolated(BUILD + FIT.format(1), "keep")
        plain.ok(BUILD + FIT.format(1))
        plain.ok(TIMED.format(3))
        epoch = plain.eval("took") / 3
        cell, theirs, mine = TIMED.format(max(1, round(2 / epoch))), [], []
        for _ in range(15):
            plain.ok(cell)
            theirs.append(plain.eval("took"))
            ours.isolated(cell, "keep")
            mine.append(ours.eval("took"))
    return statistics.median(mine), statistics.median(theirs), epoch


def _run_all(first_cell: str, epochs: int) -> float:
    """From a new kernel, so that ours pays for its template and theirs for its import."""
    cells = [first_cell, BUILD, FIT.format(epochs), "model.evaluate(x, y)", "history.history"]
    with notebook(load=False) as kernel:
        return seconds(lambda: [kernel.ok(cell, timeout=600) for cell in cells])


def measure() -> list[Row]:
    ours, theirs, epoch = _steady_training()
    epochs, routed = round(60 / epoch), "%load_ext tfalloc_magic\n%tfalloc isolate=all"
    a1, b1, b2, a2 = (_run_all(first, epochs) for first in (routed, "pass", "pass", routed))
    isolated, ordinary = (a1 + a2) / 2, (b1 + b2) / 2
    return [
        Row(
            "`fit` in a worker, monitor on",
            ours,
            theirs,
            "ordinary kernel",
            goal="within 2%",
            met=ours <= 1.02 * theirs,
        ),
        Row(
            "Run All under `isolate=all`",
            isolated,
            ordinary,
            "ordinary kernel",
            goal="within 5%",
            met=isolated <= 1.05 * ordinary,
        ),
    ]
