"""ResNet50 in a suspended kernel and in a new worker, beside an ordinary kernel.

It needs a real GPU, and gives no rows without one.
"""

from __future__ import annotations

import statistics

from benchmarks.cells import ON_GPU
from benchmarks.table import Row
from benchmarks.timing import notebook, seconds
from tests.support.kernels import Kernel, isolated
from tfalloc_magic.gpus.checkpoint import Checkpointer
from tfalloc_magic.suspension.threads import Threads

SHARE = "%tfalloc mem=12GB"
BUILD = """
import numpy as np
from tensorflow import keras
keras.utils.set_random_seed(0)
x, y = np.random.rand(64, 224, 224, 3).astype("float32"), np.random.randint(1000, size=64)
model = keras.applications.ResNet50(weights=None)
model.compile("sgd", "sparse_categorical_crossentropy")
"""
FIT = "history = model.fit(x, y, epochs={}, verbose=0)"
ONE_FIT = FIT.format(1)
PREDICT = "classes = model.predict(x, verbose=0)"


def _bare_resume(kernel: Kernel) -> float:
    """Times Restore and Unlock alone. Without the fault guard, TensorFlow could crash."""
    driver = Checkpointer(kernel.pid)
    kernel.ok("from tfalloc_magic.suspension import fault_guard; fault_guard.install(id)")
    driver.do("Lock")
    driver.do("Checkpoint")
    took = seconds(lambda: (driver.do("Restore"), driver.do("Unlock")))
    Threads(kernel.pid).wake(set())
    kernel.ok("fault_guard.remove()")
    return took


def _after_suspension(kernel: Kernel, cell: str) -> float:
    kernel.ok("%tfalloc suspend")
    return seconds(lambda: kernel.ok(cell))


def _take_turns(runs: int, *actions) -> list[float]:
    """Returns the median of each action's times. A drift in the machine falls on all alike."""
    times = [[action() for action in actions] for _ in range(runs)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def measure() -> list[Row]:
    if not ON_GPU:
        return []
    with notebook() as ours, notebook() as plain, notebook() as workers:
        ours.ok(f"{SHARE} suspend=1h")
        plain.ok(SHARE)
        workers.ok(SHARE)
        for first in (BUILD + ONE_FIT, PREDICT):
            started = [(ours, first), (plain, first), (workers, isolated(first))]
            for kernel, cell in [(kernel, kernel.start(code)) for kernel, code in started]:
                assert kernel.finish(cell, timeout=600).reply["status"] == "ok", cell.text
        worker_fit = seconds(lambda: workers.isolated(ONE_FIT, timeout=600))
        worker_predict = seconds(lambda: workers.isolated(PREDICT, timeout=600))
        predict = _after_suspension(ours, PREDICT)
        plain_predict = seconds(lambda: plain.ok(PREDICT))
        fit, plain_fit, resume, bare = _take_turns(
            3,
            lambda: _after_suspension(ours, ONE_FIT),
            lambda: seconds(lambda: plain.ok(ONE_FIT)),
            lambda: _after_suspension(ours, "%tfalloc resume"),
            lambda: _bare_resume(ours),
        )
        training, plain_training = _take_turns(
            9,
            lambda: seconds(lambda: ours.ok(FIT.format(10))),
            lambda: seconds(lambda: plain.ok(FIT.format(10))),
        )
        suspend = seconds(lambda: ours.ok("%tfalloc suspend"))
    kept = "an ordinary kernel"
    return [
        Row("Second `fit`, with resuming", fit, plain_fit, kept, "s", "3 s", fit < 3),
        Row("Second `fit`, new worker", worker_fit, plain_fit, kept, "s", "12 s", worker_fit <= 12),
        Row("Second `predict`, with resuming", predict, plain_predict, kept),
        Row(
            "Second `predict`, new worker",
            worker_predict,
            plain_predict,
            kept,
            goal="4 s",
            met=worker_predict <= 4,
        ),
        Row("Resuming", resume, bare, "the driver's calls", "s", "1.15x", resume <= 1.15 * bare),
        Row("Suspending", suspend, resume, "resuming"),
        Row(
            "`fit` with `suspend` set",
            training,
            plain_training,
            "without",
            goal="within 2%",
            met=training <= 1.02 * plain_training,
        ),
    ]
