"""Imports frameworks in a template without starting them, and readies them in each fork."""

import ctypes
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module

from tfalloc_magic.frameworks import import_variables
from tfalloc_magic.frameworks.jax import _compat as jax_compat
from tfalloc_magic.frameworks.tensorflow import cap
from tfalloc_magic.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.frameworks.tensorflow.template import import_tensorflow
from tfalloc_magic.gpus import cuda
from tfalloc_magic.imports import is_imported
from tfalloc_magic.shares.environment import MASK

MODULES = ("tensorflow", "torch", "jax", "cupy", "torch._dynamo", "keras")
"""What a template can import, in order. PyTorch's first optimizer spends seconds on `_dynamo`."""
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_SESSIONS = 100


def imported() -> set[str]:
    """Returns those of `MODULES` that this process has imported."""
    return set(filter(is_imported, MODULES))


def import_all(names: Collection[str]) -> None:
    """Imports what it can. If that fails, a cell with the same import sees the error itself."""
    # Keras asks PyTorch whether there is a GPU, which would start CUDA unless NVML answers.
    users_value = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    for module in names:
        with suppress(Exception):
            import_tensorflow() if module == "tensorflow" else import_module(module)
    del os.environ[_NVML_CHECK]
    os.environ.update({} if users_value is None else {_NVML_CHECK: users_value})
    if "torch" in sys.modules:
        _close_nvml()
    import_variables.note_preloaded()


def _close_nvml() -> None:
    """Ends PyTorch's sessions with NVML, which every worker would otherwise share."""
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1", mode=os.RTLD_NOLOAD)
        for _ in range(_MOST_SESSIONS):
            if library.nvmlShutdown():  # An error, once none is left.
                break


def is_spoilt() -> bool:
    """Returns whether an import has left this process unfit to fork workers from.

    CUDA does not survive a fork, nor do the threads of a backend of JAX. And if an import fails
    half way, its native code cannot be loaded again: a cell would abort, or get another error.
    """
    packages = {name.partition(".")[0] for name in sys.modules}
    is_half = any(name in packages and name not in sys.modules for name in MODULES)
    return is_half or bool(cuda.device_count()) or jax_compat.has_backend()


def list_devices() -> None:
    """Has a spare do the slow part of a framework's start that takes no GPU memory."""
    cap.list_devices_quietly()
    if imported():
        cuda.initialize()


def prepare_worker() -> None:
    """Renews in a fork what the imports have fixed for the template, but is each worker's own."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()  # Or every worker would draw the same numbers.
    if os.environ.get(MASK) == "" and "KERAS_TORCH_DEVICE" not in os.environ:
        for module in filter(None, map(sys.modules.get, keras_compat.TORCH_DEVICE_MODULES)):
            vars(module)["DEFAULT_DEVICE"] = "cpu"
