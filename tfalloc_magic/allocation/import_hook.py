"""Waits for the user to import TensorFlow, to quieten the import and then guard the result."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .guard import guard, install
from .quiet import filtered_native_log, set_loggers


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and isinstance(module.__spec__.loader, _Loader):
            module.__spec__.loader = module.__loader__ = self._inner
        with filtered_native_log(guard.loglevel):
            self._inner.exec_module(module)
        install()
        set_loggers(guard.loglevel, guard.loglevel_asked)


class _Finder:
    """Stays in place, since ``importlib.util.find_spec`` asks without importing."""

    def __init__(self) -> None:
        self._asking = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook may ask all finders in turn, as this one does.
        if name != "tensorflow" or getattr(self._asking, "now", False):
            return None
        self._asking.now = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._asking.now = False
        if spec and spec.loader and spec.origin:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def around_import() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
