"""Tells which of thousands of dicts have changed, by the number that CPython renews at each change.

Reading those numbers writes to no object, not even its count of references. That is ten times
quicker than looking into the dicts, and spares a fork from copying their pages.
"""

import ctypes
import functools
import sys
from collections.abc import Collection, Iterable
from itertools import filterfalse
from types import ModuleType
from typing import Any

import numpy as np

_MEMORY = np.frombuffer((ctypes.c_int64 * 2**54).from_address(8), np.int64)
"""The whole address space as words, but for the first: NumPy takes the address 0 for none."""
_MOST_UNLISTED = 200


def _word_of(table: dict[Any, Any]) -> int:
    """Returns the version's index in `_MEMORY`. It follows an object's header and a dict's size."""
    return (id(table) + object.__basicsize__ + 8) // 8 - 1


def version_of(table: dict[Any, Any]) -> int:
    """Returns a dict's version. It means nothing unless `HAS_VERSIONS`."""
    return int(_MEMORY.item(_word_of(table)))


def _has_versions() -> bool:
    table = {0: 0}
    before, table[0] = version_of(table), 1
    return version_of(table) != before


HAS_VERSIONS = _has_versions()  # Up to Python 3.13.


class Versions:
    """Some dicts, each with a version that it has had."""

    def __init__(self, tables: Iterable[dict[Any, Any]], versions: Iterable[int]) -> None:
        self._tables = list(tables)  # So that the words stay theirs.
        self._words = np.fromiter(map(_word_of, self._tables), np.int64)
        self._versions = np.fromiter(versions, np.int64).tobytes()

    def changed(self) -> list[int]:
        """Returns the positions of the dicts that may have changed since."""
        if not HAS_VERSIONS:
            return list(range(len(self._tables)))
        now = _MEMORY[self._words]
        if now.tobytes() == self._versions:  # Quicker than NumPy's comparison, for a few.
            return []
        return list(np.flatnonzero(now != np.frombuffer(self._versions, np.int64)).tolist())


def module_names() -> Collection[str]:
    """Returns the names in `sys.modules`, as the same object for as long as that is unchanged."""
    return _module_names_at(version_of(sys.modules) if HAS_VERSIONS else object())


@functools.lru_cache(maxsize=1)
def _module_names_at(version: object) -> Collection[str]:
    return dict.fromkeys(sys.modules)


def modules_since(earlier: Collection[str]) -> list[str]:
    """Returns the names that an earlier result of `module_names` lacks."""
    now = module_names()
    return [] if now is earlier else list(filterfalse(earlier.__contains__, now))


class ModulesWith:
    """Finds the modules that have a global of a given name. Most are looked into only once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._list(())

    def _list(self, names: Collection[str]) -> None:
        tables = [vars(m) if type(m) is ModuleType else {} for m in map(sys.modules.get, names)]
        self._versions = Versions(tables, map(version_of, tables))
        self._names, self._listed = names, list(names)
        self._had = [key for key, table in zip(names, tables, strict=True) if self._name in table]

    def namespaces(self) -> list[dict[str, Any]]:
        """Returns the namespaces of those modules."""
        unlisted = modules_since(self._names)
        any_has_gone = len(self._listed) + len(unlisted) != len(sys.modules)
        if any_has_gone or len(unlisted) > _MOST_UNLISTED:
            self._list(module_names())
        changed = [self._listed[at] for at in self._versions.changed()]
        suspects = map(sys.modules.get, {*self._had, *changed, *unlisted})
        return [vars(m) for m in suspects if type(m) is ModuleType and self._name in vars(m)]
