"""Finds out what the other end lacks, and packs it.

A scan walks from some variables to all that they reach, encodes each object, and compares the
record with the object's baseline. `VisitedGraph` answers questions about what was visited, and
`ChangeScanner` decides what to send.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from typing import Any

from tfalloc_magic.isolation.transfer.batching import Batcher, Draft
from tfalloc_magic.isolation.transfer.messages import Row
from tfalloc_magic.isolation.transfer.shared_objects import (
    CHANGED,
    REPLACED,
    SAME,
    SAME_BUFFER,
    Entry,
    SharedObjects,
    spread,
)
from tfalloc_magic.isolation.values import arrays, buffers, handles, modules
from tfalloc_magic.isolation.values.analysis import ANY_VALUE
from tfalloc_magic.isolation.values.buffers import LARGE, SharedBuffers
from tfalloc_magic.isolation.values.encoder import Encoder, failure, postponement
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.values.plugins import PLUGINS
from tfalloc_magic.isolation.values.records import (
    CLOSED,
    CONTAINER,
    FAILED,
    FROZEN,
    IMPORT,
    MODULE,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    OWNED,
    TOLERANT,
    WITHHELD,
    Content,
    Placeholder,
    Record,
    kind_of,
)
from tfalloc_magic.system.imports import package_of

_NO_CONTENT = Content(0, b"")


class VisitedGraph:
    """The visited objects with their links. `ChangeScanner` fills it in."""

    def __init__(self) -> None:
        # The variables, attribute names and modules that what has been visited refers to.
        self.reads: set[str] = set()
        self.words: set[str] = set()
        self.modules: set[str] = set()
        self._links: dict[Entry, list[Entry]] = {}
        self._records: dict[Entry, Record] = {}
        self._parents: dict[Entry, list[Entry]] | None = None

    def _content(self, entry: Entry) -> Content:
        """Returns the content of an object's present record, or else of its baseline."""
        record = self._records.get(entry)
        return record.content if record else entry.content or _NO_CONTENT

    def _flags(self, entry: Entry) -> int:
        return self._content(entry).flags

    def _parents_of(self, entry: Entry) -> list[Entry]:
        """Returns the visited objects that link to this one."""
        if self._parents is None:
            self._parents = defaultdict(list)
            for parent, children in self._links.items():
                for child in children:
                    self._parents[child].append(parent)
        return self._parents.get(entry, [])

    def needs_of(self, entry: Entry) -> tuple[list[Entry], Iterable[str]]:
        """Returns the parts of a visited object, and the variables that its own code reads."""
        return self._links.get(entry, []), self._content(entry).reads

    def may_use_framework(self, imports: Iterable[str]) -> bool:
        """Tells whether the visited code, or one of these imports, may call a framework.

        In doubt it may, as any module outside the standard library could.
        """
        return not all(map(modules.is_always_there, [*self.modules, *imports])) or any(
            self._flags(entry) & NEEDS_FRAMEWORK or self._flags(entry) & (IMPORT | MODULE) == IMPORT
            for entry in self._links
        )

    def packages(self, imports: Iterable[str]) -> set[str]:
        """Returns the packages of these imports, and of the visited objects and modules."""
        names = {*imports, *self.modules}
        names.update(cls.__module__ for cls in {type(entry.obj) for entry in self._links})
        for content in map(self._content, self._links):
            if content.flags & IMPORT:
                names.add(content.label.kind)
            elif content.flags & NEEDS_FRAMEWORK:
                names.update(name for plugin in PLUGINS for name in plugin.heavy_packages)
        return set(map(package_of, names)) - {"builtins", "tfalloc_magic", "__main__"}

    def holders_of_parked(self) -> set[Entry]:
        """Returns the visited objects that need a framework, or hold one that does."""
        parked = {entry: "" for entry in self._links if self._flags(entry) & NEEDS_FRAMEWORK}
        found = set(spread(parked, self._parents_of))
        self._parents = None  # More may be visited.
        return found

    def is_closed(self) -> bool:
        """Tells whether the visited objects lead to no others, as a library's code might."""
        opaque = IMPORT | FAILED | NEEDS_FRAMEWORK | NEEDS_ALL_PARTS
        return not any(self._flags(e) & opaque or type(e.obj) is Placeholder for e in self._links)

    def has_visited(self, entry: Entry) -> bool:
        """Tells whether the scan has come to an object."""
        return entry in self._links

    def failed(self, entry: Entry) -> bool:
        """Tells whether an object will arrive as a placeholder."""
        return bool(self._flags(entry) & FAILED)

    def reachable(self, roots: Iterable[Entry]) -> dict[Entry, Entry]:
        """Returns each entry under the roots, with the root that it was first reached from."""
        return spread({root: root for root in roots}, lambda entry: self._links.get(entry, ()))

    def variables_holding(
        self, parts: Mapping[Entry, str], named: Mapping[str, Entry]
    ) -> dict[str, str]:
        """Returns the names of the variables that hold one of the parts, each with its text."""
        found = spread(parts, self._parents_of)
        return {name: found[entry] for name, entry in named.items() if entry in found}


_BYTES_PER_SECOND = 1e9


class ChangeScanner(VisitedGraph):
    """One look at some objects: `visit` them, `resolve`, `select`, and then `pack`.

    A process that has run nothing since the last transfer can turn `compares` off, and so find only
    the objects that the other end lacks.
    """

    def __init__(self, shared: SharedObjects, compares: bool = True) -> None:
        super().__init__()
        self.compares = compares
        shared.follow_built()
        self._shared = shared
        self.withheld: dict[Entry, str] = {}  # What a later transfer may yet carry, and why.
        self._encoder = Encoder(shared.namespace)
        self._batcher = Batcher(shared, self._encoder)
        self._changes: dict[Entry, int] = {}
        self._notes: dict[Entry, list[str]] = {}
        self._new_arrays: list[Entry] = []
        self._seconds: dict[Entry, float] = {}  # How long each visit took.
        self._selected: dict[Entry, int] = {}  # What is to be packed, and about how many bytes.
        self._earlier: dict[Entry, tuple[Any, ...]] = {}  # The baselines that `remember` replaced.

    def trust(self, keys: Collection[int]) -> None:
        """Takes the batches with these keys to be unchanged, without a look."""
        self._batcher.trusted.update(keys)

    def visit(self, obj: Any) -> Entry:
        """Encodes an object and all that it reaches, and returns its entry."""
        root = self._shared.entry_of(obj)
        began = time.monotonic()
        self._walk([root])
        self._seconds[root] = self._seconds.get(root, 0) + time.monotonic() - began
        return root

    def visit_variables(self, variables: dict[str, Any], wanted: Iterable[str]) -> dict[str, Entry]:
        """Visits the wanted variables, and those that any visited code reads, to any depth."""
        found: dict[str, Entry] = {}
        self.reads.update(wanted)
        done: set[str] = set()
        while pending := self.reads - done:
            done |= pending
            self.reads = set()  # So that each round costs only as much as it has found.
            for name in sorted(pending & variables.keys()):
                if variables[name] is self._shared.namespace:  # As after `g = globals()`.
                    self.reads.add(ANY_VALUE)
                try:
                    found[name] = self.visit(variables[name])
                except KeyboardInterrupt:
                    raise KeyboardInterrupt(f"Interrupted while {name} was being copied.") from None
        self.reads = done
        return found

    def visit_shared(self) -> None:
        """Visits every shared object: one may have been changed, and then dropped here."""
        if not self.compares:
            return
        # Of an object that has failed, the kernel has only a placeholder.
        skipped = FAILED if self._shared.in_worker else 0
        self._walk([e for e in self._shared.by_key.values() if e.shared and not e.flags & skipped])

    def _walk(self, roots: list[Entry]) -> None:
        stack: list[Entry | Draft] = [*roots]
        while stack:
            entry = stack.pop()
            if isinstance(entry, Draft):
                self._batcher.finish(entry)
                stack += self._examine(entry.holder)
            elif entry in self._links:
                continue
            elif not self._is_skipped(entry) and (draft := self._batcher.draft(entry)):
                self._links[entry] = []
                stack += [draft, *draft.outside]
            elif entry.content is None and self._may_become_view(entry.obj):
                self._links[entry] = []  # The object may be a view of an array that is yet to come.
                self._new_arrays.append(entry)
                if arrays.window(entry.obj).dtype.hasobject:  # Its items cannot wait.
                    stack += self._examine(entry)
            else:
                stack += self._examine(entry)

    def _may_become_view(self, obj: Any) -> bool:
        return arrays.may_share(obj) and not self._shared.batch_of(obj)

    def _is_skipped(self, entry: Entry) -> bool:
        """Tells whether an object's baseline stands for it, so that it need not be encoded."""
        is_fixed = entry.content and entry.shared and (not self.compares or entry.flags & FROZEN)
        return bool(is_fixed) or self._batcher.is_unchanged(entry)

    def _examine(self, entry: Entry, anchor: Any = None) -> list[Entry]:
        """Encodes one object, compares it with its baseline, and returns its links."""
        content, links = entry.content, entry.links
        if content is None or not self._is_skipped(entry):
            if type(entry.obj) is Record:
                record = entry.obj
            else:
                encoded = self._batcher.encode(entry) or self._encoder.encode(entry.obj, anchor)
                record, self._notes[entry] = encoded
                if record.content.flags & WITHHELD:
                    self.withheld[entry] = self._notes[entry][0]
            self._records[entry], self._changes[entry] = record, entry.compare(record)
            content, links = record.content, record.links
        self.reads.update(content.reads)
        self.words.update(content.words)
        if content.flags & MODULE:
            self.modules.add(str(content.label))
        self._links[entry] = list(map(self._shared.entry_of, links))
        return self._links[entry]

    def resolve(self) -> None:
        """Decides what depends on more than one object. Call it after the last visit."""
        while self._new_arrays:  # A base that comes with its views may hold more arrays.
            self._encode_new_arrays()
        self._spread_failures()
        self._keep_older_versions()
        self._spread_changes()

    def _encode_new_arrays(self) -> None:
        """Encodes the new arrays, as views where they share memory with another."""
        new, self._new_arrays = self._new_arrays, []
        known = (e for e in self._shared.by_key.values() if e.shared and not e.scattered)
        old = [e.obj for e in known if not e.flags & (FROZEN | FAILED)]
        old += self._batcher.members_under([arrays.window(e.obj) for e in new])
        anchors = arrays.choose_anchors([e.obj for e in new], filter(arrays.may_share, old))
        for entry in new:
            if id(entry.obj) in anchors or entry not in self._records:
                for part in self._examine(entry, anchors.get(id(entry.obj))):
                    if part not in self._links:
                        self._walk(list(self._examine(part)))

    def _head_links(self, entry: Entry) -> list[Entry]:
        """Returns the objects that are needed to construct this one."""
        return self._links[entry][: self._content(entry).head_links]

    def _spread_failures(self) -> None:
        """Fails a library's object with any of its parts. The user's containers survive."""
        stack = [(entry, entry) for entry in self._notes if self._flags(entry) & FAILED]
        seen = {entry for entry, _ in stack}
        while stack:
            entry, cause = stack.pop()
            for parent in self._parents_of(entry):
                flags = self._flags(parent)
                if parent in seen or parent not in self._notes:
                    continue
                vital = self._flags(entry) & FAILED and not flags & TOLERANT
                if (flags & NEEDS_ALL_PARTS and self._is_missed(cause, parent)) or (
                    vital and entry in self._head_links(parent)
                ):
                    self._fail(parent, cause)
                elif not flags & (CONTAINER | TOLERANT):
                    continue
                seen.add(parent)
                stack.append((parent, cause))

    def _is_missed(self, part: Entry, holder: Entry) -> bool:
        """Tells whether a library's object is of no use without a part that has failed.

        The object does without a spent part. It can open another file or connection, unless it
        only wraps the part, as a ZipFile does.
        """
        replaceable = self._flags(part) & CLOSED and not handles.can_close(holder.obj)
        return bool(self._notes[part]) and not replaceable

    def _fail(self, entry: Entry, cause: Entry) -> None:
        """Replaces an object's record with a placeholder's, which names the part at fault."""
        notes = self._notes[cause]
        why = f"it holds a {kind_of(type(cause.obj))}" + (f", and {notes[0]}" if notes else "")
        self._records[entry] = failure(entry.obj, why)
        self._changes[entry] = entry.compare(self._records[entry])
        self._notes[entry], self._links[entry] = [why] if notes else [], []

    def _keep_older_versions(self) -> None:
        """Lets the other end keep its version of an object that can no longer be encoded."""
        for entry, change in self._changes.items():
            if change != SAME and entry.shared and self._flags(entry) & FAILED:
                self._changes[entry] = SAME
                if entry.flags & FAILED:
                    entry.notes = entry.notes and self._notes.get(entry, [])
                else:
                    why = "; ".join(self._notes.get(entry) or ["it was closed"])
                    entry.notes = [f"its latest changes are missing: {why}"]

    def _spread_changes(self) -> None:
        """Marks as changed whatever holds an object that the other end must make anew."""
        stack = [
            entry
            for entry, change in self._changes.items()
            if entry.content and (change == REPLACED or (change != SAME and not entry.shared))
        ]
        batches: set[Entry] = set()
        while stack:
            entry = stack.pop()
            for parent in self._parents_of(entry):
                before = self._changes.get(parent, SAME)
                if before == REPLACED or self._flags(parent) & FAILED or not parent.key:
                    continue
                if parent.shared and parent in self._shared.batches:
                    batches.add(parent)  # Making a batch anew would replace its members too.
                    continue
                if parent not in self._records:
                    self._records[parent] = self._record_of(parent)
                change = REPLACED if entry in self._head_links(parent) else CHANGED
                self._changes[parent] = change
                if change != before and (change == REPLACED or not parent.shared):
                    stack.append(parent)
        for entry in batches:
            record = self._batcher.encode_again(entry, whole=True)[0]
            if not record.content.flags & FAILED:
                self._records[entry], self._changes[entry] = record, CHANGED
                self._links[entry] = list(map(self._shared.entry_of, record.links))
                self._walk(self._links[entry])

    def _record_of(self, entry: Entry) -> Record:
        """Encodes an object that the visit passed over as unchanged."""
        record = entry.obj if type(entry.obj) is Record else self._encoder.encode(entry.obj)[0]
        self._links[entry] = list(map(self._shared.entry_of, record.links))
        return record

    def select(self, roots: Iterable[Entry]) -> None:
        """Chooses what to pack: all that the other end lacks of these roots, and every change."""
        changed = [e for e, change in self._changes.items() if change != SAME and e.shared]
        fresh = [root for root in roots if not root.shared]
        lacking = spread(
            dict.fromkeys([*fresh, *changed]),
            lambda entry: [part for part in self._links.get(entry, ()) if not part.shared],
        )
        self._selected = {entry: self._size_of(entry) for entry in lacking}
        for entry in lacking:
            entry.notes = self._notes.get(entry, [])

    def size(self) -> int:
        """Returns about how many bytes have been selected."""
        return sum(self._selected.values())

    def costliest(self, named: Mapping[str, Entry]) -> tuple[float, str]:
        """Returns about how many seconds the slowest of these variables costs, and its name."""
        costs = {entry: self._seconds.get(entry, 0) for entry in named.values()}
        sizes = {entry: size for entry, size in self._selected.items() if size > LARGE}
        owners = self.reachable(costs) if sizes else {}
        for entry in sizes.keys() & owners.keys():
            costs[owners[entry]] += sizes[entry] / _BYTES_PER_SECOND
        return max(((costs[entry], name) for name, entry in named.items()), default=(0, ""))

    def _size_of(self, entry: Entry) -> int:
        content = self._records[entry].content
        return len(content.head) + len(content.body) + sum(b.nbytes for b in self._buffers(entry))

    def _buffers(self, entry: Entry) -> list[memoryview]:
        known = entry.shared and self._changes[entry] == SAME_BUFFER
        return [] if known else self._records[entry].buffers

    def withhold_largest(self, roots: Iterable[Entry], why: str) -> bool:
        """Leaves the largest values out of the next `select`. Returns whether any was left."""
        sizes = {entry: size for entry, size in self._selected.items() if not self.failed(entry)}
        chosen = _largest(
            roots, self._links, sizes, lambda e: bool(self._flags(e) & (CONTAINER | TOLERANT))
        )
        for entry in chosen:
            self.withheld[entry] = why
            if entry.shared:
                self._changes[entry] = SAME
            else:
                self._records[entry] = postponement(entry.obj, why)
                self._notes[entry], self._links[entry] = [why], []
        self._spread_failures()
        self._keep_older_versions()
        return bool(chosen)

    def notices(
        self, named: Mapping[str, Entry], lost: str, skipped: Container[Entry] = ()
    ) -> list[str]:
        """Returns the notices about these variables. `lost` says what failed.

        The kernel gives each notice once. A worker keeps its own, as they count only when it ends.
        """
        if not any(entry.notes for entry in self._links):
            return []
        names = {entry: name for name, entry in reversed(list(named.items()))}
        found = []
        for entry, root in self.reachable(named.values()).items():
            notes = [] if entry in skipped or self._is_librarys_file(entry) else entry.notes
            if not self._shared.in_worker:
                entry.notes = []
            kind, name = kind_of(type(entry.obj)), names[root]
            subject = f"{name} ({kind})" if entry is root else f"A {kind} in {name}"
            failed = self._flags(entry) & FAILED and self._changes.get(entry) != SAME
            outcome = f" {lost}" if failed or entry.flags & FAILED else ""
            found += [f"{subject}{outcome}: {note.rstrip('.')}." for note in notes]
        return list(dict.fromkeys(found))

    def _is_librarys_file(self, entry: Entry) -> bool:
        """Tells whether only a library's objects hold this file, which they can open again."""
        return bool(self._flags(entry) & CLOSED) and all(
            self._flags(holder) & (NEEDS_FRAMEWORK | NEEDS_ALL_PARTS)
            for holder in self._parents_of(entry) or [entry]
        )

    def pack(self, message: object, in_band: bool = False) -> tuple[Payload, dict[int, int]]:
        """Packs a message with the selected records, and with no file if `in_band`.

        Also returns, for `remember`, the buffers' own files by the buffers' ids.
        """
        contents, data = self._contents(message)
        payload, own = buffers.pack(contents, data, in_band=in_band)
        return payload, {id(data[index]): fd for index, fd in own.items()}

    def pack_later(self, message: object, copies: SharedBuffers) -> Callable[[], Payload]:
        """Copies the selected records as they are now, and returns the function that packs them."""
        copies.begin()
        for record in map(self._records.__getitem__, self._selected):
            head, body = map(copies.intern, (record.content.head, record.content.body))
            record.content = record.content._replace(head=head, body=body)
        contents, data = self._contents(message)
        data = list(map(copies.copy_of, data))
        return lambda: buffers.pack(contents, data, copies)[0]

    def remember(self, files: Mapping[int, int]) -> None:
        """Makes the selected records the baselines."""
        copies = {}
        # A buffer's file is a copy to compare with, which is quicker than a digest, if it fits.
        with suppress(OSError, MemoryError):
            for key, fd in files.items():
                copies[key] = buffers.map_file(fd, os.fstat(fd).st_size)
        for entry in self._selected:
            self._earlier[entry] = entry.shared, entry.content, entry.links, entry.fingerprints
            entry.set_baseline(self._records[entry], copies)
            entry.shared = True

    def take_back(self, entries: Iterable[Entry] | None = None) -> None:
        """Undoes `remember` for these entries or for all, so that they are sent again."""
        for entry in list(self._earlier) if entries is None else entries:
            earlier = self._earlier.pop(entry)
            entry.shared, entry.content, entry.links, entry.fingerprints = earlier

    def _contents(self, message: object) -> tuple[object, list[memoryview]]:
        """Returns the message with the rows of the selected records, and their buffers."""
        rows, data = [], []
        for entry in self._selected:
            record, change = self._records[entry], entry.shared and self._changes[entry]
            own = self._buffers(entry)
            keys = [part.key for part in self._links[entry]]
            replaced, parked = change == REPLACED, record is entry.obj
            row = Row(entry.key, tuple(record.content), keys, len(own), replaced, parked)
            rows.append(tuple(row))
            data += own
            if record.content.flags & OWNED and self._shared.in_worker and not parked:
                handles.hand_over_folder(entry.obj)
        return (message, rows), data


# Withholding: what to leave out of a transfer that is too large, so that the rest can go

_STEP = 8
"""Each choice takes at least this part of the whole, so that the attempts stay few."""


def _largest(
    roots: Iterable[Entry],
    links: Mapping[Entry, list[Entry]],
    sizes: Mapping[Entry, int],
    is_container: Callable[[Entry], bool],
) -> list[Entry]:
    """Returns the entries to withhold, among those that have `sizes`: the largest values'.

    A value goes whole or not at all, since half a model is of no use. Only a container gives up a
    single large item.
    """
    tops, children, weights = _spanning_forest([*roots], links, sizes)
    wanted = sum(sizes.values()) // _STEP + 1
    chosen, taken = [], 0
    for node in sorted(tops, key=weights.__getitem__, reverse=True):
        while is_container(node) and children[node]:
            if weights[item := max(children[node], key=weights.__getitem__)] < wanted:
                break
            node = item
        stack = [(node, False)]
        while stack:
            entry, in_new = stack.pop()
            # The new parts of a new value need no mark: they go only if another value needs them.
            if entry in sizes and (entry.shared or not in_new):
                chosen.append(entry)
                in_new = not entry.shared
            stack += [(child, in_new) for child in children[entry]]
        if (taken := taken + weights[node]) >= wanted:
            break
    return chosen


def _spanning_forest(
    roots: list[Entry], links: Mapping[Entry, list[Entry]], sizes: Mapping[Entry, int]
) -> tuple[list[Entry], dict[Entry, list[Entry]], dict[Entry, int]]:
    """Gives each entry one holder. Returns the tops, and each entry's parts and weight."""
    tops: list[Entry] = []
    children: dict[Entry, list[Entry]] = defaultdict(list)
    weights: dict[Entry, int] = {}
    # An object may have been changed and then dropped, so that no root reaches it.
    for starts in (roots, *([entry] for entry in sizes)):
        queue = [entry for entry in dict.fromkeys(starts) if entry not in weights]
        tops += queue
        weights.update((entry, sizes.get(entry, 0)) for entry in queue)
        for parent in queue:  # The queue grows.
            for child in links.get(parent, ()):
                if child not in weights:
                    weights[child] = sizes.get(child, 0)
                    children[parent].append(child)
                    queue.append(child)
    for entry in reversed(weights):
        weights[entry] += sum(weights[child] for child in children[entry])
    return tops, children, weights
