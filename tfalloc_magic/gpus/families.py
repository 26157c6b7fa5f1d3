"""Groups a GPU's processes by the share that they come under, and finds those that exceed it.

A family is a kernel, worker or script that has a share, with the programs that it has started. A
worker has a share of its own, and so is not of its kernel's family.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.gpus.registry import Bound
from tfalloc_magic.system import procfs


@dataclass(frozen=True)
class Family:
    """The processes on one GPU that come under one share."""

    holder: int
    """The pid of the process that took the share, which need not be on the GPU itself."""
    share: int
    binds_all: bool
    """Whether ``cap=all`` is in force."""
    processes: tuple[Process, ...]

    @property
    def used(self) -> int:
        """The bytes that the processes hold together."""
        return sum(process.memory or 0 for process in self.processes)


def on(card: Card, bounds: Sequence[Bound]) -> list[Family]:
    """Returns the families that have a process on this GPU."""
    here = {bound.pid: bound for bound in bounds if bound.uuid in (card.uuid, Bound.ANY_GPU)}
    members: dict[int, list[Process]] = {}
    for process in card.processes if here else ():
        candidates = [*procfs.lineage(process.pid), process.kernel]
        if bound := next((here[pid] for pid in candidates if pid in here), None):
            here.setdefault(bound.holder, bound)  # The holder may have ended.
            members.setdefault(bound.holder, []).append(process)
    return [
        Family(holder, here[holder].size_on(card.total), here[holder].binds_all, tuple(processes))
        for holder, processes in members.items()
    ]


def overruns(card: Card, bounds: Sequence[Bound]) -> list[Family]:
    """Returns the families that hold more than their share of this GPU."""
    used = sum(process.memory or 0 for process in card.processes)
    if all(used <= bound.size_on(card.total) for bound in bounds):  # No search is needed.
        return []
    return [family for family in on(card, bounds) if family.used > family.share > 0]


def mark(card: Card, bounds: Sequence[Bound]) -> Card:
    """Returns the GPU with `over_share` and `family_share` set on each process of an overrun."""
    marked = {
        process.pid: replace(
            process, over_share=family.used - family.share, family_share=family.share
        )
        for family in overruns(card, bounds)
        for process in family.processes
    }
    return replace(card, processes=tuple(marked.get(p.pid, p) for p in card.processes))
