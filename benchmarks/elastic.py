"""What an idle notebook holds, and what elastic memory costs, beside an ordinary kernel.

It needs a real GPU with 40 GiB free, and gives no rows without one.
"""

from __future__ import annotations

import importlib.util
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.table import Row
from benchmarks.timing import seconds
from tests.support.kernels import ROOT, Kernel
from tests.support.needs import real_gpu

TENSORFLOW = """
import time, numpy as np, tensorflow as tf
from tensorflow import keras
def batches(shape, classes):
    batch = tf.random.uniform(shape), tf.range(shape[0]) % classes
    return tf.data.Dataset.from_tensors(batch).repeat()
live = lambda: tf.config.experimental.get_memory_info("GPU:0")["current"] >> 20
resnet, images = keras.applications.ResNet50(weights=None), batches((64, 224, 224, 3), 1000)
layers = [keras.layers.Dense(16, "relu") for _ in range(30)]
tiny, rows = keras.Sequential([keras.Input((16,)), *layers]), batches((32, 16), 16)
resnet.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
tiny.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
def fit(model, data, steps):
    began = time.perf_counter()
    model.fit(data, steps_per_epoch=steps, verbose=0)
    return time.perf_counter() - began
def first_steps(model, data):
    return fit(model, data, 2)
def timed(model, data, steps):  # The other kernel's turn is long enough for a trim.
    return first_steps(model, data) and fit(model, data, steps)
first_steps(tiny, rows), first_steps(resnet, images)
"""
TAPE = """
for x, y in images.take(3):
    with tf.GradientTape() as tape:
        loss = keras.losses.sparse_categorical_crossentropy(y[:32], resnet(x[:32], training=True))
    gradients = tape.gradient(loss, resnet.trainable_variables)
    resnet.optimizer.apply(gradients, resnet.trainable_variables)
"""
TORCH = """
import torch, torchvision
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.Adam(model.parameters())
x, y = torch.rand(64, 3, 224, 224, device="cuda"), torch.arange(64, device="cuda")
for _ in range(3):
    loss = torch.nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
live = lambda: torch.cuda.memory_allocated() >> 20
"""
QUERY = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]


def _pair(stack: ExitStack, source: str) -> list[Kernel]:
    """Returns a kernel with a share and an ordinary one, which have both run the source."""
    # Without growth, the ordinary one would take the whole GPU.
    ours = stack.enter_context(Kernel(ROOT))
    plain = stack.enter_context(Kernel(ROOT, {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, load=False))
    ours.ok("%tfalloc gpu=0 mem=16GB")
    return _run_in_both([ours, plain], source)


def _run_in_both(kernels: list[Kernel], source: str) -> list[Kernel]:
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.ok(source, timeout=600), kernels))
    return kernels


def _idle(what: str, kernels: list[Kernel]) -> Row:
    time.sleep(3)
    held = dict(row.split(", ") for row in subprocess.check_output(QUERY, text=True).splitlines())
    ours, theirs = (int(held[str(kernel.pid)]) - kernel.eval("live()") for kernel in kernels)
    what = f"Idle after {what}: held beyond what is live"
    return Row(what, ours, theirs, "ordinary kernel", "MiB", "at most 1 GiB", ours <= 1024)


def _speed(what: str, kernels: list[Kernel], call: str, goal: float | None = None) -> Row:
    """Short fits take turns, so that a drift in the machine's speed falls on both."""
    rounds = [[kernel.eval(call) for kernel in kernels] for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    words, met = (f"within {goal:.0%}", ours <= (1 + goal) * theirs) if goal else ("", None)
    return Row(f"Training {what}", ours, theirs, "ordinary kernel", goal=words, met=met)


def measure() -> Iterator[Row]:
    if not real_gpu():
        return
    with ExitStack() as stack:
        ours, plain = kernels = _pair(stack, TENSORFLOW)
        yield _speed("ResNet50, 40 steps", kernels, "timed(resnet, images, 40)", 0.03)
        yield _speed("30 tiny layers, 100 steps", kernels, "timed(tiny, rows, 100)")
        yield _idle("a compiled `fit`", kernels)
        first = [kernel.eval("first_steps(resnet, images)") for kernel in kernels]
        yield Row("Two steps of ResNet50 after a trim", *first, "ordinary kernel")
        yield _idle("a GradientTape loop", _run_in_both(kernels, TAPE))
        lines = [f"%tfalloc mem={size}GB" for size in (8, 16, 4, 12, 6)]
        resize = statistics.median(seconds(lambda at=line: ours.ok(at)) for line in lines)
        empty = seconds(lambda: plain.ok("pass"))
        yield Row("A resize", resize, empty, "an empty cell", "s", "under 0.1 s", resize < 0.1)
    if importlib.util.find_spec("torchvision"):
        with ExitStack() as stack:
            yield _idle("training in PyTorch", _pair(stack, TORCH))
