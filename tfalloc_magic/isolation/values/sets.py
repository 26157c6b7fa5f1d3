"""Transfers sets so that they keep their order, from which notebooks number words and classes.

A set iterates in the order of its hash table, which depends on its whole history. So it goes with
its *layout*: which slots are taken, and by what hashes. Where the items have those hashes, the
table is written again as it was. Elsewhere no table can give that order, and the set gets a
subclass that remembers it. That is so for objects that hash by address, and for strings if the
kernel's seed is not known (hashing.py).

Python has no interface for either, so this module writes the struct of `cpython/setobject.h`.
"""

import ctypes
import operator
from array import array
from collections.abc import Iterator
from itertools import compress, zip_longest
from typing import Any, NamedTuple

from tfalloc_magic.isolation.values.records import CONTAINER, FROZEN, TOLERANT, UNSET, Reduction
from tfalloc_magic.system.notices import say_once

Content = tuple[tuple[Any, ...], bytes]
"""A set's items in order, and its layout."""

_SLOT = 16  # The bytes of a pointer and a hash.
_SMALL = 8  # A table with this many slots is within the set.
_REMOVED = -1  # The hash in a slot whose item has been removed.


class _Struct(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_char * (object.__basicsize__ - 8)),
        *((name, ctypes.c_ssize_t) for name in ("type", "fill", "used", "mask", "table", "hash")),
        ("finger", ctypes.c_ssize_t),  # Where `pop` goes on.
        ("small", ctypes.c_ssize_t * (2 * _SMALL)),
        ("weak_references", ctypes.c_void_p),
    )


def _api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_copy = _api("PyBytes_FromStringAndSize", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
_allocate = _api("PyMem_Malloc", ctypes.c_void_p, ctypes.c_size_t)
_free = _api("PyMem_Free", None, ctypes.c_void_p)
_hold = _api("Py_IncRef", None, ctypes.py_object)
_TABLE, _MASK = operator.attrgetter("table"), operator.attrgetter("mask")


def _find_marker() -> int:
    """Returns what a slot points to once its item has been removed, or 0 for an unknown struct."""
    probe = {0, 1}
    probe.remove(0)
    struct = _Struct.from_address(id(probe))
    if ctypes.sizeof(struct) != set.__basicsize__ or struct.small[1:4] != [_REMOVED, id(1), 1]:
        return 0
    return int(struct.small[0])


_MARKER = _find_marker()


def read(group: Any) -> Content:
    """Returns the content of a set or frozenset, without calling an override of the user's."""
    if type(group) in _ORDERED:
        return tuple(group), _orders[id(group)].layout
    base: Any = set if isinstance(group, set) else frozenset
    if base.__len__(group) < 2 or not _MARKER:
        return tuple(base.__iter__(group)), b""
    # One call of C code reads both, so that no other thread can free the table in between.
    one = [_Struct.from_address(id(group))]
    sizes = map(_SLOT.__mul__, map((1).__add__, map(_MASK, one)))
    tables = map(_copy, map(_TABLE, one), sizes)
    items, table = next(zip(map(tuple, map(base.__iter__, [group])), tables, strict=True))
    words = array("q", table)
    hashes = words[1::2]
    hashes.append(one[0].finger)
    return items, bytes(map(bool, words[::2])) + hashes.tobytes()


def fill(group: Any, content: Content) -> None:
    """Replaces the content of a set."""
    set.clear(group)
    set.update(group, content[0])
    _arrange(group, *content)


def make_frozen(items: tuple[Any, ...], layout: bytes) -> frozenset[Any]:
    """Returns a frozenset with this content."""
    _arrange(group := frozenset(items), items, layout)
    return group


def reduce(group: Any) -> Reduction:
    """Reduces one of the `KINDS`."""
    if isinstance(group, set):
        return Reduction(set, (), fill, read(group), CONTAINER)
    return Reduction(make_frozen, read(group), flags=FROZEN | TOLERANT)


def _arrange(group: Any, items: tuple[Any, ...], layout: bytes) -> None:
    """Puts a set that has these items in their order."""
    if _orders.pop(id(group), None):
        _set_class(group, KINDS[type(group)])
    found, own_layout = read(group)
    is_in_order = all(map(operator.is_, found, items))
    if not own_layout or len(found) != len(items) or (is_in_order and own_layout == layout):
        return
    size = len(layout) // 9
    hashes = array("q", layout[size:])
    slots = (slot for slot in compress(range(size), layout) if hashes[slot] != _REMOVED)
    fitting = {}
    for slot, item in zip_longest(slots, items, fillvalue=UNSET):
        if slot is UNSET or item is UNSET or hashes[slot] != hash(item):
            break
        fitting[slot] = item
    else:
        _write_table(group, fitting, hashes)
        return
    if not is_in_order and type(group).__module__ == "__main__":
        say_once(f"A {type(group).__name__} has another order in this process. Use sorted().")
    elif not is_in_order and type(group) in KINDS:
        _orders[id(group)] = _Order(array("q", map(id, items)), layout, [])
        _set_class(group, OrderedSet if type(group) is set else OrderedFrozenSet)


def _write_table(group: Any, items: dict[int, Any], hashes: "array[int]") -> None:
    """Moves a set's items to these slots. The last of the `hashes` is the finger."""
    finger, size = hashes.pop(), len(hashes)
    words = array("q", bytes(size * _SLOT))
    words[::2] = array("q", [_MARKER if value == _REMOVED else 0 for value in hashes])
    words[1::2] = hashes
    for slot, item in items.items():
        words[2 * slot] = id(item)
    small = id(group) + _Struct.small.offset
    if not (table := small if size == _SMALL else _allocate(size * _SLOT)):
        raise MemoryError
    if isinstance(group, set):  # Another thread may change it, so its references are not reused.
        list(map(_hold, items.values()))
        set.clear(group)
    struct = _Struct.from_address(id(group))
    old, used = struct.table, len(items)
    fields = array("q", [used + hashes.count(_REMOVED), used, size - 1, table, -1, finger])
    if table == small:
        fields += words
    else:
        ctypes.memmove(table, words.buffer_info()[0], size * _SLOT)
    start = _Struct.fill.offset  # One assignment, so that no thread sees half of it.
    memoryview(struct).cast("B")[start : start + 8 * len(fields)] = fields.tobytes()
    if old != small:
        _free(old)


# Sets whose order no table can give


class _Order(NamedTuple):
    """What a set remembers if no table can give its order."""

    ids: "array[int]"
    """Only the items' ids, so that an item is freed when it is removed from the set."""
    layout: bytes
    """The layout that arrived, which may fit again in the next process."""
    to_pop: list[Any]


_orders: dict[int, _Order] = {}


def _set_class(group: Any, cls: type) -> None:
    """Does what Python refuses for a built-in class. The subclasses add nothing to the struct."""
    _hold(cls)
    _Struct.from_address(id(group)).type = id(cls)


class _Ordered:
    """A set that iterates in the order in which it arrived. Items added since come last."""

    __slots__ = ()

    def __new__(cls, items: Any = ()) -> Any:
        return KINDS[cls](items)

    def __iter__(self) -> Iterator[Any]:
        items = {id(item): item for item in KINDS[type(self)].__iter__(self)}
        first = [items.pop(key) for key in _orders[id(self)].ids if key in items]
        return iter([*first, *items.values()])

    def copy(self) -> Any:
        """Returns a set with the same order."""
        if isinstance(self, frozenset):
            return self
        fill(twin := set[Any](), read(self))
        return twin

    __copy__ = copy

    def __repr__(self) -> str:
        if not (text := repr(list(self))[1:-1]):
            return "set()"
        return f"{{{text}}}" if isinstance(self, set) else f"frozenset({{{text}}})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.pretty(KINDS[type(self)](self))

    def __reduce__(self) -> Any:
        return KINDS[type(self)], (list(self),)  # The user's pickles must not need us.

    def __del__(self, forget: Any = _orders.pop) -> None:
        forget(id(self), None)


class OrderedSet(_Ordered, set[Any]):
    """What a set becomes where its items hash differently."""

    __slots__ = ()

    def pop(self) -> Any:
        """Removes and returns the first item."""
        queue = _orders[id(self)].to_pop
        while self:
            queue += [] if queue else reversed(list(self))
            if (item := queue.pop()) in self:
                self.remove(item)
                return item
        return super().pop()


class OrderedFrozenSet(_Ordered, frozenset[Any]):
    """What a frozenset becomes where its items hash differently."""

    __slots__ = ()


_ORDERED: dict[type, Any] = {OrderedSet: set, OrderedFrozenSet: frozenset}
OrderedSet.__name__, OrderedFrozenSet.__name__ = "set", "frozenset"
KINDS: dict[type, Any] = {set: set, frozenset: frozenset, **_ORDERED}
"""The classes of sets, each with the one that it stands for."""
