"""Packs a worker's values, as many of them as fit, and can take that back.

Nothing counts as returned until the kernel has committed it. What does not fit is *withheld*: the
kernel gets a placeholder or keeps its older version, and the next return tries again.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.state import carried
from tfalloc_magic.transfer.sync import inputs
from tfalloc_magic.transfer.sync.messages import CellOutputs
from tfalloc_magic.transfer.sync.scanner import ChangeScanner
from tfalloc_magic.transfer.sync.shared_objects import Entry, SharedObjects
from tfalloc_magic.transfer.wire.payload import Payload
from tfalloc_magic.transfer.wire.shortages import shortage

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
            self._result = []  # The user has seen it, and has not asked to keep it.
        self._fresh = {n: entry for n, entry in self._named.items() if n in changed}
        self._select()
        self._in_band = self._remembered = False
        self._size = 0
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
            if entry.shared and entry not in named  # No cell could save it.
        ]

    def pack(self, message: CellOutputs, refusal: Refusal | None) -> Payload:
        """Completes the message and packs it, in a smaller form after each refusal."""
        while True:
            if refusal:
                self._give_way(refusal)
            self.message = self._complete(message)
            self._size = self._scanner.size()
            try:
                payload, files = self._scanner.pack_with_files(self.message, self._in_band)
            except (TravelError, MemoryError) as error:
                if not (cause := shortage(error)):
                    raise
                refusal = self.refusal(f"the worker {cause}")
                continue
            if not message.final:  # Now, since a thread may go on changing the values.
                with payload.closed_on_error():
                    self._remember(files)
            return payload

    def refusal(self, why: str) -> Refusal:
        """Describes the latest attempt, as one that has failed."""
        return Refusal(why, self._size, self._in_band)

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
            held = scanner.reachable([*named.values(), *self._registered.values()])
            forgotten = [key for key, entry in self._shared.by_key.items() if entry not in held]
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

    def _remember(self, files: dict[int, int]) -> None:
        self._remembered = True
        self._scanner.remember(files)

    def confirm(self, missed: Collection[int]) -> None:
        """Counts the return as delivered, but for the objects with these keys."""
        if not self._remembered:  # It was to be the last, but the worker stays after all.
            self._remember({})
        self._scanner.take_back([self._shared.by_key[key] for key in missed])
        self._shared.forget(self.message.forgotten)

    def take_back(self) -> None:
        """Counts nothing of the return as delivered."""
        self._scanner.take_back()
