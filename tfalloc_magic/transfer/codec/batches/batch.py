"""Makes one record of many plain objects, and builds or updates them from it.

    head:  how many objects of each class          ──>  empty shells
    body:  the immutable members, pickled whole    ──>  the rest of the members
           the tables of the others (columns.py)   ──>  their state, written in place

Each member has the same position at both ends, and that is its identity. Before pickle sees a
table, its memo is seeded with the members and with the objects outside, so that it writes each of
those as a number and copies only texts, numbers and tuples.
"""

import copyreg
import gc
import io
import operator
import pathlib
import pickle
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfalloc_magic.transfer.codec.batches import columns
from tfalloc_magic.transfer.codec.batches.columns import Table, flatten
from tfalloc_magic.transfer.codec.batches.layouts import Layout
from tfalloc_magic.transfer.codec.batches.search import Group
from tfalloc_magic.transfer.codec.watchdog import steady
from tfalloc_magic.transfer.records import (
    CONTAINER,
    FROZEN,
    Label,
    NotTransferable,
    Reduction,
)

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
        """Whether it has only been made, and not yet filled."""
        self.arrived: Snapshot | Rows | None = None
        """What its last filling wrote: all of the tables, or some of the members."""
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


def changed_rows(baseline: Snapshot, groups: list[Group]) -> Rows:
    """Returns the members whose state the other end lacks."""
    return [
        unsent.union(*map(_differing, group.layout.aspects, tables, group.tables))
        for group, tables, unsent in zip(groups, *baseline, strict=True)
    ]


def _differing(aspect: columns.Aspect, old: Table, new: Table) -> set[int]:
    return aspect.differing(old, new)


@dataclass
class Surroundings:
    """What a batch's members refer to, besides each other."""

    outside: list[Any]
    """Objects with records of their own."""
    borrowed: list[tuple[Any, Any]]
    """Other batches, each with the positions of the members in question."""

    def seeds(self) -> list[Any]:
        """Returns all of these objects."""
        taken = (map(batch.members.__getitem__, at.tolist()) for batch, at in self.borrowed)
        return [*self.outside, *flatten(taken)]


def _dumps(value: Any, seeds: list[Any], reducers: dict[type, Any]) -> pickle.PickleBuffer:
    """Pickles a value, with each of the seeds, which must be distinct, as its position."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, pathlib.PosixPath: _reduce_path, **reducers}
    numbers = list(range(len(seeds)))
    pickler.memo = dict(zip(numbers, zip(numbers, seeds, strict=True), strict=True))
    pickler.dump(value)
    return pickle.PickleBuffer(file.getvalue())


def _reduce_path(path: pathlib.Path) -> Any:
    return _make_path, (str(path),)  # Its module differs between versions of Python.


def _make_path(text: str) -> pathlib.Path:
    return pathlib.Path(text)


def _loads(data: memoryview, seeds: list[Any]) -> Any:
    """Undoes `_dumps`. An Unpickler ignores a dict as its memo, so opcodes put the seeds there."""
    seeding = (pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP) * len(seeds)
    return pickle.loads(b"".join([seeding, data]), buffers=seeds)


def _seeds_of_values(batch: Batch, others: list[Any]) -> list[Any]:
    """Returns what the immutable members may refer to: the shells, and the `others`."""
    shells = (
        batch.members[span] for layout, span in batch.spans[batch.has_root :] if layout.aspects
    )
    return [*flatten(shells), *others]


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


def reduce(
    batch: Batch,
    groups: list[Group],
    around: Surroundings,
    mentions: Mapping[type, int],
    changed: Rows | None,
) -> Reduction:
    """Reduces a batch in the state that has been read. For `mentions`, see `Search`.

    An end that has it already updates only the `changed` members, or all if that is None.
    """
    others = around.seeds()
    values = [group.members for group in groups if not group.tables]
    reducers = {g.layout.cls: g.layout.reducer for g in groups if g.layout.reducer}
    whole = _dumps(values, _seeds_of_values(batch, others), reducers) if values else None
    listings = _plain_listings(groups, mentions)
    state_of_all = [list(map(list, group.tables)) for group in groups]
    for number, aspect in listings.values():
        state_of_all[number][aspect][-1] = []
    tables = _dumps(state_of_all, _seeds_of_tables(batch, listings, others), {})
    kinds = tuple((type(group.layout), group.layout.cls) for group in groups)
    sizes = _dumps([group.layout.describe(group.members) for group in groups], [], {})
    # The other batches are in the head, so that this one fails with them and comes after them.
    lenders = tuple(lender for lender, _ in around.borrowed)
    where = _dumps(([at for _, at in around.borrowed], listings, changed), [], {})
    args = kinds, sizes, batch.has_root, lenders
    state = whole, tables, where, tuple(around.outside), lenders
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
        others = Surroundings(outside, list(zip(lenders, positions, strict=True))).seeds()
        if batch.is_empty and whole is not None:
            values = iter(_loads(whole, _seeds_of_values(batch, others)))
            for layout, span in batch.spans:
                if not layout.aspects:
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
            aspect.write(members, columns.select(table, chosen))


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
