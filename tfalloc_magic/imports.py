"""Acts when somebody else imports a module, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Wrapper = Callable[[], AbstractContextManager[object]]
_wrappers: dict[str, dict[str, _Wrapper]] = {}


def is_imported(name: str) -> bool:
    """Whether the module has run to its end."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def around_import(module: str, key: str, wrapper: _Wrapper) -> None:
    """Wraps each import until one succeeds. It replaces an earlier wrapper with the same key."""
    _wrappers.setdefault(module, {})[key] = wrapper
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after_import(module: str, key: str, action: Callable[[], None]) -> None:
    @contextmanager
    def then_act() -> Iterator[None]:
        yield
        action()

    around_import(module, key, then_act)


class _Finder:
    """NotTransferable in place, since ``importlib.util.find_spec`` asks without importing."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if name not in _wrappers or search in self._searching:
            return None
        self._searching.add(search)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec and spec.loader and spec.origin:
            spec.loader = _Loader(spec.name, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name = name
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and isinstance(module.__spec__.loader, _Loader):
            module.__spec__.loader = module.__loader__ = self._loader
        with ExitStack() as stack:
            for wrapper in list(_wrappers.get(self._name, {}).values())[::-1]:
                stack.enter_context(wrapper())
            self._loader.exec_module(module)
            _wrappers.pop(self._name, None)


_finder = _Finder()
