"""The two ends of the transfer of variables between a kernel and one worker.

    kernel                                      worker
    KernelLink.send_inputs  -- CellInputs -->   WorkerLink.receive       what the cell reaches
    KernelLink.receive      <-- CellOutputs --  WorkerLink.send_changes  what it bound or changed

Both ends keep a table of the objects that they share. So a later transfer carries only
differences, and those are applied to the existing objects.
"""

import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

from tfalloc_magic.transfer import analysis
from tfalloc_magic.transfer.analysis import ANY_NAME, ANY_VALUE
from tfalloc_magic.transfer.codec.loader import Loader
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.codec.stand_ins import Parked, ParkingLoader
from tfalloc_magic.transfer.records import UNSET, package_of
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state import process_state
from tfalloc_magic.transfer.sync import inputs
from tfalloc_magic.transfer.sync.applier import ChangeApplier
from tfalloc_magic.transfer.sync.messages import CellInputs, CellOutputs
from tfalloc_magic.transfer.sync.scanner import ChangeScanner, TrustingScanner
from tfalloc_magic.transfer.sync.shared_objects import Entry, SharedObjects
from tfalloc_magic.transfer.sync.variables import (
    HISTORY,
    can_change,
    is_variable,
    read_through_functions,
    rebound,
    variables_in,
)
from tfalloc_magic.transfer.wire.payload import Payload

# Like ANY_NAME, but reading this stands for needing the objects that frameworks have registered.
_ANY_REGISTERED = "<any registered object>"
Sent = tuple[Payload, list[str]]


class KernelLink:
    """The kernel's end. Each way of sending returns the payload and the notices for the user."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.last_value: Any = None  # The result of the last cell whose values came back.
        self._shared = SharedObjects(namespace, in_worker=False)
        self._seen: dict[str, Any] | None = None  # The variables at the last transfer.
        self._given: dict[str, Any] = {}  # Those that the worker has.
        self._stubs: set[str] = set()  # Those that it knows only by name.
        self._mentioned: set[str] = set()  # The names that its cells have read or bound.
        self._imports: set[str] = set()  # The modules that its cells have imported.
        self._history: dict[str, Any] = {}  # `_` and the like, as they were last sent.
        self._results: list[Placeholder] = []  # What `result_placeholder` has returned.
        self._stranded: list[str] = []  # Alive in a kept worker, and placeholders here.

    def send_inputs(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Packs the variables that a cell reads, those named in `extra`, and all changes."""
        return self._send(ChangeScanner(self._shared), source, extra)

    def send_namespace(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Packs every variable. Parked ones that the cell does not read go by name only."""
        scanner = ChangeScanner(self._shared)
        scanner.reads |= {ANY_NAME, _ANY_REGISTERED}
        return self._send(scanner, source, extra)

    def send_unchanged(self, source: str, extra: Collection[str] = ()) -> Sent:
        """Does what `send_inputs` does, for a kernel that has run nothing since the last send."""
        return self._send(TrustingScanner(self._shared), source, extra)

    def _send(self, scanner: ChangeScanner, source: str, extra: Collection[str]) -> Sent:
        usage, current = analysis.of_source(source), variables_in(self.namespace)
        wanted = usage.reads | set(extra)
        # A module that the cell imports again may have been changed or reloaded in the kernel.
        wanted |= {name for name in usage.aliases if type(current.get(name)) is types.ModuleType}
        history = self._new_history(wanted)
        scanner.words |= usage.words
        read = scanner.visit_variables(current | history, wanted)
        registered = {}
        if _ANY_REGISTERED in scanner.reads or scanner.may_use_framework(usage.imports):
            registered = inputs.visit_registered(scanner)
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
        notices = scanner.notices(read, inputs.NOT_SENT)
        notices += [f"in={name}: there is no such variable." for name in extra if name not in named]
        message = CellInputs(
            inputs.describe(scanner, fresh, registered, process_state.capture()),
            unread=set(fresh) - set(read),
            stubs=stubs,
            forced=outdated | set(history),
            deleted=outdated - set(current),
        )
        payload = scanner.pack_and_remember(message)
        self._seen = current
        self._stubs = (self._stubs | set(stubs)) & set(current) - set(fresh)
        self._given = {name: current[name] for name in self._given | fresh if name in current}
        return payload, notices

    def _rebound(self, current: dict[str, Any]) -> set[str]:
        """Returns the names that the kernel has bound or deleted since the last transfer."""
        return set() if self._seen is None else rebound(self._seen, current)

    def _new_history(self, wanted: set[str]) -> dict[str, Any]:
        """Returns the wanted names of IPython's history, such as `_`, that need sending.

        It leaves out what would replace the worker's own record of its results.
        """
        own, history = set(map(id, self._results)), {}
        for name in filter(HISTORY.fullmatch, wanted & set(self.namespace)):
            value = self.namespace[name]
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
        """Applies what the worker has sent, and returns the notices for the user."""
        applier = ChangeApplier(self._shared, payload, ParkingLoader())
        message: CellOutputs = applier.message
        process_state.restore(message.state)
        modules.note_imports(message.modules, self._imports)
        # What the kernel has bound since it last sent is newer than the worker's value.
        newer = self._rebound(variables_in(self.namespace))
        values = applier.values({n: key for n, key in message.variables.items() if n not in newer})
        self.last_value = None if message.result is None else applier.value(message.result)
        inputs.load_registered(applier, message.registered)
        deleted = set(message.deleted) - newer
        self.namespace.update(values)
        for name in deleted:
            self.namespace.pop(name, None)
        self._stranded = message.stranded
        if message.final:
            applier.commit()
            self.close()
        else:
            applier.commit_and_remember()
            self._shared.forget(message.forgotten)
            self._note_returned(set(values) | deleted, newer)
        return message.notices + applier.notices

    def _note_returned(self, returned: set[str], newer: set[str]) -> None:
        """Notes what the worker now has. It has yet to be told of the `newer` names."""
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
        self._shared.clear()
        self._seen, self._given, self._history = None, {}, {}


def _kind(value: Any) -> str:
    return str(value._record.content.label) if type(value) is Parked else type(value).__name__


class WorkerLink:
    """The worker's end. When it sends, `only` restricts that to the variables with these names."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._shared = SharedObjects(namespace, in_worker=True)
        self._in_kernel = variables_in(namespace)  # The variables as the kernel has them.
        self._modules = set(sys.modules)  # Those that the kernel need not be told of.
        self._result: Any = None

    def receive(self, payload: Payload) -> list[str]:
        """Applies what the kernel has sent, and returns the notices for the user."""
        applier = ChangeApplier(self._shared, payload, Loader())
        message: CellInputs = applier.message
        namespace, in_kernel = self.namespace, self._in_kernel

        def bind(name: str, value: Any) -> None:
            # What this worker has bound and not yet returned is newer than the kernel's value.
            if name in message.forced or namespace.get(name, UNSET) is in_kernel.get(name, UNSET):
                namespace[name] = value
            if is_variable(name, value):
                in_kernel[name] = value

        for name in message.deleted:
            namespace.pop(name, None)
            in_kernel.pop(name, None)
        for name, kind in message.stubs.items():
            why = f"it is parked in the kernel, and no cell has named it (in={name} does)"
            bind(name, Placeholder(kind, why))
        inputs.load(applier, message.inputs, bind, message.unread)
        # Committing may put a new object into a variable, which is no change of this worker's.
        untouched = in_kernel.keys() - rebound(in_kernel, namespace)
        applier.commit_and_remember()
        in_kernel.update((name, namespace[name]) for name in untouched)
        return applier.notices

    def remember_result(self, value: Any) -> None:
        """Keeps a cell's result for the next send, unless it is a part of a plot.

        What `plt.plot` returns would bring its whole figure for nothing.
        """
        items = value[:3] if type(value) in (list, tuple) else [value]
        packages = {package_of(type(item).__module__) for item in items}
        self._result = None if packages & {"matplotlib", "mpl_toolkits", "seaborn"} else value

    def send_changes(self, only: Collection[str] | None = None) -> Payload:
        """Packs what has changed, for a worker that lives on.

        A value that cannot be transferred gives no notice yet, as the worker still has it.
        """
        scanner, current = ChangeScanner(self._shared), variables_in(self.namespace)
        message, named, registered = self._scan(scanner, current, only)
        message.stranded.extend(n for n, e in named.items() if e.notes and scanner.failed(e))
        if only is None:
            held = scanner.reachable([*named.values(), *registered.values()])
            message.forgotten.extend(k for k, e in self._shared.by_key.items() if e not in held)
        payload = scanner.pack_and_remember(message)
        self._shared.forget(message.forgotten)
        self._modules.update(message.modules)
        self._in_kernel.update((name, current[name]) for name in message.variables)
        for name in message.deleted:
            del self._in_kernel[name]
        return payload

    def send_final(self, only: Collection[str] | None = None) -> Payload:
        """Packs what has changed, and names what is lost, for a worker that is about to end."""
        scanner = ChangeScanner(self._shared)
        message, named, _ = self._scan(scanner, variables_in(self.namespace), only)
        notices = scanner.notices(named, inputs.NOT_RETURNED) + message.notices
        return scanner.pack(message._replace(notices=notices, final=True))

    def _scan(
        self, scanner: ChangeScanner, current: dict[str, Any], only: Collection[str] | None
    ) -> tuple[CellOutputs, dict[str, Entry], dict[str, Entry]]:
        """Selects what to send. Returns the message, the variables and the registered objects."""
        changed = {n for n in rebound(self._in_kernel, current) if only is None or n in only}
        named = {
            n: scanner.visit(value) for n, value in current.items() if only is None or n in only
        }
        registered, result = {}, []
        if only is None:
            registered = inputs.visit_registered(scanner)
            scanner.visit_shared()
            result = [] if self._result is None else [scanner.visit(self._result)]
        self._result = None
        scanner.resolve()
        if any(map(scanner.failed, scanner.reachable(result))):
            result = []  # The user has seen it, and has not asked to keep it.

        fresh = {name: entry for name, entry in named.items() if name in changed}
        scanner.select([*fresh.values(), *registered.values(), *result])
        unknown = [name for name in only or () if name not in current and name not in changed]
        message = CellOutputs(
            inputs.keys_of(fresh),
            inputs.new_keys(registered),
            deleted=list(changed - current.keys()),
            result=result[0].key if result else None,
            modules=[name for name in set(sys.modules) - self._modules if "." in name],
            state=process_state.capture(),
            notices=[f"out={name}: there is no such variable." for name in unknown],
            stranded=[],
            forgotten=[],
        )
        return message, named, registered
