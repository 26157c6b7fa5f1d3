"""Gathers the objects that belong to the process and need be in no variable.

Plain settings are for state providers. These have an identity, and may hold the notebook's code, so
they are transferred as variables are:

    what the notebook has set in libraries    assignments.py, library_calls.py
    the handlers of loggers                   log_handlers.py
    the user's own modules                    reducers/users_modules.py
"""

import importlib.util
import sys
import threading
import types
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from tfalloc_magic.imports import after_import
from tfalloc_magic.transfer.codec.dispatch import Dispatcher
from tfalloc_magic.transfer.codec.stand_ins import LazyModule, ParkingLoader
from tfalloc_magic.transfer.plugins import contained
from tfalloc_magic.transfer.records import finish_later, finishers
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state import (
    assignments,
    cell_reading,
    library_calls,
    log_handlers,
    notebook_imports,
)

ASSIGNMENT, HANDLERS, MODULE = KINDS = "<assignment>", "<handlers>", "<module>"
"""The prefixes of the names under which the objects are sent."""

_lock = threading.RLock()  # The tasks of a sweep are packed on several threads.
_unread: list[str] = []
"""The cells that have run here, or are running, and whose effects have not been looked for."""
_history_read = 0
_put_off: dict[str, LazyModule] = {}
"""The user's modules that a worker has imported, and this kernel has not."""


def note_history(namespace: dict[str, Any], elsewhere: str | None) -> None:
    """Notes a kernel's cells since its last transfer, but not the one that runs `elsewhere`."""
    global _history_read
    history = namespace.get("_ih")
    if type(history) is not list:
        return
    with _lock:
        fresh = history[_history_read if _history_read <= len(history) else 0 :]
        # The last is still running. If it calls an isolated function, it may go on to set more.
        _history_read = max(0, len(history) - (elsewhere is None))
        _unread.extend(cell for cell in fresh if cell.strip() != (elsewhere or "").strip())


def note_cell(source: str) -> None:
    """Notes a cell that is about to run in this worker."""
    _unread.append(source)


def catch_up(namespace: dict[str, Any]) -> None:
    """Looks for what the noted cells have imported, and may have set in libraries."""
    with _lock:
        _read_cells(namespace)


def _read_cells(namespace: dict[str, Any]) -> None:
    authors: set[str] = set()
    while _unread:
        reading = cell_reading.read(_unread.pop(0))
        follow = partial(cell_reading.follow, namespace=namespace, reading=reading)
        with contained("What the notebook sets in libraries may not reach other processes"):
            notebook_imports.note(reading)
            for chain, key in reading.stores:
                assignments.watch_store(chain, key, follow(chain))
            for chain in set(reading.calls):
                if len(found := follow(chain)) == len(chain):
                    authors |= library_calls.note(chain, found, chain in reading.certain_calls)
        if reading.sets_unnamed:
            authors.add("__main__")
    if authors:
        with contained("Patches of libraries may not reach other processes"):
            library_calls.watch_patches(authors)


def settings(namespace: dict[str, Any], uses_libraries: Callable[[], bool]) -> dict[str, Any]:
    """Returns the assignments and handlers, by their names in a message.

    Building a library's patch may import that library, so it waits for code that uses any.
    """
    reduce = Dispatcher(namespace).reduce
    with _lock:
        assigned, handlers = assignments.collect(reduce), log_handlers.collect(reduce)
    if not all(map(modules.is_always_there, assigned)) and not uses_libraries():
        assigned = {name: held for name, held in assigned.items() if modules.is_always_there(name)}
    return {
        **{ASSIGNMENT + name: holder for name, holder in assigned.items()},
        **{HANDLERS + name: holder for name, holder in handlers.items()},
    }


def users_modules(names: Collection[str]) -> dict[str, Any]:
    """Returns those of the named modules that are the user's, by their names in a message."""
    found = {name: sys.modules.get(name) or _put_off.get(name) for name in names}
    return {
        MODULE + name: module
        for name, module in sorted(found.items())
        if type(module) is LazyModule or (name != "__main__" and modules.is_users(module))
    }


def known_to(namespace: dict[str, Any]) -> set[str]:
    """Returns the modules that a notebook or script has imported, or has taken a variable from."""
    names = {*notebook_imports.stated(), *_put_off}
    for value in list(namespace.values()):
        if type(value) is types.ModuleType:
            names.add(value.__name__)
        else:
            is_definition = issubclass(type(value), (type, types.FunctionType))
            names.add(str((value if is_definition else type(value)).__module__))
    return names


def is_users_package(name: str) -> bool:
    """Tells whether a top-level package is the user's, without importing it."""
    if name in sys.modules or name in _put_off:
        return bool(users_modules([name])) or _is_users_folder(sys.modules.get(name))
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        return bool(spec and (not spec.origin or modules.is_users_file(name, spec.origin)))
    return False


def _is_users_folder(module: Any) -> bool:
    """Tells whether a module is a folder of the user's that has no `__init__.py`."""
    own = getattr(module, "__dict__", {})
    folders = [] if own.get("__file__") else own.get("__path__", ())
    return any(modules.is_users_file(own["__name__"], f"{path}/__init__.py") for path in folders)


def apply(objects: dict[str, Any], namespace: dict[str, Any]) -> None:
    """Puts in force the objects that have arrived. Building a module has already done so."""
    for name, value in objects.items():
        if name.startswith(ASSIGNMENT):
            assignments.apply(value)
        elif name.startswith(HANDLERS):
            log_handlers.apply(value, Dispatcher(namespace).reduce)
        elif type(value) is LazyModule:
            _put_off[value.__name__] = value
            fill = partial(_fill_put_off, value.__name__)
            if value.__name__ in sys.modules:  # Building another value has just imported it.
                fill()
            else:
                after_import(value.__name__, "state", fill)


def _fill_put_off(name: str) -> None:
    """Gives a module that the kernel has just imported the state that workers have left in it."""
    if name not in _put_off:
        return
    load = partial(ParkingLoader().load, _put_off.pop(name)._record)
    if finishers.get(None) is None:
        load()
    else:  # The import is a step of another loader, which may be building this very module.
        finish_later(load)
