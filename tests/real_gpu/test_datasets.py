"""Datasets and traced functions go from worker to worker on a real GPU."""

import pytest

pytestmark = pytest.mark.gpu

MAKE = """\
import tensorflow as tf
tf.random.set_seed(1)
w = tf.Variable(1.0)
ds = tf.data.Dataset.from_tensor_slices(tf.range(8.0)).shuffle(8).map(lambda x: x * w).batch(2)
cached, it = ds.cache(), iter(tf.data.Dataset.range(9).shuffle(3))
@tf.function(jit_compile=True)
def step(x):
    print("tracing")
    return w.assign_add(x[0] / 8)
"""
USE = "print([float(step(x)) for x in list(ds) + list(cached)], int(next(it)), w.device)\n"


def test_datasets_and_traces_go_on_from_worker_to_worker_on_a_gpu(new_kernel):
    kernel = new_kernel()
    together = kernel.isolated(MAKE + USE * 3, "mem=4GB out=none").stdout
    cells = [kernel.isolated(cell, "mem=4GB") for cell in (MAKE + USE, USE, USE)]
    assert "GPU:0" in together
    assert "".join(cell.stdout for cell in cells) == together
    assert "tfalloc" not in "".join(cell.stderr for cell in cells)
