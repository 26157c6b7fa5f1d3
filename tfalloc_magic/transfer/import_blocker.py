"""Imports modules for a transfer without loading a heavy framework by accident.

Loading one would cost a kernel seconds, and could take the GPU. A user's module may import one
in turn, so the only way to find out is to try, and to stop the import if it gets that far.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Collection, Iterator
from types import ModuleType

from tfalloc_magic.transfer.plugins import PLUGINS


class Blocked(BaseException):
    """An import that would load a framework. Not an Exception, which libraries would swallow."""


class _Blocker(threading.local):
    """An import finder that refuses the `packages` that the current thread has set."""

    packages: Collection[str] = ()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.packages:
            raise Blocked(name)


_blocker = _Blocker()
# The modules whose import has been blocked. Another attempt would repeat their side effects.
_need_framework: set[str] = set()


@contextlib.contextmanager
def blocking_frameworks() -> Iterator[None]:
    """Makes this thread's imports of a heavy framework raise `Blocked`, unless it is loaded."""
    # It is never taken out again: another thread's import would then skip a finder.
    if _blocker not in sys.meta_path:
        sys.meta_path.insert(0, _blocker)
    before = _blocker.packages
    groups = (plugin.heavy_packages for plugin in PLUGINS)
    _blocker.packages = [name for group in groups for name in group if group[0] not in sys.modules]
    try:
        yield
    finally:
        _blocker.packages = before


def load(name: str) -> ModuleType:
    """Imports a module, and cleans up after an import that was blocked halfway."""
    if name in sys.modules:
        return importlib.import_module(name)  # This waits for a thread that is still importing it.
    if name in _need_framework and _blocker.packages:
        raise Blocked(name)
    before = set(sys.modules)
    try:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError:
            importlib.invalidate_caches()  # The other process may have just written it.
            return importlib.import_module(name)
    except Blocked:
        _need_framework.add(name)
        # A later import of the abandoned package would not attach these to it again.
        for added in sorted(set(sys.modules) - before):
            parent = added.rpartition(".")[0]
            is_source = str(getattr(sys.modules[added], "__file__", "")).endswith(".py")
            if parent and parent not in sys.modules and is_source:
                del sys.modules[added]
        raise
