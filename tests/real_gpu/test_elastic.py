"""Trimming, resizing and running out of memory on a real GPU, as nvidia-smi shows them.

Each test counts only its own processes, so they can run side by side if the GPU has room.
"""

from ast import literal_eval

import pytest

from tests.real_gpu.test_frameworks import REPEATABLE, held, take
from tests.shares.memory.test_elastic import mebibytes
from tests.support.kernels import isolated, wait_until

pytestmark = pytest.mark.gpu

PRELUDE = """
import hashlib, numpy as np, tensorflow as tf
from tensorflow import keras
keras.utils.set_random_seed(0)
def state():
    variables = [*model.variables, *model.optimizer.variables]
    return hashlib.md5(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()
def fit(batch):
    history = model.fit(x[:batch], y[:batch], batch_size=batch, epochs=2, shuffle=False, verbose=0)
    return history.history["loss"]
"""
RESNET = """
x, y = np.random.rand(64, 224, 224, 3).astype("float32"), np.arange(64)
model = keras.applications.ResNet50(weights=None)
model.compile(keras.optimizers.SGD(1e-3, 0.9), "sparse_categorical_crossentropy", jit_compile={})
model.optimizer.build(model.trainable_variables)
"""
# It compiles in little memory, and so runs out only once the step has taken over its variables.
DEEP = """
x, y = np.random.rand(4096, 64, 8).astype("float32"), np.random.rand(4096, 64, 1)
layers = [keras.layers.Dense({width}, "tanh") for _ in range(8)]
model = keras.Sequential([keras.Input((64, 8)), *layers, keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(1e-4, 0.9), "mse", jit_compile=True)
first = fit(8); before = state()
"""


def total(kernel):
    return sum(held(kernel).values())


DETERMINISTIC = "tf.config.experimental.enable_op_determinism()\n"
GROWING = REPEATABLE | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def test_a_share_that_was_raised_changes_no_bit_of_a_fit(new_kernel):
    kernel, ordinary = new_kernel(env=REPEATABLE), new_kernel(env=GROWING, load=False)
    source, cell = PRELUDE + DETERMINISTIC + RESNET.format(False), "fit(16), state()"
    running = ordinary.start(source + cell)
    for step in ("%tfalloc gpu=0 mem=2GB", source, "%tfalloc mem=16GB"):
        kernel.ok(step)
    assert kernel.ok(cell).value == ordinary.finish(running).value


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_fit_that_ran_out_gives_the_ordinary_loss_after_the_hints_line(new_kernel, is_compiled):
    kernel, ordinary = new_kernel(env=REPEATABLE), new_kernel(env=GROWING, load=False)
    # Without XLA, cuDNN's algorithms are picked by timing, so that two ordinary runs would differ.
    source = PRELUDE + ("" if is_compiled else DETERMINISTIC) + RESNET.format(is_compiled)
    running = ordinary.start(source + "fit(64)")
    kernel.ok("%tfalloc gpu=0 mem=2GB")
    kernel.ok(source + "before = state()")
    said = kernel.fails("fit(64)").stderr
    assert "model (" in said and "traceback" not in said and len(said.splitlines()) < 30, said
    assert kernel.eval("state() == before")
    kernel.ok(said.splitlines()[-1])
    ours, theirs = kernel.eval("fit(64)"), literal_eval(ordinary.finish(running).value)
    print(said, ours, theirs)
    assert ours == pytest.approx(theirs, rel=1e-4)
    share = int(said.rpartition("mem=")[2].partition("GB")[0]) << 10
    rest = share - (2048 if is_compiled else 3072)  # Uncompiled steps leave tensors scattered.
    kernel.ok(f"import torch; big = torch.ones({rest} << 18, device='cuda')")
    assert rest < total(kernel) <= share


@pytest.mark.parametrize("width", [512, 2048], ids=["second reference", "copy on the host"])
@pytest.mark.parametrize("words", ["", "isolate=all", "growth=off"])
def test_a_model_is_whole_after_a_compiled_step_has_run_out(new_kernel, width, words):
    kernel = new_kernel(env=REPEATABLE)
    kernel.ok(f"%tfalloc gpu=0 mem=2304MB threads=2 {words}")
    kernel.ok(PRELUDE + DEEP.format(width=width))
    print(kernel.fails("fit(4096)").text[-1500:])
    kernel.ok("filler = [tf.fill([1 << 20], np.nan) for _ in range(100)]; del filler")
    assert kernel.eval("state() == before")
    assert kernel.eval("0 < fit(8)[-1] < first[0]")


def test_an_isolated_cell_returns_its_model_whole(new_kernel):
    kernel = new_kernel(env=REPEATABLE)
    kernel.ok("%tfalloc gpu=0 mem=2304MB threads=2")
    kernel.fails(isolated(PRELUDE + DEEP.format(width=512) + "fit(4096)"))
    assert kernel.isolated("state() == before").value == "True"


def test_a_model_that_could_not_be_saved_is_named(new_kernel):
    kernel = new_kernel(env=REPEATABLE)
    kernel.ok("%tfalloc gpu=0 mem=2304MB threads=2")
    kernel.ok(PRELUDE + DEEP.format(width=2048))
    kernel.ok("from tfalloc_magic.shares.memory.tensorflow import steps")
    kernel.ok("steps.host_memory_free = lambda: 0")
    assert "destroyed the weights of layers, model" in kernel.fails("fit(4096)").error


@pytest.mark.parametrize("framework", ["tensorflow", "torch", "cupy"])
def test_a_share_goes_up_and_down(new_kernel, framework):
    kernel = new_kernel()
    kernel.ok("%tfalloc gpu=0 threads=2")
    for gib in (2, 5, 3):
        assert f": {gib} GiB of" in kernel.ok(f"%tfalloc mem={gib}GB").stdout
        kernel.fails(take(framework))
        assert (gib << 10) - 500 < total(kernel) <= gib << 10
        assert "kept (" in kernel.fails("%tfalloc mem=1GB").error
        kernel.ok("del kept[4:]")


@pytest.mark.parametrize("framework", ["tensorflow", "torch", "cupy", "jax"])
def test_an_idle_notebook_gives_back_its_cache_and_names_the_rest(new_kernel, framework):
    kernel = new_kernel()
    kernel.ok("%tfalloc gpu=0 threads=2 suspend=1h")
    kernel.ok(take(framework, 32))
    kernel.ok("del kept[4:]; twin = kept")
    wait_until(lambda: total(kernel) < 256 + 1024, timeout=15)
    table = kernel.ok("%tfalloc vars").stdout
    print(table)
    rows = mebibytes(table)
    assert rows["kept  (also held by twin)"] == 256
    assert 2 * rows["in all"] == sum(rows.values()) and abs(rows["in all"] - total(kernel)) <= 2
