"""All that a template does once, so that no worker has to."""

from __future__ import annotations

import sys
import types
from contextlib import suppress
from importlib import import_module
from typing import Any

from tfalloc_magic.frameworks.transfer_support import prepare_template
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import guard
from tfalloc_magic.shares.environment import log_level
from tfalloc_magic.shares.quiet import set_loggers
from tfalloc_magic.workers.process.streams import open_streams
from tfalloc_magic.workers.process.worker import Worker

# Imported lazily by their users, and so again in every worker unless they are loaded here.
_LAZY = ["numpy.random", "tensorflow.keras", "tensorflow.compat.v1", "tblib.pickling_support"]
_LAZY_IN_CELLS = [
    "matplotlib.pyplot",
    "matplotlib.backends.backend_agg",
    "IPython.core.pylabtools",
    "IPython.core.debugger",
    "IPython.utils._process_posix",
    "stack_data",
]


def preload(options: dict[str, Any]) -> Worker:
    """Returns the worker that each fork will run."""
    if options["sys_path"] is not None:
        sys.path[:] = options["sys_path"]
    if options["path"]:
        sys.path.insert(0, options["path"])
    sys.argv[:] = [""]
    open_streams()
    if options["front"] == "script":
        sys.modules["__main__"] = types.ModuleType("__main__")
        worker = Worker(options["owner"], None)
    else:
        from tfalloc_magic.workers.process.shell import Shell

        sys.ps1 = "In : "  # By this TensorFlow knows a notebook, and logs as it does in one.
        worker = Worker(options["owner"], Shell(options["front"], options["owner"]))
    _import_tensorflow()
    for name in _LAZY + (_LAZY_IN_CELLS if worker.shell else []):
        with suppress(Exception):
            import_module(name)
    prepare_template()
    if "tensorflow" in sys.modules:
        guard.install()
        set_loggers(log_level(Settings()), asked=False)
    return worker


def _import_tensorflow() -> None:
    """If this fails, cells still run, and one that imports TensorFlow sees the error itself."""
    try:
        tensorflow = import_module("tensorflow")
        tensorflow.keras.layers  # noqa: B018  The first use of this attribute imports Keras.
    except Exception:
        if "tensorflow" not in sys.modules:
            for name in [name for name in sys.modules if name.startswith("tensorflow.")]:
                del sys.modules[name]
