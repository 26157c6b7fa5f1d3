"""Faults that people have met with other tools, through a real kernel and `%%tf_isolated`."""

import psutil
import pytest

from tests.support.needs import need

LAYER = """
import numpy as np
from tensorflow import keras
class Twice(keras.layers.Layer):
    def build(self, shape): self.w = self.add_weight(name='w', shape=shape[-1:])
    def call(self, t): return 2 * t * self.w
def build(): return keras.Sequential([keras.Input((2,)), Twice()])
def predict(model): print(model.predict(np.ones((1, 2)), verbose=0))
"""


@pytest.fixture
def kernel(kernel):
    kernel.ok("%tfalloc gpu=none")  # Or the first cell would say why it runs on the CPU.
    return kernel


def test_a_returning_instance_leaves_its_class_on_the_live_namespace(kernel):
    kernel.ok("scale = 1\nclass C:\n    def f(self): return scale")
    kernel.isolated("o = C()")
    kernel.ok("scale = 3")
    assert kernel.eval("(C().f(), o.f(), isinstance(o, C))") == (3, 3, True)


def test_a_function_sees_what_the_cell_has_just_bound(kernel):
    kernel.ok("lr = 1\ndef rate(): return lr")
    assert kernel.isolated("lr = 5; print(rate())").stdout == "5\n"


def test_magics_and_the_shell_see_variables_and_history(kernel):
    kernel.ok("x, y, unused = 1, 'two', 3")
    kernel.ok("40 + 2")
    result = kernel.isolated("print(_)\n%time z = x + 1\n!echo {x} $y\n%who")
    assert result.stdout.startswith("42\n")
    assert "1 two" in result.stdout
    assert "unused" in result.stdout
    assert kernel.eval("z") == 2


def test_a_figure_from_another_process_is_drawn(new_kernel):
    kernel = new_kernel()
    kernel.isolated("import matplotlib.pyplot as plt; fig, ax = plt.subplots()")
    for result in (kernel.isolated("fig"), kernel.ok("fig")):
        assert "image/png" in result.of("execute_result")[0]["data"]


def test_a_figure_comes_back_without_being_drawn_again(kernel):
    source = "import matplotlib.pyplot as plt; fig, ax = plt.subplots(); ax.plot([2, 1])"
    result = kernel.isolated(source)
    later = kernel.ok("assert ax.figure is fig"), kernel.isolated("ax.set_title('mine');")
    images = [sum("image/png" in data for data in r.displays) for r in (result, *later)]
    assert (images, result.stderr) == ([1, 0, 0], "")
    assert kernel.eval("fig.axes[0].get_title()") == "mine"


def test_a_result_over_4_gib_is_intact_and_leaves_no_file(kernel):
    need(psutil.virtual_memory().available > 10 << 30, "needs 10 GiB of free memory")
    kernel.isolated("import numpy as np; a = np.zeros(2**32 + 8, 'u1'); a[-1] = 7")
    assert kernel.eval("(len(a), int(a[-1]))") == (2**32 + 8, 7)
    process = psutil.Process(kernel.pid)
    assert not any("tfalloc" in file.path for file in process.open_files())
    kernel.ok("del a")
    assert not any("memfd:tfalloc" in region.path for region in process.memory_maps())


def test_a_dataset_among_the_variables_costs_other_cells_nothing(kernel):
    kernel.isolated("import tensorflow as tf; data = tf.data.Dataset.range(3)")
    result = kernel.isolated("import sys; print('data' in sys._getframe().f_globals)")
    assert (result.stdout, result.stderr) == ("False\n", "")


def test_autograph_converts_functions_from_this_cell_and_from_earlier_ones(kernel):
    body = "(x):\n    if x > 0:\n        return x\n    return -x\n"
    kernel.ok(f"def plain{body}")
    kernel.isolated(f"import tensorflow as tf\n@tf.function\ndef earlier{body}")
    calls = "print([int(f(tf.constant(-2))) for f in (here, earlier, tf.function(plain))])"
    result = kernel.isolated(f"@tf.function\ndef here{body}{calls}")
    assert (result.stdout, result.stderr) == ("[2, 2, 2]\n", "")


def test_completion_and_help_load_nothing(kernel):
    kernel.isolated(LAYER + "model = build()")
    kernel.isolated("early = keras.callbacks.EarlyStopping(patience=3); early.seen = [1]")
    assert kernel.eval("(early.stopped_epoch, early.patience, early.seen)") == (0, 3, [1])
    assert kernel.eval("(model.built, model.trainable)") == (True, True)
    wanted = {
        "model.": {"fit", "unpark"},
        "keras.layers.De": {"Dense"},
        "x = early.pat": {"patience"},
    }
    for text, names in wanted.items():
        matches = kernel.reply_to(kernel.client.complete(text))["matches"]
        assert names <= {match.rpartition(".")[2] for match in matches}
    shown = kernel.reply_to(kernel.client.inspect("model.fit("))["data"]["text/plain"]
    assert shown.startswith("Signature: fit(x=None") and "epochs" in shown
    assert "units" in str(kernel.ok("keras.layers.Dense?").reply["payload"])
    for name in ("model", "keras", "Twice"):
        assert kernel.reply_to(kernel.client.inspect(name, detail_level=1))["found"]
    assert "<parked Sequential" in kernel.ok("%whos").stdout
    assert not kernel.eval("'tensorflow' in __import__('sys').modules")


def test_a_model_with_its_own_layer_predicts_the_same_sent_either_way(new_kernel):
    kernel = new_kernel(env={"CUDA_VISIBLE_DEVICES": ""})
    here = kernel.ok(LAYER + "model = build(); predict(model)").stdout
    there = kernel.isolated("predict(model); other = build(); predict(other)").stdout
    assert there == here + kernel.ok("predict(other.unpark())").stdout


@pytest.mark.core
def test_shared_memory_outlives_the_workers_that_use_it(bare_kernel):
    bare_kernel.ok("""
        import os
        from multiprocessing import resource_tracker, shared_memory
        ours = shared_memory.SharedMemory(create=True, size=8); name = ours.name
    """)
    bare_kernel.isolated("""
        ours.buf[0] = 7; shared_memory.SharedMemory(name).close()
        resource_tracker._resource_tracker._stop()  # As at the worker's end, but with no race.
        theirs = shared_memory.SharedMemory(create=True, size=8); theirs.buf[0] = 8
    """)
    try:
        assert bare_kernel.isolated("ours.buf[0], theirs.buf[0]").value == "(7, 8)"
        assert bare_kernel.eval("all(os.path.exists(f'/dev/shm/{b.name}') for b in (ours, theirs))")
    finally:
        bare_kernel.run("ours.unlink(); theirs.unlink()")
