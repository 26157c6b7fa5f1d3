import contextlib

import pytest

from tests.isolation.notebook import Notebook, Server


@pytest.fixture(scope="session")
def bare_server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(scope="session")
def unwatched_server():
    with contextlib.closing(Server(is_watched=False)) as server:
        yield server


@pytest.fixture(scope="session")
def tensorflow_server():
    with contextlib.closing(Server("tensorflow", "keras", "tensorflow.keras")) as server:
        yield server


@pytest.fixture
def new_notebook(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda kernels, workers: stack.enter_context(
            contextlib.closing(Notebook(kernels, workers, tmp_path))
        )


@pytest.fixture
def nb(new_notebook, bare_server):
    """A notebook whose workers have not imported TensorFlow."""
    return new_notebook(bare_server, bare_server)


@pytest.fixture
def tf_nb(new_notebook, bare_server, tensorflow_server):
    """A notebook with `tf`, `keras` and `np`, whose kernel must never load TensorFlow."""
    notebook = new_notebook(bare_server, tensorflow_server)
    notebook.quiet("import numpy as np, tensorflow as tf; from tensorflow import keras")
    yield notebook
    assert not notebook.eval("{'tensorflow', 'keras'} & set(__import__('sys').modules) or 0")
