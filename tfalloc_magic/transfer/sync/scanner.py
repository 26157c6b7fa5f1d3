"""Finds out what the other end lacks, and packs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tfalloc_magic.transfer.codec.encoder import Encoder
from tfalloc_magic.transfer.records import (
    ARRAY,
    CONTAINER,
    FAILED,
    FROZEN,
    IMPORT,
    MODULE,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    TOLERANT,
    Record,
)
from tfalloc_magic.transfer.reducers import arrays, modules
from tfalloc_magic.transfer.sync.shared_objects import (
    CHANGED,
    RELABELLED,
    REPLACED,
    SAME,
    Entry,
    SharedObjects,
)
from tfalloc_magic.transfer.wire import buffers, mappings
from tfalloc_magic.transfer.wire.buffers import SharedBuffers
from tfalloc_magic.transfer.wire.payload import Payload


class ChangeScanner:
    """One look at some objects: `visit` them, `settle`, then `pack`.

    With `trusting`, nothing has run here since the last exchange, so nothing is compared.
    """

    def __init__(self, ledger: SharedObjects, trusting: bool = False) -> None:
        ledger.catch_up()
        self.ledger = ledger
        self.reads: set[str] = set()  # Of the code that has been visited.
        self.words: set[str] = set()
        self.modules: set[str] = set()
        self.links: dict[Entry, list[Entry]] = {}
        self._trusting = trusting
        self._encoder = Encoder(ledger.namespace)
        self._records: dict[Entry, Record] = {}
        self._states: dict[Entry, int] = {}
        self._notes: dict[Entry, list[str]] = {}
        self._new_arrays: list[Entry] = []
        self._parents: dict[Entry, list[Entry]] | None = None

    def visit(self, obj: Any) -> Entry:
        root = self.ledger.entry_of(obj)
        self._walk([root])
        return root

    def visit_shared(self) -> None:
        """An object may have been changed and then dropped here, and still be held there."""
        self._walk([entry for entry in self.ledger.by_key.values() if entry.shared])

    def _walk(self, stack: list[Entry]) -> None:
        while stack:
            entry = stack.pop()
            if entry in self.links:
                continue
            if entry.content is None and arrays.may_be_view(entry.obj):
                self.links[entry] = []
                self._new_arrays.append(entry)
            else:
                stack += self._look_at(entry)

    def _look_at(self, entry: Entry, anchor: Any = None) -> list[Entry]:
        content, links = entry.content, entry.links
        if not (content and entry.shared and (self._trusting or content.flags & FROZEN)):
            if type(entry.obj) is Record:
                record = entry.obj
            else:
                record, self._notes[entry] = self._encoder.encode(entry.obj, anchor)
            self._records[entry], self._states[entry] = record, entry.compare(record)
            content, links = record.content, record.links
        self.reads.update(content.reads)
        self.words.update(content.words)
        if content.flags & MODULE:
            self.modules.add(str(content.label))
        self.links[entry] = list(map(self.ledger.entry_of, links))
        return self.links[entry]

    def _flags(self, entry: Entry) -> int:
        return self._records[entry].content.flags if entry in self._records else entry.flags

    def parents(self, entry: Entry) -> list[Entry]:
        if self._parents is None:
            self._parents = defaultdict(list)
            for parent, children in self.links.items():
                for child in children:
                    self._parents[child].append(parent)
        return self._parents.get(entry, [])

    def uses_tensorflow(self, imports: Iterable[str]) -> bool:
        """In doubt it does: any module that is not the standard library's may call Keras."""
        return not all(map(modules.is_always_there, [*self.modules, *imports])) or any(
            self._flags(entry) & NEEDS_FRAMEWORK or self._flags(entry) & (IMPORT | MODULE) == IMPORT
            for entry in self.links
        )

    def holders_of_parked(self) -> set[Entry]:
        found = {entry for entry in self.links if self._flags(entry) & NEEDS_FRAMEWORK}
        stack = list(found)
        while stack:
            fresh = set(self.parents(stack.pop())) - found
            found |= fresh
            stack += fresh
        self._parents = None
        return found

    def settle(self) -> None:
        self._settle_arrays()
        self._spread_failures()
        self._spread_changes()

    def _settle_arrays(self) -> None:
        new, self._new_arrays = self._new_arrays, []
        if not new:
            return
        known = self.ledger.by_key.values()
        settled = [e.obj for e in known if e.shared and e.flags & ARRAY and not e.scattered]
        anchors = arrays.choose_anchors([e.obj for e in new], filter(arrays.may_be_view, settled))
        for entry in new:
            for part in self._look_at(entry, anchors.get(id(entry.obj))):
                if part not in self.links:
                    self._walk(list(self._look_at(part)))

    def _needs(self, entry: Entry) -> list[Entry]:
        record = self._records.get(entry)
        content = record.content if record else entry.content
        return self.links[entry][: content.head_links] if content else []

    def _spread_failures(self) -> None:
        """A library's object is lost with any of its parts. The user's containers are not."""
        stack = [(entry, entry) for entry in self._notes if self._flags(entry) & FAILED]
        seen = {entry for entry, _ in stack}
        while stack:
            entry, cause = stack.pop()
            for parent in self.parents(entry):
                flags = self._flags(parent)
                if parent in seen or parent not in self._notes:
                    continue
                vital = self._flags(entry) & FAILED and not flags & TOLERANT
                # A closed file or the like is not missed, even by a library's object.
                if (flags & NEEDS_ALL_PARTS and self._notes[cause]) or (
                    vital and entry in self._needs(parent)
                ):
                    self._fail(parent, cause)
                elif not flags & (CONTAINER | TOLERANT):
                    continue
                seen.add(parent)
                stack.append((parent, cause))

    def _fail(self, entry: Entry, cause: Entry) -> None:
        notes = self._notes[cause]
        why = f"it holds a {type(cause.obj).__name__}" + (f", and {notes[0]}" if notes else "")
        self._records[entry] = self._encoder.failure(entry.obj, why)
        self._states[entry] = entry.compare(self._records[entry])
        self._notes[entry], self.links[entry] = [why] if notes else [], []

    def _spread_changes(self) -> None:
        """Whatever holds an object that the other end must make anew has changed too."""
        for entry, state in self._states.items():
            if state != SAME and entry.shared and self._flags(entry) & FAILED:
                self._states[entry] = SAME  # The other end keeps what it has.
                if entry.flags & FAILED:
                    entry.notes = entry.notes and self._notes.get(entry, [])
                else:
                    why = "; ".join(self._notes.get(entry) or ["it was closed"])
                    entry.notes = [f"its latest changes are missing: {why}"]
        stack = [
            entry
            for entry, state in self._states.items()
            if entry.content and (state == REPLACED or (state != SAME and not entry.shared))
        ]
        while stack:
            entry = stack.pop()
            for parent in self.parents(entry):
                before = self._states.get(parent, SAME)
                if before == REPLACED or self._flags(parent) & FAILED or not parent.key:
                    continue
                if parent not in self._records:
                    self._records[parent] = self._record_of(parent)
                state = REPLACED if entry in self._needs(parent) else CHANGED
                self._states[parent] = state
                if state != before and (state == REPLACED or not parent.shared):
                    stack.append(parent)

    def _record_of(self, entry: Entry) -> Record:
        record = entry.obj if type(entry.obj) is Record else self._encoder.encode(entry.obj)[0]
        self.links[entry] = list(map(self.ledger.entry_of, record.links))
        return record

    def replaced(self, entry: Entry) -> bool:
        return entry.shared and self._states.get(entry) == REPLACED

    def failed(self, entry: Entry) -> bool:
        return bool(self._flags(entry) & FAILED)

    def closure(
        self, roots: Iterable[Entry], enter: Callable[[Entry], bool] = lambda entry: True
    ) -> dict[Entry, Entry]:
        """Each entry under the roots, and the root that it was first reached from."""
        owners = {root: root for root in roots}
        stack = list(owners)[::-1]
        while stack:
            parent = stack.pop()
            for child in self.links.get(parent, ()):
                if child not in owners and enter(child):
                    owners[child] = owners[parent]
                    stack.append(child)
        return owners

    def select(self, roots: Iterable[Entry]) -> list[Entry]:
        """What must go for the other end to have these roots, and every change."""
        changed = [e for e, state in self._states.items() if state != SAME and e.shared]
        fresh = [root for root in roots if not root.shared]
        chosen = list(self.closure([*fresh, *changed], lambda entry: not entry.shared))
        for entry in chosen:
            entry.notes = self._notes.get(entry, [])
        return chosen

    def notices(self, named: Mapping[str, Entry], lost: str) -> list[str]:
        """The notices not yet given about these variables. `lost` says what did not happen."""
        if not any(entry.notes for entry in self.links):
            return []
        names = {entry: name for name, entry in reversed(list(named.items()))}
        found = []
        for entry, root in self.closure(named.values()).items():
            notes, entry.notes = entry.notes, []
            kind, name = type(entry.obj).__name__, names[root]
            subject = f"{name} ({kind})" if entry is root else f"A {kind} in {name}"
            failed = self._flags(entry) & FAILED and self._states.get(entry) != SAME
            outcome = f" {lost}" if failed or entry.flags & FAILED else ""
            found += [f"{subject}{outcome}: {note.rstrip('.')}." for note in notes]
        return list(dict.fromkeys(found))

    def pack(
        self,
        chosen: list[Entry],
        message: dict[str, Any],
        lasting: bool,
        shared: SharedBuffers | None = None,
    ) -> Payload:
        """With `lasting`, there will be another exchange, so this one is remembered."""
        rows, payload = [], []
        for entry in chosen:
            record = self._records[entry]
            keys = [part.key for part in self.links[entry]]
            data = [] if entry.shared and self._states[entry] == RELABELLED else record.buffers
            traits = self.replaced(entry), record is entry.obj
            rows.append((entry.key, tuple(record.content), keys, len(data), *traits))
            payload += data
        parcel, own = buffers.pack({**message, "records": rows}, payload, shared)
        if not lasting:
            return parcel
        try:
            files = {
                id(payload[i]): mappings.map_file(fd, payload[i].nbytes) for i, fd in own.items()
            }
            for entry in chosen:
                entry.agree(self._records[entry], files)
                entry.shared = True
        except BaseException:
            parcel.close()
            raise
        return parcel
