"""Decides, in the course of one scan, which objects form batches, and encodes those.

A batch is made in two steps. `draft` finds its members, and the objects outside that they refer to.
The scanner visits those first, so that whatever they hold gets a record and is no member. Otherwise
building one of them could need a member, while the batch still waits for that very object.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from tfalloc_magic.isolation.transfer.shared_objects import (
    CHANGED,
    ComparedRecord,
    Entry,
    SharedObjects,
)
from tfalloc_magic.isolation.values import arrays, batches, layouts, modules, sets
from tfalloc_magic.isolation.values.batches import (
    Batch,
    ById,
    Contents,
    Group,
    Rows,
    Search,
    Snapshot,
    by_id,
    misfits,
    references,
)
from tfalloc_magic.isolation.values.encoder import Encoder, in_place_of
from tfalloc_magic.isolation.values.layouts import Layout, flatten, run_all
from tfalloc_magic.isolation.values.records import ARRAY, FAILED, FROZEN, Record, Reduction

MIN_SIZE = 1000
"""The least number of items, attributes and the like that are worth a batch."""
MIN_LENGTH = 16
"""A search starts at any variable's value, but at another container only if it is this long."""


class Draft(NamedTuple):
    """A batch that is yet to be made."""

    holder: Entry
    """The new batch's root, or an older batch whose members have come to hold the new ones."""
    seeds: list[Any] | None
    """For an older batch, the objects that its members have come to hold."""
    search: Search
    outside: list[Entry]
    """What to visit before the batch is made."""


def _find_layout(shared: SharedObjects, cls: type) -> Layout | None:
    layout = layouts.layout_of(cls)
    # A class that the kernel cannot import would park the whole batch, and not only its own
    # instances. The user's modules often import a framework.
    if layout and shared.in_worker:
        for parent in cls.__mro__:
            home = None if parent.__module__ == "__main__" else sys.modules.get(parent.__module__)
            if modules.is_users(home) and not shared.came_built(parent):
                return None
    return layout


def _find_split_bases(shared: SharedObjects) -> set[int]:
    sent = [e.obj for e in shared.by_key.values() if e.shared and e.flags & ARRAY]
    sent = [array for array in sent if isinstance(array, np.ndarray)]
    return set(map(id, map(arrays.root_of, sent))) - set(map(id, sent))


class Batcher:
    """The batches of one scan."""

    def __init__(self, shared: SharedObjects, encoder: Encoder) -> None:
        shared.forget_undelivered_batches()
        self._shared, self._encoder = shared, encoder
        self.trusted: set[int] = set()
        """The keys of the batches that are not to be compared this time."""
        self._variables = dict.fromkeys(map(id, list(shared.namespace.values())))
        # A cached method would make a cycle, and so keep what the user deletes until a collection.
        self._layout_of: Callable[[type], Layout | None] = cache(partial(_find_layout, shared))
        self._split_bases = cache(partial(_find_split_bases, shared))
        self._fresh: dict[Entry, Record] = {}
        self._states: dict[Entry, tuple[list[Group], Rows | None]] = {}
        self._parts: dict[Entry, tuple[ById, Counter[type]]] = {}
        self._has_failed = False

    def _search(self, holder: Entry, seeds: list[Any] | None) -> Search:
        shared = self._shared
        known = [shared.ids(), self._variables.keys(), self._encoder.singletons.keys()]
        search = Search(
            known=known,
            taken=shared.owners().keys(),
            layout_of=self._layout_of,
            split_bases=self._split_bases,
        )
        with batches.without_collection():
            search.run([seeds] if seeds else search.add_root(self._root_layout(holder), holder.obj))
        return search

    def _root_layout(self, entry: Entry) -> Any:
        """Returns the layout of an object at which a search is to start, or else None."""
        obj, cls = entry.obj, sets.KINDS.get(type(entry.obj), type(entry.obj))
        is_long = (cls is tuple or cls in layouts.CONTAINERS) and len(obj) >= MIN_LENGTH
        if _is_there(entry):  # The container has grown since it went as an ordinary record.
            return self._layout_of(cls) if is_long and not entry.flags & FROZEN else None
        if not (is_long or id(obj) in self._variables) or id(obj) in self._encoder.singletons:
            return None
        if cls is tuple:
            return layouts.Tuples(cls)
        # Members refer to the root before they have a state, when a named tuple could not exist.
        layout = self._layout_of(cls)
        return layout if layout and not layout.is_value and not misfits(layout, [obj]) else None

    def draft(self, entry: Entry) -> Draft | None:
        """Returns the batch that is to be made before an object is encoded, if there is one."""
        if self._has_failed or entry in self._fresh:
            return None
        try:
            return self._draft(entry)
        except Exception:  # With a record each, only the object at fault will fail.
            self._has_failed = True
            return None

    def _draft(self, entry: Entry) -> Draft | None:
        seeds = None
        if entry in self._shared.batches:
            if self.is_unchanged(entry):
                return None
            parts = self._parts_of(entry)[0]
            owners = self._shared.owners() if len(parts) >= MIN_LENGTH else {}
            seeds = [obj for key, obj in parts.items() if key not in owners]
            if len(seeds) < MIN_LENGTH:
                return None
        elif not self._root_layout(entry) or self._shared.batch_of(entry.obj):
            return None
        search = self._search(entry, seeds)
        if not search.groups or search.size < MIN_SIZE:
            return None
        classes = [group.layout.cls for group in search.groups]
        record = self._encoder.record_of(Reduction(tuple, (*classes, *search.outside.values())))
        return Draft(entry, seeds, search, list(map(self._shared.entry_of, record.links)))

    def finish(self, draft: Draft) -> None:
        """Makes the batch. If that fails, each of its objects gets a record, and fails alone."""
        shared, search = self._shared, draft.search
        try:
            ids = search.ids.keys()
            if not (ids.isdisjoint(shared.ids()) and ids.isdisjoint(shared.owners().keys())):
                search = self._search(draft.holder, draft.seeds)
            search.ids.clear()  # The ids would add to the peak of memory.
            batch = Batch([(g.layout, g.members) for g in search.groups], not draft.seeds)
            record = self._encode(batch, search, None)
        except Exception:
            self._has_failed = True
            return
        self._fresh[shared.add_batch(batch)] = record

    def _state_of(self, entry: Entry) -> tuple[list[Group], Rows | None]:
        """Returns a shared batch's present state, and what has changed, if that can be told."""
        if entry not in self._states:
            with batches.without_collection():
                groups = entry.obj.read()
            baseline = entry.snapshot
            self._states[entry] = groups, baseline and batches.changed_rows(baseline, groups)
        return self._states[entry]

    def _parts_of(self, entry: Entry) -> tuple[ById, Counter[type]]:
        """Returns all that a shared batch's members hold, but for leaves and for each other.

        Also returns how often they refer to objects of each class.
        """
        if entry not in self._parts:
            batch = entry.obj
            columns = list(flatten(group.columns() for group in self._state_of(entry)[0]))
            found = references(columns)
            parts = by_id(list(flatten(found.values())))
            run_all(map(parts.pop, map(id, batch.members[batch.has_root :]), repeat(None)))
            self._parts[entry] = parts, Counter({cls: len(some) for cls, some in found.items()})
        return self._parts[entry]

    def is_unchanged(self, entry: Entry) -> bool:
        """Tells whether this is a batch that the other end has as it is."""
        if entry not in self._shared.batches or not entry.shared:
            return False
        if entry.key in self.trusted:
            return True
        try:
            rows = self._state_of(entry)[1]
        except Exception:  # `encode` will report the error.
            return False
        if is_same := rows is not None and not any(rows):
            self.trusted.add(entry.key)
            del self._states[entry]
        return is_same

    def encode(self, entry: Entry) -> tuple[Record, list[str]] | None:
        """Does what the encoder does, for a batch or a member. Returns None for other objects."""
        if entry in self._fresh:
            return self._fresh[entry], []
        if entry in self._shared.batches:
            return self.encode_again(entry, whole=False)
        if not (batch := self._shared.batch_of(entry.obj)):
            return None
        is_there = _is_there(entry)
        record = self._encoder.record_of(batches.reduce_member(batch, entry.obj, is_there))
        return ComparedRecord(record, CHANGED) if is_there else record, []

    def encode_again(self, entry: Entry, whole: bool) -> tuple[Record, list[str]]:
        """Encodes a shared batch. With `whole`, the other end is to update all of its members."""
        try:
            groups, rows = self._state_of(entry)
            (parts, mentions), known = self._parts_of(entry), self._shared.ids()
            owners = self._shared.owners() if parts.keys() - known else {}
            borrowed = {
                key: obj
                for key, obj in parts.items()
                if key not in known and owners.get(key, entry.obj) is not entry.obj
            }
            outside = {key: obj for key, obj in parts.items() if key not in borrowed}
            contents = Contents(groups, outside, borrowed, mentions)
            return self._encode(entry.obj, contents, None if whole else rows), []
        except Exception as error:
            return in_place_of(entry.obj, error)

    def _encode(self, batch: Batch, contents: Contents, rows: Rows | None) -> Record:
        owners = self._shared.owners() if contents.borrowed else {}
        with batches.without_collection():
            reduction = batches.reduce(batch, contents, owners, rows)
        baseline = batches.snapshot(contents.groups)
        return ComparedRecord(self._encoder.record_of(reduction), CHANGED, baseline)

    def members_under(self, views: list[Any]) -> list[Any]:
        """Returns the members that are arrays on the same memory as one of these."""
        bases = {id(arrays.root_of(view)) for view in views if view.base is not None}
        found = [
            entry.obj.members[span]
            for entry in (self._shared.batches if bases else ())
            for layout, span in entry.obj.spans
            if type(layout) is layouts.Arrays
        ]
        return [array for array in flatten(found) if id(arrays.root_of(array)) in bases]


def _is_there(entry: Entry) -> bool:
    """Tells whether the other end has this object, and not only a placeholder."""
    return entry.shared and not entry.flags & FAILED


def baseline_after_arrival(entry: Entry) -> Snapshot:
    """Returns the baseline of a batch that has just been built or updated."""
    arrived, entry.obj.arrived = entry.obj.arrived, None
    if isinstance(arrived, Snapshot):
        return arrived
    with batches.without_collection():
        groups = entry.obj.read()
    # What this end has changed in other members has yet to go the other way.
    own = batches.changed_rows(entry.snapshot, groups) if entry.snapshot else entry.obj.all_rows()
    if arrived:
        own = [rows - written for rows, written in zip(own, arrived, strict=True)]
    return batches.snapshot(groups, own)
