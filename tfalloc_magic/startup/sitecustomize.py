"""Python imports this at start-up when its folder is on PYTHONPATH.

``tfalloc run`` puts it there, so that a script is run by Python itself, with its own ``__main__``,
flags and tracebacks. So does ``cap=all``, for every program that a process starts. The interpreter
may be of any age, and belong to an environment where tfalloc_magic is not installed.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))
_FRAMEWORKS = ("tensorflow", "torch", "jax", "cupy")


def _load(module: str) -> ModuleType:
    """Imports a module of tfalloc_magic, which it loads by its file."""
    if "tfalloc_magic" not in sys.modules:
        source = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec = importlib.util.spec_from_file_location("tfalloc_magic", source)
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module("tfalloc_magic." + module)


def _apply_own_share() -> None:
    """Applies the share of ``tfalloc run``, and takes this folder off PYTHONPATH."""
    inherited = os.environ.pop("PYTHONPATH", "").partition(os.pathsep)[2]
    if inherited:
        os.environ["PYTHONPATH"] = inherited
    try:
        _load("run.script").prepare()
    except BaseException:  # Python would report it and go on, with no cap.
        sys.excepthook(*sys.exc_info())
        sys.stderr.write(
            "tfalloc: the settings cannot be applied. Python 3.10 or later is needed.\n"
        )
        sys.stderr.flush()
        os._exit(2)


class _JoinOnImport:
    """Joins the parent's share when a framework is first imported. Most programs import none."""

    waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if not self.waiting or name not in _FRAMEWORKS:
            return None
        self.waiting = False
        if tuple(sys.version_info) < (3, 10):
            sys.stderr.write("tfalloc: cap=all cannot bind a Python older than 3.10.\n")
            return None
        _load("run.script").join_parent()
        return importlib.util.find_spec(name)  # Again, for the hooks that were just installed.


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if "_TFALLOC_RUN" in os.environ:
        _apply_own_share()
    elif "_TFALLOC_SHARE" in os.environ:
        sys.meta_path.insert(0, _JoinOnImport())  # type: ignore[arg-type]

    # The environment's own module of this name still gets its turn.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
