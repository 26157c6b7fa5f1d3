"""Gives `nvml` the module `pynvml`, whichever package has installed it.

We depend on nvidia-ml-py. Two older packages, pynvml (before 12) and nvidia-ml-py3, install a
module of the same name, and the last one to be installed wins. They lack some of its functions.
"""

import ctypes
import functools
import os
import sys
from contextlib import suppress
from typing import Any

_OTHER_PROVIDERS = ("pynvml", "nvidia-ml-py3")

try:
    import pynvml as _module
except Exception:  # Removing one of the packages deletes the module of all; one is for Python 2.
    _module = None


class WrongBindings(Exception):
    """The module `pynvml` lacks a name that nvidia-ml-py has."""

    def __str__(self) -> str:
        return _advice()


@functools.cache
def _advice() -> str:
    """Returns which package is in the way, and the command that mends it."""
    from importlib import metadata  # Late, since it is slow to import.

    pip = f"{sys.executable} -m pip"
    install = f"{pip} install --force-reinstall nvidia-ml-py"
    for name in _OTHER_PROVIDERS:
        with suppress(metadata.PackageNotFoundError):
            return (
                f"The package {name} {metadata.version(name)} has replaced the module pynvml of "
                f"nvidia-ml-py. To mend that, run: {pip} uninstall -y {name} && {install}"
            )
    if path := getattr(_module, "__file__", None):
        return f"{path} is not the module pynvml of nvidia-ml-py. Rename it, or run: {install}"
    return f"The module pynvml is missing or does not import. To mend that, run: {install}"


class _Bindings:
    """The module `pynvml`, in which a missing name raises `WrongBindings`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(_module, name):
            return getattr(_module, name)
        raise WrongBindings(name)


pynvml = _Bindings()

# A library that is older than the bindings raises the second, which is not an NVMLError.
_ERROR_NAMES = ("NVMLError", "NVMLLibraryMismatchError")
ERRORS: tuple[type[Exception], ...] = (
    WrongBindings,
    *(getattr(_module, name) for name in _ERROR_NAMES if hasattr(_module, name)),
)
"""All that a call through `pynvml` can raise."""


@functools.cache
def library() -> ctypes.CDLL:
    """Returns NVML itself, which `pynvml` must have loaded, for calls that it gets wrong."""
    return ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
