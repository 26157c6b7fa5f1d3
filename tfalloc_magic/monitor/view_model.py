"""Arranges a snapshot for display: who holds what and where, in which colour, and the bars.

Every view starts from a `View`, so all of them divide, colour and group the memory alike.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tfalloc_magic.gpus.model import Card, Process, Snapshot
from tfalloc_magic.monitor import wording
from tfalloc_magic.units import MIB

NOTEWORTHY = 32 * MIB
"""Less than this is no one's: an idle GPU shows a few MiB, and processes' figures fall short."""

_PALETTE = ("#2f80ed", "#f2994a", "#1fa97a", "#9b6be0", "#e5608f", "#22b3cf", "#e3b51e", "#b5835a")
_GREY = "#8a929e"

State = Literal["held", "reserved", "waiting", "suspended"]


@dataclass(frozen=True)
class Holding:
    """What one process holds, has reserved, waits for or will need to resume, in one place."""

    process: Process
    place: str
    """The label of its `Place`."""
    state: State
    memory: int | None
    """The bytes that it holds there: 0 unless its state is "held", and `None` if unknown."""
    colour: str

    @property
    def note(self) -> str | None:
        """What its suspension costs and what its release waits for, as a phrase in lower case."""
        process = self.process
        suspended = process.suspended and self.state != "held"
        parts = (
            suspended and self.state != "suspended" and "still suspended",
            suspended and wording.suspension(process),
            wording.awaited_work(process),
        )
        return "; ".join(part for part in parts if part) or None


@dataclass(frozen=True)
class Segment:
    """A stretch of a bar. A "reserved" one is the part of a share that is not in use yet."""

    kind: Literal["held", "unattributed", "reserved"]
    size: int
    colour: str = _GREY
    process: Process | None = None


@dataclass(frozen=True)
class Place:
    """A GPU, or the host's memory on a machine that has no GPU."""

    label: str
    name: str
    used: int | None
    total: int | None
    free: int | None
    holdings: list[Holding]
    card: Card | None = None
    """`None` for the host."""

    @property
    def error(self) -> str | None:
        """Why the GPU does not answer."""
        return self.card.error if self.card else None

    @property
    def load(self) -> int | None:
        """The GPU's utilization, in percent."""
        return self.card.utilization if self.card else None

    @property
    def percent_used(self) -> float | None:
        return None if self.used is None or not self.total else self.percent(self.used)

    @property
    def unattributed(self) -> int:
        """The bytes in use that belong to none of the holdings."""
        return max(0, (self.used or 0) - sum(holding.memory or 0 for holding in self.holdings))

    @property
    def lists_unattributed(self) -> bool:
        """Whether the unattributed memory is listed beside the processes."""
        return self.card is not None and self.unattributed >= NOTEWORTHY

    def percent(self, size: int) -> float:
        """Returns a size as a percentage of the total."""
        return 100 * size / (self.total or 1)

    def segments(self) -> list[Segment]:
        """Returns the bar from left to right. What the segments leave is free."""
        segments = [Segment("held", h.memory or 0, h.colour, h.process) for h in self.holdings]
        segments.append(Segment("unattributed", self.unattributed))
        room = self.free or 0  # A program that ignores shares may have taken reserved memory.
        for holding in self.holdings:
            if holding.state in ("held", "reserved"):
                unused = min(room, max(0, (holding.process.share or 0) - (holding.memory or 0)))
                segments.append(Segment("reserved", unused, holding.colour, holding.process))
                room -= unused
        return [segment for segment in segments if segment.size and self.total]


@dataclass(frozen=True)
class Row:
    """One line of the table of processes. A row of unattributed memory has no process."""

    cells: dict[str, str]
    """The text of each cell, by the name of its column."""
    colour: str = _GREY
    process: Process | None = None
    note: str | None = None
    """What is too long for a cell: see `Holding.note`."""


class View:
    """A snapshot, arranged for display."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.notices = wording.notices(snapshot)
        self.places = _places(snapshot)

    def by_owner(self) -> dict[str, list[Holding]]:
        """Returns the holdings of each notebook or other program, by a key that stays the same."""
        owners: dict[str, list[Holding]] = {}
        for place in self.places:
            for holding in place.holdings:
                pid = holding.process.kernel or holding.process.pid
                # A pid from another container may equal the pid of a process that we can see.
                key = f"?{pid}" if holding.process.started is None else str(pid)
                owners.setdefault(key, []).append(holding)
        return owners

    def rows(self) -> Iterator[Row]:
        """Yields the table. For each place: who holds it, the rest, then who is not on it."""
        for place in self.places:
            on = place.label if place.card else "host"
            yield from (_row(h, on) for h in place.holdings if h.state == "held")
            if place.lists_unattributed:
                size = wording.size(place.unattributed)
                yield Row({"On": on, "Owner": "unattributed", "Memory": size})
            yield from (_row(h, on) for h in place.holdings if h.state != "held")


def _places(snapshot: Snapshot) -> list[Place]:
    """Returns the GPUs with their holdings, or the host if there is no GPU."""
    cards, host = snapshot.cards, None if snapshot.cards else snapshot.host
    on_gpus = (p for c in cards for p in (*c.processes, *c.reserved, *c.waiting, *c.suspended))
    colours = _colours(host.processes if host else on_gpus)

    def holding(process: Process, place: str, state: State, memory: int | None) -> Holding:
        return Holding(process, place, state, memory, colours.get(process.kernel, _GREY))

    if host:
        holdings = [holding(p, "Host", "held", p.host_memory) for p in host.processes]
        return [Place("Host", host.name, host.used, host.total, host.total - host.used, holdings)]
    places = []
    for card in cards:
        label = wording.gpu_label(card)
        holdings = [holding(p, label, "held", p.memory) for p in card.processes]
        holdings += [holding(p, label, "reserved", 0) for p in card.reserved]
        holdings += [holding(p, label, "waiting", 0) for p in card.waiting]
        holdings += [holding(p, label, "suspended", 0) for p in card.suspended]
        places.append(Place(label, card.name, card.used, card.total, card.free, holdings, card))
    return places


def _colours(processes: Iterable[Process]) -> dict[int | None, str]:
    """Returns a colour for each kernel's pid.

    The colour follows from the pid, so it rarely changes, and views in different processes agree.
    If it is taken, the kernel gets the next one that is not.
    """
    colours: dict[int | None, str] = {}
    for kernel in sorted({process.kernel for process in processes if process.kernel}):
        start = kernel % len(_PALETTE)
        untaken = (c for c in _PALETTE[start:] + _PALETTE[:start] if c not in colours.values())
        colours[kernel] = next(untaken, _PALETTE[start])
    return colours


def _row(holding: Holding, on: str) -> Row:
    process = holding.process
    cells = {
        "On": on,
        "Owner": wording.printable(wording.owner(process)),
        "Role": wording.release_time(process) or wording.role(process),
        "Memory": wording.size(holding.memory) if holding.state == "held" else holding.state,
        "Share": "" if process.share is None else wording.size(process.share),
        "User": wording.printable(process.user or wording.NOT_AVAILABLE),
        "PID": str(process.pid),
        "Age": wording.age(process),
        "Command": wording.printable(wording.command(process)),
    }
    return Row(cells, holding.colour, process, holding.note)
