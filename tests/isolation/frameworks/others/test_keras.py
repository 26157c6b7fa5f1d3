"""Keras on JAX and on PyTorch."""

import pytest

from tests.isolation.frameworks.others.cells import KERAS


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_model_trains_on_bit_for_bit(as_in_one_process, request, backend):
    notebook = as_in_one_process(KERAS[:3], request.getfixturevalue(f"{backend}_server"))
    assert notebook.eval("repr(model)").startswith("<parked Functional 'functional' with 82 param")
    assert len(notebook.eval("history.history['loss']")) == 2
    assert not notebook.eval("{'keras', 'torch', 'jax'} & set(__import__('sys').modules) or 0")
