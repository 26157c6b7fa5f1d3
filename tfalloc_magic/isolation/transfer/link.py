"""The kernel's end of the transfer of variables between a kernel and one worker.

    kernel                                      worker
    KernelLink.send_inputs  -- CellInputs -->   WorkerLink.receive       what the cell reaches
    KernelLink.commit       <-- CellOutputs --  WorkerLink.send_changes  what it bound or changed

Both ends keep a table of the objects that they share. So a later transfer carries only
differences, and those are applied to the existing objects. Either end can `take_back` its latest
transfer, if the other could not take it.
"""

import builtins
import sys
import types
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

from tfalloc_magic.isolation.state import carried, notebook_imports, process_state
from tfalloc_magic.isolation.transfer import inputs
from tfalloc_magic.isolation.transfer.applier import ChangeApplier
from tfalloc_magic.isolation.transfer.messages import CellInputs, CellOutputs, Receipt
from tfalloc_magic.isolation.transfer.scanner import ChangeScanner
from tfalloc_magic.isolation.transfer.shared_objects import Entry, SharedObjects
from tfalloc_magic.isolation.values import analysis, buffers, modules
from tfalloc_magic.isolation.values.analysis import (
    ANY_NAME,
    ANY_VALUE,
    HISTORY,
    can_change,
    is_variable,
    read_through_functions,
    rebound,
    variables_in,
)
from tfalloc_magic.isolation.values.buffers import Unpacked, unpack
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.values.records import UNSET, Placeholder
from tfalloc_magic.isolation.values.stand_ins import Parked, ParkingLoader

# Like ANY_NAME, but reading this stands for needing the objects that frameworks have registered.
_ANY_REGISTERED = "<any registered object>"
# Inputs below this size need no file, so that a cell can reach a worker that can open none.
_SMALL = 64 << 10
# The built-ins that lead to no object but their arguments.
_HARMLESS = {
    name for name, value in vars(builtins).items() if getattr(value, "__module__", "") == "builtins"
} - {"__import__", "breakpoint", "dir", "eval", "exec", "globals", "locals", "vars"}
_LIGHT = (type(None), bool, int, float, types.ModuleType)  # Not worth a transfer to free.
Sent = tuple[Payload, list[str]]


class KernelLink:
    """The kernel's end. Each way of sending returns the payload and the notices for the user."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.last_value: Any = None  # The result of the last cell whose values came back.
        self.costliest: tuple[float, str] = 0, ""
        """The seconds, about, and the name of the slowest variable in the last cell's transfers."""
        self._at_work = ""  # The slowest in the transfer under way, once that is known.
        self._shared = SharedObjects(namespace, in_worker=False)
        self._seen: dict[str, Any] | None = None  # The variables at the last transfer.
        self._given: dict[str, Any] = {}  # The variables that the worker has.
        self._stubs: set[str] = set()  # The variables that the worker knows only by name.
        self._mentioned: set[str] = set()  # The names that the worker's cells have read or bound.
        self._imports: set[str] = set()  # The modules that the worker's cells have imported.
        self._history: dict[str, Any] = {}  # `_` and the like, as they were last sent.
        self._results: list[Placeholder] = []  # What `result_placeholder` has returned.
        self._stranded: list[str] = []  # Alive in a kept worker, and placeholders here.
        self._bound: set[str] = set()  # The names that the worker's cells have bound.
        self._in_step = False  # Whether all that the worker's cells did has come back.
        self._has_put_off = False  # Whether a batch may have changes that have not been sent.
        self._undo = ExitStack()  # The steps that take the latest send back.

    def send_inputs(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Packs the variables that a cell reads, those named in `extra`, and all changes."""
        return self._send(self._begin(), source, extra)

    def send_namespace(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Packs every variable. Parked ones that the cell does not read go by name only."""
        scanner = self._begin()
        scanner.reads |= {ANY_NAME, _ANY_REGISTERED}
        return self._send(scanner, source, extra)

    def send_unchanged(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Does what `send_inputs` does, for a kernel that has run nothing since the last send."""
        return self._send(self._begin(self._has_put_off), source, extra)

    def withholds(self, name: str) -> bool:
        """Tells whether the kernel has such a variable, and has not sent it to the worker."""
        is_there = name in self.namespace and is_variable(name, self.namespace[name])
        return is_there and name not in self._given

    def send_missing(self, name: str) -> Sent | None:
        """Packs a variable that the running cell has turned out to need, if there is one."""
        return self.send_unchanged("", [name]) if self.withholds(name) else None

    def _begin(self, compares: bool = True) -> ChangeScanner:
        """Settles the last send, and returns the scanner for the next."""
        self.confirm()
        carried.catch_up(self.namespace)
        return ChangeScanner(self._shared, compares)

    def _send(self, scanner: ChangeScanner, source: str, extra: Collection[str]) -> Sent:
        before = self._seen, self._given, self._stubs, dict(self._history), self._has_put_off
        self._undo.callback(self._restore, *before)
        self._undo.callback(process_state.checkpoint())
        self._undo.callback(scanner.take_back)
        usage, current = analysis.of_source(source), variables_in(self.namespace)
        wanted = usage.reads | set(extra)
        # A module that the cell imports again may have been changed or reloaded in the kernel.
        wanted |= {name for name in usage.aliases if type(current.get(name)) is types.ModuleType}
        history = self._new_history(wanted)
        scanner.words |= usage.words
        read = scanner.visit_variables(current | history, wanted)
        untouched = self._untouched(scanner, usage, current) if source else []
        scanner.trust(untouched)
        registered = {}
        if _ANY_REGISTERED in scanner.reads or scanner.may_use_framework(usage.imports):
            registered = inputs.visit_registered(scanner)
            read |= scanner.visit_variables(current, ())
        registered |= inputs.visit_carried(scanner, self.namespace, usage.imports)
        read |= scanner.visit_variables(current, ())
        self._mentioned |= scanner.reads | usage.binds
        self._imports |= usage.imports
        # What the worker has may be used by code that only the worker knows.
        outdated = self._rebound(current) & (self._mentioned | set(self._given) | self._stubs)
        named = read | scanner.visit_variables(current, outdated) if outdated else dict(read)
        scanner.visit_shared()
        if ANY_VALUE in scanner.reads:
            named |= scanner.visit_variables(current, current)
        stubs = self._add_the_rest(scanner, current, named) if ANY_NAME in scanner.reads else {}
        scanner.resolve()

        fresh = {
            name: entry
            for name, entry in named.items()
            if name in history or self._given.get(name, UNSET) is not current[name]
        }
        scanner.select([*fresh.values(), *registered.values()])
        if source:
            self.costliest = scanner.costliest(named)
            self._at_work = self.costliest[1]
        notices = scanner.notices(read, inputs.NOT_SENT)
        message = CellInputs(
            inputs.describe(scanner, fresh, registered, process_state.capture(), usage.imports),
            unread=set(fresh) - set(read),
            stubs=stubs,
            forced=outdated | set(history),
            deleted=outdated - set(current),
            untouched=untouched,
        )
        payload, files = scanner.pack(message, in_band=scanner.size() < _SMALL)
        with payload.closed_on_error():
            scanner.remember(files)
        self._seen = current
        self._has_put_off = bool(untouched) and scanner.compares
        self._stubs = (self._stubs | set(stubs)) & set(current) - set(fresh)
        self._given = {name: current[name] for name in self._given | fresh if name in current}
        return payload, notices

    def _untouched(
        self, scanner: ChangeScanner, usage: analysis.Usage, current: dict[str, Any]
    ) -> list[int]:
        """Returns the keys of the batches that the cell, which is about to run, cannot reach.

        Neither end need compare those, which takes longer the more objects there are. That is only
        put off: the next cell that may reach a batch finds the changes at both ends, and so does a
        worker's last return. In doubt, a cell can reach every batch.
        """
        known = (current.keys() if self._in_step else set()) | (_HARMLESS - self._bound)
        self._in_step = False
        self._bound |= usage.binds
        batches = [entry for entry in self._shared.batches if entry.shared]
        if not batches or usage.imports or not (scanner.reads <= known and scanner.is_closed()):
            return []
        return [entry.key for entry in batches if not scanner.has_visited(entry)]

    def confirm(self) -> None:
        """Counts the latest send as delivered."""
        self._undo, self._at_work = ExitStack(), ""

    def describe(self, template: str) -> str:
        """Fills in a phrase with what is being transferred. Any thread may call it."""
        return template.format(f"values (mostly {self._at_work})" if self._at_work else "values")

    def take_back(self) -> None:
        """Counts nothing of the latest send as delivered, however far it had got."""
        self._undo.close()

    def _restore(self, *before: Any) -> None:
        self._seen, self._given, self._stubs, self._history, self._has_put_off = before

    def _rebound(self, current: dict[str, Any]) -> set[str]:
        """Returns the names that the kernel has bound or deleted since the last transfer."""
        return set() if self._seen is None else rebound(self._seen, current)

    def dropped(self) -> dict[str, bool]:
        """Returns the worker's variables that the kernel has deleted (True) or set to None."""
        now, given = self.namespace, self._given
        gone = [name for name in given if now.get(name) is None and type(given[name]) not in _LIGHT]
        return {name: name not in now for name in gone}

    def note_dropped(self, names: Collection[str]) -> None:
        """Notes that the worker has followed, so that its next return frees the values."""
        for variables in (self._seen or {}, self._given):
            for name in names:
                variables.pop(name, None)

    def _new_history(self, wanted: set[str]) -> dict[str, Any]:
        """Returns the wanted names of IPython's history, such as `_`, that need sending.

        A name is left out if its value would replace one of the worker's own results.
        """
        own, history = set(map(id, self._results)), {}
        for name in filter(HISTORY.fullmatch, wanted & set(self.namespace)):
            value = self.namespace[name]
            if is_variable(name, value):
                continue
            if name in ("Out", "_oh"):
                stale = bool(own)
            else:
                # IPython starts `_`, `__` and `___` as "".
                unchanged = not name.strip("_") and value is self._history.get(name, "")
                stale = unchanged or id(value) in own
            if not stale:
                history[name] = self._history[name] = value
        return history

    def _add_the_rest(
        self, scanner: ChangeScanner, current: dict[str, Any], named: dict[str, Entry]
    ) -> dict[str, str]:
        """Adds the other variables to `named`, but not those that are parked or hold such a value.

        Building those would be slow and take GPU memory. Returns the kind of each, for its stub.
        """
        rest = [name for name in current if name not in named and name not in self._given]
        entries = {n: scanner.visit(current[n]) for n in rest if type(current[n]) is not Parked}
        holders = scanner.holders_of_parked()
        named |= {name: entry for name, entry in entries.items() if entry not in holders}
        return {n: _kind(current[n]) for n in rest if n not in named and n not in self._stubs}

    def receive(self, payload: Payload) -> list[str]:
        """Unpacks and commits what a worker has sent, and returns the notices for the user."""
        receipt = self.commit(unpack(payload), lambda undelivered: False)
        return receipt.losses + receipt.notices

    def commit(
        self,
        unpacked: Unpacked,
        holds: Callable[[Collection[str]], bool] | None,
        is_stopped: Callable[[], bool] = lambda: False,
    ) -> Receipt:
        """Applies what the worker has sent.

        After a final message, `holds` decides whether the worker stays for the variables that are
        undelivered. `holds` is None if the worker has already gone.
        """
        self.confirm()
        loader = ParkingLoader()
        loader.is_stopped = is_stopped
        applier = ChangeApplier(self._shared, unpacked, loader)
        message: CellOutputs = applier.message
        self.costliest, self._at_work = max(self.costliest, message.costliest), message.costliest[1]
        # What the kernel has bound since it last sent is newer than the worker's value.
        newer = self._rebound(before := variables_in(self.namespace))
        try:
            returned = self._apply(applier, message, newer)
        except BaseException:
            applier.take_back()
            for name in message.variables.keys() - before.keys():
                self.namespace.pop(name, None)
            self.namespace.update(before)
            raise
        undelivered = dict(message.withheld)
        if applier.missed:
            names = self._shared.variables_holding(applier.missed, variables_in(self.namespace))
            if holds is None:
                applier.replace_missed(names)
            else:
                undelivered |= {name: f"in the kernel, {why}" for name, why in names.items()}
            if not names:
                applier.notices += applier.lost_changes()
        missed, placeholders = [entry.key for entry in applier.missed], []
        if stays := not message.final or bool(holds and holds(undelivered)):
            applier.set_baselines()
            self._shared.forget(message.forgotten)
            self._note_returned(returned, newer)
            self._in_step = message.is_complete and not undelivered and not missed
        else:
            workers_own = (entry.obj for key, entry in self._shared.by_key.items() if key % 2)
            placeholders = [value for value in workers_own if type(value) is Placeholder]
            self.close()
        applier.release()
        return Receipt(applier.notices, [*message.losses], placeholders, undelivered, missed, stays)

    def _apply(self, applier: ChangeApplier, message: CellOutputs, newer: set[str]) -> set[str]:
        """Binds and deletes variables, and updates objects. Returns the variables' names."""
        process_state.restore(message.state)
        keys = {name: key for name, key in message.variables.items() if name not in newer}
        has_work = keys or message.registered or message.modules or message.result is not None
        with process_state.undoing_changes() if has_work else nullcontext():
            modules.note_imports(message.modules, self._imports)
            for name, key in keys.items():  # Building the next may run code that reads this one.
                self.namespace[name] = applier.value(key, name)
            self.last_value = None if message.result is None else applier.value(message.result)
            inputs.load_registered(applier, message.registered, self.namespace)
        notebook_imports.import_guests(sys.modules)
        deleted = set(message.deleted) - newer
        for name in deleted:
            self.namespace.pop(name, None)
        self._stranded = [*message.stranded, *message.withheld]
        applier.apply_changes()
        return set(keys) | deleted

    def _note_returned(self, returned: set[str], newer: set[str]) -> None:
        """Notes what the worker now has. The worker has yet to be told of the `newer` names."""
        current, seen = variables_in(self.namespace), self._seen or {}
        self._seen = {n: v for n, v in current.items() if n not in newer}
        self._seen |= {name: seen[name] for name in newer if name in seen}
        given = (set(self._given) | returned) & set(self._seen)
        self._given = {name: self._seen[name] for name in given}
        self._stubs -= returned

    def result_placeholder(self) -> Placeholder:
        """Returns what the kernel's `_` and `Out` hold for a result that stays in the worker."""
        why = "under isolate=all, a cell's result lasts only as long as its worker"
        self._results.append(Placeholder("result", why))
        return self._results[-1]

    def losses(self, sources: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the variables lost with a worker that ran these cells, and those set back."""
        bound: set[str] = set()
        changed: set[str] = set()
        current = variables_in(self.namespace)
        for usage in map(analysis.of_source, sources):
            bound |= {name for name in usage.binds if is_variable(name, None)}
            changed |= {name for name in usage.touches if can_change(current.get(name))}
            reached = read_through_functions(usage.reads, current)
            changed |= {name for name in reached if type(current.get(name)) is Parked}
        stranded = {name for name in self._stranded if type(current.get(name)) is Placeholder}
        lost = bound - set(current) | stranded
        return sorted(lost), sorted((bound | changed) - lost)

    def close(self) -> None:
        """Lets go of the values once the worker is gone, since a traceback may keep this link."""
        self.confirm()
        self._shared.clear()
        buffers.forget_originals()
        self._seen, self._given, self._history = None, {}, {}


def _kind(value: Any) -> str:
    return str(value._record.content.label) if type(value) is Parked else type(value).__name__
