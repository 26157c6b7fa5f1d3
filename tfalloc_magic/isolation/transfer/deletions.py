"""Lets go of what a cell has deleted, while that cell still runs.

A worker's link refers to every shared object, since one that the cell changes and then deletes may
have an alias in the kernel. That would keep a deleted model on the GPU. So an object that only the
link still refers to is replaced by its record, which the next return compares like any other.
"""

import gc
import sys
import types
import weakref
from collections import Counter
from typing import Any

import numpy as np

from tfalloc_magic.isolation.transfer.shared_objects import Entry, SharedObjects
from tfalloc_magic.isolation.values import instances, sets
from tfalloc_magic.isolation.values.batches import ById
from tfalloc_magic.isolation.values.encoder import VALUES, Encoder
from tfalloc_magic.isolation.values.records import Record, per_class
from tfalloc_magic.system.imports import package_of


@per_class
def _may_go(cls: type) -> bool:
    """Tells whether to look into an object. A record of an array or an atom would free nothing."""
    if cls is tuple or cls in sets.KINDS:
        return True
    if cls in VALUES or issubclass(cls, (type, types.ModuleType, types.FrameType, np.ndarray)):
        return False
    # These lead to the whole process, and the last to the link's own references.
    return package_of(cls.__module__) not in ("IPython", "ipykernel", "logging", "tfalloc_magic")


def _has_hidden_parts(entry: Entry) -> bool:
    """Tells whether an object may hold its parts weakly, or in C as a tensor does its storage."""
    cls = type(entry.obj)
    return issubclass(cls, instances.WEAK) or not instances.is_transparent(cls)


class Deletions:
    """Watches the reference counts of a worker's shared objects.

    `variables` is the link's own dict of the variables as the kernel has them.
    """

    def __init__(self, shared: SharedObjects, variables: dict[str, Any]) -> None:
        self._shared, self._variables = shared, variables
        self._counts: dict[int, int] = {}

    def _count(self) -> dict[int, int]:
        entries = self._shared.by_key.items()
        return {key: sys.getrefcount(e.obj) for key, e in entries if key and _may_go(type(e.obj))}

    def note(self) -> None:
        """Starts to watch the objects that have come to be shared."""
        self._counts = self._count() | self._counts

    def free(self) -> None:
        """Frees what only the link refers to, if any shared object has lost a reference."""
        before, self._counts = self._counts, self._count()
        if dropped := [key for key, count in self._counts.items() if count < before.get(key, 0)]:
            self._park(self._deleted(dropped))
            self._counts = self._count()

    def _parts(self, objects: list[Any]) -> list[Any]:
        """Returns what objects refer to, also where only their records show that."""
        entries = filter(None, map(self._shared.find, objects))
        hidden = [part for entry in entries if _has_hidden_parts(entry) for part in entry.links]
        return gc.get_referents(*objects) + hidden

    def _reachable(self, references: Counter[int]) -> ById:
        """Returns the shared objects and their parts, and counts the references among them."""
        found: ById = {}
        level = [entry.obj for entry in self._shared.by_key.values()]
        while fresh := {
            id(obj): obj
            for obj in level
            if id(obj) not in found and _may_go(type(obj))
            if not (type(obj) is dict and "__spec__" in obj)  # These are a module's globals.
            if not (self._shared.find(obj) and self._shared.batch_of(obj))
        }:
            found |= fresh
            level = self._parts(list(fresh.values()))
            references.update(map(id, level))
        return found

    def _unused(self) -> ById:
        """Returns what only the link refers to. It works as Python's own collector does."""
        known = Counter(map(id, self._variables.values()))
        for entry in self._shared.by_key.values():
            known[id(entry.obj)] += 1
            known.update(map(id, () if _has_hidden_parts(entry) else entry.links))
            known.update(map(id, entry.obj.links if type(entry.obj) is Record else ()))
        found = self._reachable(known)
        # Two more references are those of `found` and of the call.
        used = [found[key] for key in found if sys.getrefcount(found[key]) > known[key] + 2]
        return self._without(found, used)

    def _deleted(self, dropped: list[int]) -> ById:
        """Returns what is unused because the objects with these keys have lost a reference.

        An object that came through a weak reference alone stays: its owner is in the kernel.
        """
        unused = self._unused()
        others = self._without(unused, [self._shared.by_key[key].obj for key in dropped])
        return self._without(unused, list(filter(weakref.getweakrefcount, others.values())))

    def _without(self, objects: ById, roots: list[Any]) -> ById:
        """Returns the objects, less these roots and all that they lead to among the objects."""
        left = dict(objects)
        while roots := [left.pop(id(obj)) for obj in roots if id(obj) in left]:
            roots = self._parts(roots)
        return left

    def _park(self, unused: ById) -> None:
        """Puts records in the place of those of these objects that are shared."""
        shared, records = self._shared, dict[int, Record]()
        if not (pending := list(filter(shared.find, unused.values()))):
            return
        encoder = Encoder(shared.namespace)
        for obj in pending:  # The list grows by the parts that are new.
            if id(obj) not in records:
                records[id(obj)] = encoder.encode(obj)[0]
                pending += [link for link in records[id(obj)].links if id(link) in unused]

        def parked(obj: Any) -> Any:
            return records.get(id(obj), obj)

        for key, record in records.items():
            shared.repoint(shared.entry_of(unused[key]), record)
        for entry in shared.by_key.values():
            entry.links = list(map(parked, entry.links))
            if type(entry.obj) is Record:
                entry.obj.links = list(map(parked, entry.obj.links))
        self._variables.update({name: parked(value) for name, value in self._variables.items()})
