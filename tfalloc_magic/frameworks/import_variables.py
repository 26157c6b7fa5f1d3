"""Knows the environment variables that frameworks read only once, when they are imported."""

import os
import sys

from tfalloc_magic.shares.environment import MASK, our_variables

# Those of TensorFlow and Keras, of the libraries under them, and of Python itself.
_PREFIXES = (
    *("TF_", "KERAS_", "XLA_", "NVIDIA_", "CUDA_", "PROTOCOL_BUFFERS_", "AUTOGRAPH_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_", "PYTHON", "MPL"),
)
# Those that people set in the very cell that imports TensorFlow.
_SET_IN_CELLS = (
    *(MASK, "KERAS_BACKEND", "OMP_NUM_THREADS"),
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_USE_LEGACY_KERAS"),
)


def is_read_at_import(name: str) -> bool:
    """Returns whether a new value of the variable needs a new template."""
    return name.startswith(_PREFIXES) and name != MASK


def set_too_late(before: dict[str, str]) -> list[str]:
    """Returns those that a cell has changed in vain, given the environment `before` it ran."""
    keras = sys.modules.get("keras")
    in_force = {("KERAS_BACKEND", keras.backend.backend())} if keras else set()
    return [
        name
        for name in _SET_IN_CELLS
        if os.environ.get(name) != before.get(name)
        and name not in our_variables()
        and (name, os.environ.get(name)) not in in_force
    ]
