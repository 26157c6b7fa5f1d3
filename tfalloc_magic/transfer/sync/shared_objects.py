"""The objects that both ends of a link have, and the state in which they last agreed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from tfalloc_magic.transfer.codec.encoder import Encoder
from tfalloc_magic.transfer.codec.stand_ins import canonical
from tfalloc_magic.transfer.records import ARRAY, FROZEN, UNSET, Content, Record
from tfalloc_magic.transfer.wire import mappings

# RELABELLED is CHANGED for an array whose content is the same, and need not be sent.
SAME, RELABELLED, CHANGED, REPLACED = range(4)


class Entry:
    """One object, or one record that rests here. Its key is the same at both ends."""

    __slots__ = ("content", "key", "links", "notes", "obj", "prints", "scattered", "shared")

    def __init__(self, key: int, obj: Any) -> None:
        self.key = key
        self.obj = obj
        self.shared = False  # The other end has it.
        self.scattered = False  # There, this array has another layout.
        self.notes: list[str] = []  # Notices that have not been given yet.
        self.content: Content | None = None
        self.links: list[Any] = []
        self.prints: list[Any] = []

    @property
    def flags(self) -> int:
        return self.content.flags if self.content else 0

    def agree(self, record: Record, files: dict[int, mappings.Mapping] | None = None) -> None:
        """Remembers this state. `files` has copies of buffers, by their ids."""
        self.content, self.links = record.content, list(map(canonical, record.links))
        if record.content.flags & FROZEN:
            self.content = record.content._replace(head=b"")
        elif record is self.obj:
            self.prints = list(record.buffers)  # At rest, they are replaced but never written.
        else:
            known = files or {}
            self.prints = [known.get(id(b)) or mappings.fingerprint(b) for b in record.buffers]

    def freeze(self) -> None:
        self.content, self.links = Content(FROZEN, b""), []

    def compare(self, record: Record) -> int:
        """CHANGED can be applied to the other end's object. REPLACED needs a new one."""
        old, new = self.content, record.content
        if old is None:
            return REPLACED
        if old.flags & FROZEN:
            return SAME
        links, needs = list(map(canonical, record.links)), new.head_links
        known = list(map(canonical, self.links))
        if old.head != new.head or not all(map(operator.is_, known[:needs], links)):
            return REPLACED
        same = list(map(_same_buffer, self.prints, record.buffers))
        if not new.flags & ARRAY and not all(same[: new.head_buffers]):
            return REPLACED
        if not all(same):
            return CHANGED
        if old.body == new.body and all(map(operator.is_, known, links)):
            return SAME
        return RELABELLED if new.flags & ARRAY and len(same) == new.head_buffers == 1 else CHANGED


def _same_buffer(known: Any, buffer: memoryview) -> bool:
    if isinstance(known, memoryview):
        return known is buffer or mappings.matches(mappings.fingerprint(known), buffer)
    return mappings.matches(known, buffer)


class SharedObjects:
    """The kernel's end gives out even keys, and a worker's odd ones. 0 is the namespace."""

    def __init__(self, namespace: dict[str, Any], in_worker: bool) -> None:
        self.namespace = namespace
        self.in_worker = in_worker
        self._keys = itertools.count(1 if in_worker else 2, 2)
        self.by_key: dict[int, Entry] = {}
        self._by_id: dict[int, Entry] = {}
        self.clear()

    def clear(self) -> None:
        self.by_key, self._by_id = {}, {}
        root = self.add(self.namespace, 0)
        root.freeze()

    def add(self, obj: Any, key: int | None = None) -> Entry:
        """An object that comes with a key came from the other end."""
        entry = Entry(next(self._keys) if key is None else key, obj)
        entry.shared = key is not None
        self.by_key[entry.key] = entry
        self._by_id.setdefault(id(obj), entry)
        return entry

    def entry_of(self, thing: Any) -> Entry:
        thing = canonical(thing)
        return self._by_id.get(id(thing)) or self.add(thing)

    def point(self, entry: Entry, obj: Any) -> None:
        self._unlist(entry)
        entry.obj = obj
        self._by_id.setdefault(id(obj), entry)

    def _unlist(self, entry: Entry) -> None:
        if self._by_id.get(id(entry.obj)) is entry:
            del self._by_id[id(entry.obj)]

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            if key and key in self.by_key:
                self._unlist(self.by_key.pop(key))

    def catch_up(self) -> None:
        """Follows the records that have been built since."""
        for entry in self.by_key.values():
            if type(entry.obj) is Record and entry.obj.value is not UNSET:
                self.point(entry, entry.obj.value)

    def take_baselines(self, entries: Iterable[Entry]) -> None:
        """Encodes objects that have just been built, since they may not encode as they came."""
        encoder, stack = Encoder(self.namespace), list(entries)
        seen = set(stack)
        while stack:
            entry = stack.pop()
            entry.agree(encoder.encode(entry.obj)[0])
            for part in map(self.entry_of, entry.links):
                if part.content is None and part not in seen and type(part.obj) is not Record:
                    seen.add(part)
                    stack.append(part)
