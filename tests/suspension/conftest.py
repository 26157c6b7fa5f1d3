"""Kernels on a simulated GPU that can be suspended."""

from contextlib import ExitStack

import pytest

from tests.gpusim.driver import CAN_SUSPEND, Driver
from tests.support.kernels import WITHOUT_TENSORFLOW
from tests.suspension.notebooks import Notebook


@pytest.fixture
def machine(new_machine):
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
