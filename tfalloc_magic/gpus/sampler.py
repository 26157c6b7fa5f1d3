"""Takes snapshots. Every function is thread-safe, and none raises for a missing driver."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tfalloc_magic.gpus import families, hardware, reservations
from tfalloc_magic.gpus.idleness import MIN_SPAN, Idleness
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.owners import Owners
from tfalloc_magic.gpus.processes import ProcessTable
from tfalloc_magic.system.units import MIB

# An idle GPU shows a few MiB. More than this, with no process listed, is someone's.
_IDLE_GPU_USE = 64 * MIB

# Each snapshot reuses what the one before it learned about processes.
_last_table = ProcessTable()
_last_idleness = Idleness()


def snapshot() -> Snapshot:
    """Returns the GPUs, the processes on them, and the notebooks that those belong to.

    Sizes are bytes. A figure that is not known is ``None``, and ``unknown`` beside it says why.
    With no driver there are no GPUs, and ``error`` says why.
    """
    return snapshot_with({})


def snapshot_with(kernels: Mapping[int, str | None]) -> Snapshot:
    """Returns a snapshot for a server, whose `kernels` gives each kernel's notebook by its pid."""
    global _last_table, _last_idleness
    unnamed, reserved = reservations.survey(sensors=True)
    table = ProcessTable(_last_table)
    owners = Owners(table, kernels, unnamed.cards, reserved)
    idleness = Idleness(_last_idleness)
    named = idleness.mark([owners.name_card(card) for card in unnamed.cards], owners.notes)
    named = tuple(families.mark(card, owners.bounds) for card in named)
    # Only with no GPU do the views list the host's kernels, which makes the search worth its cost.
    host = owners.host([] if named else table.find_kernels())
    on_slurm = owners.slurm_workers()
    _last_table, _last_idleness = table, idleness
    return replace(unnamed, cards=named, host=host, slurm_workers=on_slurm)


def settled_snapshot() -> Snapshot:
    """Returns a snapshot that says who is idle. It waits a moment if that takes a second look."""
    first = snapshot()
    if _last_idleness.is_settled:
        return first
    time.sleep(MIN_SPAN)
    return snapshot()


@contextmanager
def remembering(file: Path) -> Iterator[None]:
    """Carries what the block's snapshots learn about idleness from one process to the next."""
    global _last_idleness
    with suppress(OSError, ValueError, TypeError):
        _last_idleness = Idleness.from_json(file.read_text("ascii"))
    try:
        yield
    finally:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(_last_idleness.as_json(), "ascii")


def cards() -> Snapshot:
    """Returns a cheaper snapshot, with only the GPUs' memory and pids."""
    return hardware.read()


def memory_of(pids: Iterable[int]) -> int | None:
    """Returns what these processes hold on all GPUs together; `None` if the driver cannot say."""
    wanted = set(pids)
    answering = [card for card in cards().cards if not card.error]
    listed = [process for card in answering for process in card.processes]
    figures = [process.memory for process in listed if process.pid in wanted]
    if figures:
        return None if None in figures else sum(filter(None, figures))
    # In a container NVML may list the host's pids, or none. Then absence proves nothing.
    no_pids = any(
        "processes" in card.unknown or (not card.processes and (card.used or 0) > _IDLE_GPU_USE)
        for card in answering
    )
    host_pids = listed and not any(psutil.pid_exists(process.pid) for process in listed)
    return None if not answering or no_pids or host_pids else 0
