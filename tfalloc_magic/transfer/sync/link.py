"""The two ends of the exchange of variables between a kernel and one worker.

    kernel                                     worker
    KernelLink.send(source)  -- parcel -->     WorkerLink.receive      what the cell reaches
    KernelLink.receive       <-- parcel --     WorkerLink.send         what it bound or changed

Both ends keep a ledger of the objects that they share. So a later exchange carries only
differences, and those are applied to the existing objects.
"""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

from tfalloc_magic.frameworks.tensorflow import custom_objects
from tfalloc_magic.transfer import analysis
from tfalloc_magic.transfer.analysis import ANY_NAME, ANY_VALUE
from tfalloc_magic.transfer.codec.stand_ins import STAND_INS, Parked, Placeholder, make_placeholder
from tfalloc_magic.transfer.records import UNSET
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state import process_state
from tfalloc_magic.transfer.sync.applier import ChangeApplier
from tfalloc_magic.transfer.sync.scanner import ChangeScanner
from tfalloc_magic.transfer.sync.shared_objects import Entry, SharedObjects
from tfalloc_magic.transfer.wire.payload import Payload

_HISTORY = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_MODULE_NAMES = re.compile(
    r"__(builtins?|name|doc|package|loader|spec|session|vsc_ipynb_file|warningregistry)__"
)


def _is_variable(name: object, value: Any) -> bool:
    """Whether it is the user's, and not one that IPython keeps in the namespace."""
    if not isinstance(name, str) or _HISTORY.fullmatch(name) or _MODULE_NAMES.fullmatch(name):
        return False
    if name == "open" and isinstance(value, types.FunctionType):
        return value.__module__ == "__main__"
    if name in ("exit", "quit", "get_ipython"):
        owner = value if isinstance(value, types.MethodType) else type(value)
        return modules.package_of(owner.__module__) not in ("IPython", "ipykernel")
    return True


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(namespace.items()) if _is_variable(name, value)}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    return {name for name in old | new if old.get(name, UNSET) is not new.get(name, UNSET)}


def gather(
    survey: ChangeScanner, available: dict[str, Any], wanted: Iterable[str]
) -> dict[str, Entry]:
    """Visits these variables, and those that the code in them reads, to any depth."""
    found: dict[str, Entry] = {}
    survey.reads.update(wanted)
    pending = set(survey.reads)
    while pending:
        known, survey.reads = survey.reads, set()
        for name in sorted(pending):
            if name in available:
                found[name] = survey.visit(available[name])
        pending = survey.reads - known
        known |= pending
        survey.reads = known
    return found


class KernelLink:
    """The kernel's end. Code adapts itself where it arrives, so `python` changes nothing here."""

    def __init__(self, namespace: dict[str, Any], python: tuple[int, int] | None = None) -> None:
        self.namespace = namespace
        self.last_value: Any = None
        self._ledger = SharedObjects(namespace, in_worker=False)
        self._seen: dict[str, Any] | None = None  # The variables at the last exchange.
        self._given: dict[str, Any] = {}  # Those that the worker has.
        self._stubs: set[str] = set()  # Those that it knows only by name.
        self._mentioned: set[str] = set()
        self._imports: set[str] = set()
        self._history: dict[str, Any] = {}  # `_` and the like, as they were last sent.
        self._results: list[Placeholder] = []
        self._stranded: list[str] = []  # Alive in a kept worker, and placeholders here.

    def send(
        self, source: str, extra: Iterable[str] = (), everything: bool = False, idle: bool = False
    ) -> tuple[Payload, list[str]]:
        """`idle` promises that no cell has run in the kernel since the last exchange."""
        usage, current = analysis.of_source(source), _variables(self.namespace)
        wanted = usage.reads | set(extra)
        wanted |= {name for name in usage.aliases if type(current.get(name)) is types.ModuleType}
        history = self._new_history(wanted)
        survey = ChangeScanner(self._ledger, trusting=idle)
        read = gather(survey, current | history, wanted)
        registered = {}
        if everything or survey.uses_tensorflow(usage.imports):
            registered = {key: survey.visit(value) for key, value in custom_objects.held().items()}
            read |= gather(survey, current, ())
        self._mentioned |= survey.reads | usage.binds
        self._imports |= usage.imports
        rebound = set() if self._seen is None else _differences(self._seen, current)
        overruled = rebound & (self._mentioned | set(self._given) | self._stubs)
        # What the worker has may be used by code that only the worker knows.
        named = read | gather(survey, current, overruled) if overruled else dict(read)
        if not idle:
            survey.visit_shared()
        stubs = self._add_the_rest(survey, current, named, everything)
        survey.settle()

        fresh = {
            name: entry
            for name, entry in named.items()
            if name in history or self._given.get(name, UNSET) is not current[name]
        }
        chosen = survey.select([*fresh.values(), *registered.values()])
        notices = survey.notices(read, "could not go to the worker")
        notices += [f"in={name}: there is no such variable." for name in extra if name not in named]
        message = {
            # Variables that functions read come first: loading a dataset calls its functions.
            "names": {name: entry.key for name, entry in reversed(fresh.items())},
            "registered": {name: e.key for name, e in registered.items() if not e.shared},
            "quiet": set(fresh) - set(read),
            "stubs": stubs,
            "forced": overruled | set(history),
            "deleted": overruled - set(current),
            "submodules": modules.submodules_used(survey.modules, usage.words | survey.words),
            "ambient": process_state.capture(),
        }
        parcel = survey.pack(chosen, message, lasting=True)
        self._seen = current
        self._stubs = (self._stubs | set(stubs)) & set(current) - set(fresh)
        self._given = {name: current[name] for name in self._given | fresh if name in current}
        return parcel, notices

    def send_inputs(self, source: str, extra: Iterable[str] = ()) -> tuple[Payload, list[str]]:
        return self.send(source, extra)

    def send_namespace(self, source: str, extra: Iterable[str] = ()) -> tuple[Payload, list[str]]:
        return self.send(source, extra, everything=True)

    def send_unchanged(self, source: str, extra: Iterable[str] = ()) -> tuple[Payload, list[str]]:
        return self.send(source, extra, idle=True)

    def result_placeholder(self) -> Placeholder:
        """What the kernel's `_` and `Out` hold for a result that stays in the worker."""
        why = "under isolate=all, a cell's result lasts only as long as its worker"
        self._results.append(make_placeholder("result", why, {}))
        return self._results[-1]

    def _new_history(self, wanted: set[str]) -> dict[str, Any]:
        """Leaves out what would replace the worker's own record of its results."""
        own, history = set(map(id, self._results)), {}
        for name in filter(_HISTORY.fullmatch, wanted & set(self.namespace)):
            value = self.namespace[name]
            if name in ("Out", "_oh"):
                stale = bool(own)
            else:
                unchanged = not name.strip("_") and value is self._history.get(name, "")
                stale = unchanged or id(value) in own
            if not stale:
                history[name] = self._history[name] = value
        return history

    def _add_the_rest(
        self,
        survey: ChangeScanner,
        current: dict[str, Any],
        named: dict[str, Entry],
        everything: bool,
    ) -> dict[str, str]:
        """For code that looks at any variable. Returns those that go by name only."""
        if ANY_VALUE in survey.reads:
            named |= gather(survey, current, current)
        if not everything and ANY_NAME not in survey.reads:
            return {}
        rest = [name for name in current if name not in named and name not in self._given]
        parked = {name for name in rest if type(current[name]) is Parked}
        entries = {name: survey.visit(current[name]) for name in rest if name not in parked}
        holders = survey.holders_of_parked()
        named |= {name: entry for name, entry in entries.items() if entry not in holders}
        left = (name for name in rest if name not in named and name not in self._stubs)
        return {name: _kind(current[name]) for name in left}

    def receive(self, parcel: Payload) -> list[str]:
        delivery = ChangeApplier(self._ledger, parcel)
        message = delivery.message
        process_state.restore(message["ambient"])
        modules.adopt(message["modules"], self._imports)
        # What the kernel has bound since it last sent is newer than the worker's value.
        current = _variables(self.namespace)
        newer = set() if self._seen is None else _differences(self._seen, current)
        values = delivery.values({n: k for n, k in message["names"].items() if n not in newer})
        self.last_value = None if message["last"] is None else delivery.value(message["last"])
        custom_objects.adopt(delivery.values(message["registered"]))
        lasting = not message["final"]
        deleted = set(message["deleted"]) - newer
        self.namespace.update(values)
        for name in deleted:
            self.namespace.pop(name, None)
        delivery.commit(lasting)
        self._stranded = message["stranded"]
        if lasting:
            self._ledger.forget(message["forget"])
            self._note(set(values) | deleted, newer)
        else:
            self.close()
        return [*message["notices"], *delivery.notices]

    def close(self) -> None:
        """The worker is gone. A traceback may keep this link, but must not keep the values."""
        self._ledger.clear()
        self._seen, self._given, self._history = None, {}, {}

    def _note(self, returned: set[str], newer: set[str]) -> None:
        """Brings the books up to date, except on what the worker has yet to be told."""
        current, seen = _variables(self.namespace), self._seen or {}
        self._seen = {n: v for n, v in current.items() if n not in newer}
        self._seen |= {name: seen[name] for name in newer if name in seen}
        given = (set(self._given) | returned) & set(self._seen)
        self._given = {name: self._seen[name] for name in given}
        self._stubs -= returned

    def losses(self, sources: Iterable[str]) -> tuple[list[str], list[str]]:
        """The variables that died with a worker that ran these, and those that went back."""
        bound: set[str] = set()
        changed: set[str] = set()
        current = _variables(self.namespace)
        for usage in map(analysis.of_source, sources):
            bound |= {name for name in usage.binds if _is_variable(name, None)}
            changed |= {name for name in usage.touches if _can_change(current.get(name))}
            reached = _through_functions(usage.reads, current)
            changed |= {name for name in reached if type(current.get(name)) is Parked}
        stranded = {name for name in self._stranded if type(current.get(name)) is Placeholder}
        lost = bound - set(current) | stranded
        return sorted(lost), sorted((bound | changed) - lost)

    # SHIM: use close, losses and result_placeholder
    let_go, unreturned, result_left_behind = close, losses, result_placeholder


def _through_functions(names: set[str], variables: dict[str, Any]) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        value = variables.get(pending.pop())
        if type(value) is types.FunctionType:
            pending += set(analysis.of_code(value.__code__)[0]) - found
            found.update(pending)
    return found


def _can_change(value: Any) -> bool:
    fixed = (type(None), int, float, str, bytes, type, types.ModuleType, *STAND_INS)
    return not issubclass(type(value), fixed)


def _kind(value: Any) -> str:
    return str(value._record.content.label) if type(value) is Parked else type(value).__name__


class WorkerLink:
    """The worker's end."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._ledger = SharedObjects(namespace, in_worker=True)
        self._agreed = _variables(namespace)  # As the kernel has them.
        self._modules = set(sys.modules)
        self._last: Any = None

    def receive(self, parcel: Payload) -> list[str]:
        delivery = ChangeApplier(self._ledger, parcel)
        message = delivery.message
        process_state.restore(message["ambient"])
        modules.import_quietly(message["submodules"])
        for name in message["deleted"]:
            self.namespace.pop(name, None)
            self._agreed.pop(name, None)
        for name, kind in message["stubs"].items():
            why = f"it is parked in the kernel, and no cell has named it (in={name} does)"
            self._bind(name, make_placeholder(kind, why, {}), message["forced"])
        for name, key in message["names"].items():
            value = delivery.value(key, "" if name in message["quiet"] else name)
            self._bind(name, value, message["forced"])
        custom_objects.adopt(delivery.values(message["registered"]))
        held = {name: id(value) for name, value in self._agreed.items()}
        untouched = [n for n in held if id(self.namespace.get(n, UNSET)) == held[n]]
        delivery.commit(lasting=True)
        self._agreed.update((name, self.namespace[name]) for name in untouched)
        return delivery.notices

    def _bind(self, name: str, value: Any, forced: Collection[str]) -> None:
        """What this worker has bound and not yet returned is newer than the kernel's value."""
        if name in forced or self.namespace.get(name, UNSET) is self._agreed.get(name, UNSET):
            self.namespace[name] = value
        if _is_variable(name, value):
            self._agreed[name] = value

    def remember_result(self, value: Any) -> None:
        """Except for what `plt.plot` returns, which would bring its whole figure for nothing."""
        items = value[:3] if type(value) in (list, tuple) else [value]
        packages = {modules.package_of(type(item).__module__) for item in items}
        self._last = None if packages & {"matplotlib", "mpl_toolkits", "seaborn"} else value

    remember = remember_result  # SHIM: use remember_result

    def send_changes(self, only: Collection[str] | None = None) -> Payload:
        return self.send(only, final=False)

    def send_final(self, only: Collection[str] | None = None) -> Payload:
        return self.send(only, final=True)

    def send(self, only: Collection[str] | None = None, final: bool = True) -> Payload:
        current = _variables(self.namespace)
        differences = _differences(self._agreed, current)
        allowed = current if only is None else {n: v for n, v in current.items() if n in only}
        survey = ChangeScanner(self._ledger)
        named = {name: survey.visit(value) for name, value in allowed.items()}
        registered = {}
        if only is None:
            registered = {key: survey.visit(value) for key, value in custom_objects.held().items()}
            survey.visit_shared()
        last = None if self._last is None or only is not None else survey.visit(self._last)
        self._last = None
        survey.settle()
        if last and any(map(survey.failed, survey.closure([last]))):
            last = None

        fresh = {name: entry for name, entry in named.items() if name in differences}
        chosen = survey.select([*fresh.values(), *registered.values(), *([last] if last else [])])
        notices = survey.notices(named, "did not come back") if final else []
        notices += [
            f"out={name}: there is no such variable."
            for name in only or ()
            if name not in current and name not in differences
        ]
        deleted = [n for n in differences if n not in current and (only is None or n in only)]
        dropped: set[Entry] = set()
        if only is None and not final:
            dropped = set(self._ledger.by_key.values()) - set(
                survey.closure([*named.values(), *registered.values()])
            )
        imported = set(sys.modules) - self._modules
        message = {
            "names": {name: entry.key for name, entry in fresh.items()},
            "registered": {name: e.key for name, e in registered.items() if not e.shared},
            "deleted": deleted,
            "last": last.key if last else None,
            "forget": [entry.key for entry in dropped],
            "final": final,
            "stranded": [name for name, e in named.items() if e.notes and survey.failed(e)],
            "notices": notices,
            "modules": [name for name in imported if "." in name],
            "ambient": process_state.capture(),
        }
        parcel = survey.pack(chosen, message, lasting=not final)
        self._ledger.forget(entry.key for entry in dropped)
        self._modules |= imported
        self._agreed.update((name, current[name]) for name in fresh)
        for name in deleted:
            del self._agreed[name]
        return parcel
