"""Python imports this at start-up when ``tfalloc run`` puts its folder on PYTHONPATH.

So the script is run by Python itself, with its own ``__main__``, flags and tracebacks. The
interpreter may belong to an environment where tfalloc_magic is not installed.
"""

import importlib
import importlib.util
import os
import sys
import traceback


def _start() -> None:
    """Takes this folder off the path, loads tfalloc_magic by its file, and applies the share."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    inherited = os.environ.pop("PYTHONPATH", "").partition(os.pathsep)[2]
    if inherited:
        os.environ["PYTHONPATH"] = inherited
    try:
        source = os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
        spec = importlib.util.spec_from_file_location("tfalloc_magic", source)
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module("tfalloc_magic.run.script").prepare()
    except BaseException:  # Python would report it and go on, with no cap.
        traceback.print_exc()
        sys.stderr.write(
            "tfalloc: the settings cannot be applied. Python 3.10 or later is needed.\n"
        )
        sys.stderr.flush()
        os._exit(2)

    # The environment's own module of this name still gets its turn.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if "_TFALLOC_RUN" in os.environ:
    _start()
