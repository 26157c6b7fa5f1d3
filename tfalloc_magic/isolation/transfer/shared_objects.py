"""The objects that both ends of a link have, each with its baseline.

A baseline is an object's state as of the last transfer. Comparing with it tells what to send.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tfalloc_magic.isolation.values import buffers
from tfalloc_magic.isolation.values.batches import Batch, Snapshot
from tfalloc_magic.isolation.values.encoder import Encoder
from tfalloc_magic.isolation.values.records import (
    ARRAY,
    FAILED,
    FROZEN,
    UNSET,
    Content,
    Record,
    canonical,
)

# How an object compares with its baseline. CHANGED can be applied to the other end's object, and
# REPLACED needs a new one. SAME_BUFFER is CHANGED for an array whose content need not be sent.
SAME, SAME_BUFFER, CHANGED, REPLACED = range(4)
_FEW = 8
T = TypeVar("T")


class ComparedRecord(Record):
    """A record whose bytes do not show how it compares with the baseline, such as a batch's."""

    __slots__ = ("change", "snapshot")

    def __init__(self, record: Record, change: int, snapshot: Snapshot | None = None) -> None:
        super().__init__(record.content, record.links, record.buffers)
        self.change, self.snapshot = change, snapshot


@dataclass(slots=True, eq=False, repr=False)
class Entry:
    """One object, or one parked record, with its baseline. Its key is the same at both ends."""

    key: int
    obj: Any
    shared: bool  # The other end has the object.
    scattered: bool = False  # At the other end, this array has another layout.
    parked_there: bool = False  # The other end had only a record when it last sent the object.
    notes: Sequence[str] = ()  # Notices that have not been given yet.
    # The baseline:
    content: Content | None = None
    links: Sequence[Any] = ()
    fingerprints: Sequence[Any] = ()

    @property
    def flags(self) -> int:
        """The flags of the baseline."""
        return self.content.flags if self.content else 0

    @property
    def snapshot(self) -> Snapshot | None:
        """The baseline of a batch, unless that was built here only after it had arrived."""
        return next((known for known in self.fingerprints if type(known) is Snapshot), None)

    def set_baseline(self, record: Record, files: dict[int, buffers.Mapping] | None = None) -> None:
        """Remembers this state. `files` has copies of the buffers, by their ids."""
        self.content, self.links = record.content, list(map(canonical, record.links))
        if record.content.flags & FROZEN:
            self.content = record.content._replace(head=b"")
        elif type(record) is ComparedRecord:
            self.fingerprints = [record.snapshot]
        elif record is self.obj:
            self.fingerprints = list(record.buffers)  # Nothing writes to a parked record's.
        else:
            known = files or {}
            self.fingerprints = [known.get(id(b)) or buffers.fingerprint(b) for b in record.buffers]

    def freeze(self) -> None:
        """Makes the object count as unchanged from now on."""
        self.content, self.links = Content(FROZEN, b""), []

    def compare(self, record: Record) -> int:
        """Returns how the object's present record differs from the baseline."""
        old, new = self.content, record.content
        if old is None:
            return REPLACED
        if old.flags & FROZEN:
            return SAME
        if type(record) is ComparedRecord:
            return record.change
        links, needs = list(map(canonical, record.links)), new.head_links
        known = list(map(canonical, self.links))
        if old.head != new.head or not all(map(operator.is_, known[:needs], links)):
            return REPLACED
        same = list(map(_same_buffer, self.fingerprints, record.buffers))
        if not new.flags & ARRAY and not all(same[: new.head_buffers]):
            return REPLACED
        if not all(same):
            return CHANGED
        if old.body == new.body and all(map(operator.is_, known, links)):
            return SAME
        return SAME_BUFFER if new.flags & ARRAY and len(same) == new.head_buffers == 1 else CHANGED


def spread(
    labels: Mapping[Entry, T], next_to: Callable[[Entry], Iterable[Entry]]
) -> dict[Entry, T]:
    """Returns these entries and all that `next_to` leads to, each with the label of its start."""
    found, stack = dict(labels), list(labels)[::-1]
    while stack:
        entry = stack.pop()
        for other in next_to(entry):
            if other not in found:
                found[other] = found[entry]
                stack.append(other)
    return found


def _same_buffer(known: Any, buffer: memoryview) -> bool:
    """Tells whether a buffer matches a fingerprint, or the buffer of a parked record."""
    if isinstance(known, memoryview):
        return known is buffer or buffers.matches(buffers.fingerprint(known), buffer)
    return buffers.matches(known, buffer)


class SharedObjects:
    """One end's table of entries.

    The kernel's end gives out even keys, and a worker's odd ones. 0 is the namespace.
    """

    def __init__(self, namespace: dict[str, Any], in_worker: bool) -> None:
        self.namespace = namespace
        self.in_worker = in_worker
        self._keys = itertools.count(1 if in_worker else 2, 2)
        self.clear()

    def clear(self) -> None:
        """Forgets every object but the namespace."""
        self.by_key: dict[int, Entry] = {}
        self._by_id: dict[int, Entry] = {}
        self.batches: dict[Entry, None] = {}
        """The entries of the batches, but for those that are parked."""
        self._owners: dict[int, Batch] = {}
        self._unindexed: list[Batch] = []
        self.add(self.namespace, 0).freeze()

    def add(self, obj: Any, key: int | None = None) -> Entry:
        """Makes an entry. An object that comes with a key came from the other end."""
        entry = Entry(next(self._keys) if key is None else key, obj, shared=key is not None)
        self.by_key[entry.key] = entry
        self._by_id.setdefault(id(obj), entry)
        return entry

    def add_batch(self, batch: Batch) -> Entry:
        """Makes the entry of a batch that this end has formed."""
        self._note_batch(entry := self.add(batch))
        return entry

    def _note_batch(self, entry: Entry) -> None:
        self.batches[entry] = None
        self._unindexed.append(entry.obj)

    def ids(self) -> KeysView[int]:
        """Returns the ids of the objects that have entries."""
        return self._by_id.keys()

    def owners(self) -> dict[int, Batch]:
        """Returns the batch of each member, by its id. This index is made only on demand."""
        while self._unindexed:
            batch = self._unindexed.pop()
            self._owners.update(zip(map(id, batch.members), itertools.repeat(batch)))
        return self._owners

    def batch_of(self, obj: Any) -> Batch | None:
        """Returns the batch of which an object is a member, if there is one."""
        # Most objects are found to be no member without the index, which takes time and memory.
        few = self._unindexed if len(self._unindexed) <= _FEW else None
        if few is not None and not any(batch.has(obj) for batch in few):
            return self._owners.get(id(obj))
        return self.owners().get(id(obj))

    def came_built(self, obj: Any) -> bool:
        """Tells whether the kernel has sent this object, and had the object itself."""
        entry = self.find(obj)
        return bool(entry and entry.key % 2 == 0 and not entry.parked_there)

    def forget_undelivered_batches(self) -> None:
        """Breaks up the batches that never reached the other end, as they may be out of date."""
        self.forget([e.key for e in self.batches if not e.shared or e.flags & FAILED])

    def find(self, obj: Any) -> Entry | None:
        """Returns an object's entry, if it has one."""
        return self._by_id.get(id(obj))

    def entry_of(self, link: Any) -> Entry:
        """Returns the entry of an object, stand-in or record, and makes it if it is new."""
        link = canonical(link)
        return self._by_id.get(id(link)) or self.add(link)

    def variables_holding(
        self, parts: Mapping[Entry, str], variables: Mapping[str, Any]
    ) -> dict[str, str]:
        """Returns the variables that had one of the parts at the last transfer, with its text."""
        parents: dict[Entry | None, list[Entry]] = defaultdict(list)
        for entry in self.by_key.values():
            for link in entry.links:
                parents[self.find(canonical(link))].append(entry)
        found = spread(parts, parents.__getitem__)
        entries = {name: self.find(canonical(value)) for name, value in variables.items()}
        return {name: found[entry] for name, entry in entries.items() if entry in found}

    def repoint(self, entry: Entry, obj: Any) -> None:
        """Makes an entry stand for another object."""
        self._unlist(entry)
        entry.obj = obj
        self._by_id.setdefault(id(obj), entry)
        if type(obj) is Batch:
            self._note_batch(entry)

    def _unlist(self, entry: Entry) -> None:
        if self.find(entry.obj) is entry:
            del self._by_id[id(entry.obj)]

    def forget(self, keys: Iterable[int]) -> None:
        """Drops these entries, and so lets go of their objects."""
        before = len(self.batches)
        for key in keys:
            if key and key in self.by_key:
                self._unlist(entry := self.by_key.pop(key))
                self.batches.pop(entry, None)
        if len(self.batches) < before:
            self._owners, self._unindexed = {}, [entry.obj for entry in self.batches]

    def follow_built(self) -> None:
        """Points the entries of records that have since been built at their values."""
        for entry in self.by_key.values():
            if type(entry.obj) is Record and entry.obj.value is not UNSET:
                self.repoint(entry, entry.obj.value)

    def encode_baselines(self, entries: Iterable[Entry]) -> None:
        """Sets the baselines of objects just built, which may not encode as they came."""
        encoder, stack = Encoder(self.namespace), list(entries)
        seen = set(stack)
        while stack:
            entry = stack.pop()
            entry.set_baseline(encoder.encode(entry.obj)[0])
            for part in map(self.entry_of, entry.links):
                if part.content is None and part not in seen and type(part.obj) is not Record:
                    seen.add(part)
                    stack.append(part)
