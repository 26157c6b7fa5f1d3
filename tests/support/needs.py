"""What a test may find missing on a user's machine."""

import functools
import os
import shutil
import subprocess

import pytest


def need(condition, reason):
    """Skips the test on a user's machine, and fails it in CI, which installs everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@functools.cache
def real_gpu():
    return bool(shutil.which("nvidia-smi")) and "GPU" in subprocess.getoutput("nvidia-smi -L")


def other_python():
    """Returns the interpreter of a second environment. CI's has Python 3.10 and TensorFlow 2.15."""
    python = os.environ.get("TFALLOC_TEST_OTHER_PYTHON")
    need(python, "set TFALLOC_TEST_OTHER_PYTHON to a Python with another TensorFlow")
    return python


def frameworks_python():
    """Returns an interpreter that has PyTorch, JAX and Keras. CI's has no TensorFlow."""
    python = os.environ.get("TFALLOC_TEST_FRAMEWORKS_PYTHON")
    need(python, "needs PyTorch, JAX and Keras: make .venv-frameworks/.has-frameworks")
    return python
