"""Provides the standard library's process-wide settings that have a getter and a setter."""

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tfalloc_magic.transfer.plugins import StateProvider


class _Setting(NamedTuple):
    """How to read and write one setting. Both functions are first given its module."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _named(getter: str, setter: str) -> _Setting:
    """Returns the setting that the module's two functions of these names read and write."""
    return _Setting(
        lambda module: getattr(module, getter)(),
        lambda module, value: getattr(module, setter)(value),
    )


def _provider(module: str, settings: dict[str, _Setting]) -> StateProvider:
    def read() -> dict[str, Any]:
        values = {}
        for key, setting in settings.items():
            # This Python may lack the setting, and the working folder may have been deleted.
            with suppress(AttributeError, FileNotFoundError):
                values[key] = (setting.get(sys.modules[module]),)  # None is a value too.
        return values

    def write(key: str, value: tuple[Any] | None) -> None:
        if value is not None:
            with suppress(AttributeError):
                settings[key].set(sys.modules[module], *value)

    return StateProvider(module, module, read, write)


def read_umask() -> int:
    """Returns the umask. `os.umask` reads only by writing, which races with other threads."""
    with suppress(OSError):
        if found := re.search(rb"Umask:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


_BY_MODULE = {
    "sys": {
        "recursion limit": _named("getrecursionlimit", "setrecursionlimit"),
        "most digits of an int": _named("get_int_max_str_digits", "set_int_max_str_digits"),
    },
    "os": {
        "working folder": _named("getcwd", "chdir"),
        "umask": _Setting(lambda _: read_umask(), lambda _, mask: os.umask(mask)),
    },
    # The zone itself is the variable TZ, which must have been written first.
    "time": {"zone": _Setting(lambda _: (time.tzname, time.timezone), lambda *_: time.tzset())},
    "socket": {"default timeout": _named("getdefaulttimeout", "setdefaulttimeout")},
    "csv": {"field size limit": _named("field_size_limit", "field_size_limit")},
    "multiprocessing": {
        "start method": _Setting(
            lambda module: module.get_start_method(allow_none=True),
            lambda module, method: module.set_start_method(method, force=True),
        )
    },
}

PROVIDERS = [_provider(module, settings) for module, settings in _BY_MODULE.items()]
