"""Acts when somebody else imports a module, without importing it."""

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


def package_of(module: object) -> str:
    """Returns the top-level package of a module's name. A `__module__` need not be a string."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_imported(name: str) -> bool:
    """Returns whether the module has run to its end, and is not merely being imported."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def around_import(module: str, key: str, wrapper: _Wrapper) -> None:
    """Runs each import of `module` inside the context `wrapper()`, until one succeeds.

    This replaces an earlier wrapper with the same `key`.
    """
    _wrappers.setdefault(module, {})[key] = wrapper
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def after_import(module: str, key: str, action: Callable[[], None]) -> None:
    """Calls `action` once `module` has been imported, which may be now. `key` is as above."""

    @contextmanager
    def then_act() -> Iterator[None]:
        yield
        action()

    if is_imported(module):
        action()
    else:
        around_import(module, key, then_act)


class _Finder:
    """The entry in `sys.meta_path` that intercepts the imports which have wrappers.

    It stays there after it has found a module, since `importlib.util.find_spec` asks for one
    without importing it.
    """

    def __init__(self) -> None:
        # The search below comes back to this finder, which must then stand aside.
        self._searching: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Returns the spec that the other finders give, with its loader wrapped."""
        search = (threading.get_ident(), name)
        if name not in _wrappers or search in self._searching:
            return None
        self._searching.add(search)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec and spec.loader and spec.origin:  # A namespace package has no origin and no code.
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
        """Gives the module its own loader back, and runs it inside the wrappers."""
        if module.__spec__ and isinstance(module.__spec__.loader, _Loader):
            module.__spec__.loader = module.__loader__ = self._loader
        with ExitStack() as stack:
            # The last one goes outermost, so actions run in the order in which they were added.
            for wrapper in list(_wrappers.get(self._name, {}).values())[::-1]:
                stack.enter_context(wrapper())
            self._loader.exec_module(module)
            _wrappers.pop(self._name, None)


_finder = _Finder()
