"""Applies a parcel at this end: decodes all of it first, and only then changes anything."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from tfalloc_magic.transfer.codec import aliases
from tfalloc_magic.transfer.codec import loader as loading
from tfalloc_magic.transfer.codec.loader import Loader
from tfalloc_magic.transfer.codec.stand_ins import Placeholder, canonical
from tfalloc_magic.transfer.records import (
    FAILED,
    FROZEN,
    NEEDS_FRAMEWORK,
    SCATTERED,
    TENSOR,
    UNSET,
    Content,
    Record,
)
from tfalloc_magic.transfer.reducers import instances, modules
from tfalloc_magic.transfer.sync.shared_objects import Entry, SharedObjects
from tfalloc_magic.transfer.wire import buffers
from tfalloc_magic.transfer.wire.payload import Payload


class ChangeApplier:
    """Read `message`, ask for each `value`, then `commit`."""

    def __init__(self, ledger: SharedObjects, parcel: Payload, keep_own: bool = False) -> None:
        self.message, payload = buffers.unpack(parcel)
        self.notices: list[str] = []
        self._ledger = ledger
        self._loader = Loader(ledger.in_worker, give_up=ledger.in_worker, keep_own=keep_own)
        self._waker = self._loader if ledger.in_worker else Loader(awake=True)
        self._records: dict[Entry, Record] = {}
        self._resting_there: set[Entry] = set()
        self._updates: list[tuple[Entry, Record]] = []
        self._replaced: list[tuple[Entry, Any]] = []
        self._read(self.message.pop("records"), payload)

    def _read(self, rows: list[Any], payload: list[memoryview]) -> None:
        ledger, remaining = self._ledger, iter(payload)
        ledger.catch_up()
        for key, fields, _, count, replaced, was_resting in rows:
            content = Content._make(fields)
            record = Record(content, [], list(itertools.islice(remaining, count)))
            entry = ledger.by_key.get(key)
            if entry is None:
                entry = ledger.add(record, key)
            elif type(entry.obj) is Record:  # All that hold it see the new state.
                entry.obj.content = content
                if count or not content.head_buffers:
                    entry.obj.buffers = record.buffers
                record = entry.obj
            elif replaced or type(entry.obj) is Placeholder:
                self._replaced.append((entry, entry.obj))
                ledger.point(entry, record)
            else:
                self._updates.append((entry, record))
            entry.scattered = entry.scattered or bool(content.flags & SCATTERED)
            self._records[entry] = record
            if was_resting:
                self._resting_there.add(entry)
        for (_, _, keys, *_), record in zip(rows, self._records.values(), strict=True):
            record.links = [ledger.by_key[key].obj for key in keys]

    def value(self, key: int, name: str = "") -> Any:
        """A failure to build it is told under `name`."""
        loader, before = self._loader, len(self._loader.problems)
        with loader.working():
            value = loader.load(self._ledger.by_key[key].obj)
        if name and len(loader.problems) > before:
            whole = type(value) is Placeholder or type(canonical(value)) is Record
            outcome = "did not arrive" if self._ledger.in_worker else "stays parked"
            subject = name if whole else f"A part of {name}"
            self.notices.append(f"{subject} {outcome}: {loader.problems[before].rstrip('.')}.")
        return value

    def values(self, keys: dict[str, int]) -> dict[str, Any]:
        with self._loader.working():
            return {name: self.value(key, name) for name, key in keys.items()}

    def commit(self, lasting: bool) -> None:
        """Updates the objects that were here already."""
        woken = self._wake()
        moved = self._replace()
        steps = [self._prepare(entry, record) for entry, record in self._updates]
        for step in steps:
            step()
        held = [link for record in woken for link in record.links]
        loading.retire_stand_ins(held)
        roots = [self._ledger.namespace, *held]
        if moved:
            for old in aliases.redirect(roots, lambda obj: moved.get(id(obj), obj)):
                self.notices.append(
                    f"A {type(old).__name__} could not be updated in place, so an object that "
                    "holds it still has the old one. Build that object again."
                )
        self._ledger.catch_up()
        if lasting:
            self._agree()
        self._loader.release()
        self._waker.release()

    def _wake(self) -> list[Record]:
        """A TensorFlow object that lives in the kernel stays alive, and so needs live parts."""
        if self._ledger.in_worker:
            return []
        changed = [record for _, record in self._updates]
        changed += [entry.obj for entry, old in self._replaced if type(old) is not Placeholder]
        foreign = [record for record in changed if record.content.flags & NEEDS_FRAMEWORK]
        parts = [link for record in foreign for link in record.links]
        replaced = [entry.obj for entry, _ in self._replaced if entry.obj in foreign]
        if foreign:
            with self._waker.working():
                loading.wake(self._waker, [*parts, *replaced])
        for problem in self._waker.problems[:1]:
            self.notices.append(f"A new part of an object in the kernel stays parked: {problem}.")
        return self._waker.built + foreign

    def _replace(self) -> dict[int, Any]:
        moved = {}
        for entry, old in self._replaced:
            new, cls = self.value(entry.key), type(old)
            plain = instances.is_transparent(cls) and not entry.obj.content.flags & NEEDS_FRAMEWORK
            if type(new) is cls and plain and not hasattr(cls, "__del__"):
                instances.fill_structure(old, instances.state_of(new))
                entry.obj.value = old
                moved[id(new)] = old
            elif new is not old:
                moved[id(old)] = new
        return moved

    def _prepare(self, entry: Entry, record: Record) -> Callable[[], None]:
        loader = self._waker if record.content.flags & NEEDS_FRAMEWORK else self._loader

        @contextlib.contextmanager
        def reporting() -> Any:
            try:
                with loader.working():
                    yield
            except (Exception, modules.Blocked) as error:
                kind = type(entry.obj).__name__
                self.notices.append(f"The changes to a {kind} are lost: {loading.explain(error)}.")

        apply: Callable[[], None] | None = None
        with reporting():
            apply = loader.prepare_update(entry.obj, record)

        def step() -> None:
            if apply is not None:
                with reporting():
                    apply()

        return step

    def _agree(self) -> None:
        rebuilt = []
        for entry, record in self._records.items():
            flags = record.content.flags
            relabelled = len(record.buffers) < record.content.head_buffers
            if record is entry.obj and record.value is UNSET:
                entry.agree(record)
            elif (
                flags & FAILED
                or type(entry.obj) is Placeholder
                or (flags & TENSOR and self._ledger.in_worker)
            ):
                entry.freeze()
            elif relabelled or flags & TENSOR:
                rebuilt.append(entry)
            elif flags & (FROZEN | NEEDS_FRAMEWORK) or entry in self._resting_there:
                # Reading a model back would cost more than a change that is reported in vain.
                entry.agree(record)
            else:
                rebuilt.append(entry)
        self._ledger.take_baselines(rebuilt)
