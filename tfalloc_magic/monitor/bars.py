"""Divides each GPU, or the host's memory, among its holders."""

from __future__ import annotations

from dataclasses import dataclass

from tfalloc_magic.gpus.model import Card, Host, Process, Snapshot
from tfalloc_magic.monitor import wording

# The sidebar has the same colours, and hands them out in the same way.
PALETTE = ("#2f80ed", "#f2994a", "#1fa97a", "#9b6be0", "#e5608f", "#22b3cf", "#e3b51e", "#b5835a")
GREY = "#8a929e"


@dataclass(frozen=True)
class Segment:
    size: int
    process: Process | None = None
    """``None`` for memory that is no listed process's."""
    promised: bool = False
    """The part of a share that is not in use yet."""


@dataclass(frozen=True)
class Bar:
    label: str
    name: str
    used: int | None
    total: int | None
    segments: tuple[Segment, ...]
    sensors: str = ""
    load: int | None = None
    error: str | None = None


def bars(snapshot: Snapshot) -> list[Bar]:
    if snapshot.cards or not snapshot.host:
        return [_card_bar(card) for card in snapshot.cards]
    return [_host_bar(snapshot.host)]


def _card_bar(card: Card) -> Bar:
    segments = [Segment(p.memory or 0, p) for p in card.processes]
    segments.append(Segment(card.unattributed or 0))
    room = card.free or 0
    for process in (*card.processes, *card.reserved):
        unused = min(room, max(0, (process.share or 0) - (process.memory or 0)))
        segments.append(Segment(unused, process, promised=True))
        room -= unused
    return Bar(
        wording.card_label(card),
        wording.printable(card.name),
        card.used,
        card.total,
        tuple(segment for segment in segments if segment.size),
        sensors="" if card.error else wording.sensors(card),
        load=card.utilization,
        error=card.error,
    )


def _host_bar(host: Host) -> Bar:
    segments = [Segment(p.host_memory or 0, p) for p in host.processes]
    segments.append(Segment(max(0, host.used - sum(segment.size for segment in segments))))
    return Bar("Host", wording.printable(host.name), host.used, host.total, tuple(segments))


class Colours:
    """A colour for each notebook. It follows from the kernel's pid, so it rarely changes."""

    def __init__(self, snapshot: Snapshot) -> None:
        kernels = {row.process.kernel for row in wording.rows(snapshot) if row.process}
        self._slots: dict[int | None, int] = {}
        taken: set[int] = set()
        for kernel in sorted(filter(None, kernels)):
            tries = [(kernel + step) % len(PALETTE) for step in range(len(PALETTE))]
            self._slots[kernel] = next((slot for slot in tries if slot not in taken), tries[0])
            taken.add(self._slots[kernel])

    def of(self, process: Process | None) -> str:
        slot = self._slots.get(process.kernel) if process else None
        return GREY if slot is None else PALETTE[slot]
