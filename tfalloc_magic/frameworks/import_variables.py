"""Knows the environment variables that frameworks read only once, when they are imported."""

import os
import sys

from tfalloc_magic.shares.environment import MASK, our_variables

# Those of the frameworks, of the libraries under them, and of Python itself.
_PREFIXES = (
    *("TF_", "KERAS_", "XLA_", "NVIDIA_", "CUDA_", "PROTOCOL_BUFFERS_", "AUTOGRAPH_"),
    *("JAX_", "TORCH_", "PYTORCH_", "CUPY_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_", "PYTHON", "MPL"),
)
# scikit-learn, joblib and threadpoolctl set these as they are imported. Intel's OpenMP reads them
# when it is first used, which is in a worker.
_READ_LATER = (MASK, "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")
# Those that people set in the very cell that imports TensorFlow.
_SET_IN_CELLS = (
    *(MASK, "KERAS_BACKEND", "OMP_NUM_THREADS"),
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_USE_LEGACY_KERAS"),
)

_read_by_jax: dict[str, str] | None = None
"""The environment in which the template has imported JAX, if it has."""


def note_preloaded() -> None:
    """Records, in a template, what its imports have read."""
    global _read_by_jax
    _read_by_jax = dict(os.environ) if "jax" in sys.modules else None


def is_read_at_import(name: str) -> bool:
    """Returns whether a new value of the variable needs a new template."""
    return name.startswith(_PREFIXES) and name not in _READ_LATER


def set_too_late(before: dict[str, str]) -> list[str]:
    """Returns those that a cell has changed in vain, given the environment `before` it ran."""
    changed = [name for name in _SET_IN_CELLS if os.environ.get(name) != before.get(name)]
    if _read_by_jax is not None:
        new = set(os.environ.items()) - before.items() - _read_by_jax.items()
        changed += sorted(name for name, _ in new if name.startswith("JAX_"))
    return [name for name in changed if name not in our_variables() and not _is_in_force(name)]


def _is_in_force(name: str) -> bool:
    """Returns whether the variable names the backend that Keras has anyway."""
    keras = sys.modules.get("keras")
    return bool(name == "KERAS_BACKEND" and keras and keras.backend.backend() == os.getenv(name))
