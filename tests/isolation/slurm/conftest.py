import pytest

from tests.support.kernels import CPU_ONLY, Kernel


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    """The files of this folder share one kernel, so a test must undo what `reset` does not."""
    with Kernel(tmp_path_factory.mktemp("notebook"), env=CPU_ONLY) as kernel:
        yield kernel
