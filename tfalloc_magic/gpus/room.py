"""How much of a GPU is neither used nor reserved, and who has the rest. Pure.

The room is the GPU's size, less what the driver says is in use, less the part of each reservation
that is not in use yet. Every term takes room away, so no entry that anyone posts can add any.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.gpus.reservations import Reservation
from tfalloc_magic.system.units import MIB, format_size, printable

IDLE_OVERHEAD = 64 * MIB
"""An empty GPU still shows a few MiB, for the driver or a display server. They must not keep two
halves from fitting, so a share may come out smaller by up to this much."""

Who = tuple[int, int]
"""A process, as `Reservation.process` names it."""


@dataclass(frozen=True)
class Asker:
    """The process that wants room. What counts as taken depends on who asks."""

    pid: int = 0
    ignores_workers: bool = False
    """For a kernel's hold. Its workers use the share in its stead, so they are no obstacle."""
    lender: int = 0
    """The process whose own reservation it may use: a worker's kernel, a fork's parent."""
    own_use: Mapping[str, int] = field(default_factory=dict)
    """What it already holds that will count as part of the share that it asks for, by UUID."""
    workers_part: Mapping[str, int] = field(default_factory=dict)
    """For a restore: the most of its workers' use that counts as part of the share, by UUID."""


@dataclass(frozen=True)
class Room:
    """The memory of one GPU that an asker could have."""

    size: int
    overhead: int
    """Bytes that are taken only by the driver and the like. See `IDLE_OVERHEAD`."""
    holders: tuple[str, ...]
    """Who has the rest, in words."""

    def slack(self, need: int) -> int:
        """Returns by how much the driver's overhead may shorten a share: 2% at most."""
        return min(self.overhead, need // 50)


def reserved_on(card: Card, reservations: Iterable[Reservation]) -> list[Reservation]:
    """Returns the entries that reserve some of a GPU. One that exceeds the GPU is nonsense."""
    return [
        r
        for r in reservations
        if r.uuid == card.uuid and r.state in ("granted", "chosen") and r.size <= (card.total or 0)
    ]


def divide(entries: Sequence[Reservation], amount: Callable[[Reservation], int]) -> Counter[Who]:
    """Returns each process's part of the entries' amounts on one GPU, with no byte counted twice.

    Two entries of one process stand for the same memory. A kernel lends its share to its workers,
    so a worker's part is only what exceeds that share.
    """
    parts: Counter[Who] = Counter()
    borrowed: dict[Who, Counter[Who]] = defaultdict(Counter)
    # A starting worker's entry is up a moment longer than it takes to post one with its pid.
    started = {(r.lender, r.ticket): r.process for r in entries if r.pid != r.owner}
    for r in entries:
        who = started.get((r.lender, r.ticket), r.process) if r.pid == r.owner else r.process
        into = borrowed[r.lender] if r.owner else parts
        into[who] = max(into[who], amount(r))
    shares = parts.copy()
    for lender, workers in borrowed.items():
        for who, size in workers.items():
            lent = min(size, shares[lender])
            shares[lender] -= lent
            parts[who] += size - lent
    return parts


def size_on(card: Card, reservations: Sequence[Reservation], asker: Asker) -> int:
    """Returns the room on a GPU that has figures, before the queue has had its turn."""
    granted, own = _obstacles(card, reservations, asker)
    if _why_closed(card, granted, asker):
        return 0
    unused = divide(granted, lambda r: r.size - r.used).total()
    # However wrong the figures of use may be, the reservations themselves never exceed the GPU.
    promised = divide(granted, lambda r: r.size).total()
    return (card.total or 0) - max(_in_use(card) - own + unused, promised)


def room_on(card: Card, reservations: Sequence[Reservation], asker: Asker) -> Room:
    """Returns `size_on`, with who has the rest."""
    granted, own = _obstacles(card, reservations, asker)
    entries = {r.process: r for r in sorted(granted, key=lambda r: r.size)}
    # The driver lists a lender's workers apart, though they count in the lender's figure.
    used = Counter({(0, p.pid): p.memory or 0 for p in card.processes if not p.container})
    if asker.ignores_workers and card.uuid not in asker.workers_part:
        for r in reserved_on(card, reservations):
            used[r.process] *= r.lender != (0, asker.pid) or not r.owner
    unused = divide(granted, lambda r: r.size - r.used)
    holders = []
    for who in sorted({*used, *entries}, key=lambda who: -used[who] - unused[who]):
        entry = entries.get(who)
        name = describe(entry or Reservation(who[1], "", 0, user=""), card, asker)
        if entry and (unused[who] or not used[who]) and (unused[who] or not entry.owner):
            in_use = f" ({format_size(entry.used)} in use)" if entry.used else ""
            holders.append(f"{name} has reserved {format_size(entry.size)}{in_use}")
        elif size := used[who] or (entry and entry.used):
            holders.append(f"{name} holds {format_size(size)}")
    stated = divide(granted, lambda r: r.used)
    outside = max(0, _in_use(card) - own - (used | stated).total())
    if outside > IDLE_OVERHEAD:
        holders.append(f"{format_size(outside)} is held by processes that are not in sight")
    if why_closed := _why_closed(card, granted, asker):
        return Room(0, 0, (why_closed, *holders))
    overhead = outside + sum(size for size in used.values() if size < IDLE_OVERHEAD)
    return Room(size_on(card, reservations, asker), min(IDLE_OVERHEAD, overhead), tuple(holders))


def _in_use(card: Card) -> int:
    # The GPU's figure and the processes' are read one after the other: trust the larger.
    return max((card.total or 0) - (card.free or 0), sum(p.memory or 0 for p in card.processes))


def _obstacles(
    card: Card, reservations: Sequence[Reservation], asker: Asker
) -> tuple[list[Reservation], int]:
    """Returns the reservations that are in the asker's way, and the use that is not."""
    me, lender = (0, asker.pid), (0, asker.lender)
    # A process's own reservation is being replaced, or lent to the worker that it asks for.
    granted = [
        r
        for r in reserved_on(card, reservations)
        if not asker.pid or not (r.process == me or r.process == r.lender == lender)
    ]
    own = asker.own_use.get(card.uuid, 0)
    if asker.ignores_workers:
        workers_use = divide([r for r in granted if r.lender == me], lambda r: r.used).total()
        own += min(workers_use, asker.workers_part.get(card.uuid, workers_use))
        granted = [r for r in granted if r.lender != me]
    return granted, min(own, _in_use(card))


def _why_closed(card: Card, granted: Sequence[Reservation], asker: Asker) -> str | None:
    """Returns why the GPU's compute mode keeps the asker out, however much memory is free."""
    if card.compute_mode == "prohibited":
        return "its compute mode lets no process use it"
    if card.compute_mode != "exclusive":
        return None
    # Even the asker's own context shuts out the worker that it asks for.
    own = set() if asker.lender else {asker.pid}
    if (set(card.compute_pids) - own) or granted:
        return "it is in exclusive-process mode, and taken"
    return None


def describe(entry: Reservation, card: Card, asker: Asker) -> str:
    """Names an entry's process for a message. Others choose their names, so those are made safe."""
    if entry.container:
        return f"{printable(entry.user[:60])} (in another container)"
    if entry.pid == asker.pid:
        return f"this process (pid {entry.pid})"
    known = {p.key: p for p in (*card.waiting, *card.reserved, *card.processes)}
    process = known.get(str(entry.pid), Process(entry.pid, None))
    what = process.notebook or process.command
    if process.kernel == asker.pid:
        what = "a worker of this process"
    details = ", ".join(printable(text[:60]) for text in (what, process.user) if text)
    return f"pid {entry.pid}" + (f" ({details})" if details else "")
