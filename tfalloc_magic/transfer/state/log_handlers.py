"""Carries the handlers and filters that the notebook has added to loggers.

They are values, which a variable may hold too, and their classes may be the notebook's own.
"""

import logging
import operator
import sys
from typing import Any

from tfalloc_magic.transfer import left_behind
from tfalloc_magic.transfer.records import Absent, StandIn, package_of
from tfalloc_magic.transfer.reducers import modules, trial
from tfalloc_magic.transfer.state.warnings_and_logging import loggers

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


def collect(reduce: trial.Reduce) -> dict[str, list[Any]]:
    """Returns the newest handlers of every logger that has had any, for `apply` elsewhere."""
    for logger in loggers():
        now, before = _notebooks(logger), _seen.get(logger.name, [])
        if len(now) != len(before) or not all(map(operator.is_, now, before)):
            _seen[logger.name] = now
            _latest[logger.name] = [logger.name, *(h for h in now if _can_go(logger, h, reduce))]
    return {f"the handlers of the logger {name}": holder for name, holder in _latest.items()}


def _can_go(logger: logging.Logger, handler: Any, reduce: trial.Reduce) -> bool:
    if kind := trial.obstacle(handler, reduce):
        left_behind.report(
            f"The {type(handler).__name__} of the logger {logger.name} stays in its process: a "
            f"{kind} cannot be transferred. {left_behind.SETUP_ADVICE}"
        )
    return not kind


def apply(holder: list[Any], reduce: trial.Reduce) -> None:
    """Gives a logger the handlers that `collect` has returned, in place of its earlier ones."""
    name, *handlers = _latest[holder[0]] = holder
    logger = logging.getLogger(name)
    for old in _notebooks(logger):
        if not trial.obstacle(old, reduce):  # The other process never knew of such a one.
            (logger.removeHandler if old in logger.handlers else logger.removeFilter)(old)
    for handler in handlers:
        if not issubclass(type(handler), (Absent, StandIn)):
            (logger.addHandler if isinstance(handler, logging.Handler) else logger.addFilter)(
                handler
            )
    _seen[name] = _notebooks(logger)
