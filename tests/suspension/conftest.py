"""Kernels on a simulated GPU that can be suspended."""

from contextlib import ExitStack

import pytest

from tests.gpusim.driver import CAN_SUSPEND, Driver
from tests.support.kernels import WITHOUT_TENSORFLOW
from tests.suspension.notebooks import Notebook


@pytest.fixture(scope="session")
def tried(new_machine, tmp_path_factory):
    """Has the trial made and remembered, so that no test's fault or pause falls on it."""
    machine = new_machine("8192", **CAN_SUSPEND)
    with Notebook(machine, tmp_path_factory.mktemp("trial"), WITHOUT_TENSORFLOW) as notebook:
        notebook.take(1)
        assert "has left the GPU" in notebook.ok("%tfalloc suspend").stdout


@pytest.fixture
def machine(new_machine, tried):
    return new_machine("8192", **CAN_SUSPEND)


@pytest.fixture
def driver(machine):
    return Driver(machine)


@pytest.fixture
def new_notebook(machine, tmp_path):
    """`new_notebook("suspend=now")` starts a kernel that holds 1 GiB, and has no TensorFlow."""

    def start(settings="", mib=1024, env=(), **options):
        notebook = Notebook(machine, tmp_path, {**WITHOUT_TENSORFLOW, **dict(env)}, **options)
        stack.enter_context(notebook)
        if settings:
            notebook.ok(f"%tfalloc {settings}")
        if mib:
            notebook.take(mib)
        return notebook

    with ExitStack() as stack:
        yield start
