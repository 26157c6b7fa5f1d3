"""Two containers on a real GPU, which must be otherwise idle. It needs root and driver 570."""

import pytest

from tests.support.containers import UNSHARE, python_under
from tests.support.kernels import WITHOUT_TENSORFLOW
from tests.support.turns import take_turns

pytestmark = pytest.mark.gpu


def test_two_containers_take_turns(new_kernel, tmp_path):
    # The shell is pid 1, since a signal with no handler does nothing to that process.
    python = python_under(tmp_path / "python", *UNSHARE, "sh", "-c", '"$@"; exit', "sh")
    ann, bob = (
        new_kernel(python=python, env={**WITHOUT_TENSORFLOW, "JUPYTERHUB_USER": user})
        for user in ("ann", "bob")
    )
    assert ann.eval("__import__('os').getpid()") == bob.eval("__import__('os').getpid()")
    take_turns(ann, bob, mib=1024)
