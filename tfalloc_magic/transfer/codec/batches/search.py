"""Finds the plain objects under a value, a whole level of the graph at a time."""

import operator
import pathlib
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, KeysView
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from tfalloc_magic.transfer.codec.batches import layouts
from tfalloc_magic.transfer.codec.batches.columns import Table, dicts_of, flatten
from tfalloc_magic.transfer.codec.batches.layouts import ARRAYS, VIEWS, WITH_ZONE, Layout
from tfalloc_magic.transfer.codec.ownership import ATOMS
from tfalloc_magic.transfer.records import per_class
from tfalloc_magic.transfer.reducers import arrays, modules

SMALL_ARRAY = 64 << 10
"""Up to this many bytes, a copy of an array costs less than a record."""
_MAX_NESTING = 50  # Of tuples, which pickle follows by recursion.
_LEAVES = (ATOMS | {range, type(...), pathlib.PosixPath}) - {*WITH_ZONE}

ById = dict[int, Any]


@dataclass
class Group:
    """The members of one layout, with a table for each of its aspects."""

    layout: Layout
    members: list[Any]
    tables: list[Table]

    @classmethod
    def read(cls, layout: Layout, members: list[Any]) -> "Group":
        """Returns these members with their present state."""
        return cls(layout, members, [aspect.read(members) for aspect in layout.aspects])

    def columns(self) -> list[list[Any]]:
        """Returns all that the members hold."""
        if not self.tables:
            return [self.layout.contents(self.members)]
        pairs = zip(self.layout.aspects, self.tables, strict=True)
        return [column for aspect, table in pairs if aspect.holds_objects for column in table[1:]]

    def extend(self, other: "Group") -> None:
        """Adds more members of the same layout."""
        self.members += other.members
        for column, more in zip(flatten(self.tables), flatten(other.tables), strict=True):
            column += more


def by_id(objects: Iterable[Any]) -> ById:
    """Returns the objects by their ids. They must be in a collection, as this reads them twice."""
    return dict(zip(map(id, objects), objects, strict=True))


@per_class
def _is_leaf(cls: type) -> bool:
    """Tells whether pickle copies the instances well, and they hold nothing with an identity."""
    return cls in _LEAVES or (issubclass(cls, np.generic | np.dtype) and cls is not np.void)


def _by_class(column: list[Any]) -> dict[type, list[Any]]:
    """Sorts the entries of a column by their classes, and drops the leaves."""
    present = set(map(type, column))
    wanted = {cls for cls in present if not _is_leaf(cls)}
    if wanted and wanted != present:
        column = list(compress(column, map(wanted.__contains__, map(type, column))))
    if len(wanted) < 2:
        return dict.fromkeys(wanted, column)
    found = defaultdict(list)
    for entry in column:
        found[type(entry)].append(entry)
    return found


def _zones_pickle(moments: list[Any]) -> bool:
    """Tells whether pickle can find the classes of these datetimes' time zones."""
    zones = set(map(type, map(operator.attrgetter("tzinfo"), moments))) - {type(None)}
    return all(map(modules.name_of, zones))


def references(columns: list[list[Any]], depth: int = 0) -> dict[type, list[Any]]:
    """Returns what the columns hold, also within tuples, that pickle cannot be left to copy."""
    found: dict[type, list[Any]] = defaultdict(list)
    while columns:
        nested = []
        for cls, objects in flatten(_by_class(column).items() for column in columns):
            if cls in (tuple, frozenset) and depth < _MAX_NESTING:
                # Tuples that share their parts would otherwise multiply at each level.
                items = list(flatten(by_id(objects).values() if depth > 1 else objects))
                if cls is tuple:
                    nested.append(items)
                # A frozenset is hashed as it is unpickled, when no member has its state yet.
                elif references([items], depth + 1):
                    found[cls] += objects
            elif cls not in WITH_ZONE or not _zones_pickle(objects):
                found[cls] += objects
        columns, depth = nested, depth + 1
    return found


def _take(objects: ById, keys: Iterable[int]) -> ById:
    return {key: objects.pop(key) for key in keys}


def _base_counts(views: list[Any]) -> list[int]:
    return [sys.getrefcount(view.base) for view in views]


_SOLE_BASE = _base_counts([np.zeros(1)[:]])[0]


@dataclass
class Rules:
    """What a search must leave out, because the link knows it in another way."""

    known: list[KeysView[int]]
    """The ids of the objects that have a record, or are to get one."""
    members: KeysView[int]
    """The ids of the members of other batches."""
    layout_of: Callable[[type], Layout | None]
    split_bases: Callable[[], set[int]]
    """Returns the ids of the arrays of which the other end has only a view."""


@dataclass
class Search:
    """The members of a batch that is yet to be made, and what they refer to."""

    rules: Rules
    groups: list[Group] = field(default_factory=list)
    """The first holds only the root, if there is one."""
    outside: ById = field(default_factory=dict)
    """The objects that need records."""
    borrowed: ById = field(default_factory=dict)
    """The members of other batches."""
    ids: dict[int, None] = field(default_factory=dict)
    mentions: Counter[type] = field(default_factory=Counter)
    """How often the members refer to objects of each class."""
    size: int = 0
    """How many items, attributes and the like the members hold."""

    def add_root(self, layout: Layout, root: Any) -> list[list[Any]]:
        """Makes an object the first member, and returns its columns."""
        self.groups.append(Group.read(layout, [root]))
        return self.groups[0].columns()

    def run(self, columns: list[list[Any]]) -> None:
        """Adds all plain objects that the columns lead to."""
        found: list[Group] = []
        while columns:
            self.size += sum(map(len, columns))
            level, columns = references(columns), []
            for cls, objects in level.items():
                self.mentions[cls] += len(objects)
                for layout, members in self._sort(cls, by_id(objects)):
                    found.append(Group.read(layout, members))
                    columns += found[-1].columns()
        merged: dict[Layout, Group] = {}
        for group in found:
            if (first := merged.setdefault(group.layout, group)) is not group:
                first.extend(group)
        self.groups += merged.values()

    def _sort(self, cls: type, fresh: ById) -> list[tuple[Layout, list[Any]]]:
        """Returns the new members among objects of one class, and notes the others."""
        _take(fresh, fresh.keys() & self.ids.keys())
        self.borrowed |= _take(fresh, fresh.keys() & self.rules.members)
        for known in self.rules.known:
            self.outside |= _take(fresh, fresh.keys() & known)
        _take(fresh, fresh.keys() & self.outside.keys())
        if not fresh:
            return []
        if cls is np.ndarray:
            found = self._sort_arrays(fresh)
            self.outside |= fresh
            for _, members in found:
                self.ids.update(dict.fromkeys(map(id, members)))
            return found
        layout, members = self.rules.layout_of(cls), list(fresh.values())
        if layout is None or not fits(layout, members):
            self.outside |= fresh
            return []
        self.ids.update(dict.fromkeys(fresh))
        return [(layout, members)]

    def _sort_arrays(self, fresh: ById) -> list[tuple[Layout, list[Any]]]:
        """Takes out the small arrays, and the views that make up most of a larger one."""
        split, small, views = self.rules.split_bases(), [], defaultdict(list)
        for array, count in zip(fresh.values(), _base_counts(list(fresh.values())), strict=True):
            base = array.base
            if base is not None and type(base) is not np.ndarray:
                continue
            if array.dtype.hasobject or not array.itemsize or id(arrays.root_of(array)) in split:
                continue
            # What `reshape` returns is a view, but often the only way to its memory.
            if base is None or (count <= _SOLE_BASE and base.flags.owndata):
                if array.nbytes <= SMALL_ARRAY and array.flags.c_contiguous:
                    small.append(array)
            elif array.size:
                views[id(arrays.root_of(array))].append(array)
        rows = [view for some in views.values() if _cover_their_base(some) for view in some]
        _take(fresh, map(id, [*small, *rows]))
        return [(layout, found) for layout, found in ((ARRAYS, small), (VIEWS, rows)) if found]


def _cover_their_base(views: list[Any]) -> bool:
    """Tells whether views are worth sending their base for, which is too large to be a member."""
    root = arrays.root_of(views[0])
    usable = arrays.may_be_view(root) and root.flags.forc and root.nbytes > SMALL_ARRAY
    return usable and len(views) > 1 and 2 * sum(view.nbytes for view in views) >= root.nbytes


def fits(layout: Layout, objects: list[Any]) -> bool:
    """Tells whether these objects are as plain as their class is."""
    cls = layout.cls
    if issubclass(cls, WITH_ZONE):
        return _zones_pickle(objects)
    if issubclass(cls, dict) and cls not in layouts.CONTAINERS and cls.__dictoffset__:
        return not any(map(operator.is_, objects, dicts_of(objects)))  # `self.__dict__ = self`
    return True
