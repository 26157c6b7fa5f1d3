"""Says which kinds of objects can be members of a batch, and how each kind is made and read.

A kind qualifies only if a record of its own would carry no more than its layout does.
"""

import datetime
import operator
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np

from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.codec.batches import columns
from tfalloc_magic.transfer.codec.batches.columns import Aspect, flatten
from tfalloc_magic.transfer.records import StandIn, package_of, per_class
from tfalloc_magic.transfer.reducers import arrays, instances, modules

CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict, Counter)
WITH_ZONE = (datetime.datetime, datetime.time)
# Immutable, and pickled without the help of any object of the notebook's but a time zone.
_VALUES = {
    "pandas.Timestamp", "pandas.Timedelta", "pandas.Period", "fractions.Fraction", "uuid.UUID",
}  # fmt: skip
_HARMLESS_BASES = (*CONTAINERS, object, types.SimpleNamespace)


class Layout:
    """The way in which a batch holds the objects of one class. This one is for immutable values.

    Those are pickled whole. A mutable object is made empty by `shells`, and then given each of its
    `aspects`, so that objects may refer to each other in any way and to any depth.
    """

    aspects: tuple[Aspect, ...] = ()
    reducer: Callable[[Any], Any] | None = None
    """What pickles a value, if not its class."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls

    def contents(self, objects: list[Any]) -> list[Any]:
        """Returns what these values hold."""
        return []

    def describe(self, objects: list[Any]) -> Any:
        """Returns what `shells` needs, as plain data."""
        return len(objects)

    def shells(self, description: Any) -> list[Any]:
        """Returns empty objects, or None for each value."""
        return [None] * description


class Tuples(Layout):
    """Named tuples, which are made without their own `__new__`."""

    def contents(self, objects: list[Any]) -> list[Any]:
        return list(flatten(map(tuple.__iter__, objects)))

    @staticmethod
    def reducer(value: Any) -> Any:
        return tuple.__new__, (type(value), tuple.__add__((), value))


class Views(Layout):
    """Arrays on the memory of a larger one, such as its rows."""

    def contents(self, objects: list[Any]) -> list[Any]:
        return list(map(arrays.root_of, objects))

    @staticmethod
    def reducer(view: Any) -> Any:
        return arrays.reduce_view(view, arrays.root_of(view))[:2]


class Arrays(Layout):
    """Small arrays with memory of their own."""

    aspects = (columns.ArrayContent(),)

    def describe(self, objects: list[Any]) -> Any:
        return [list(map(operator.attrgetter(name), objects)) for name in ("shape", "dtype")]

    def shells(self, description: Any) -> list[Any]:
        return list(map(np.empty, *description))


class Structures(Layout):
    """Containers and instances that hold nothing but items, attributes and slots."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        base, slots = (cls, ()) if cls is types.SimpleNamespace else instances.layout_of(cls)
        aspects: list[Aspect] = [] if cls in _HARMLESS_BASES else [columns.Class(cls)]
        if base is defaultdict:
            slots = (*slots, vars(defaultdict)["default_factory"])
        aspects += map(columns.Slot, slots)
        if cls.__dictoffset__:
            aspects.append(columns.Attributes())
        if issubclass(base, dict):
            aspects.append(columns.Pairs(cls))
        elif base in CONTAINERS:
            aspects.append(columns.Items(base, exact=cls is base))
        self._base, self.aspects = base, tuple(aspects)

    def describe(self, objects: list[Any]) -> Any:
        if self._base is deque:
            return list(map(vars(deque)["maxlen"].__get__, objects))
        return len(objects)

    def shells(self, description: Any) -> list[Any]:
        if self._base is deque:
            return [instances.make_empty(self.cls, limit) for limit in description]
        if self.cls is dict:
            return [{} for _ in range(description)]
        if self.cls is list:
            return [[] for _ in range(description)]
        return list(map(self._base.__new__, repeat(self.cls, description)))


VIEWS, ARRAYS = Views(np.ndarray), Arrays(np.ndarray)


def layout_of(cls: Any) -> Layout | None:
    """Returns the layout for a class other than ndarray, or None if its instances need records."""
    if cls in _HARMLESS_BASES:
        return None if cls is object else _standard(cls)
    if f"{package_of(cls.__module__)}.{cls.__name__}" in _VALUES:
        return Layout(cls)
    if plugins.owner(cls) or not all(map(_is_plain, cls.__mro__)):
        return None
    if issubclass(cls, tuple):
        return Tuples(cls) if hasattr(cls, "_fields") and not _has_hooks(cls, True) else None
    # A subclass of OrderedDict cannot be filled quickly without calling its overrides.
    if instances.is_transparent(cls) and not issubclass(cls, OrderedDict):
        return None if _has_hooks(cls, False) else Structures(cls)
    return None


@per_class
def _standard(cls: type) -> Layout:
    return Structures(cls)


def _is_plain(cls: type) -> bool:
    """Tells whether a class adds nothing that a reducer or a framework would look after."""
    if cls in (*_HARMLESS_BASES, tuple) or cls.__module__ in ("abc", "typing", "collections.abc"):
        return True
    if cls.__module__ != "__main__" and not modules.is_users(sys.modules.get(cls.__module__)):
        return False
    # A batch would delay a `__del__`. A framework's compiled method has state for each instance.
    kinds = set(map(type, vars(cls).values()))
    return "__del__" not in vars(cls) and not any(
        plugins.owner(kind) or issubclass(kind, StandIn) for kind in kinds
    )


def _has_hooks(cls: type, is_tuple: bool) -> bool:
    """Tells whether the user has said how a class is pickled. Python's own hooks copy fields."""
    if not (is_tuple or instances.has_own_pickling(cls)):
        return False
    hooks = [
        vars(parent)[name]
        for parent in cls.__mro__
        if parent not in (*_HARMLESS_BASES, tuple)
        for name in instances.PICKLE_HOOKS
        if name in vars(parent)
    ]
    homes = {getattr(hook, "__module__", None) for hook in hooks}
    return not homes or not homes <= {"dataclasses", "collections"}
