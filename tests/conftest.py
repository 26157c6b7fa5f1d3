import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.kernels import Kernel
from tests.support.needs import need, real_gpu
from tests.support.simulator import Machine


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, which every child would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("install"))  # The longest go first.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not real_gpu():
        pytest.skip("needs a real NVIDIA card")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the user's caches and defaults out of the tests, and the tests out of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TFALLOC_DEFAULTS", raising=False)
        yield


@pytest.fixture(scope="session")
def new_machine(tmp_path_factory):
    """`new_machine("6144,24576", GPUSIM_KERNELS="noop")` makes a machine with those cards."""
    need(sys.platform == "linux" and shutil.which("gcc"), "the simulated driver needs gcc on Linux")
    libraries = tmp_path_factory.mktemp("gpusim")
    subprocess.run(
        ["sh", Path(__file__).parent / "gpusim" / "build", libraries],
        env={**os.environ, "PYTHON": sys.executable},
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return lambda *cards, **variables: Machine(
        libraries, tmp_path_factory.mktemp("ledger"), *cards, **variables
    )


@pytest.fixture
def new_kernel(tmp_path):
    """`new_kernel(env=machine.env)` starts a kernel in `tmp_path` with the extension loaded."""
    started = []

    def start(**options):
        started.append(Kernel(options.pop("cwd", tmp_path), **options))
        return started[-1]

    yield start
    for kernel in started:
        kernel.close()


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"), env={"CUDA_VISIBLE_DEVICES": ""})
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(module_kernel):
    """A CPU kernel with no variables. A test file shares one, to import TensorFlow only once."""
    yield module_kernel
    module_kernel.ok("%tfalloc reset")
    module_kernel.ok("%reset -f")
