"""Tells the user's code from that of Python, of installed libraries and of this package."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_users(module_globals: Mapping[str, Any]) -> bool:
    """Returns whether these are the globals of a notebook, or of a module that is not installed."""
    return _is_users(str(module_globals.get("__name__")), str(module_globals.get("__file__") or ""))


def is_users_function(function: object) -> bool:
    """Returns whether this function or method, or the one in this partial, is the user's."""
    if isinstance(function, functools.partial):
        function = function.func
    return is_users(getattr(function, "__globals__", {}))


@functools.lru_cache(maxsize=4096)
def _is_users(module: str, file: str) -> bool:
    if not file:  # Code that a library has generated has no file either.
        return module == "__main__"
    if module.partition(".")[0] == "tfalloc_magic" or file.startswith(_STANDARD_LIBRARY):
        return False
    if re.search(r"/(site|dist)-packages/", file):
        return False
    # `pip install --target` fills a folder of any name, and leaves its records there.
    depth = module.count(".") + 1 + file.endswith("__init__.py")
    with suppress(OSError):
        return not any(
            name.endswith(".dist-info") for name in os.listdir(file.rsplit("/", depth)[0])
        )
    return True


def module_of(frame: FrameType) -> str:
    """Returns the name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back
