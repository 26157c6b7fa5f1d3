"""Makes one record of many plain objects, with no Python call per object.

A `Search` finds the plain objects under a value, a whole level of the graph at a time. They become
the members of a `Batch`, whose record is:

    head:  how many objects of each class          ──>  empty shells
    body:  the immutable members, pickled whole    ──>  the rest of the members
           the tables of the others (layouts.py)   ──>  their state, written in place

Each member has the same position at both ends, and that is its identity. Before pickle sees a
table, its memo is seeded with the members and with the objects outside, so that pickle writes each
of those as a number and copies only texts, numbers and tuples.
"""

import copyreg
import gc
import io
import operator
import pathlib
import pickle
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tfalloc_magic.isolation.values import arrays, layouts, modules, sets
from tfalloc_magic.isolation.values.instances import (
    ATOMS,
    NAMED_FLOATS,
    SOLE_DICT,
    may_hold_named_float,
    reduce_path,
)
from tfalloc_magic.isolation.values.layouts import (
    ARRAYS,
    VIEWS,
    WITH_ZONE,
    Layout,
    Table,
    dicts_of,
    flatten,
)
from tfalloc_magic.isolation.values.records import (
    CONTAINER,
    FROZEN,
    Label,
    NotTransferable,
    Reduction,
    per_class,
)
from tfalloc_magic.isolation.values.watchdog import steady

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
        pairs = zip(self.layout.aspects, self.tables, strict=True)
        state = [column for aspect, table in pairs if aspect.holds_objects for column in table[1:]]
        return [self.layout.contents(self.members), *state] if self.layout.is_value else state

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
    return cls in _LEAVES or (
        issubclass(cls, np.generic | np.dtype) and not issubclass(cls, np.void)
    )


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
            cls = sets.KINDS.get(cls, cls)
            if cls in (tuple, frozenset) and depth < _MAX_NESTING:
                # Tuples that share their parts would otherwise multiply at each level.
                items = list(flatten(by_id(objects).values() if depth > 1 else objects))
                if cls is tuple:
                    nested.append(items)
                else:
                    # A frozenset is hashed as it is unpickled, when no member has its state yet.
                    # If it can be copied all the same, the empty entry says that there was one.
                    found[cls] += objects if references([items], depth + 1) else []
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
class Contents:
    """A batch's members in their present state, and what they refer to besides each other."""

    groups: list[Group] = field(default_factory=list)
    """The first holds only the root, if there is one."""
    outside: ById = field(default_factory=dict)
    """The objects that need records."""
    borrowed: ById = field(default_factory=dict)
    """The members of other batches."""
    mentions: Counter[type] = field(default_factory=Counter)
    """How often the members refer to objects of each class."""


@dataclass(kw_only=True)
class Search(Contents):
    """The contents of a batch that is yet to be made, less what the link knows in another way."""

    known: list[KeysView[int]]
    """The ids of the objects that have a record, or are to get one."""
    taken: KeysView[int]
    """The ids of the members of other batches."""
    layout_of: Callable[[type], Layout | None]
    split_bases: Callable[[], set[int]]
    """Returns the ids of the arrays of which the other end has only a view."""
    ids: dict[int, None] = field(default_factory=dict)
    """The ids of the members that have been found."""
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
        self.borrowed |= _take(fresh, fresh.keys() & self.taken)
        for known in self.known:
            self.outside |= _take(fresh, fresh.keys() & known)
        _take(fresh, fresh.keys() & self.outside.keys())
        if not fresh:
            return []
        if cls is np.ndarray:
            return self._sort_arrays(fresh)
        layout, members = self.layout_of(cls), list(fresh.values())
        unfit = members if layout is None else misfits(layout, members)
        self.outside |= _take(fresh, map(id, unfit))
        self.ids.update(dict.fromkeys(fresh))
        return [(layout, list(fresh.values()) if unfit else members)] if layout and fresh else []

    def _sort_arrays(self, fresh: ById) -> list[tuple[Layout, list[Any]]]:
        """Makes members of the small arrays, and of the views that make up most of a larger one."""
        split, small, views = self.split_bases(), [], defaultdict(list)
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
        self.ids.update(dict.fromkeys(_take(fresh, map(id, [*small, *rows]))))
        self.outside |= fresh
        return [(layout, found) for layout, found in ((ARRAYS, small), (VIEWS, rows)) if found]


def _cover_their_base(views: list[Any]) -> bool:
    """Tells whether views are worth sending their base for, which is too large to be a member."""
    root = arrays.root_of(views[0])
    usable = arrays.may_be_view(root) and root.flags.forc and root.nbytes > SMALL_ARRAY
    return usable and len(views) > 1 and 2 * sum(view.nbytes for view in views) >= root.nbytes


def misfits(layout: Layout, objects: list[Any]) -> list[Any]:
    """Returns those of these objects that are not as plain as their class is."""
    if issubclass(layout.cls, WITH_ZONE):
        return [] if _zones_pickle(objects) else objects
    if layouts.Attributes in map(type, layout.aspects):
        counts = map(sys.getrefcount, dicts_of(objects))  # That list holds one more reference.
        return list(compress(objects, map((SOLE_DICT + 1).__lt__, counts)))
    return []


# The batch and its record

Rows = list[set[int]]
"""For each group of a batch, some positions within it."""
Listings = dict[int, tuple[int, int]]
"""By the number of a group: the group and aspect whose last column is just its members."""


class Snapshot(NamedTuple):
    """A batch's baseline."""

    tables: list[list[Table]]
    unsent: Rows
    """The members that had been changed at this end when the tables were read."""


@contextmanager
def without_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would go through the new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Batch:
    """A fixed list of objects, in groups of one layout each.

    The first may be the *root*: the container that the batch was found from. Unlike the others, it
    has a record too, by which the members refer to it.
    """

    def __init__(self, groups: Iterable[tuple[Layout, list[Any]]], has_root: bool) -> None:
        self.members: list[Any] = []
        self.spans: list[tuple[Layout, slice]] = []
        for layout, members in groups:
            self.spans.append((layout, slice(len(self.members), len(self.members) + len(members))))
            self.members += members
        self.has_root = has_root
        self.is_empty = False
        """Whether the batch has only been made, and not yet filled."""
        self.arrived: Snapshot | Rows | None = None
        """What the last filling wrote: all of the tables, or some of the members."""
        self._index: tuple[Any, Any] | None = None

    def read(self) -> list[Group]:
        """Returns the members with their present state."""
        return [Group.read(layout, self.members[span]) for layout, span in self.spans]

    def all_rows(self) -> Rows:
        """Returns the positions of all members."""
        return [set(range(span.stop - span.start)) for _, span in self.spans]

    def has(self, obj: Any) -> bool:
        """Tells whether an object is a member."""
        ids = self._sorted_ids()[0]
        place = ids.searchsorted(np.uintp(id(obj)))
        return bool(place < len(ids) and ids[place] == id(obj))

    def positions(self, ids: list[int]) -> Any:
        """Returns where the members with these ids are, as an array."""
        own, order = self._sorted_ids()
        return order[own.searchsorted(np.array(ids, np.uintp))]

    def _sorted_ids(self) -> tuple[Any, Any]:
        if self._index is None:
            own = np.fromiter(map(id, self.members), np.uintp, len(self.members))
            order = own.argsort()
            self._index = own[order], order
        return self._index

    def adopt(self, root: Any) -> None:
        """Puts an object that was here before the batch in the place of its root."""
        shell, layout = self.members[0], self.spans[0][0]
        if shell is not root:
            for aspect in layout.aspects:
                table = aspect.read([shell])
                aspect.clear([root])
                aspect.write([root], table)
            # The link's index may have the shell's id, which no other object must get.
            self.members[0], self._index, self._shell = root, None, shell


def snapshot(groups: list[Group], unsent: Rows | None = None) -> Snapshot:
    """Returns the baseline for the state that has been read."""
    return Snapshot([group.tables for group in groups], unsent or [set() for _ in groups])


def _differing(aspect: layouts.Aspect, old: Table, new: Table) -> set[int]:
    return aspect.differing(old, new)


def changed_rows(baseline: Snapshot, groups: list[Group]) -> Rows:
    """Returns the members whose state the other end lacks."""
    return [
        unsent.union(*map(_differing, group.layout.aspects, tables, group.tables))
        for group, tables, unsent in zip(groups, *baseline, strict=True)
    ]


class _ExactPickler(pickle.Pickler):
    """A slower pickler, which keeps the order of frozensets and the identity of named floats."""

    frozen: dict[int, Reduction | None]
    """By id, the reductions of the frozensets so far, or None for a seed."""

    def persistent_id(self, obj: Any) -> Reduction | None:
        if sets.KINDS.get(type(obj)) is not frozenset:
            return NAMED_FLOATS.get(id(obj))
        if id(obj) not in self.frozen:
            self.frozen[id(obj)] = sets.reduce(obj)
        return self.frozen[id(obj)]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, built: Any) -> Any:
        return built


def _dumps(
    value: Any, seeds: list[Any], reducers: dict[type, Any], exact: bool = False
) -> pickle.PickleBuffer:
    """Pickles a value, with each of the seeds, which must be distinct, as its position."""
    file = io.BytesIO()
    pickler = (_ExactPickler if exact else pickle.Pickler)(file, 5)
    if isinstance(pickler, _ExactPickler):
        pickler.frozen = {id(seed): None for seed in seeds if isinstance(seed, frozenset)}
    ours: dict[type, Any] = {pathlib.PosixPath: reduce_path, Reduction: operator.itemgetter(0, 1)}
    pickler.dispatch_table = {**copyreg.dispatch_table, **ours, **reducers}
    numbers = list(range(len(seeds)))
    pickler.memo = dict(zip(numbers, zip(numbers, seeds, strict=True), strict=True))
    pickler.dump(value)
    if not exact and may_hold_named_float(file.getvalue()):
        return _dumps(value, seeds, reducers, exact=True)
    return pickle.PickleBuffer(file.getvalue())


def _loads(data: memoryview, seeds: list[Any]) -> Any:
    """Undoes `_dumps`. An Unpickler ignores a dict as its memo, so opcodes put the seeds there."""
    seeding = (pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP) * len(seeds)
    # Pickle reads ahead only in a file that can `peek`.
    file = io.BufferedReader(io.BytesIO(b"".join([seeding, data])))
    return _Unpickler(file, buffers=seeds).load()


def _others(outside: Iterable[Any], lenders: Iterable[Batch], positions: list[Any]) -> list[Any]:
    """Returns the objects outside a batch, and the members at these positions in other batches."""
    pairs = zip(lenders, positions, strict=True)
    return [*outside, *flatten(map(batch.members.__getitem__, at.tolist()) for batch, at in pairs)]


def _seeds_of_values(batch: Batch, others: list[Any]) -> list[Any]:
    """Returns what the immutable members may refer to: the shells, and the `others`."""
    spans = batch.spans[batch.has_root :]
    return [*flatten(batch.members[span] for layout, span in spans if not layout.is_value), *others]


def _plain_listings(groups: list[Group], mentions: Mapping[type, int]) -> Listings:
    """Finds the groups that one column lists in order, and that nothing else refers to.

    That is the usual list of rows. It needs no pickling, and its rows need not be seeds.
    """
    alone = {
        id(group.members[0]): number
        for number, group in enumerate(groups)
        if mentions.get(group.layout.cls) == len(group.members)
    }
    return {
        listed: (number, aspect)
        for number, group in enumerate(groups)
        for aspect, table in enumerate(group.tables)
        if (column := table[-1]) and (listed := alone.get(id(column[0])))
        if len(column) == len(groups[listed].members)
        and all(map(operator.is_, column, groups[listed].members))
    }


def _seeds_of_tables(batch: Batch, listings: Listings, others: list[Any]) -> list[Any]:
    spans = enumerate(batch.spans[batch.has_root :], batch.has_root)
    return [*flatten(batch.members[span] for n, (_, span) in spans if n not in listings), *others]


def reduce(batch: Batch, contents: Contents, owners: ById, changed: Rows | None) -> Reduction:
    """Reduces a batch in the state that has been read. `owners` has each borrowed member's batch.

    An end that has the batch already updates only the `changed` members, or all if that is None.
    """
    groups, mentions = contents.groups, contents.mentions
    lent: dict[Batch, list[int]] = defaultdict(list)
    for key in contents.borrowed:
        lent[owners[key]].append(key)
    lenders, positions = tuple(lent), [lender.positions(ids) for lender, ids in lent.items()]
    classes = by_id([group.layout.cls for group in groups if group.layout.is_value])
    outside = tuple((contents.outside | classes).values())
    others = _others(outside, lenders, positions)
    values = [group.members for group in groups if group.layout.is_value]
    reducers = {g.layout.cls: g.layout.reducer for g in groups if g.layout.reducer}
    exact = frozenset in mentions
    whole = _dumps(values, _seeds_of_values(batch, others), reducers, exact) if values else None
    listings = _plain_listings(groups, mentions)
    state_of_all = [list(map(list, group.tables)) for group in groups]
    for number, aspect in listings.values():
        state_of_all[number][aspect][-1] = []
    tables = _dumps(state_of_all, _seeds_of_tables(batch, listings, others), {}, exact)
    kinds = tuple((type(group.layout), group.layout.cls) for group in groups)
    sizes = _dumps([group.layout.describe(group.members) for group in groups], [], {})
    where = _dumps((positions, listings, changed), [], {})
    # The lenders are in the head, so that this batch fails with them and comes after them.
    args = kinds, sizes, batch.has_root, lenders
    state = whole, tables, where, outside, lenders
    return Reduction(_make, args, _fill, state, CONTAINER, Label("batch of objects"))


@steady
def _make(kinds: tuple[Any, ...], sizes: memoryview, has_root: bool, lenders: object) -> Batch:
    made = [kind(cls) for kind, cls in kinds]
    with without_collection():
        shells = [layout.shells(size) for layout, size in zip(made, _loads(sizes, []), strict=True)]
    batch = Batch(zip(made, shells, strict=True), has_root)
    batch.is_empty = True
    return batch


@steady
def _fill(batch: Batch, state: tuple[Any, ...]) -> None:
    whole, data, where, outside, lenders = state
    positions, listings, changed = _loads(where, [])
    for lender in lenders:
        _check_usable(lender)
    with without_collection():
        others = _others(outside, lenders, positions)
        if batch.is_empty and whole is not None:
            values = iter(_loads(whole, _seeds_of_values(batch, others)))
            for layout, span in batch.spans:
                if layout.is_value:
                    batch.members[span] = next(values)
        tables = _loads(data, _seeds_of_tables(batch, listings, others))
        for listed, (number, aspect) in listings.items():
            tables[number][aspect][-1] = batch.members[batch.spans[listed][1]]
        if batch.is_empty:
            _write(batch, tables, None)
            batch.is_empty, batch.arrived = False, Snapshot(tables, [set() for _ in tables])
        else:
            batch.arrived = rows = batch.all_rows() if changed is None else changed
            _write(batch, tables, rows)


def _write(batch: Batch, tables: list[list[Table]], rows: Rows | None) -> None:
    """Gives the members at `rows` a new state. With None, it fills all, and updates `tables`."""
    steps = [
        (group, place, aspect)
        for group, (layout, _) in enumerate(batch.spans)
        for place, aspect in enumerate(layout.aspects)
    ]
    for group, place, aspect in sorted(steps, key=lambda step: step[2].hashes):
        span, table = batch.spans[group][1], tables[group][place]
        if rows is None:
            tables[group][place] = aspect.write(batch.members[span], table)
        elif chosen := sorted(rows[group]):
            members = [batch.members[span.start + row] for row in chosen]
            aspect.clear(members)
            aspect.write(members, layouts.select(table, chosen))


def _check_usable(batch: Any, position: int | None = None) -> None:
    """Raises unless a batch is here, and has this member or else all."""
    if type(batch) not in (Batch, types.SimpleNamespace):
        raise NotTransferable("it shares objects with a value that could not be built")
    if type(batch) is Batch and batch.is_empty:
        wanted = batch.members if position is None else [batch.members[position]]
        if any(member is None for member in wanted):
            raise NotTransferable("it is needed to construct itself")


def reduce_member(batch: Batch, member: Any, is_there: bool) -> Reduction:
    """Reduces a member to its position. A root that `is_there` already joins the batch there."""
    args = batch, int(batch.positions([id(member)])[0])
    label = Label(type(member).__name__)
    return Reduction(_member, args, _adopt if is_there else None, batch, FROZEN | CONTAINER, label)


def _member(batch: Batch, position: int) -> Any:
    _check_usable(batch, position)
    return batch.members[position]


@steady
def _adopt(root: Any, batch: Batch) -> None:
    _check_usable(batch)
    if type(batch) is Batch:
        batch.adopt(root)


def reduce_former(batch: Batch) -> Reduction:
    """Reduces an earlier link's batch to its members, as a parked record may still refer to it."""
    return Reduction(_make_former, (batch.members,), flags=FROZEN | CONTAINER)


def _make_former(members: list[Any]) -> Any:
    return types.SimpleNamespace(members=members)
