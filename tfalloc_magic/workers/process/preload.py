"""Does once, in the template, what every worker would otherwise have to."""

import sys
import types
from contextlib import suppress
from importlib import import_module

from tfalloc_magic.frameworks import lifecycle, preloading
from tfalloc_magic.workers.message_parts import TemplateOptions
from tfalloc_magic.workers.process.streams import open_streams
from tfalloc_magic.workers.process.worker import Worker

# Imported lazily by their users, and so again in every worker unless they are loaded here.
_LAZY = ["numpy.random", "tblib.pickling_support"]
_LAZY_IN_CELLS = [
    *("matplotlib.pyplot", "matplotlib.backends.backend_agg", "stack_data"),
    *("IPython.core.pylabtools", "IPython.core.debugger", "IPython.utils._process_posix"),
]


def preload(options: TemplateOptions) -> Worker:
    """Imports the libraries and builds the shell. Returns the worker that each fork will run."""
    if options.sys_path is not None:
        sys.path[:] = options.sys_path
    if options.site:
        sys.path.insert(0, options.site)
    sys.argv[:] = [""]
    open_streams()
    if options.frontend == "script":
        sys.modules["__main__"] = types.ModuleType("__main__")
        worker = Worker(options.owner, None)
    else:
        from tfalloc_magic.workers.process.shell import Shell  # A script's needs no IPython.

        sys.ps1 = "In : "  # By this TensorFlow knows a notebook, and logs as it does in one.
        worker = Worker(options.owner, Shell(options.frontend, options.owner))
    preloading.import_all(options.frameworks)
    lifecycle.prepare_template()
    for name in _LAZY + (_LAZY_IN_CELLS if worker.shell else []):
        with suppress(Exception):
            import_module(name)
    return worker
