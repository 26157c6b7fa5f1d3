"""Reads and writes one aspect of many objects at once, such as their items or their attributes.

A *table* holds that aspect as flat lists: first how many entries each object has, and then one or
more columns of the entries. For the dicts `{"a": 1}` and `{"b": 2, "c": 3}`, it is
`[[1, 2], ["a", "b", "c"], [1, 2, 3]]`.

A table is what goes to the other end, and also the baseline: it keeps its entries alive, so a later
one shows any change by their identity. The loops are `map` and `itertools`, which run in C.
"""

import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, chain, compress, islice, repeat
from typing import Any

import numpy as np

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
    """The items of lists, deques or sets."""

    def __init__(self, base: Any, exact: bool) -> None:
        self._base, self._exact, self.hashes = base, exact, base is set

    def read(self, objects: list[Any]) -> Table:
        if self._exact:
            return _table(map(len, objects), flatten(objects))
        return _table(map(self._base.__len__, objects), flatten(map(self._base.__iter__, objects)))

    def clear(self, objects: list[Any]) -> None:
        run_all(map(self._base.clear, objects))

    def write(self, objects: list[Any], table: Table) -> Table:
        add = set.update if self._base is set else self._base.extend
        run_all(map(add, objects, _split(table[1], table[0])))
        return self.read(objects) if self._base is set else table  # A set has its own order.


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
            for place in range(width):  # Records are quicker to fill a field at a time.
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
        run_all(
            map(self._slot.__set__, objects, repeat(None))
        )  # Deleting an empty one would raise.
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
