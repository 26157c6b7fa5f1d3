"""Gathers the objects that belong to the process and need be in no variable.

Plain settings are for state providers. A carried object has an identity, and may hold the
notebook's code, so it is transferred as a variable is. There are three kinds:

    what the notebook has set in libraries    library_changes.py
    the user's own modules                    values/users_modules.py
    the handlers and filters of loggers       the end of this file
"""

import importlib.util
import logging
import operator
import sys
import threading
import types
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from tfalloc_magic.isolation.state import baseline, library_changes, mentions
from tfalloc_magic.isolation.state.libraries import loggers
from tfalloc_magic.isolation.values import left_behind, modules
from tfalloc_magic.isolation.values.encoder import Dispatcher
from tfalloc_magic.isolation.values.plugins import contained
from tfalloc_magic.isolation.values.records import Placeholder, StandIn, finish_later, finishers
from tfalloc_magic.isolation.values.stand_ins import LazyModule, ParkingLoader
from tfalloc_magic.system.imports import after_import, package_of

ASSIGNMENT, HANDLERS, MODULE = KINDS = "<assignment>", "<handlers>", "<module>"
"""The prefixes of the names under which the objects are sent."""

_lock = threading.RLock()  # The tasks of a sweep are packed on several threads.
_put_off: dict[str, LazyModule] = {}
"""The user's modules that a worker has imported, and this kernel has not."""


def catch_up(namespace: dict[str, Any]) -> None:
    """Finds what has changed in libraries since the last transfer."""
    with _lock, contained("What the notebook sets in libraries may not reach other processes"):
        baseline.finish()
        library_changes.judge(namespace, Dispatcher(namespace).reduce)


def settings(namespace: dict[str, Any], uses_libraries: Callable[[], bool]) -> dict[str, Any]:
    """Returns the assignments and handlers, by their names in a message.

    Building a library's patch may import that library, so it waits for code that uses any.
    """
    reduce = Dispatcher(namespace).reduce
    with _lock:
        assigned, handlers = library_changes.collect(reduce), _collect_handlers(reduce)
    if not all(map(modules.is_always_there, assigned)) and not uses_libraries():
        assigned = {key: value for key, value in assigned.items() if modules.is_always_there(key)}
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
    names = {*mentions.imports(), *_put_off}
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
            library_changes.apply(value)
        elif name.startswith(HANDLERS):
            _apply_handlers(value, Dispatcher(namespace).reduce)
        elif type(value) is LazyModule:
            _put_off[value.__name__] = value
            fill = partial(_fill_put_off, value.__name__)
            if value.__name__ in sys.modules:  # Building another value has just imported it.
                fill()
            else:
                after_import(value.__name__, "state", fill)
    library_changes.name_tables()  # Building the values may have imported their libraries.


def _fill_put_off(name: str) -> None:
    """Gives a module that the kernel has just imported the state that workers have left in it."""
    if name not in _put_off:
        return
    load = partial(ParkingLoader().load, _put_off.pop(name)._record)
    if finishers.get(None) is None:
        load()
    else:  # The import is a step of another loader, which may be building this very module.
        finish_later(load)


# Log handlers. A variable may hold one too, and its class may be the notebook's own.

# These put a handler on the root logger of each process that imports them.
_SELF_INSTALLING = ("absl", "_pytest")
_seen: dict[str, list[Any]] = {}
"""The handlers of each logger when they were last read or set here."""
_latest: dict[str, list[Any]] = {}
"""By logger, its name and its newest handlers in any process. A change makes a new list."""


def _is_notebooks(logger: logging.Logger, handler: logging.Handler) -> bool:
    """Tells whether a handler is not one that a library's import adds, and so would be doubled."""
    home = type(handler).__module__
    if home == "__main__" or modules.is_users(sys.modules.get(home)):
        return True
    if type(handler) is logging.NullHandler or package_of(home) in _SELF_INSTALLING:
        return False
    if isinstance(handler, logging.FileHandler) or home == "logging.handlers":
        return True
    # A library may give its handler to the loggers of others too, which need not be installed.
    holders = [other for other in loggers() if handler in other.handlers]
    return logger is logging.root or not any(map(_is_librarys, holders))


def _is_librarys(logger: logging.Logger) -> bool:
    package = package_of(logger.name)
    is_loaded = package != "__main__" and package in sys.modules
    return is_loaded and not modules.is_users(sys.modules[package])


def _notebooks(logger: logging.Logger) -> list[Any]:
    """Returns the handlers, and then the filters, that the notebook has given a logger."""
    filters = [f for f in logger.filters if not _is_librarys(logger) or _is_notebooks_code(f)]
    return [*(handler for handler in logger.handlers if _is_notebooks(logger, handler)), *filters]


def _is_notebooks_code(obj: Any) -> bool:
    return getattr(obj, "__module__", None) == "__main__"


def _collect_handlers(reduce: left_behind.Reduce) -> dict[str, list[Any]]:
    """Returns the newest handlers of every logger that has had any."""
    for logger in loggers():
        now, before = _notebooks(logger), _seen.get(logger.name, [])
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            _seen[logger.name] = now
            _latest[logger.name] = [logger.name, *(h for h in now if _can_go(logger, h, reduce))]
    return {f"the handlers of the logger {name}": holder for name, holder in _latest.items()}


def _can_go(logger: logging.Logger, handler: Any, reduce: left_behind.Reduce) -> bool:
    if kind := left_behind.obstacle(handler, reduce):
        left_behind.report(
            f"The {type(handler).__name__} of the logger {logger.name} stays in its process: a "
            f"{kind} cannot be transferred. {left_behind.SETUP_ADVICE}"
        )
    return not kind


def _apply_handlers(holder: list[Any], reduce: left_behind.Reduce) -> None:
    """Gives a logger the handlers that have arrived, in place of its earlier ones."""
    name, *handlers = _latest[holder[0]] = holder
    logger = logging.getLogger(name)
    for old in _notebooks(logger):
        if not left_behind.obstacle(old, reduce):  # The peer never had a handler that cannot go.
            (logger.removeHandler if old in logger.handlers else logger.removeFilter)(old)
    for handler in handlers:
        if not issubclass(type(handler), (Placeholder, StandIn)):
            (logger.addHandler if isinstance(handler, logging.Handler) else logger.addFilter)(
                handler
            )
    _seen[name] = _notebooks(logger)
