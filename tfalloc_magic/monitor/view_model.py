"""Arranges a snapshot for display: who holds what and where, the bars, and each user's totals.

Every renderer starts from a `View`, so all of them divide, colour and group the memory alike.
`document` and `by_user` give the same figures as JSON.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

from tfalloc_magic.gpus.model import Card, Process, SlurmWorker, Snapshot
from tfalloc_magic.monitor import wording
from tfalloc_magic.system.units import MIB

NOTEWORTHY = 32 * MIB
"""Less than this is no one's: an idle GPU shows a few MiB, and processes' figures fall short."""

_PALETTE = ("#2f80ed", "#f2994a", "#1fa97a", "#9b6be0", "#e5608f", "#22b3cf", "#e3b51e", "#b5835a")
_GREY = "#8a929e"
_MAX_ROLE_WIDTH = 28

Kind = Literal["held", "reserved", "waiting", "suspended", "slurm"]


@dataclass(frozen=True)
class Holding:
    """What one process holds, has reserved, waits for or will need to resume, or its Slurm job."""

    process: Process
    place: str
    """The label of its `Place`, or the labels of its `parts` joined."""
    kind: Kind
    colour: str
    memory: int | None = 0
    """The bytes that it holds there, or `None` if unknown."""
    reserved: int = 0
    """The bytes that it keeps from others without using them."""
    parts: tuple["Holding", ...] = ()
    """Where it stands for several, its holding on each GPU and each of its places in a queue."""
    job: SlurmWorker | None = None

    @property
    def cached(self) -> int:
        """The part of `memory` that a trim would give back."""
        return 0 if self.process.trimmed else min(self.process.cached or 0, self.memory or 0)

    @property
    def taken(self) -> int:
        """The bytes that others cannot have."""
        return (self.memory or 0) + self.reserved

    @property
    def is_away(self) -> bool:
        """Whether it is suspended off the GPU, and so needs nobody's attention."""
        return self.kind == "suspended" and not self.process.lost

    def freed(self, only_trims: bool) -> int:
        """Returns the part of `taken` that a suspension would give back."""
        return self.cached + self.reserved if only_trims else self.taken


class State(NamedTuple):
    """The one thing that a notebook or a process is doing. `kind` is empty if nothing tells."""

    kind: Literal["running", "idle", "suspends", "suspended", "waiting", "lost", ""]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


@dataclass(frozen=True)
class Segment:
    """A stretch of a bar. A "reserved" one is the part of a share that is not in use yet."""

    kind: Literal["held", "unattributed", "reserved", "live", "cached", "other"]
    size: int
    colour: str = _GREY
    process: Process | None = None

    def __str__(self) -> str:
        owner = f"{wording.printable(wording.owner(self.process))}: " if self.process else ""
        return f"{owner}{wording.size(self.size)} {self.kind}"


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
        return wording.printable(self.card.error) if self.card and self.card.error else None

    @property
    def room(self) -> int | None:
        """The bytes that are neither used nor reserved."""
        return self.card.room if self.card else self.free

    @property
    def on_demand(self) -> int:
        """The bytes that idle holders would add to the room for a process that asks."""
        return sum(h.freed(h.process.only_trims) for h in self.holdings if h.process.gives_way)

    @property
    def load(self) -> int | None:
        """The GPU's utilization, in percent."""
        return self.card.utilization if self.card else None

    @property
    def percent_used(self) -> float | None:
        return None if self.used is None or not self.total else 100 * self.used / self.total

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

    def usage(self) -> str:
        """Returns all that is not room, as in ``4 GiB of 16 GiB, 2 GiB reserved``."""
        if self.used is None:
            return f"memory {wording.NOT_AVAILABLE}"
        reserved = sum(part.size for part in self.segments() if part.kind == "reserved")
        used = f"{wording.size(self.used)} of {wording.size(self.total)}"
        return used + f", {wording.size(reserved)} reserved" * bool(reserved)

    def segments(self) -> list[Segment]:
        """Returns the bar from left to right. What the segments leave is the room."""
        segments = [Segment("held", h.memory or 0, h.colour, h.process) for h in self.holdings]
        segments.append(Segment("unattributed", self.unattributed))
        # A program that ignores shares may have taken reserved memory.
        left = (self.free or 0) - (self.room or 0)
        for holding in self.holdings:
            unused = max(0, min(left, holding.reserved))
            segments.append(Segment("reserved", unused, holding.colour, holding.process))
            left -= unused
        return [segment for segment in segments if segment.size and self.total]


@dataclass(frozen=True)
class Row:
    """One line of the table of processes. A row of unattributed memory has no holding."""

    cells: dict[str, str]
    """The text of each cell, by the name of its column."""
    colour: str = _GREY
    holding: Holding | None = None
    note: str | None = None
    """What is too long for a cell."""


class View:
    """A snapshot, arranged for display. Names are told apart from `other_notebooks` too."""

    def __init__(self, snapshot: Snapshot, other_notebooks: Iterable[str] = ()) -> None:
        self.snapshot = snapshot
        self.notices = wording.notices(snapshot)
        colours = _colours(snapshot)
        self.places = _places(snapshot, colours)
        self.holdings = _merge(self.places) + [
            Holding(p := job.process, "Slurm", "slurm", colours.get(p.kernel, _GREY), job=job)
            for job in snapshot.slurm_workers
        ]
        """One for each process, however many GPUs it is on."""
        paths = (wording.notebook(holding.process) for holding in self.holdings)
        self.names = wording.distinct_names([*filter(None, paths), *other_notebooks])

    def name(self, process: Process) -> str:
        """Returns the name of a process's owner, which no other notebook has."""
        return self.names.get(wording.notebook(process) or "") or wording.owner(process)

    def remainders(self) -> list[str]:
        """Returns a line for each GPU that has noteworthy memory for which nobody accounts."""
        places = [place for place in self.places if place.lists_unattributed]
        return [f"{p.label}: {wording.size(p.unattributed)} {p.remainder}" for p in places]

    def by_owner(self) -> dict[str, list[Holding]]:
        """Returns the holdings of each notebook or other program, by a key that stays the same."""
        owners: dict[str, list[Holding]] = {}
        for holding in self.holdings:
            pid = holding.process.kernel or holding.process.pid
            # A pid from another container may equal the pid of a process that we can see.
            key = f"?{holding.process.key}" if holding.process.started is None else str(pid)
            owners.setdefault(key, []).append(holding)
        return owners

    def state(self, holdings: list[Holding]) -> State:
        """Returns the state of a notebook that has these holdings, or of one of its processes."""
        now = self.snapshot.time
        if any(holding.process.lost for holding in holdings):
            return State("lost")
        waiting = [h.process for h in holdings if h.kind == "waiting" or _is_queued_job(h)]
        if waiting and not any(h.kind == "held" and wording.runs_code(h.process) for h in holdings):
            since = min(filter(None, (p.waiting_since for p in waiting)), default=None)
            return State("waiting", wording.rough_duration(now - since) if since else "")
        awake = [h.process for h in holdings if h.kind != "suspended" and not h.process.trimmed]
        if not awake:
            return State("suspended")
        if all(p.suspends_at or p.gives_way for p in awake):
            due = max(p.suspends_at or 0 for p in awake)
            return State("suspends", f"in {wording.countdown(due - now)}" if due else "on demand")
        last = max(awake, key=lambda process: process.idle_since or now)
        if time := wording.idle_time(last.idle_since, last.idle_at_least, now):
            return State("idle", time)
        # Only a process on a GPU, and in sight, is watched for work.
        return State("running" if last.started and self.snapshot.cards else "")

    def alerts(self, holding: Holding) -> list[str]:
        """Returns what a holding's owner should see at a glance, in lower case."""
        process, parts = holding.process, holding.parts or (holding,)
        # A share is kept to or not on each GPU, so the worst one speaks for all.
        worst = max(parts, key=lambda part: part.process.over_share or 0)
        found = (
            (over := wording.excess(worst.process))
            and over + f" on {worst.place}" * bool(holding.parts),
            process.lost and "its GPU state is gone: save what is left, and restart the kernel",
            process.trimmed and holding.memory and "what it still holds cannot move to host memory",
            holding.kind == "waiting" and self._wait(parts),
            process.stuck and "it waits inside the driver, where no interrupt reaches it",
            holding.job and wording.slurm_job(holding.job),
            wording.origin(process),
        )
        return [text for text in found if text]

    def _wait(self, parts: tuple[Holding, ...]) -> str:
        """Returns a waiter's place, what it asks for, and whom it waits for."""
        waiter = min((part.process for part in parts), key=lambda process: process.place or 0)
        keys = {key for part in parts for key in part.process.waits_for}
        names = {
            "its own work"
            if waiter.kernel and other.kernel == waiter.kernel
            else wording.shorten(self.name(other), _MAX_ROLE_WIDTH)
            + f" ({other.user})" * (other.user not in (None, waiter.user)): None
            for other in (holding.process for holding in self.holdings)
            if keys & {other.key, str(other.kernel)}
        }
        count = max(Counter(part.place for part in parts).values())
        return wording.turn(waiter, count, list(names))

    def rows(self) -> Iterator[Row]:
        """Yields the table: who holds memory, the rest of it, and then who is not on a GPU."""
        yield from (self._row(holding) for holding in self.holdings if holding.kind == "held")
        for place in self.places:
            if place.lists_unattributed:
                size = wording.size(place.unattributed)
                yield Row({"On": place.label, "Owner": place.remainder, "Memory": size})
        absent = (holding for holding in self.holdings if holding.kind != "held")
        yield from map(self._row, sorted(absent, key=lambda holding: holding.is_away))

    def _row(self, holding: Holding) -> Row:
        process, command = holding.process, wording.printable(wording.command(holding.process))
        role = wording.release_time(process) or wording.role(process)
        if process.role == "child" and process.kernel:
            role = wording.shorten(command, _MAX_ROLE_WIDTH)
        cells = {
            "On": "host" if holding.place == "Host" else holding.place,
            "Owner": wording.printable(self.name(process)),
            "Role": role,
            "Memory": figure(holding),
            "Share": "" if process.share is None else wording.size(process.share),
            "User": wording.printable(process.user or wording.NOT_AVAILABLE),
            "PID": str(process.pid),
            "Age": wording.age(process),
            "State": str(self.state([holding])),
            "Command": command,
        }
        notes = [*self.alerts(holding), *wording.remarks(process)]
        return Row(cells, holding.colour, holding, "; ".join(notes) or None)


def _is_queued_job(holding: Holding) -> bool:
    return holding.job is not None and holding.job.state == "queued"


def breakdown(holdings: list[Holding]) -> list[Segment]:
    """Returns the bar of a notebook or a process: what is live, cached and reserved.

    "other" is the rest of what it holds. Where no process tells what is live, it is all "held".
    """
    held, cached = sum(h.memory or 0 for h in holdings), sum(h.cached for h in holdings)
    live = sum(min(h.process.live or 0, (h.memory or 0) - h.cached) for h in holdings)
    colour = holdings[0].colour
    segments = [
        Segment("live", live, colour),
        Segment("cached", cached, colour),
        Segment("other" if live or cached else "held", held - live - cached, colour),
        Segment("reserved", sum(holding.reserved for holding in holdings), colour),
    ]
    return [segment for segment in segments if segment.size]


def total(figures: Iterable[int | None]) -> int | None:
    """Returns a sum, which is unknown if any of its figures is."""
    listed = list(figures)
    return None if None in listed else sum(filter(None, listed))


def figure(holding: Holding) -> str:
    """Returns what a holding holds, or that it only reserves. It is empty if it does neither."""
    if holding.job and holding.process.memory:
        return wording.size(holding.process.memory)
    return {"held": wording.size(holding.memory), "reserved": "reserved"}.get(holding.kind, "")


def _merge(places: list[Place]) -> list[Holding]:
    """Returns the holdings of all places, with those of one process and kind made into one."""
    groups: dict[object, list[Holding]] = {}
    for place in places:
        for holding in place.holdings:
            key = (holding.process.key, holding.process.started, holding.kind)
            groups.setdefault(key, []).append(holding)
    return [parts[0] if len(parts) == 1 else _sum_of(parts) for parts in groups.values()]


def _sum_of(parts: list[Holding]) -> Holding:
    first, shares = parts[0], [part.process.share or 0 for part in parts]
    # With gpu=auto a process waits on every GPU, and will take only one.
    share = max(shares) if first.kind == "waiting" else sum(shares)
    return replace(
        first,
        process=replace(first.process, share=share or None),
        place=wording.places([part.place for part in parts]),
        memory=total(part.memory for part in parts),
        reserved=sum(part.reserved for part in parts),
        parts=tuple(parts),
    )


def _places(snapshot: Snapshot, colours: dict[int | None, str]) -> list[Place]:
    """Returns the GPUs with their holdings, or the host if there is no GPU."""
    cards, host = snapshot.cards, None if snapshot.cards else snapshot.host

    def holding(process: Process, place: str, kind: Kind, *sizes: Any) -> Holding:
        return Holding(process, place, kind, colours.get(process.kernel, _GREY), *sizes)

    if host:
        holdings = [holding(p, "Host", "held", p.host_memory) for p in host.processes]
        return [Place("Host", host.name, host.used, host.total, host.total - host.used, holdings)]
    places = []
    for card in cards:
        label = wording.gpu_label(card)
        holdings = [holding(p, label, "held", p.memory, _unused(p, card)) for p in card.processes]
        holdings += [holding(p, label, "reserved", 0, p.share or 0) for p in card.reserved]
        holdings += [holding(p, label, "waiting") for p in card.waiting]
        holdings += [holding(p, label, "suspended") for p in card.suspended]
        places.append(Place(label, card.name, card.used, card.total, card.free, holdings, card))
    return places


def _unused(holder: Process, card: Card) -> int:
    """Returns the part of a share that neither its holder nor a process that it started takes."""
    started = (p for p in (*card.processes, *card.reserved) if p.kernel == holder.pid != p.pid)
    lent = sum(max(p.share or 0, p.memory or 0) for p in started)
    return max(0, (holder.share or 0) - (holder.memory or 0) - lent)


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


@dataclass(frozen=True)
class Totals:
    """One user's part of the GPUs, in bytes. The fields are public, as JSON."""

    user: str | None
    """`None` for the processes whose owner is unknown."""
    held: int | None
    reserved: int
    """What the user's shares keep free beyond `held`."""
    idle: int | None
    """What the user's idle processes hold or reserve."""
    gpus: list[str]
    idle_since: float | None = None
    """This and the fields below are of the process that has been idle for longest."""
    idle_at_least: bool = False
    idle_owner: str | None = None
    idle_pid: int | None = None


def user_totals(view: View, grace: float = -math.inf) -> list[Totals]:
    """Returns the users who hold or reserve GPU memory, the one with the most first.

    A process counts as idle only after `grace` seconds.
    """
    by_user: dict[str | None, list[Holding]] = {}
    for place in view.places if view.snapshot.cards else ():
        for holding in place.holdings:
            if holding.kind in ("held", "reserved"):
                by_user.setdefault(holding.process.user, []).append(holding)
    found = [_add_up(user, holdings, view, grace) for user, holdings in by_user.items()]
    return sorted(found, key=lambda user: -(user.held or 0) - user.reserved)


def _add_up(user: str | None, holdings: list[Holding], view: View, grace: float) -> Totals:
    latest = view.snapshot.time - grace
    idle = [h for h in holdings if h.process.idle_since and h.process.idle_since <= latest]
    sums = (
        total(holding.memory for holding in holdings),
        sum(holding.reserved for holding in holdings),
        total(size for holding in idle for size in (holding.memory, holding.reserved)),
    )
    gpus = list(dict.fromkeys(holding.place for holding in holdings))
    if not idle:
        return Totals(user, *sums, gpus)
    first = min((holding.process for holding in idle), key=lambda process: process.idle_since or 0)
    return Totals(
        user, *sums, gpus, first.idle_since, first.idle_at_least, view.name(first), first.pid
    )


def document(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the snapshot's fields, with each GPU's unattributed memory, and `by_user`."""
    data = asdict(snapshot)
    for fields, card in zip(data["cards"], snapshot.cards, strict=True):
        fields["unattributed"] = card.unattributed
    return data | by_user(snapshot)


def by_user(snapshot: Snapshot) -> dict[str, Any]:
    """Returns the time, each user's totals, and the notices."""
    view = View(snapshot)
    totals = [asdict(user) for user in user_totals(view)]
    return {"time": snapshot.time, "users": totals, "notices": view.notices}
