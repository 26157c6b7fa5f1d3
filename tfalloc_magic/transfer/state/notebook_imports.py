"""Makes the notebook's imports count in every process, though each has to repeat them.

An ordinary kernel runs a module once. So a repeated import prints nothing, and what it does to the
process state is undone: it draws no random number, and resets no logger's level.

Importing all of them in each worker would take seconds, so most wait until code asks for them. The
exception is a module that the notebook has never used. It may be there for its effect on another
library, as `sklearn.experimental.enable_iterative_imputer` is. It is imported before any cell that
uses that library.
"""

import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tfalloc_magic.imports import around_import
from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.plugins import StateProvider
from tfalloc_magic.transfer.records import package_of
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state.cell_reading import Reading

_ANY = "*"
_imported: dict[str, tuple[str, list[str]]] = {}
"""By module: the word by which the notebook would use it, and the packages that it may affect."""
_used: set[str] = set()
"""The words in the cells that this process has seen, which in a kernel are all of them."""
_hooked: set[str] = set()


def note(reading: Reading) -> None:
    """Notes the imports of a cell that has run here."""
    note_use(reading)
    for name, word in reading.imports.items():
        is_new = name not in _imported or (word and not _imported[name][0])
        if is_new and name in sys.modules and not modules.is_always_there(name):
            _imported[name] = word, _affected(name) if word and word not in _used else []


def note_use(reading: Reading) -> None:
    """Notes the names that a cell uses, wherever it runs."""
    _used.update(reading.words)


def stated() -> Collection[str]:
    """Returns the modules that the notebook's import statements have named, in any process."""
    return _imported.keys()


def _affected(name: str) -> list[str]:
    """Returns a module's own package, and the others that it has imported from."""
    package = package_of(name)
    if modules.is_users(sys.modules[name]):
        return [_ANY]
    found = {package}
    for other, module in list(sys.modules.items()):
        if f"{other}.".startswith(f"{name}.") and not plugins.is_heavy_package(package):
            for value in list(getattr(module, "__dict__", {}).values()):
                if type(value) is types.ModuleType:
                    found.add(package_of(value.__name__))
                elif type(value) in (type, types.FunctionType):
                    found.add(package_of(value.__module__))
    return sorted(other for other in found if other and not modules.is_always_there(other))


def needed_first(packages: Callable[[], set[str]]) -> list[str]:
    """Returns the modules to import before code that uses these packages."""
    unused = {name: hosts for name, (word, hosts) in _imported.items() if word not in _used}
    if not any(unused.values()) or not (used := packages()):
        return []
    return [name for name, hosts in unused.items() if not {_ANY, *used}.isdisjoint(hosts)]


def guard_repeats(undoing: Callable[[], AbstractContextManager[object]]) -> None:
    """Has each import that another process has done run silently here, and inside `undoing()`."""

    @contextmanager
    def repeat() -> Iterator[None]:
        # On another thread, both would also affect what the cell does meanwhile.
        is_main = threading.current_thread() is threading.main_thread()
        with undoing() if is_main else nullcontext(), muted(*[sys.stdout] * is_main):
            yield

    for name in _imported.keys() - _hooked:
        _hooked.add(name)
        while name and not plugins.is_heavy_package(package_of(name)):  # Its parents run first.
            if name not in sys.modules:
                around_import(name, "repeat", repeat)
            name = name.rpartition(".")[0]


@contextmanager
def muted(*streams: Any) -> Iterator[None]:
    """Drops what is written to the streams. They stay in place, as a log handler may keep one."""
    own = [
        vars(stream) for stream in streams if "write" not in getattr(stream, "__dict__", "write")
    ]
    for attributes in own:
        attributes["write"] = len
    try:
        yield
    finally:
        for attributes in own:
            attributes.pop("write", None)


def _write(name: str, value: Any) -> None:
    if value is not None:
        _imported[name] = value


PROVIDER = StateProvider("imports", "sys", _imported.copy, _write)
