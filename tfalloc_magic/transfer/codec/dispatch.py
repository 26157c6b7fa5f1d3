"""Chooses the reducer for each object.

A reducer takes an object and returns a `Reduction`, or None if the object is not of its kind. It
raises `NotTransferable` for an object of its kind that cannot leave the process.
"""

import datetime
import functools
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfalloc_magic.transfer import plugins, setup_values
from tfalloc_magic.transfer.codec.batches import batch
from tfalloc_magic.transfer.codec.ownership import ATOMS, CONTAINERS, NUMBERS
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.records import (
    CONTAINER,
    FROZEN,
    NEEDS_ALL_PARTS,
    TOLERANT,
    Reduction,
    package_of,
)
from tfalloc_magic.transfer.reducers import arrays, definitions, instances, modules, users_modules

# Immutable, so that a copy is as good as the original.
VALUES = ATOMS | {
    tuple, frozenset, range, slice, type(...), type(NotImplemented), datetime.time,
    pathlib.PosixPath, *(type(np.dtype(number)) for number in {*NUMBERS, np.bool_}),
}  # fmt: skip
DEFINITIONS = (type, types.FunctionType)
_CACHED = type(functools.lru_cache(len))
_BY_TYPE: dict[type, Callable[[Any], Reduction]] = {
    **dict.fromkeys(CONTAINERS, instances.reduce),
    Placeholder: lambda obj: Reduction(Placeholder, obj._parts, flags=FROZEN),
    Reduction: lambda reduction: reduction,
    batch.Batch: batch.reduce_former,
    types.CodeType: definitions.reduce_code,
    types.CellType: definitions.reduce_cell,
    definitions.Source: definitions.reduce_source,
    functools.cached_property: definitions.reduce_cached_property,
}
# There is one of each in a process, and a copy would be cut off from its effects.
_SINGLETONS = (
    ("sys", "stdin"), ("sys", "stdout"), ("sys", "stderr"), ("sys", "path"), ("sys", "modules"),
    ("os", "environ"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"),
    ("matplotlib", "rcParams"), ("builtins", "__dict__"),
)  # fmt: skip


class Dispatcher:
    """The choice of reducers for one pass over one namespace, with the names looked up so far."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        # A name that its module lacks, such as `__dict__`, stands for the module's own dict.
        self.singletons = {
            id(vars(sys.modules[module]).get(name, vars(sys.modules[module]))): (module, name)
            for module, name in _SINGLETONS
            if module in sys.modules
        } | setup_values.names_by_id()
        # Each entry holds its object, so that the id is not reused.
        self._names: dict[int, tuple[Any, tuple[str, str] | None]] = {}
        self._module_members: dict[str, dict[int, str]] = {}

    def name_of(self, obj: Any) -> tuple[str, str] | None:
        """Returns the module and path by which another process can import a function or class."""
        if id(obj) not in self._names:
            self._names[id(obj)] = obj, modules.name_of(obj) or _public_name(obj)
        return self._names[id(obj)][1]

    def reduce(self, obj: Any) -> Reduction:
        """Takes any object apart."""
        cls = type(obj)
        if cls in VALUES or issubclass(cls, np.generic | np.dtype):
            return Reduction(_identity, (obj,), flags=FROZEN | TOLERANT)
        if id(obj) in self.singletons:
            return modules.by_name(*self.singletons[id(obj)])
        if cls in _BY_TYPE:
            return _BY_TYPE[cls](obj)
        if issubclass(cls, np.ndarray):
            return arrays.reduce(obj)
        if cls is types.FunctionType and vars(obj) and not self.name_of(obj):
            reductions = (plugin.reduce_function(obj) for plugin in plugins.PLUGINS)
            if reduction := next(filter(None, reductions), None):
                return reduction
        if issubclass(cls, (*DEFINITIONS, _CACHED)):
            if name := self.name_of(obj):
                return modules.by_name(*name)
            if cls is types.FunctionType:
                return definitions.reduce_function(obj, self.namespace)
            return definitions.reduce_cached(obj) if cls is _CACHED else _reduce_class(obj)
        if issubclass(cls, types.ModuleType):
            if cls is types.ModuleType and not modules.has_name(obj):
                return definitions.reduce_unlisted_module(obj)
            if modules.is_users(obj) and obj.__name__ != "__main__":
                return users_modules.reduce(obj, self.reduce)
            name = _public_name(obj)
            return modules.by_name(*name) if name else modules.reduce_module(obj)
        plugin = plugins.owner(cls)
        return (plugin and plugin.reduce(obj)) or self._reduce_instance(obj)

    def _reduce_instance(self, obj: Any) -> Reduction:
        """Reduces an instance of the user's class or of an ordinary library's."""
        cls = type(obj)
        if cls.__name__.endswith("Shell") and "IPython" in sys.modules and obj is _running_shell():
            return Reduction(_running_shell, (), flags=FROZEN)
        home, package = sys.modules.get(cls.__module__), package_of(cls.__module__)
        if not (home and self.name_of(cls)) or modules.is_users(home):
            reduction = instances.reduce(obj)
            for plugin in plugins.PLUGINS:
                reduction = plugin.extend(obj, reduction)
            return reduction
        # A sentinel, such as dataclasses.MISSING, is compared by identity.
        stateless = cls.__basicsize__ <= 32 and not instances.attributes_of(obj)
        standard = package in sys.stdlib_module_names
        if (stateless or standard) and (name := self._members(cls.__module__).get(id(obj))):
            return modules.by_name(cls.__module__, name)
        reduction = instances.reduce(obj)
        if package == "pandas":
            reduction = reduction._replace(state=_without_caches(reduction.state))
        # These hold whatever the user puts in them, and are of use without some of it.
        holder = cls.__module__ in ("collections", "types", "argparse")
        return reduction._replace(
            flags=reduction.flags | (CONTAINER if holder else NEEDS_ALL_PARTS)
        )

    def _members(self, module: str) -> dict[int, str]:
        """Returns the names of a module's members by their ids. `_` is only the last result."""
        if module not in self._module_members:
            self._module_members[module] = {
                id(value): key
                for key, value in list(vars(sys.modules[module]).items())
                if key != "_" and (module, key) not in modules.reassigned
            }
        return self._module_members[module]


def _reduce_class(cls: type) -> Reduction:
    reduction = definitions.reduce_class(cls)
    for plugin in plugins.PLUGINS:
        reduction = plugin.extend_class(cls, reduction)
    return reduction


def _identity(value: Any) -> Any:
    return value


def _running_shell() -> Any:
    return modules.find("IPython", "get_ipython")()


def _public_name(obj: Any) -> tuple[str, str] | None:
    return next(filter(None, (plugin.public_name(obj) for plugin in plugins.PLUGINS)), None)


def _without_caches(state: Any) -> Any:
    """Removes the caches that pandas pickles, or reading a frame would look like changing it."""
    if type(state) is tuple:
        if state and type(state[-1]) is dict and state[-1].keys() == {"_cache"}:
            state = state[:-1]
        return tuple(map(_without_caches, state))
    if type(state) is dict and "_cache" in state:
        return {key: value for key, value in state.items() if key != "_cache"}
    return state
