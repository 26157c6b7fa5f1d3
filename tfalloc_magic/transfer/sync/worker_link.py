"""The worker's end of the transfer of variables. See link.py for the whole."""

import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tfalloc_magic.activity import any_side_work
from tfalloc_magic.transfer.codec.loader import Loader
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.records import UNSET, package_of
from tfalloc_magic.transfer.state import carried, process_state
from tfalloc_magic.transfer.sync import inputs
from tfalloc_magic.transfer.sync.applier import ChangeApplier
from tfalloc_magic.transfer.sync.messages import CellInputs, CellOutputs
from tfalloc_magic.transfer.sync.returns import Refusal, Return
from tfalloc_magic.transfer.sync.shared_objects import SharedObjects
from tfalloc_magic.transfer.sync.variables import (
    is_variable,
    rebound,
    variables_in,
)
from tfalloc_magic.transfer.wire.buffers import unpack
from tfalloc_magic.transfer.wire.payload import Payload


class WorkerLink:
    """The worker's end. When it sends, `only` restricts that to the variables with these names."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._shared = SharedObjects(namespace, in_worker=True)
        self._in_kernel = variables_in(namespace)  # The variables as the kernel has them.
        self._modules = set(sys.modules)  # Those that the kernel need not be told of.
        self._result: Any = None
        self._pending: Return | None = None  # The latest return, until it is settled.
        self._unchanged: set[int] = set()  # The batches that nothing has touched since a return.
        self._was_quiet = False  # Whether no other work was going on as that return began.
        self._undo_state: Callable[[], None] = lambda: None

    def receive(self, payload: Payload) -> list[str]:
        """Applies what the kernel has sent, and returns the notices for the user."""
        self.confirm()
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
        carried.note_cell(message.source)
        # Committing may put a new object into a variable, which is no change of this worker's.
        untouched = in_kernel.keys() - rebound(in_kernel, namespace)
        applier.apply_changes()
        applier.set_baselines()
        applier.release()
        in_kernel.update((name, namespace[name]) for name in untouched)
        return applier.notices + applier.lost_changes()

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
            imported = [name for name in set(sys.modules) - self._modules if "." in name]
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
            self._modules.update(pending.message.modules)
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
