"""Notebooks with PyTorch or JAX, and Keras on top of it, in an environment of their own."""

import contextlib

import pytest

from tests.isolation.notebook import Server
from tests.support.needs import frameworks_python


@contextlib.contextmanager
def _server(backend, *imports):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", backend)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("JAX_NUM_CPU_DEVICES", "2")
        server = Server(*imports, python=frameworks_python())
    with contextlib.closing(server):
        yield server


@pytest.fixture(scope="session")
def plain_server():
    with _server("numpy") as server:
        yield server


@pytest.fixture(scope="session")
def torch_server():
    with _server("torch", "torch._dynamo", "keras") as server:
        yield server


@pytest.fixture(scope="session")
def jax_server():
    with _server("jax", "keras") as server:
        yield server


@pytest.fixture
def as_in_one_process(new_notebook, plain_server):
    """Runs each cell in a new worker, and checks that it prints what it does in one process."""

    def check(cells, workers, kernels=plain_server):
        ordinary, notebook = new_notebook(workers, workers), new_notebook(kernels, workers)
        for cell in cells:
            assert notebook.quiet(cell) == ordinary.run(cell), cell
        return notebook

    return check
