"""Says which kinds of objects can be members of a batch, and how many of one kind are read at once.

A `Layout` stands for a class. It qualifies only if a record would carry no more than the layout
does. Its state is made of `Aspect`s, such as its items or its attributes.

A *table* has one aspect of many objects as flat lists: first how many entries each object has, and
then one or more columns of the entries. For the dicts `{"a": 1}` and `{"b": 2, "c": 3}`, the table
is `[[1, 2], ["a", "b", "c"], [1, 2, 3]]`.

A table is what goes to the other end, and also the baseline: it keeps its entries alive, so a later
table shows any change by their identity. The loops are `map` and `itertools`, which run in C.
"""

import datetime
import operator
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, chain, compress, islice, repeat
from typing import Any

import numpy as np

from tfalloc_magic.isolation.values import arrays, instances, modules, plugins, sets
from tfalloc_magic.isolation.values.records import StandIn
from tfalloc_magic.system.imports import package_of

Table = list[list[Any]]
flatten = chain.from_iterable
_NARROW = 12


def run_all(calls: Iterator[Any]) -> None:
    """Makes the calls of a `map`, and drops their results."""
    deque(calls, maxlen=0)


def _table(*columns: Iterable[Any]) -> Table:
    """Reads the columns in one call of C code, so that no other thread can run in between."""
    return list(map(list, columns))


def _split(entries: Iterable[Any], lengths: list[int]) -> Iterator[Iterator[Any]]:
    return map(islice, repeat(iter(entries)), lengths)


class Aspect:
    """One part of the state of objects. No method calls an override of the objects' class."""

    holds_objects = True
    """False if the columns are made by `read`, and so are compared by value and hold no links."""
    hashes = False
    """Whether writing hashes other objects, which must then have their own state already."""

    def read(self, objects: list[Any]) -> Table:
        """Returns the objects' present state."""
        raise NotImplementedError

    def clear(self, objects: list[Any]) -> None:
        """Prepares objects that have a state for `write`."""

    def write(self, objects: list[Any], table: Table) -> Table:
        """Sets the state of empty objects, and returns what `read` would now return."""
        raise NotImplementedError

    def differing(self, old: Table, new: Table) -> set[int]:
        """Returns the positions of the objects whose state differs between two tables."""
        differs: Callable[..., Any] = operator.is_not if self.holds_objects else operator.ne
        pairs: list[Iterable[Any]] = list(zip(old[1:], new[1:], strict=True))
        if is_aligned := old[0] == new[0]:
            pairs = [pair for pair in pairs if any(map(differs, *pair))]
            if not pairs:
                return set()
        before, after = np.array(old[0], int), np.array(new[0], int)
        changed = before != after
        owners = np.repeat(np.flatnonzero(~changed), before[~changed])
        if not is_aligned:  # Only objects that have kept their length can be laid side by side.
            masks = np.repeat(~changed, before).tobytes(), np.repeat(~changed, after).tobytes()
            pairs = [map(compress, pair, masks) for pair in pairs]
        for pair in pairs:
            changed[owners[np.frombuffer(bytes(map(differs, *pair)), bool)]] = True
        return set(np.flatnonzero(changed).tolist())


def select(table: Table, rows: list[int]) -> Table:
    """Returns the table of the objects at these positions, which are in order."""
    starts = [0, *accumulate(islice(table[0], rows[-1] + 1))]
    spans = [slice(starts[row], starts[row + 1]) for row in rows]
    lengths = [table[0][row] for row in rows]
    return [lengths, *(list(flatten(map(column.__getitem__, spans))) for column in table[1:])]


class Items(Aspect):
    """The items of lists or deques."""

    def __init__(self, base: Any, exact: bool) -> None:
        self._base, self._exact = base, exact

    def read(self, objects: list[Any]) -> Table:
        if self._exact:
            return _table(map(len, objects), flatten(objects))
        return _table(map(self._base.__len__, objects), flatten(map(self._base.__iter__, objects)))

    def clear(self, objects: list[Any]) -> None:
        run_all(map(self._base.clear, objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        run_all(map(self._base.extend, objects, _split(table[1], table[0])))
        return table


class SetItems(Aspect):
    """The items of sets. A first column has the layout of each item's set."""

    hashes = True

    def read(self, objects: list[Any]) -> Table:
        items, layouts = zip(*map(sets.read, objects), strict=True)
        lengths = list(map(len, items))
        return _table(lengths, flatten(map(repeat, layouts, lengths)), flatten(items))

    def write(self, objects: list[Any], table: Table) -> Table:
        lengths, layouts, items = table
        for group, length, end in zip(objects, lengths, accumulate(lengths), strict=True):
            sets.fill(
                group, (tuple(items[end - length : end]), layouts[end - 1] if length else b"")
            )
        return table

    def differing(self, old: Table, new: Table) -> set[int]:
        return super().differing(old[::2], new[::2])


class Pairs(Aspect):
    """The keys and values of dicts."""

    hashes = True

    def __init__(self, cls: type) -> None:
        self._base: Any = OrderedDict if cls is OrderedDict else dict
        self._exact = cls is self._base

    def read(self, objects: list[Any]) -> Table:
        base = self._base
        lengths = map(len if self._exact else base.__len__, objects)
        keys = objects if self._exact else map(base.__iter__, objects)
        return _table(lengths, flatten(keys), flatten(map(base.values, objects)))

    def clear(self, objects: list[Any]) -> None:
        run_all(map(self._base.clear, objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        lengths, keys, values = table
        width = lengths[0] if lengths else 0
        if self._exact and width < min(len(lengths), _NARROW) and set(lengths) == {width}:
            for place in range(width):  # Rows of one width are quicker to fill a field at a time.
                run_all(map(operator.setitem, objects, keys[place::width], values[place::width]))
            return table
        run_all(map(self._base.update, objects, _split(zip(keys, values, strict=True), lengths)))
        return table


def dicts_of(objects: list[Any]) -> list[Any]:
    """Returns each object's own `__dict__`."""
    cls: Any = type(objects[0]) if objects else object
    if cls.__getattribute__ is object.__getattribute__:
        return list(map(vars, objects))  # This is twice as quick.
    return list(map(object.__getattribute__, objects, repeat("__dict__")))


class Attributes(Pairs):
    """The `__dict__` of instances."""

    hashes = False

    def __init__(self) -> None:
        super().__init__(dict)

    def read(self, objects: list[Any]) -> Table:
        return super().read(dicts_of(objects))

    def clear(self, objects: list[Any]) -> None:
        super().clear(dicts_of(objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        lengths, names, values = table
        with suppress(TypeError):  # As pickle does, since Python finds interned names sooner.
            names = list(map(sys.intern, names))
        return super().write(dicts_of(objects), [lengths, names, values])


class Slot(Aspect):
    """One slot of instances. An empty slot has no entry."""

    def __init__(self, descriptor: Any) -> None:
        self._slot = descriptor

    def read(self, objects: list[Any]) -> Table:
        with suppress(AttributeError):
            return [[1] * len(objects), list(map(self._slot.__get__, objects))]
        entries = list(map(self._read_one, objects))
        return _table(map(len, entries), flatten(entries))

    def _read_one(self, obj: Any) -> tuple[Any, ...]:
        try:
            return (self._slot.__get__(obj),)
        except AttributeError:
            return ()

    def clear(self, objects: list[Any]) -> None:
        # Deleting an empty slot would raise, so each is set first.
        run_all(map(self._slot.__set__, objects, repeat(None)))
        run_all(map(self._slot.__delete__, objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        run_all(map(self._slot.__set__, compress(objects, table[0]), table[1]))
        return table


class Class(Aspect):
    """The class of those instances whose `__class__` has been assigned, as %autoreload does."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def read(self, objects: list[Any]) -> Table:
        differs = list(map(operator.is_not, map(type, objects), repeat(self._cls)))
        return [differs, list(map(type, compress(objects, differs)))]

    def clear(self, objects: list[Any]) -> None:
        run_all(map(object.__setattr__, objects, repeat("__class__"), repeat(self._cls)))

    def write(self, objects: list[Any], table: Table) -> Table:
        run_all(map(object.__setattr__, compress(objects, table[0]), repeat("__class__"), table[1]))
        return table


class ArrayContent(Aspect):
    """The shape, type, permission and bytes of small arrays."""

    holds_objects = False
    _TRAITS = tuple(map(operator.attrgetter, ("shape", "dtype", "flags.writeable")))

    def read(self, objects: list[Any]) -> Table:
        traits = (map(trait, objects) for trait in self._TRAITS)
        return _table(repeat(1, len(objects)), *traits, map(np.ndarray.tobytes, objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        for array, shape, dtype, writeable, data in zip(objects, *table[1:], strict=True):
            if not array.flags.writeable:
                array.flags.writeable = True
            if array.shape != shape or array.dtype != dtype:  # The other end did this in place.
                array.resize(len(data) // array.itemsize, refcheck=False)
                if array.dtype != dtype:
                    array.dtype = dtype
                array.resize(shape, refcheck=False)
            array[...] = np.ndarray(shape, dtype, data)
            if not writeable:
                array.flags.writeable = False
        return table


# Layouts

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

    is_value = True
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
    """Named tuples, which are made without their own `__new__`. A subclass may add attributes."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.aspects = (Attributes(),) if cls.__dictoffset__ else ()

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

    is_value = False
    aspects = (ArrayContent(),)

    def describe(self, objects: list[Any]) -> Any:
        return [list(map(operator.attrgetter(name), objects)) for name in ("shape", "dtype")]

    def shells(self, description: Any) -> list[Any]:
        return list(map(np.empty, *description))


class Structures(Layout):
    """Containers and instances that hold nothing but items, attributes and slots."""

    is_value = False

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        base, slots = (cls, ()) if cls is types.SimpleNamespace else instances.layout_of(cls)
        aspects: list[Aspect] = [] if cls in _HARMLESS_BASES else [Class(cls)]
        if base is defaultdict:
            slots = (*slots, vars(defaultdict)["default_factory"])
        aspects += map(Slot, slots)
        if cls.__dictoffset__:
            aspects.append(Attributes())
        if issubclass(base, dict):
            aspects.append(Pairs(cls))
        elif base is set:
            aspects.append(SetItems())
        elif base in CONTAINERS:
            aspects.append(Items(base, exact=cls is base))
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
        return None if cls is object else Structures(cls)
    if f"{package_of(cls.__module__)}.{cls.__name__}" in _VALUES:
        return Layout(cls)
    if plugins.owner(cls) or not all(map(_is_plain, cls.__mro__)) or _has_hooks(cls):
        return None
    if issubclass(cls, tuple):
        return Tuples(cls) if hasattr(cls, "_fields") else None
    # A subclass of OrderedDict cannot be filled quickly without calling its overrides.
    can_be_filled = instances.is_transparent(cls) and not issubclass(cls, OrderedDict)
    return Structures(cls) if can_be_filled else None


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


def _has_hooks(cls: type) -> bool:
    """Tells whether the user has said how a class is pickled. Python's own hooks copy fields."""
    homes = {getattr(hook, "__module__", None) for hook in instances.pickle_hooks(cls)}
    return not homes <= {"dataclasses", "collections"}
