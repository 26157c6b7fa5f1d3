"""How much of a GPU is neither used nor promised. Pure."""

from __future__ import annotations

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
    pid: int = 0
    ticket: int | None = None
    """Those who wait with an earlier ticket go first; ``None`` yields to all of them."""
    ignores_workers: bool = False
    """For a kernel's hold. Its workers use the share in its stead, so they are no obstacle."""
    lender: int = 0
    """For a forked process, the parent whose share it uses."""
    strangers: frozenset[int] = frozenset()
    """Pids that the driver lists but that do not exist here, as inside a container."""


@dataclass(frozen=True)
class Room:
    size: int
    crumbs: int
    outside: int
    """Bytes that belong to no process in sight, and that no reservation explains."""
    holders: tuple[str, ...]


def room_on(card: Card, reservations: Sequence[Reservation], asker: Asker) -> Room | None:
    """``None`` if the driver gives no figures for the GPU."""
    if card.total is None or card.free is None:
        return None
    here = [r for r in reservations if r.uuid == card.uuid and r.size <= card.total]
    # A process's own reservation is being replaced, or lent to the worker that it asks for.
    granted = [
        r
        for r in here
        if r.state != "waiting"
        and not (r.pid == asker.pid != r.owner or (r.pid == asker.lender and not r.owner))
    ]
    used = {p.pid: p.memory or 0 for p in card.processes if p.pid not in asker.strangers}
    # The GPU's figure and the processes' are read one after the other: trust the larger.
    in_all = max(card.total - card.free, sum(p.memory or 0 for p in card.processes))
    unexplained = in_all - sum(used.values())
    if asker.ignores_workers:
        workers = {r.pid for r in granted if r.owner == asker.pid} - {asker.pid}
        granted = [r for r in granted if r.owner != asker.pid]
        used = {pid: size for pid, size in used.items() if pid not in workers}

    unused = _unused(granted, used)
    # In a container the driver cannot say which memory is whose. What has appeared since a share
    # was granted is then put down to it, so that it is not counted as both used and promised.
    unseen = [r for r in granted if r.state == "held" and not used.get(r.pid)]
    credit = 0
    if unseen and unexplained > IDLE_OVERHEAD and not any(used.values()):
        since = unexplained - min(r.mark for r in unseen) * MIB
        credit = max(0, min(since, sum(unused[pid] for pid in {r.pid for r in unseen})))
    outside = max(0, unexplained - credit)
    ahead = [
        r
        for r in here
        if r.state == "waiting" and (asker.ticket is None or r.ticket < asker.ticket)
    ]
    taken = sum(used.values()) + sum(unused.values()) + outside + sum(r.size for r in ahead)

    known = {p.pid: p for p in (*card.waiting, *card.reserved, *card.processes)}
    holders = []
    for pid in sorted({*used, *unused}, key=lambda pid: -used.get(pid, 0) - unused[pid]):
        who, size = _who(known.get(pid, Process(pid, None)), asker), used.get(pid, 0)
        if unused[pid]:
            in_use = f" ({format_size(size)} in use)" if size else ""
            holders.append(f"{who} has reserved {format_size(size + unused[pid])}{in_use}")
        elif size:
            holders.append(f"{who} holds {format_size(size)}")
    if outside > IDLE_OVERHEAD:
        holders.append(f"{format_size(outside)} is held by processes that are not in sight")
    for r in ahead:
        who = _who(known.get(r.pid, Process(r.pid, None)), asker)
        holders.append(f"{who} is ahead in the queue for {format_size(r.size)}")
    crumbs = outside + sum(size for size in used.values() if size < IDLE_OVERHEAD)
    return Room(card.total - taken, min(IDLE_OVERHEAD, crumbs), outside, tuple(holders))


def _unused(granted: Sequence[Reservation], used: dict[int, int]) -> Counter[int]:
    """What each pid was promised and has not taken yet."""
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


def _who(process: Process, asker: Asker) -> str:
    if process.pid == asker.pid:
        return f"this process (pid {process.pid})"
    what = process.notebook or process.command or ""
    what = "".join(char if char.isprintable() else "?" for char in what[:60])
    if process.kernel == asker.pid:
        what = "a worker of this process"
    details = ", ".join(filter(None, [what, process.user]))
    return f"pid {process.pid}" + (f" ({details})" if details else "")
