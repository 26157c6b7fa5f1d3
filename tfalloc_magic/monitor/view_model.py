"""Arranges a snapshot for display: who holds what and where, in which colour, and the bars.

Every view starts from a `View`, so all of them divide, colour and group the memory alike.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tfalloc_magic.gpus.model import Card, Process, SlurmWorker, Snapshot
from tfalloc_magic.monitor import wording
from tfalloc_magic.units import MIB

NOTEWORTHY = 32 * MIB
"""Less than this is no one's: an idle GPU shows a few MiB, and processes' figures fall short."""

_PALETTE = ("#2f80ed", "#f2994a", "#1fa97a", "#9b6be0", "#e5608f", "#22b3cf", "#e3b51e", "#b5835a")
_GREY = "#8a929e"
_MAX_ROLE_WIDTH = 28

State = Literal["held", "reserved", "waiting", "suspended", "slurm"]


@dataclass(frozen=True)
class Holding:
    """What one process holds, has reserved, waits for or will need to resume, or its Slurm job."""

    process: Process
    place: str
    """The label of its `Place`, or the labels of its `parts` joined."""
    state: State
    memory: int | None
    """The bytes that it holds there: 0 unless its state is "held", and `None` if unknown."""
    colour: str
    parts: tuple["Holding", ...] = ()
    """Where it stands for a process on several GPUs, its holding on each."""
    job: SlurmWorker | None = None

    @property
    def unused_share(self) -> int:
        """The bytes that it keeps from others without using them."""
        reserves = self.state in ("held", "reserved")
        return max(0, (self.process.share or 0) - (self.memory or 0)) if reserves else 0

    @property
    def note(self) -> str | None:
        """What else there is to say about it, such as what its release waits for, in lower case."""
        process = self.process
        suspended = process.suspended and self.state != "held"
        # A share is kept to or not on each GPU, so the worst one speaks for all.
        worst = max(self.parts, key=lambda part: part.process.over_share or 0, default=self)
        parts = (
            (over := wording.excess(worst.process))
            and over + f" on {worst.place}" * bool(self.parts),
            suspended and self.state != "suspended" and "still suspended",
            suspended and wording.suspension(process),
            self.job and wording.slurm_job(self.job),
            wording.awaited_work(process),
            wording.origin(process),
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

    @property
    def remainder(self) -> str:
        """What the unattributed memory is called. An integrated GPU has only the host's memory."""
        return "unattributed" if self.card and not self.card.integrated else "other programs"

    def percent(self, size: int) -> float:
        """Returns a size as a percentage of the total."""
        return 100 * size / (self.total or 1)

    def segments(self) -> list[Segment]:
        """Returns the bar from left to right. What the segments leave is free."""
        segments = [Segment("held", h.memory or 0, h.colour, h.process) for h in self.holdings]
        segments.append(Segment("unattributed", self.unattributed))
        room = self.free or 0  # A program that ignores shares may have taken reserved memory.
        for holding in self.holdings:
            unused = min(room, holding.unused_share)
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
    """A snapshot, arranged for display. Names are told apart from `other_notebooks` too."""

    def __init__(self, snapshot: Snapshot, other_notebooks: Iterable[str] = ()) -> None:
        self.snapshot = snapshot
        self.notices = wording.notices(snapshot)
        colours = _colours(snapshot)
        self.places = _places(snapshot, colours)
        self.holdings = _merge(self.places) + [
            Holding(p := job.process, "Slurm", "slurm", 0, colours.get(p.kernel, _GREY), job=job)
            for job in snapshot.slurm_workers
        ]
        """One for each process, however many GPUs it is on."""
        paths = (wording.notebook(holding.process) for holding in self.holdings)
        self.names = wording.distinct_names([*filter(None, paths), *other_notebooks])

    def name(self, process: Process) -> str:
        """Returns the name of a process's owner, which no other notebook has."""
        return self.names.get(wording.notebook(process) or "") or wording.owner(process)

    def by_owner(self) -> dict[str, list[Holding]]:
        """Returns the holdings of each notebook or other program, by a key that stays the same."""
        owners: dict[str, list[Holding]] = {}
        for holding in self.holdings:
            pid = holding.process.kernel or holding.process.pid
            # A pid from another container may equal the pid of a process that we can see.
            key = f"?{pid}" if holding.process.started is None else str(pid)
            owners.setdefault(key, []).append(holding)
        return owners

    def rows(self) -> Iterator[Row]:
        """Yields the table: who holds memory, the rest of it, and then who is not on a GPU."""
        yield from (self._row(holding) for holding in self.holdings if holding.state == "held")
        for place in self.places:
            if place.lists_unattributed:
                size = wording.size(place.unattributed)
                yield Row({"On": place.label, "Owner": place.remainder, "Memory": size})
        yield from (self._row(holding) for holding in self.holdings if holding.state != "held")

    def _row(self, holding: Holding) -> Row:
        process, command = holding.process, wording.printable(wording.command(holding.process))
        role = wording.release_time(process) or wording.role(process)
        if process.role == "child" and process.kernel:
            role = wording.shorten(command, _MAX_ROLE_WIDTH)
        idle = wording.idle_time(process.idle_since, process.idle_at_least, self.snapshot.time)
        cells = {
            "On": "host" if holding.place == "Host" else holding.place,
            "Owner": wording.printable(self.name(process)),
            "Role": role,
            "Memory": figure(holding),
            "Share": "" if process.share is None else wording.size(process.share),
            "User": wording.printable(process.user or wording.NOT_AVAILABLE),
            "PID": str(process.pid),
            "Age": wording.age(process),
            "Idle": "" if process.idle_since is None else idle or "<1 min",
            "Command": command,
        }
        return Row(cells, holding.colour, process, holding.note)


def total(figures: Iterable[int | None]) -> int | None:
    """Returns a sum, which is unknown if any of its figures is."""
    listed = list(figures)
    return None if None in listed else sum(filter(None, listed))


def figure(holding: Holding) -> str:
    """Returns what a holding holds, or else its state."""
    if holding.job:
        memory = holding.process.memory
        return holding.job.state if memory is None else wording.size(memory)
    return wording.size(holding.memory) if holding.state == "held" else holding.state


def _merge(places: list[Place]) -> list[Holding]:
    """Returns the holdings of all places, with those of one process in one state made into one."""
    groups: dict[object, list[Holding]] = {}
    for place in places:
        seen: Counter[object] = Counter()  # A kernel queues once for each task of a sweep.
        for holding in place.holdings:
            key = (holding.process.pid, holding.process.started, holding.state)
            seen[key] += 1
            groups.setdefault((key, seen[key]), []).append(holding)
    return [parts[0] if len(parts) == 1 else _sum_of(parts) for parts in groups.values()]


def _sum_of(parts: list[Holding]) -> Holding:
    first, shares = parts[0], [part.process.share or 0 for part in parts]
    # With gpu=auto a process waits on every GPU, and will take only one.
    share = max(shares) if first.state == "waiting" else sum(shares)
    return replace(
        first,
        process=replace(first.process, share=share or None),
        place=wording.places([part.place for part in parts]),
        memory=total(part.memory for part in parts),
        parts=tuple(parts),
    )


def _places(snapshot: Snapshot, colours: dict[int | None, str]) -> list[Place]:
    """Returns the GPUs with their holdings, or the host if there is no GPU."""
    cards, host = snapshot.cards, None if snapshot.cards else snapshot.host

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


def _colours(snapshot: Snapshot) -> dict[int | None, str]:
    """Returns a colour for each kernel's pid.

    The colour follows from the pid, so it rarely changes, and views in different processes agree.
    If it is taken, the kernel gets the next one that is not.
    """
    processes = [job.process for job in snapshot.slurm_workers]
    for card in snapshot.cards:
        processes += [*card.processes, *card.reserved, *card.waiting, *card.suspended]
    if snapshot.host and not snapshot.cards:
        processes += snapshot.host.processes
    colours: dict[int | None, str] = {}
    for kernel in sorted({process.kernel for process in processes if process.kernel}):
        start = kernel % len(_PALETTE)
        untaken = (c for c in _PALETTE[start:] + _PALETTE[:start] if c not in colours.values())
        colours[kernel] = next(untaken, _PALETTE[start])
    return colours
