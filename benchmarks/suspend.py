"""Eight PyTorch notebooks take turns on one GPU, and a TensorFlow notebook suspends.

All train ResNet50 at batch 256. It needs a real GPU of 80 GB, and gives no rows without one.
"""

from __future__ import annotations

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise

import psutil

from benchmarks.cells import ON_GPU
from benchmarks.table import Row
from benchmarks.timing import notebook, seconds
from tests.support.kernels import Kernel
from tfalloc_magic.system.units import GIB

NOTEBOOKS = 8
TORCH_SHARE = "%tfalloc gpu=0 frac=0.51 suspend=2m wait=10m\n"
TORCH_BUILD = """
import time, torch
from torch import nn
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True

def conv(a, b, size=1, stride=1):
    return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))

class Bottleneck(nn.Module):
    def __init__(self, a, b, stride):
        super().__init__()
        self.body = nn.Sequential(
            conv(a, b), nn.ReLU(True), conv(b, b, 3, stride), nn.ReLU(True), conv(b, 4 * b)
        )
        self.skip = nn.Identity() if a == 4 * b else conv(a, 4 * b, 1, stride)

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu_()

layers, channels = [conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
    for block in range(blocks):
        layers.append(Bottleneck(channels, width, 1 if block or width == 64 else 2))
        channels = 4 * width
body, head = nn.Sequential(*layers), nn.Linear(2048, 1000)
model = nn.ModuleList([body, head])
optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
losses = []

def step():
    x, y = torch.rand(256, 3, 224, 224, device="cuda"), torch.arange(256, device="cuda")
    loss = nn.functional.cross_entropy(head(body(x).mean((2, 3))), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    return loss.item()
"""
TORCH_START = "model.cuda(); losses.append(step())"
TORCH_TURN = """
torch.cuda.synchronize()
began = time.time(); losses += [step(), step()]; ended = time.time()
"""
TORCH_CACHE = "torch.cuda.memory_reserved()"

TENSORFLOW_SHARE = "%tfalloc gpu=0 frac=0.42 suspend=1h wait=10m\n"
TENSORFLOW_BUILD = """
import numpy as np
from tensorflow import keras
x, y = np.random.rand(256, 224, 224, 3).astype("float32"), np.arange(256)
model = keras.applications.ResNet50(weights=None)
model.compile("sgd", "sparse_categorical_crossentropy")
def fit(batch): model.fit(x[:batch], y[:batch], batch_size=batch, verbose=0)
"""


def _run(kernel: Kernel, *cells: str) -> None:
    for cell in cells:
        kernel.ok(cell, timeout=600)


def _family(kernel: Kernel) -> list[psutil.Process]:
    root = psutil.Process(kernel.pid)
    return [root, *root.children(recursive=True)]


def _host_memory(*kernels: Kernel) -> float:
    """Returns the GiB that these kernels and their helpers hold. A shared page counts once."""
    return sum(p.memory_full_info().pss for kernel in kernels for p in _family(kernel)) / GIB


def _idle_cpu(kernels: list[Kernel], span: float = 5) -> list[float]:
    """Returns the percent of a core that each kernel uses, with its helpers."""
    families = list(map(_family, kernels))

    def used() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in family) for family in families]

    before = used()
    time.sleep(span)
    return [100 * (end - start) / span for start, end in zip(before, used(), strict=True)]


def _tensorflow_rows(kernel: Kernel) -> list[Row]:
    """Suspends straight after a large `fit`, with the cache still full."""
    runs = []
    for _ in range(3):
        _run(kernel, "fit(256)")
        warm, running = seconds(lambda: _run(kernel, "fit(32)")), _host_memory(kernel)
        suspending = seconds(lambda: _run(kernel, "%tfalloc suspend"))
        suspended = _host_memory(kernel)
        runs.append(
            (warm, running, suspending, suspended, seconds(lambda: _run(kernel, "fit(32)")))
        )
    warm, running, suspending, suspended, fit = map(statistics.median, zip(*runs, strict=True))
    _run(kernel, "%tfalloc suspend")
    return [
        Row("TensorFlow, suspending after batch 256", suspending, warm, "a small `fit`"),
        Row("Its host memory while suspended", suspended, running, "while running", "GiB"),
        Row("Its small `fit`, with resuming", fit, warm, "without", "s", "3 s", fit < 3),
    ]


def measure() -> list[Row]:
    if not ON_GPU:
        return []
    with ExitStack() as stack, ThreadPoolExecutor(NOTEBOOKS + 1) as pool:
        plain, tensorflow, *kernels = pool.map(
            lambda load: stack.enter_context(notebook(load)), [False] + [True] * (NOTEBOOKS + 1)
        )
        # Compiling takes long, so it goes on beside the first round, which is not timed.
        build = TENSORFLOW_SHARE, TENSORFLOW_BUILD, "fit(256)", "fit(32)", "%tfalloc suspend"
        compiled = pool.submit(_run, tensorflow, *build)
        building = [pool.submit(_run, kernel, TORCH_BUILD) for kernel in kernels]
        _run(plain, TORCH_BUILD, TORCH_START, TORCH_TURN)
        expected, cache = plain.eval("losses"), plain.eval(TORCH_CACHE) / GIB
        cell = plain.eval("ended - began")
        _run(plain, "torch.cuda.empty_cache()")
        for future in building:
            future.result()
        list(pool.map(lambda kernel: _run(kernel, TORCH_SHARE + TORCH_START), kernels))
        compiled.result()

        list(pool.map(lambda kernel: _run(kernel, TORCH_TURN), kernels))
        turns = sorted(kernel.eval("(began, ended)") for kernel in kernels)
        gaps = [began - ended for (_, ended), (began, _) in pairwise(turns)]
        same = sum(kernel.eval("losses") == expected for kernel in kernels)
        for kernel in kernels:
            _run(kernel, "%tfalloc suspend")
        host, untrimmed = _host_memory(*kernels), NOTEBOOKS * (_host_memory(plain) + cache)
        tensorflow_rows = _tensorflow_rows(tensorflow)
        idle, *others = _idle_cpu([plain, tensorflow, *kernels])
    gap, worst, cpu = statistics.median(gaps), max(gaps), statistics.mean(others)
    ordinary, took_turns = "an ordinary kernel", min(gaps) > 0
    return [
        Row(
            f"Notebooks with {ordinary}'s losses",
            same,
            NOTEBOOKS,
            "of",
            "",
            "all",
            same == NOTEBOOKS,
        ),
        Row(
            "Hand-over between two of them", gap, cell, "a cell", "s", "3 s", took_turns and gap < 3
        ),
        Row("The slowest hand-over", worst, cell, "a cell", "s", "3 s", worst < 3),
        Row(
            "Their host memory, all suspended",
            host,
            untrimmed,
            "untrimmed",
            "GiB",
            "40 GiB",
            host < 40,
        ),
        Row("CPU while suspended", cpu, idle, ordinary, "%", "under 1%", cpu < 1),
        *tensorflow_rows,
    ]
