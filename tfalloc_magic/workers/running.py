"""What is known, inside a worker, about the user's code that runs there."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from typing import Any

from tfalloc_magic.shares.environment import our_variables

TASK_THREAD = "tfalloc-task"

# The variables that TensorFlow, Keras and the libraries under them read only once.
_READ_AT_IMPORT = (
    *("TF_", "KERAS_", "XLA_", "NVIDIA_", "CUDA_", "PROTOCOL_BUFFERS_", "AUTOGRAPH_"),
    *("OMP_", "MKL_", "KMP_", "OPENBLAS_", "DNNL_", "ONEDNN_", "LD_", "PYTHON", "MPL"),
)
# Of those, the ones that people set in the cell that imports TensorFlow.
_TOO_LATE_IN_A_CELL = (
    "CUDA_VISIBLE_DEVICES",
    "KERAS_BACKEND",
    "OMP_NUM_THREADS",
    "TF_CPP_MIN_LOG_LEVEL",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_USE_LEGACY_KERAS",
)

function: object = None
"""The function that this worker was started to call."""

cell_tasks: set[asyncio.Task[Any]] = set()


def read_at_import(name: str) -> bool:
    return name.startswith(_READ_AT_IMPORT) and name != "CUDA_VISIBLE_DEVICES"


class FixedVariables:
    """Notices a cell that sets a variable which the template has already read."""

    def __init__(self) -> None:
        self._before = {name: os.environ.get(name) for name in _TOO_LATE_IN_A_CELL}

    def report(self) -> dict[str, Any]:
        changed = [name for name, value in self._before.items() if os.environ.get(name) != value]
        changed = [name for name in changed if name not in our_variables()]
        if "KERAS_BACKEND" in changed and os.environ.get("KERAS_BACKEND") == _keras_backend():
            changed.remove("KERAS_BACKEND")
        return {"too_late": changed}


def _keras_backend() -> str | None:
    keras = sys.modules.get("keras")
    return str(keras.backend.backend()) if keras else None


def tasks_in_progress() -> bool:
    """Whether an Executor that was made in this worker still has work."""
    return any(thread.name == TASK_THREAD for thread in threading.enumerate())


def summary(error: BaseException) -> dict[str, Any]:
    try:
        text = str(error)
    except Exception:
        text = ""
    return {"ename": type(error).__name__, "evalue": text}
