"""Provides the process state of the `warnings` and `logging` modules."""

import functools
import logging
import re
import sys
import warnings
from types import ModuleType
from typing import Any

from tfalloc_magic.transfer.plugins import StateProvider

_Filter = tuple[str, Any, str, str, Any, int]

_REGISTRY = "__warningregistry__"


class _Filters:
    """The warning filters. Categories go by name, so that one does not import its library."""

    def __init__(self) -> None:
        self._known_to_peer: set[_Filter] = set()

    def read(self) -> dict[str, Any]:
        """Returns all of the filters as one value, since their order matters."""
        return {"filters": [_describe(entry) for entry in warnings.filters]}

    def write(self, _: str, filters: list[_Filter] | None) -> None:
        """Installs the peer's filters in front of those that only this process has."""
        if filters is None:
            return
        # Filters that only this process's libraries added stay; one that the peer dropped goes.
        self._known_to_peer.update(filters)
        own = [entry for entry in warnings.filters if _describe(entry) not in self._known_to_peer]
        received = [entry for entry in map(_build, filters) if entry is not None]
        warnings.resetwarnings()
        warnings.filters.extend(received + own)  # type: ignore[attr-defined]


def _describe(entry: tuple[Any, ...]) -> _Filter:
    """Returns a filter as plain data."""
    action, message, category, module, line = entry
    message, module = (
        (text.pattern, text.flags) if isinstance(text, re.Pattern) else text
        for text in (message, module)
    )
    return action, message, category.__module__, category.__name__, module, line


def _build(description: _Filter) -> tuple[Any, ...] | None:
    """Returns the filter that was described, or None if its category is not loaded here."""
    action, message, home, name, module, line = description
    category = getattr(sys.modules.get(home), name, None)
    if not isinstance(category, type):
        return None
    message, module = (
        re.compile(*text) if isinstance(text, tuple) else text for text in (message, module)
    )
    return action, message, category, module, line


class _Probe(Warning):
    """A warning that is raised only to read the version of the filters."""


def _registry_version() -> Any:
    """Returns the version of the filters. A change voids every record of warnings shown."""
    registry: dict[Any, Any] = {}
    filters: Any = warnings.filters
    filters.insert(0, ("ignore", None, _Probe, None, 0))  # `simplefilter` would count as a change.
    try:
        warnings.warn_explicit("", _Probe, "", 0, registry=registry)
    finally:
        filters.remove(("ignore", None, _Probe, None, 0))
    return registry.get("version")


@functools.lru_cache(maxsize=1)
def _namespaces(module_count: int) -> list[dict[str, Any]]:
    """Returns the namespace of each module. It is listed again only when their number changes.

    A large library brings thousands, and a cell takes several readings.
    """
    return [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]


def _read_shown() -> dict[str, Any]:
    """Returns the warnings that each library has shown, so that no worker repeats them."""
    version, shown = _registry_version(), {}
    for namespace in [ns for ns in _namespaces(len(sys.modules)) if _REGISTRY in ns]:
        registry, name = namespace[_REGISTRY], namespace.get("__name__", "__main__")
        if registry and registry.get("version") == version and name != "__main__":
            places = [key for key in registry if isinstance(key, tuple) and len(key) == 3]
            shown[name] = [(text, c.__module__, c.__name__, line) for text, c, line in places]
    return {name: places for name, places in shown.items() if places}


def _write_shown(name: str, places: list[tuple[str, str, str, int]] | None) -> None:
    """Sets a module's record of the warnings that it has shown."""
    if name in sys.modules:
        registry: dict[Any, Any] = {"version": _registry_version()}
        for text, home, category, line in places or ():
            registry[text, getattr(sys.modules.get(home), category, Warning), line] = True
        vars(sys.modules[name])[_REGISTRY] = registry


# The loggers of the machinery, which each process sets up for itself.
_KERNELS_OWN = ("IPKernelApp", "traitlets", "tornado", "asyncio", "ipykernel", "tfalloc_magic")


def loggers() -> list[logging.Logger]:
    """Returns the loggers whose settings are the notebook's to change."""
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root] + [
        logger
        for logger in named
        if isinstance(logger, logging.Logger) and not logger.name.startswith(_KERNELS_OWN)
    ]


def _read_logging() -> dict[str, Any]:
    """Returns the levels of the loggers. `log_handlers` has their handlers."""
    state: dict[str, Any] = {"disable": logging.root.manager.disable}
    for logger in loggers():
        if logger.level or logger.disabled or not logger.propagate:
            state[f"level {logger.name}"] = (logger.level, logger.disabled, logger.propagate)
    return state


def _write_logging(key: str, value: Any) -> None:
    """Sets one of the values that `_read_logging` returns."""
    kind, _, name = key.partition(" ")
    logger = logging.getLogger(name)
    if kind == "disable":
        logging.disable(value or logging.NOTSET)
    else:
        level, logger.disabled, logger.propagate = value or (logging.NOTSET, False, True)
        logger.setLevel(level)


_filters = _Filters()

PROVIDERS = [
    StateProvider("warnings", "warnings", _filters.read, _filters.write),
    StateProvider("shown warnings", "warnings", _read_shown, _write_shown),
    StateProvider("logging", "logging", _read_logging, _write_logging),
]
