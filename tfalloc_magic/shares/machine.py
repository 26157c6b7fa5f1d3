"""Reads what the planner needs to know: the GPUs, and the reservations of all users."""

import os
from dataclasses import replace

from tfalloc_magic.gpus import cuda, reservations, turns
from tfalloc_magic.gpus.room import Asker
from tfalloc_magic.shares.environment import MASK, given_mask
from tfalloc_magic.shares.planner import Machine, given_cards


def read_machine(*, owners: bool = False, twice: bool = False) -> Machine:
    """Returns the machine as this process finds it. `owners` names the processes, at a cost.

    For `twice`, see `reservations.survey`.
    """
    snapshot, entries = reservations.survey(twice=twice)
    if owners:
        # Late, since gpu=none needs neither NVML nor psutil.
        from tfalloc_magic.gpus import sampler

        snapshot = sampler.snapshot()
    return Machine(snapshot, given_mask(), entries, Asker(os.getpid()))


def should_give_way(pid: int) -> bool:
    """Returns whether an idle process that has posted ``yielding`` should suspend now.

    It should for a process that is ``wanting`` one of its GPUs, and for a request that can be
    served once it has. Its offer must stay up until its memory is free, or another is asked too.
    """
    snapshot, entries = reservations.survey()
    return turns.should_give_way(pid, snapshot.cards, entries)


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
