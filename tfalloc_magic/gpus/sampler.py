"""Takes snapshots. Every function is thread-safe, and none raises for a missing driver."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import psutil

from tfalloc_magic.gpus import nvml
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.owners import Owners
from tfalloc_magic.gpus.processes import ProcessTable
from tfalloc_magic.units import MIB

# An idle GPU shows a few MiB. More than this, with no process listed, is someone's.
_IDLE = 64 * MIB

_last_table = ProcessTable()


def snapshot() -> Snapshot:
    """The GPUs, the processes on them, and the notebooks that those belong to, right now.

    Sizes are bytes. A figure that is not known is ``None``, and ``unknown`` beside it says why.
    With no driver there are no GPUs, and ``error`` says why.
    """
    return snapshot_with({})


def snapshot_with(kernels: Mapping[int, str | None]) -> Snapshot:
    """The snapshot of a server, which knows the notebook of each of its kernels' pids."""
    global _last_table
    bare = nvml.read(sensors=True)
    table = ProcessTable(_last_table)
    owners = Owners(table, kernels)
    named = tuple(owners.card(card) for card in bare.cards)
    host = owners.host(search=not named)
    _last_table = table
    return replace(bare, cards=named, host=host)


def cards() -> Snapshot:
    """Only memory and pids."""
    return nvml.read(sensors=False)


def memory_of(pids: Iterable[int]) -> int | None:
    """What these processes hold on all GPUs together; ``None`` if the driver cannot say."""
    wanted = set(pids)
    answering = [card for card in cards().cards if not card.error]
    listed = [process for card in answering for process in card.processes]
    figures = [process.memory for process in listed if process.pid in wanted]
    if figures:
        return None if None in figures else sum(filter(None, figures))
    # In a container NVML may list the host's pids, or none. Then absence proves nothing.
    blind = any(not card.processes and (card.used or 0) > _IDLE for card in answering)
    foreign = listed and not any(psutil.pid_exists(process.pid) for process in listed)
    return None if not answering or blind or foreign else 0
