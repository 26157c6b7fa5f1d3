"""Imports frameworks in a template without starting them, and readies them in each fork.

A framework reads some environment variables only once, as it is imported. So this module also says
which variables call for a new template, and which a cell has set too late.
"""

import ctypes
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module

from tfalloc_magic.gpus import cuda
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.shares.environment import MASK, our_variables
from tfalloc_magic.shares.memory import jax, tensorflow
from tfalloc_magic.system.imports import is_imported

MODULES = ("tensorflow", "torch", "jax", "cupy", "torch._dynamo", "keras")
"""What a template can import, in order. PyTorch's first optimizer spends seconds on `_dynamo`."""
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_SESSIONS = 100


def imported() -> set[str]:
    """Returns those of `MODULES` that this process has imported."""
    return set(filter(is_imported, MODULES))


def import_all(names: Collection[str]) -> None:
    """Imports the modules. If one fails, a cell with the same import sees the error itself."""
    # Keras asks PyTorch whether there is a GPU, which would start CUDA unless NVML answers.
    users_value = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    for module in names:
        with suppress(Exception):
            _import_tensorflow() if module == "tensorflow" else import_module(module)
    del os.environ[_NVML_CHECK]
    os.environ.update({} if users_value is None else {_NVML_CHECK: users_value})
    if "torch" in sys.modules:
        _close_nvml()
    if "jax" in sys.modules:
        _read_by_jax.update(os.environ)


def _import_tensorflow() -> None:
    """Imports TensorFlow, with the parts that it loads only on their first use."""
    import_module("tensorflow").keras.layers  # noqa: B018  This first use imports Keras.
    import_module("tensorflow.keras")
    import_module("tensorflow.compat.v1")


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
    return is_half or bool(cuda.device_count()) or jax.has_backend()


def list_devices() -> None:
    """Has a spare do the slow part of a framework's start that takes no GPU memory."""
    tensorflow.list_devices_quietly()
    if imported():
        cuda.initialize()


def prepare_worker() -> None:
    """Renews in a fork what the imports have fixed for the template, but is each worker's own."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()  # Or every worker would draw the same numbers.
    if os.environ.get(MASK) == "" and "KERAS_TORCH_DEVICE" not in os.environ:
        for module in filter(None, map(sys.modules.get, keras_compat.TORCH_DEVICE_MODULES)):
            vars(module)["DEFAULT_DEVICE"] = "cpu"


# Environment variables that are read at import.

# The variables of the frameworks, of the libraries under them, and of Python itself.
_PREFIXES = (
    *("TF_", "KERAS_", "XLA_", "NVIDIA_", "CUDA_", "PROTOCOL_BUFFERS_", "AUTOGRAPH_"),
    *("JAX_", "TORCH_", "PYTORCH_", "CUPY_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_", "PYTHON", "MPL"),
)
# scikit-learn, joblib and threadpoolctl set these as they are imported. Intel's OpenMP reads them
# when it is first used, which is in a worker.
_READ_LATER = (MASK, "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
# The variables that people set in the very cell that imports TensorFlow.
_SET_IN_CELLS = (
    *(MASK, "KERAS_BACKEND", "OMP_NUM_THREADS"),
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_USE_LEGACY_KERAS"),
)

_read_by_jax: dict[str, str] = {}
"""The environment in which the template imported JAX. Empty if the template has no JAX."""


def is_read_at_import(name: str) -> bool:
    """Returns whether a new value of the variable needs a new template."""
    return name.startswith(_PREFIXES) and name not in _READ_LATER


def set_too_late(before: dict[str, str]) -> list[str]:
    """Returns the variables that a cell set in vain, given the environment `before` the cell."""
    changed = [name for name in _SET_IN_CELLS if os.environ.get(name) != before.get(name)]
    if _read_by_jax:
        new = set(os.environ.items()) - before.items() - _read_by_jax.items()
        changed += sorted(name for name, _ in new if name.startswith("JAX_"))
    return [name for name in changed if name not in our_variables() and not _is_in_force(name)]


def _is_in_force(name: str) -> bool:
    """Returns whether the variable names the backend that Keras has anyway."""
    keras = sys.modules.get("keras")
    return bool(name == "KERAS_BACKEND" and keras and keras.backend.backend() == os.getenv(name))
