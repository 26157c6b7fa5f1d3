"""The worker's end of the transfer of variables. See link.py for the whole.

Nothing counts as returned until the kernel has committed it. A value that does not fit is
*withheld*: the kernel gets a placeholder or keeps its older version, and the next return tries
again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.activity import any_side_work
from tfalloc_magic.isolation.state import carried, process_state
from tfalloc_magic.isolation.state.versions import module_names, modules_since
from tfalloc_magic.isolation.transfer import inputs
from tfalloc_magic.isolation.transfer.applier import ChangeApplier
from tfalloc_magic.isolation.transfer.deletions import Deletions
from tfalloc_magic.isolation.transfer.messages import CellInputs, CellOutputs
from tfalloc_magic.isolation.transfer.scanner import ChangeScanner
from tfalloc_magic.isolation.transfer.shared_objects import Entry, SharedObjects
from tfalloc_magic.isolation.values.analysis import is_variable, rebound, variables_in
from tfalloc_magic.isolation.values.buffers import unpack
from tfalloc_magic.isolation.values.loader import Loader
from tfalloc_magic.isolation.values.payload import Payload, shortage
from tfalloc_magic.isolation.values.records import UNSET, Placeholder
from tfalloc_magic.system.imports import package_of

_MAX_IN_BAND = 4 << 20
"""Up to this size, a return that cannot go in files goes in the message itself."""


@dataclass(frozen=True)
class Refusal:
    """A failed attempt at a return, which the next one must not repeat."""

    why: str
    size: int
    in_band: bool


class Return:
    """What has changed in a worker: in all its variables, or `only` in these.

    The batches with the keys in `unchanged` are not compared.
    """

    def __init__(
        self,
        shared: SharedObjects,
        variables: dict[str, Any],
        changed: set[str],
        only: Collection[str] | None,
        result: Any,
        unchanged: Collection[int] = (),
    ) -> None:
        carried.catch_up(shared.namespace)
        self.variables = variables
        self._shared, self._is_complete = shared, only is None
        self._scanner = scanner = ChangeScanner(shared)
        scanner.trust(unchanged)
        self._changed = {name for name in changed if only is None or name in only}
        self._named = {
            n: scanner.visit(value) for n, value in variables.items() if only is None or n in only
        }
        self._registered: dict[str, Entry] = {}
        self._result: list[Entry] = []
        if only is None:
            self._registered = inputs.visit_registered(scanner)
            self._registered |= inputs.visit_carried_back(scanner, shared.namespace)
            scanner.visit_shared()
            self._result = [] if result is None else [scanner.visit(result)]
        scanner.resolve()
        if any(map(scanner.failed, scanner.reachable(self._result))):
            self._result = []  # The user has seen the result, and has not asked to keep it.
        fresh = {name: entry for name, entry in self._named.items() if name in changed}
        self._fresh = inputs.in_building_order(scanner, fresh)
        self._select()
        self._in_band = False
        self.message: CellOutputs
        """What `pack` has sent."""

    def _select(self) -> None:
        self._scanner.select([*self._fresh.values(), *self._registered.values(), *self._result])

    def losses(self, outcome: str = inputs.NOT_RETURNED) -> list[str]:
        """Returns the notices about what would not survive the worker's end."""
        scanner = self._scanner
        notices = scanner.notices(self._named, outcome, skipped=scanner.withheld)
        named = scanner.reachable(self._named.values()) if scanner.withheld else {}
        return notices + [
            f"The changes to a {type(entry.obj).__name__} {outcome}: {why}."
            for entry, why in scanner.withheld.items()
            if entry.shared and entry not in named  # No cell could save this object.
        ]

    def pack(self, message: CellOutputs, refusal: Refusal | None) -> Payload:
        """Completes the message and packs it, in a smaller form after each refusal."""
        while True:
            if refusal:
                self._give_way(refusal)
            self.message = self._complete(message)
            try:
                payload, files = self._scanner.pack(self.message, self._in_band)
            except (TravelError, MemoryError) as error:
                if not (cause := shortage(error)):
                    raise
                refusal = self.refusal(f"the worker {cause}")
                continue
            if not message.final:  # Now, since a thread may go on changing the values.
                with payload.closed_on_error():
                    self._scanner.remember(files)
            return payload

    def refusal(self, why: str) -> Refusal:
        """Describes the latest attempt, as one that has failed."""
        return Refusal(why, self._scanner.size(), self._in_band)

    def _give_way(self, refusal: Refusal) -> None:
        """Goes without files if the refused attempt was small enough, and otherwise sends less."""
        scanner = self._scanner
        target = refusal.size + (not refusal.in_band and refusal.size <= _MAX_IN_BAND)
        roots = [*self._named.values(), *self._registered.values(), *self._result]
        while scanner.size() >= target:
            if not scanner.withhold_largest(roots, refusal.why):
                raise TravelError(refusal.why)
            self._select()
        self._in_band = scanner.size() <= _MAX_IN_BAND

    def _complete(self, message: CellOutputs) -> CellOutputs:
        scanner, named = self._scanner, self._named
        forgotten = []
        # The parts of a withheld object may not have been visited, though it still holds them.
        if self._is_complete and not message.final and not scanner.withheld:
            in_use = scanner.reachable([*named.values(), *self._registered.values()])
            forgotten = [key for key, entry in self._shared.by_key.items() if entry not in in_use]
        return message._replace(
            variables=inputs.keys_of(self._fresh),
            registered=inputs.new_keys(self._registered),
            deleted=list(self._changed - self.variables.keys()),
            result=self._result[0].key if self._result else None,
            losses=self.losses() if message.final else [],
            stranded=[n for n, entry in named.items() if entry.notes and scanner.failed(entry)],
            withheld=self.withheld(),
            forgotten=forgotten,
            costliest=scanner.costliest(named),
            is_complete=self._is_complete and not scanner.withheld,
        )

    def withheld(self) -> dict[str, str]:
        """Returns the variables that cannot go whole this time, each with the reason."""
        return self._scanner.variables_holding(self._scanner.withheld, self._named)

    def confirm(self, missed: Collection[int]) -> None:
        """Counts the return as delivered, but for the objects with these keys."""
        if self.message.final:  # The return was to be the last, but the worker stays.
            self._scanner.remember({})
        self._scanner.take_back([self._shared.by_key[key] for key in missed])
        self._shared.forget(self.message.forgotten)

    def take_back(self) -> None:
        """Counts nothing of the return as delivered."""
        self._scanner.take_back()


class WorkerLink:
    """The worker's end. When it sends, `only` restricts that to the variables with these names."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._shared = SharedObjects(namespace, in_worker=True)
        self._in_kernel = variables_in(namespace)  # The variables as the kernel has them.
        self.deletions = Deletions(self._shared, self._in_kernel)
        self._modules = module_names()  # The modules that the kernel need not be told of.
        self._modules_if_confirmed = self._modules
        self._result: Any = None
        self._pending: Return | None = None  # The latest return, until it is settled.
        self._unchanged: set[int] = set()  # The batches that nothing has touched since a return.
        self._was_quiet = False  # Whether no other work was going on as that return began.
        self._undo_state: Callable[[], None] = lambda: None

    def receive(self, payload: Payload) -> list[str]:
        """Applies what the kernel has sent, and returns the notices for the user."""
        self.confirm()
        self.deletions.note()
        notices = self._apply(payload)
        self.deletions.note()  # Only now, or the applier's own references would count as deleted.
        return notices

    def _apply(self, payload: Payload) -> list[str]:
        applier = ChangeApplier(self._shared, unpack(payload), Loader())
        message: CellInputs = applier.message
        self._unchanged.intersection_update(message.untouched)
        namespace, in_kernel = self.namespace, self._in_kernel

        def bind(name: str, value: Any) -> None:
            # What this worker has bound and not yet returned is newer than the kernel's value.
            own = namespace.get(name, UNSET)
            is_newer = is_variable(name, own) and own is not in_kernel.get(name, UNSET)
            if name in message.forced or not is_newer:
                namespace[name] = value
            if is_variable(name, value):
                in_kernel[name] = value

        for name in message.deleted:
            namespace.pop(name, None)
            in_kernel.pop(name, None)
        for name, kind in message.stubs.items():
            why = f"it is parked in the kernel, and no cell has named it (in={name} does)"
            bind(name, Placeholder(kind, why))
        inputs.load(applier, message.inputs, namespace, bind, message.unread)
        # Committing may put a new object into a variable, which is no change of this worker's.
        untouched = in_kernel.keys() - rebound(in_kernel, namespace)
        applier.apply_changes()
        applier.set_baselines()
        applier.release()
        in_kernel.update((name, namespace[name]) for name in untouched)
        return applier.notices + applier.lost_changes()

    def drop(self, names: Mapping[str, bool]) -> None:
        """Does what `KernelLink.dropped` says that the kernel has done."""
        self.confirm()
        for variables in (self.namespace, self._in_kernel):
            variables.update(dict.fromkeys(names))
            for name in filter(names.__getitem__, names):
                del variables[name]

    def expect_changes(self) -> None:
        """Notes that the user's code runs outside a cell, as a widget's callback does."""
        self.confirm()
        self._unchanged.clear()

    def remember_result(self, value: Any) -> None:
        """Keeps a cell's result for the next send, unless it is a part of a plot.

        What `plt.plot` returns would bring its whole figure for nothing.
        """
        items = value[:3] if type(value) in (list, tuple) else [value]
        packages = {package_of(type(item).__module__) for item in items}
        self._result = None if packages & {"matplotlib", "mpl_toolkits", "seaborn"} else value

    def send_changes(
        self, only: Collection[str] | None = None, refusal: Refusal | None = None
    ) -> Payload:
        """Packs what has changed, for a worker that lives on.

        A value that cannot be transferred gives no notice yet, as the worker still has it.
        """
        return self._send(only, refusal, final=False)

    def send_final(
        self, only: Collection[str] | None = None, refusal: Refusal | None = None
    ) -> Payload:
        """Packs what has changed, and names what is lost, for a worker that is about to end."""
        return self._send(only, refusal, final=True)

    def preview(self) -> tuple[list[str], dict[str, str]]:
        """Returns what `send_final` would say is lost and would withhold, and changes nothing."""
        found = self._scan(None, final=True)
        return found.losses("would be lost"), found.withheld()

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Returns the names that no cell has read, bound or deleted here."""
        return [n for n in names if n not in self.namespace and n not in self._in_kernel]

    def _scan(self, only: Collection[str] | None, final: bool) -> Return:
        self.confirm()
        current = variables_in(self.namespace)
        unchanged, self._unchanged = set() if final else self._unchanged, set()
        self._was_quiet = bool(self._shared.batches) and not final and not any_side_work()
        changed = rebound(self._in_kernel, current)
        return Return(self._shared, current, changed, only, self._result, unchanged)

    def _send(self, only: Collection[str] | None, refusal: Refusal | None, final: bool) -> Payload:
        self._pending = pending = self._scan(only, final)
        self._undo_state = process_state.checkpoint()
        try:
            self._modules_if_confirmed = module_names()
            imported = [name for name in modules_since(self._modules) if "." in name]
            return pending.pack(CellOutputs(imported, process_state.capture(), final), refusal)
        except BaseException:
            self.take_back()
            raise

    def confirm(self, missed: Collection[int] = ()) -> None:
        """Counts the latest return as delivered, but for the objects with these keys."""
        if pending := self._pending:
            self._pending = self._result = None
            pending.confirm(missed)
            if self._was_quiet and pending.message.is_complete and not missed:
                self._unchanged = {entry.key for entry in self._shared.batches}
            self._modules = self._modules_if_confirmed
            self._in_kernel.update((n, pending.variables[n]) for n in pending.message.variables)
            for name in pending.message.deleted:
                del self._in_kernel[name]

    def take_back(self, why: str = "") -> Refusal | None:
        """Counts nothing of the latest return as delivered. Returns what the next must avoid."""
        if not (pending := self._pending):
            return None
        self._pending = None
        pending.take_back()
        self._undo_state()
        return pending.refusal(why)
