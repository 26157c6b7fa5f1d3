"""How much of a GPU is neither used nor reserved. Pure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.units import MIB, format_size

IDLE_OVERHEAD = 64 * MIB
"""An empty GPU still shows a few MiB, for the driver or a display server. They must not keep two
halves from fitting, so a share may come out smaller by up to this much."""


@dataclass(frozen=True)
class Asker:
    """The process that wants room. What counts as taken depends on who asks."""

    pid: int = 0
    ticket: int | None = None
    """Those who wait with an earlier ticket go first; ``None`` yields to all of them."""
    ignores_workers: bool = False
    """For a kernel's hold. Its workers use the share in its stead, so they are no obstacle."""
    lender: int = 0
    """The process whose own reservation it may use: a worker's kernel, a fork's parent."""
    unknown_pids: frozenset[int] = frozenset()
    """Pids that the driver lists but that do not exist here, as inside a container."""


@dataclass(frozen=True)
class Room:
    """The memory of one GPU that an asker could have."""

    size: int
    overhead: int
    """Bytes that are taken only by the driver and the like. See `IDLE_OVERHEAD`."""
    outside: int
    """Bytes that belong to no process in sight, and that no reservation explains."""
    holders: tuple[str, ...]
    """Who has the rest, in words."""


def room_on(card: Card, reservations: Sequence[Reservation], asker: Asker) -> Room | None:
    """Returns the room on a GPU, or None if the driver gives no figures for it."""
    if card.total is None or card.free is None:
        return None
    # Anyone can post anything, so a reservation larger than the GPU is ignored.
    here = [r for r in reservations if r.uuid == card.uuid and r.size <= card.total]
    # A process's own reservation is being replaced, or lent to the worker that it asks for.
    granted = [
        r
        for r in here
        if r.state in ("held", "chosen")
        and not (r.pid == asker.pid != r.owner or (r.pid == asker.lender and not r.owner))
    ]
    used = {p.pid: p.memory or 0 for p in card.processes if p.pid not in asker.unknown_pids}
    # The GPU's figure and the processes' are read one after the other: trust the larger.
    in_all = max(card.total - card.free, sum(p.memory or 0 for p in card.processes))
    unexplained = in_all - sum(used.values())
    if asker.ignores_workers:
        workers = {r.pid for r in granted if r.owner == asker.pid} - {asker.pid}
        granted = [r for r in granted if r.owner != asker.pid]
        used = {pid: size for pid, size in used.items() if pid not in workers}

    unused = _unused(granted, used)
    # In a container the driver cannot say which memory is whose. What has appeared since a share
    # was granted is then put down to it, so that it is not counted as both used and reserved.
    unseen = [r for r in granted if r.state == "held" and not used.get(r.pid)]
    credit = 0
    if unseen and unexplained > IDLE_OVERHEAD and not any(used.values()):
        since = unexplained - min(r.mark for r in unseen) * MIB
        credit = max(0, min(since, sum(unused[pid] for pid in {r.pid for r in unseen})))
    outside = max(0, unexplained - credit)
    waiting = [r for r in here if r.state == "waiting"]
    ahead = [r for r in waiting if asker.ticket is None or r.ticket < asker.ticket]
    taken = sum(used.values()) + sum(unused.values()) + outside + sum(r.size for r in ahead)

    holders = []
    for pid in sorted({*used, *unused}, key=lambda pid: -used.get(pid, 0) - unused[pid]):
        who, size = _who(pid, card, asker), used.get(pid, 0)
        if unused[pid]:
            in_use = f" ({format_size(size)} in use)" if size else ""
            holders.append(f"{who} has reserved {format_size(size + unused[pid])}{in_use}")
        elif size:
            holders.append(f"{who} holds {format_size(size)}")
    if outside > IDLE_OVERHEAD:
        holders.append(f"{format_size(outside)} is held by processes that are not in sight")
    for r in ahead:
        who = _who(r.pid, card, asker)
        holders.append(f"{who} is ahead in the queue for {format_size(r.size)}")
    overhead = outside + sum(size for size in used.values() if size < IDLE_OVERHEAD)
    if why_closed := _why_closed(card, granted, asker):
        return Room(0, 0, outside, (why_closed, *holders))
    return Room(card.total - taken, min(IDLE_OVERHEAD, overhead), outside, tuple(holders))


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


def _unused(granted: Sequence[Reservation], used: dict[int, int]) -> Counter[int]:
    """Returns what each pid has reserved and not yet taken. A kernel lends to its workers."""
    own, lent, unused = Counter[int](), Counter[int](), Counter[int]()
    for r in granted:
        if not r.owner:
            own[r.pid] += r.size
            continue
        lent[r.owner] += r.size
        # Until a worker exists, its reservation has the kernel's pid.
        unused[r.pid] += r.size if r.pid == r.owner else max(0, r.size - used.get(r.pid, 0))
    for pid, size in own.items():
        rest = max(0, size - used.get(pid, 0) - lent[pid])
        # A worker that has called allocate() has two reservations for the same memory.
        unused[pid] = unused[pid] + rest if lent[pid] else max(unused[pid], rest)
    return unused


def _who(pid: int, card: Card, asker: Asker) -> str:
    """Names a process for a message. Another user chooses its command, so that is made safe."""
    if pid == asker.pid:
        return f"this process (pid {pid})"
    known = {p.pid: p for p in (*card.waiting, *card.reserved, *card.processes)}
    process = known.get(pid, Process(pid, None))
    what = process.notebook or process.command or ""
    what = "".join(char if char.isprintable() else "?" for char in what[:60])
    if process.kernel == asker.pid:
        what = "a worker of this process"
    details = ", ".join(filter(None, [what, process.user]))
    return f"pid {pid}" + (f" ({details})" if details else "")
