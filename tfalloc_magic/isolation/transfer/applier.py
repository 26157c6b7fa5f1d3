"""Applies a payload at the end that receives it.

The whole payload is unpacked first, so one that is damaged or too large changes nothing. After
that, each object succeeds or fails by itself.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.isolation.transfer.batching import baseline_after_arrival
from tfalloc_magic.isolation.transfer.messages import Keys, Row
from tfalloc_magic.isolation.transfer.shared_objects import (
    SAME,
    ComparedRecord,
    Entry,
    SharedObjects,
)
from tfalloc_magic.isolation.values import handles, instances
from tfalloc_magic.isolation.values.buffers import Unpacked
from tfalloc_magic.isolation.values.loader import Loader, explain, redirect, replace_stand_ins
from tfalloc_magic.isolation.values.modules import Blocked
from tfalloc_magic.isolation.values.records import (
    FAILED,
    FROZEN,
    NEEDS_FRAMEWORK,
    OWNED,
    SCATTERED,
    TENSOR,
    UNSET,
    Content,
    Placeholder,
    Record,
    canonical,
)
from tfalloc_magic.isolation.values.stand_ins import UnparkingLoader
from tfalloc_magic.isolation.values.watchdog import Abandoned


class ChangeApplier:
    """One received payload: read `message`, ask for each `value`, and then commit."""

    def __init__(self, shared: SharedObjects, unpacked: Unpacked, loader: Loader) -> None:
        (self.message, rows), data = unpacked
        self.notices: list[str] = []
        self.missed: dict[Entry, str] = {}
        """The objects that could not be updated, each with the reason."""
        self._shared = shared
        self._loader = loader
        self._unparker = loader if shared.in_worker else UnparkingLoader()
        self._unparker.is_stopped = loader.is_stopped
        self._new: list[int] = []
        self._records: dict[Entry, Record] = {}
        self._updates: list[tuple[Entry, Record]] = []
        self._replaced: list[tuple[Entry, Any]] = []
        self._read(list(map(Row._make, rows)), data)

    def _read(self, rows: list[Row], data: list[memoryview]) -> None:
        """Makes a record of each row, and sorts out the new, replaced and updated objects."""
        shared, remaining = self._shared, iter(data)
        shared.follow_built()
        for row in rows:
            content = Content._make(row.content)
            record = Record(content, [], list(itertools.islice(remaining, row.buffers)))
            entry = shared.by_key.get(row.key)
            if entry is None:
                entry = shared.add(record, row.key)
                self._new.append(row.key)
            elif type(entry.obj) is Record:  # All holders of the record see the new state.
                stand_in = entry.obj.stand_in and entry.obj.stand_in()
                if stand_in is not None and entry.flags & ~content.flags & NEEDS_FRAMEWORK:
                    self._replaced.append((entry, stand_in))  # The value has left the GPU.
                entry.obj.content = content
                if row.buffers or not content.head_buffers:
                    entry.obj.buffers = record.buffers
                record = entry.obj
            elif row.replaced or type(entry.obj) is Placeholder:
                self._replaced.append((entry, entry.obj))
                shared.repoint(entry, record)
            else:
                self._updates.append((entry, record))
            entry.scattered = entry.scattered or bool(content.flags & SCATTERED)
            entry.parked_there = row.parked
            self._records[entry] = record
        for row, record in zip(rows, self._records.values(), strict=True):
            record.links = [shared.by_key[key].obj for key in row.links]

    def value(self, key: int, name: str = "") -> Any:
        """Builds an object. If it has a `name`, a failure to build it gives a notice."""
        loader, before = self._loader, len(self._loader.problems)
        value = loader.load(self._shared.by_key[key].obj)
        if name and len(loader.problems) > before:
            whole = type(value) is Placeholder or type(canonical(value)) is Record
            outcome = "did not arrive" if self._shared.in_worker else "stays parked"
            subject = name if whole else f"A part of {name}"
            self.notices.append(f"{subject} {outcome}: {loader.problems[before].rstrip('.')}.")
        return value

    def values(self, keys: Keys) -> dict[str, Any]:
        """Builds objects by their names."""
        return {name: self.value(key, name) for name, key in keys.items()}

    def commit(self) -> None:
        """Updates the objects that were here already, in a transfer that no other will follow."""
        self.apply_changes()
        self.release()

    def take_back(self) -> None:
        """Forgets the new objects, which may be half built, after an error of the whole."""
        self._shared.forget(self._new)

    def release(self) -> None:
        """Drops the bytes of all that has been built. This is the last step."""
        self._loader.release()
        self._unparker.release()

    def apply_changes(self) -> None:
        """Brings existing objects up to date, and redirects references to replaced ones."""
        self._take_over_folders()
        unparked = self._unpark_parts()
        moved = self._replace()
        self._update()
        parts = [link for record in unparked for link in record.links]
        replace_stand_ins(parts)
        self._redirect(moved, parts)

    def lost_changes(self) -> list[str]:
        """Returns the notices for the objects that could not be updated."""
        kinds = {type(entry.obj).__name__: why for entry, why in self.missed.items()}
        return [f"The changes to a {kind} are lost: {why}." for kind, why in kinds.items()]

    def replace_missed(self, variables: dict[str, str]) -> None:
        """Gives the variables new objects, parked if need be, for those that missed an update.

        This is for a state of which no worker has another copy.
        """
        self._replaced = []
        for entry in list(self.missed):
            record = self._records[entry]
            if record.has_buffers:
                self._replaced.append((entry, entry.obj))
                self._shared.repoint(entry, record)
                del self.missed[entry]
        self._redirect(self._replace(), [])
        self.notices += [
            f"{name} could not be updated in place: {why}. It now has a new object with the "
            "worker's state, which is parked if that could not be built either."
            for name, why in variables.items()
        ]

    def _redirect(self, moved: dict[int, Any], parts: list[Any]) -> None:
        """Makes the variables, and the objects in `parts`, refer to the replacements."""
        roots = [self._shared.namespace, *parts]
        if moved:
            for old in redirect(roots, lambda obj: moved.get(id(obj), obj)):
                self.notices.append(
                    f"A {type(old).__name__} could not be updated in place, so an object that "
                    "holds it still has the old one. Build that object again."
                )
        self._shared.follow_built()

    def _take_over_folders(self) -> None:
        """Builds a worker's temporary folders, even those of parked values, so as to own them."""
        if not self._shared.in_worker:
            for entry, record in self._records.items():
                if record.content.flags & OWNED:
                    folder = self.value(entry.key)
                    if type(canonical(folder)) is not Record:
                        handles.take_over_folder(folder)

    def _unpark_parts(self) -> list[Record]:
        """Builds the new parts of a framework's objects that are alive in the kernel.

        Such an object cannot work with parked parts. Returns the records of the objects and of the
        parts.
        """
        if self._shared.in_worker:
            return []
        changed = [record for _, record in self._updates]
        # An object that needed no framework before has moved to a GPU, and is parked from now on.
        changed += [
            entry.obj
            for entry, old in self._replaced
            if type(old) is not Placeholder and entry.flags & NEEDS_FRAMEWORK
        ]
        live = [record for record in changed if record.content.flags & NEEDS_FRAMEWORK]
        parts = [link for record in live for link in record.links]
        replaced = [entry.obj for entry, _ in self._replaced if entry.obj in live]
        if live:
            self._unparker.build_reachable([*parts, *replaced])
        for problem in self._unparker.problems[:1]:
            self.notices.append(f"A new part of an object in the kernel stays parked: {problem}.")
        return self._unparker.built + live

    def _replace(self) -> dict[int, Any]:
        """Builds the replaced objects. Returns, by id, what is to take the place of each.

        Where it can, it pours the new object's state into the old one, which so keeps its identity.
        """
        moved = {}
        for entry, old in self._replaced:
            new, cls = self.value(entry.key), type(old)
            plain = instances.is_transparent(cls) and not entry.obj.content.flags & NEEDS_FRAMEWORK
            # The new object is thrown away, so a `__del__` would spoil the state that they share.
            if type(new) is cls and plain and not hasattr(cls, "__del__"):
                instances.fill_structure(old, instances.state_of(new))
                entry.obj.value = old
                moved[id(new)] = old
            elif new is not old:
                moved[id(old)] = new
        return moved

    def _update(self) -> None:
        """Updates objects in place. All new states are decoded before the first is applied."""
        steps = []
        for entry, record in self._updates:
            loader = self._unparker if record.content.flags & NEEDS_FRAMEWORK else self._loader
            with self._updating(entry, loader):
                steps.append((entry, loader, loader.prepare_update(entry.obj, record)))
        for entry, loader, apply in steps:
            with self._updating(entry, loader):
                apply()

    @contextlib.contextmanager
    def _updating(self, entry: Entry, loader: Loader) -> Iterator[None]:
        """Notes a failure to update one object, so that it costs no other."""
        try:
            with loader.working():
                yield
        except (Exception, Blocked, Abandoned) as error:
            self.missed[entry] = explain(error).rstrip(".")

    def set_baselines(self) -> None:
        """Sets the baseline of each object that came, from its record where that will do."""
        rebuilt = []
        for entry, record in self._records.items():
            flags = record.content.flags
            if record is entry.obj and record.value is UNSET:
                entry.set_baseline(record)
            elif entry in self._shared.batches:
                entry.set_baseline(ComparedRecord(record, SAME, baseline_after_arrival(entry)))
            elif (
                flags & FAILED
                or type(entry.obj) is Placeholder
                or (flags & TENSOR and self._shared.in_worker)
            ):
                entry.freeze()
            elif not record.has_buffers or flags & TENSOR or entry in self.missed:
                rebuilt.append(entry)
            elif flags & (FROZEN | NEEDS_FRAMEWORK) or entry.parked_there:
                # Reading a model back would cost more than a change that is reported in vain.
                entry.set_baseline(record)
            else:
                rebuilt.append(entry)
        self._shared.encode_baselines(rebuilt)
