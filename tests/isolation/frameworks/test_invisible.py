"""A notebook behaves the same with our patches as without them."""

import pytest

from tests.support.needs import frameworks_python

TENSORFLOW = """
import contextlib, copy, inspect, io, pickle, tempfile, warnings
import numpy as np, tensorflow as tf
from tensorflow import keras
tf.config.set_visible_devices([], "GPU")  # A simulated GPU computes nothing.
tf.get_logger().setLevel("ERROR")
keras.backend.clear_session()
keras.utils.set_random_seed(1)
folder, x = tempfile.mkdtemp(dir="."), np.arange(8, dtype="float32").reshape(4, 2) / 8

@keras.utils.register_keras_serializable("notebook")
class Scale(keras.layers.Layer):
    def call(self, inputs):
        return inputs * 2

@keras.utils.register_keras_serializable("notebook")
class Own(keras.Sequential):
    def compile(self, optimizer, step=1.0):
        super().compile(optimizer, "mse", jit_compile=False)
        self.step = step
    def train_step(self, data):
        return super().train_step((data[0] * self.step, data[1]))

def layers():
    return [keras.Input((2,)), keras.layers.Dense(1), Scale()]

def show(title, model):
    optimizer = getattr(model, "optimizer", None)
    print(title, model(x).numpy().ravel(), optimizer and int(optimizer.iterations))

model, own = keras.Sequential(layers()), Own(layers())
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", jit_compile=False)
own.compile("sgd", step=0.5)
for name, one in {"model": model, "own": own}.items():
    one.train_on_batch(x, x[:, :1])
    print(sorted(vars(one)), one.get_compile_config() is None)
    one.save(f"{folder}/{name}.keras")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        show(name, keras.models.load_model(f"{folder}/{name}.keras"))
    print([(str(w.message)[:40], w.filename) for w in warned if w.category is UserWarning])

resumed = keras.models.load_model(f"{folder}/model.keras")
resumed.fit(x, x[:, :1], verbose=0)
show("resumed", resumed)
model.save(f"{folder}/model.h5")
show("h5", keras.models.load_model(f"{folder}/model.h5", {"mse": "mse", "Scale": Scale}, False))
show("pickled", pickle.loads(pickle.dumps(model)))
show("copied", copy.deepcopy(model))
show("cloned", clone := keras.models.clone_model(model))
resumed.save_weights(f"{folder}/model.weights.h5")
clone.load_weights(f"{folder}/model.weights.h5")
show("weights", clone)
path = tf.train.Checkpoint(model=model).save(f"{folder}/checkpoint")
print([name for name, _ in tf.train.list_variables(path)])
tf.train.Checkpoint(model=clone).restore(path).expect_partial()
show("checkpoint", clone)
archive = keras.export.ExportArchive()
archive.track(model)
archive.add_endpoint("serve", model.call, [tf.TensorSpec((None, 2))])
with contextlib.redirect_stdout(io.StringIO()):  # It prints addresses.
    archive.write_out(f"{folder}/exported")
exported = tf.saved_model.load(f"{folder}/exported")
print(exported.serve(x).numpy().ravel())

# A new trace that no worker has caused is the notebook's own business.
model.layers[0].trainable, model.train_function = False, None
model.make_train_function()

class Counted:
    def __new__(cls, *args):
        print("made with", args)
        return super().__new__(cls)

class Range(tf.data.Dataset):
    element_spec = tf.TensorSpec([], tf.int64)
    def __init__(self, stop):
        super().__init__(tf.data.experimental.to_variant(tf.data.Dataset.range(stop)))
    def _inputs(self):
        return []

class CountedRange(Range, Counted):
    pass

items = lambda ds: [int(one) for one in ds]
shuffled = CountedRange(6).shuffle(6, seed=1).map(lambda one: one * 2)
print(inspect.signature(Range), inspect.signature(tf.data.Dataset))
print(items(shuffled), items(shuffled), items(copy.copy(shuffled)))
iterator = iter(shuffled)
next(iterator)
checkpoint = tf.train.Checkpoint(iterator=iterator)
path = checkpoint.save(f"{folder}/iterator")
print(items(iterator), checkpoint.restore(path) and items(iterator))
shuffled.save(f"{folder}/data")
print(items(tf.data.Dataset.load(f"{folder}/data")), items(shuffled))
print(items(tf.data.Dataset.from_generator(lambda: range(3), tf.int32)))

@tf.function
def total():
    result = tf.constant(0, tf.int64)
    for one in Range(4).shuffle(4, seed=2):
        result = result * 10 + one
    return result

print(int(total()), tf.random.uniform([], seed=1).numpy(), tf.random.uniform([]).numpy())
print(tf.experimental.dispatch_for_api is tf.compat.v1.experimental.dispatch_for_api)
print(pickle.loads(pickle.dumps(tf.compat.v1.get_seed)) is tf.compat.v1.get_seed)
"""

OTHERS = """
import copy, dataclasses, pickle
import jax, torch
torch.manual_seed(1)
x, layer = torch.ones(2), torch.nn.Linear(2, 1)
compiled = torch.compile(layer, backend="eager")
for one in compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)):
    print(type(one).__name__, list(one.state_dict()), one(x).item())

@torch.compile(backend="eager", fullgraph=True)
def nested(x):
    return torch.compile(torch.sin)(x) + 1

print(nested(x), nested.__name__, torch.compile(model=abs, disable=True) is abs)
try:
    torch.compile(layer, True)
except TypeError as error:
    print(error)

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Point:
    x: float
    name: str = dataclasses.field(metadata={"static": True})

point = jax.jit(lambda one: jax.tree.map(lambda leaf: leaf * 2, one))(Point(1.0, "a"))
print(point, copy.deepcopy(point), pickle.loads(pickle.dumps(point)), sorted(vars(Point)))
try:
    jax.tree_util.register_dataclass(Point)
except ValueError as error:
    print(error)
"""

PATCHED = """[
    (patch.target.module, patch.target.path)
    for feature in __import__("sys").modules["tfalloc_magic.system.patches"]._installed
    for patch in feature.patches
    if not patch.target.path.endswith("__new__")
]"""
DESCRIBE = """
import functools, importlib, inspect, pickle
for module, path in {}:
    found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if inspect.isfunction(inspect.unwrap(found)):  # No wrapper can pass for a compiled function.
        names = inspect.getfullargspec(found)[:3], list(inspect.signature(found).parameters)
        is_pickled = pickle.loads(pickle.dumps(found)) is found
        print(path, found.__module__, found.__qualname__, names, is_pickled)
"""


@pytest.mark.parametrize(
    "notebook",
    [pytest.param(TENSORFLOW, marks=pytest.mark.core), OTHERS],
    ids=["TensorFlow", "PyTorch and JAX"],
)
def test_a_notebook_cannot_tell_that_the_extension_is_loaded(new_kernel, new_machine, notebook):
    python = {"python": frameworks_python()} if notebook is OTHERS else {}
    env = new_machine(JAX_PLATFORMS="cpu").env
    plain, loaded = (new_kernel(env=env, load=load, **python) for load in (False, True))
    started = plain.start(notebook)
    loaded.ok("%tfalloc mem=2GB cap=all")
    in_worker = loaded.isolated(notebook)
    in_kernel = loaded.ok(notebook)
    expected = plain.finish(started)

    assert expected.reply["status"] == "ok", expected.text
    assert in_worker.stdout == expected.stdout
    assert in_kernel.stdout == expected.stdout
    assert "tfalloc:" not in in_kernel.stderr

    describe = DESCRIBE.format(loaded.eval(PATCHED))
    assert loaded.ok(describe).stdout == plain.ok(describe).stdout != ""
