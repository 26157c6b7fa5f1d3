"""Fixtures for every test, and the order in which pytest's workers take the tests."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.kernels import CPU_ONLY, WITHOUT_TENSORFLOW, Kernel
from tests.support.needs import need, real_gpu
from tests.support.simulator import Machine

GROUPS = [
    "tests/isolation/slurm/",
    "tests/test_installs.py",
    "tests/isolation/workers/",
    "tests/isolation/cells/",
    "tests/isolation/frameworks/others/",
    "tests/isolation/frameworks/",
    "tests/notebook/",
    "tests/shares/",
    "tests/isolation/values/",
    "tests/isolation/state/",
    "tests/isolation/transfer/",
    "tests/labextension/",
    "tests/test_notebooks.py",
]
"""Each of these runs in one pytest worker, so that its tests share an import of TensorFlow.

The longest come first. Every other file is a group of its own, and these fill the gaps at the end.
"""


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, which every child would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in its own hook.
def pytest_collection_modifyitems(items):
    def group_of(item):
        path = item.nodeid.partition("::")[0]
        return next((group for group in GROUPS if path.startswith(group)), path)

    ranks = {group: rank for rank, group in enumerate(GROUPS)}
    items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(Path(group_of(item)).stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not real_gpu():
        pytest.skip("needs a real NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the user's caches and defaults out of the tests, and the tests out of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TFALLOC_DEFAULTS", raising=False)
        yield


@pytest.fixture(scope="session")
def new_machine(tmp_path_factory):
    """`new_machine("6144,24576", GPUSIM_KERNELS="noop")` makes a machine with those GPUs."""
    need(sys.platform == "linux" and shutil.which("gcc"), "the simulated driver needs gcc on Linux")
    libraries = tmp_path_factory.mktemp("gpusim")
    subprocess.run(
        ["sh", Path(__file__).parent / "gpusim" / "build", libraries],
        env={**os.environ, "PYTHON": sys.executable},
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return lambda *gpus, **variables: Machine(
        libraries, tmp_path_factory.mktemp("ledger"), *gpus, **variables
    )


@pytest.fixture
def new_kernel(tmp_path):
    """`new_kernel(env=machine.env)` starts a kernel in `tmp_path` with the extension loaded."""
    with ExitStack() as stack:
        yield lambda cwd=tmp_path, **options: stack.enter_context(Kernel(cwd, **options))


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    """The process behind `kernel`. A folder's conftest.py may give it a wider scope."""
    with Kernel(tmp_path_factory.mktemp("notebook"), env=CPU_ONLY) as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    """A CPU kernel with no variables. Tests share it, so that TensorFlow is imported only once."""
    yield shared_kernel
    shared_kernel.reset()


@pytest.fixture(scope="module")
def shared_bare_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook"), env=CPU_ONLY | WITHOUT_TENSORFLOW) as kernel:
        yield kernel


@pytest.fixture
def bare_kernel(shared_bare_kernel):
    """A kernel like `kernel` that has no TensorFlow, so that a new template costs little."""
    yield shared_bare_kernel
    shared_bare_kernel.reset()
