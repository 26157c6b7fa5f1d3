"""Reads what the planner needs to know: the GPUs, and the reservations of all users."""

import os
import time
from dataclasses import replace

from tfalloc_magic.gpus import cuda, registry
from tfalloc_magic.shares.environment import MASK, given_mask
from tfalloc_magic.shares.gpu_choice import given_cards
from tfalloc_magic.shares.planner import Machine
from tfalloc_magic.shares.room import Asker

_SILENCE = 10
"""A waiter that gives no sign of life for this many seconds, such as a stopped job, is passed."""


def live_reservations() -> list[registry.Reservation]:
    """Returns the reservations of all users, less those of waiters that have gone silent."""
    # Linux lists sockets in pieces, so one reading can miss an entry that is being reposted.
    readings = registry.read()[1] + registry.read()[1]
    latest = {(r.ticket, r.uuid): r for r in readings}.values()
    now = time.monotonic()
    return [r for r in latest if r.state != "waiting" or abs(now - r.mark) < _SILENCE]


def read_machine(*, owners: bool = False) -> Machine:
    """Returns the machine as this process finds it. `owners` names the processes, at a cost."""
    from tfalloc_magic.gpus import sampler  # Late, since gpu=none needs neither NVML nor psutil.

    reservations = live_reservations()
    snapshot = sampler.snapshot() if owners else sampler.cards()
    pids = {process.pid for card in snapshot.cards for process in card.processes}
    ours = {os.getpid(), *(r.pid for r in reservations)}
    # Some sandboxes list every process as pid 1.
    unknown = frozenset(p for p in pids - ours if p == 1 or not _exists(p))
    return Machine(snapshot, given_mask(), reservations, Asker(os.getpid(), unknown_pids=unknown))


def read_empty_machine() -> Machine:
    """Returns the machine as it would be with idle GPUs. What that refuses can never work."""
    machine = read_machine()
    cards = tuple(replace(c, free=c.total, used=0, processes=()) for c in machine.snapshot.cards)
    return Machine(replace(machine.snapshot, cards=cards), machine.mask)


def listed_uuids() -> list[str]:
    """Returns the GPUs that CUDA has listed in this process, in its order."""
    snapshot = read_machine().snapshot
    if (exact := cuda.device_uuids()) is not None:
        known = {card.uuid[4:]: card.uuid for card in snapshot.cards}  # CUDA omits GPU- and MIG-.
        return [known.get(uuid, uuid) for uuid in exact]
    # The driver cannot say, so go by the mask that it read.
    given = given_cards(snapshot, os.environ.get(MASK))
    return [cards[0].uuid for cards in given.values()][: cuda.device_count()]


def _exists(pid: int) -> bool:
    """Returns whether a process with this pid exists in our pid namespace."""
    try:
        os.getpriority(os.PRIO_PROCESS, pid)  # Unlike /proc, it answers for other users' too.
    except (ProcessLookupError, OverflowError):
        return False
    except (OSError, AttributeError):  # Windows has no such call, and no containers to tell apart.
        pass
    return pid > 0
