"""Share GPUs between TensorFlow notebooks.

The names in ``__all__`` are the public Python interface. Every submodule is private. Names are
imported on first use, so that loading the extension stays quick and a worker in another
environment needs none of the kernel's libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.system.platforms import IS_LINUX

if TYPE_CHECKING:
    from tfalloc_magic.api import allocate, current, get_gpu_objects
    from tfalloc_magic.gpus.sampler import snapshot
    from tfalloc_magic.tasks import Executor, isolated

__all__ = [
    "Executor",
    "TfallocError",
    "allocate",
    "current",
    "get_gpu_objects",
    "isolated",
    "snapshot",
]

_TASKS = ".tasks" if IS_LINUX else ".isolation.portable"
_MAGICS = ".notebook.magics" if IS_LINUX else ".notebook.portable"
_HOMES = {
    "Executor": _TASKS,
    "allocate": ".api",
    "current": ".api",
    "get_gpu_objects": ".api",
    "isolated": _TASKS,
    "snapshot": ".gpus.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Is called by `%load_ext`."""
    import_module(_MAGICS, __name__).load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Is called by `%unload_ext`."""
    import_module(_MAGICS, __name__).unload(shell)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "tfalloc_magic.monitor.server"}]


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "tfalloc-magic"}]
