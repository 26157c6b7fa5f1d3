"""Spreads the workers that share an allocation over its nodes and its GPUs."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tfalloc_magic.gpus import registry
from tfalloc_magic.settings import GpuChoice, Settings
from tfalloc_magic.shares.gpu_choice import candidates
from tfalloc_magic.shares.machine import read_machine

_workers_by_node: Counter[int] = Counter()
_lock = threading.Lock()


@contextmanager
def emptiest_node(nodes: int) -> Iterator[int]:
    """Yields the number of the node that has the fewest of this process's workers."""
    with _lock:
        node = min(range(nodes), key=_workers_by_node.__getitem__)
        _workers_by_node[node] += 1
    try:
        yield node
    finally:
        with _lock:
            _workers_by_node[node] -= 1


@contextmanager
def emptiest_gpus(settings: Settings, count: int) -> Iterator[Settings]:
    """Yields the settings with the GPUs of this node that the fewest other agents have picked.

    `gpu=auto` goes by memory alone, and would put two workers on the larger of two GPUs.
    """
    with ExitStack() as picks:
        with registry.turn(patience=30):  # The first look at a GPU can take seconds.
            machine = read_machine()
            # An agent's pick is a reservation of no bytes.
            taken = Counter(
                r.uuid for r in machine.reservations if r.state == "chosen" and not r.size
            )
            room = {uuid: room.size for uuid, room in machine.rooms().items()}
            offered = candidates(GpuChoice("auto", count=count), machine.snapshot, machine.mask)
            large = [card for card in offered if (card.total or math.inf) >= (settings.mem or 0)]
            offered = large if len(large) >= count else offered  # The planner then says why not.
            ranked = sorted(offered, key=lambda card: (taken[card.uuid], -room.get(card.uuid, 0)))
            uuids = tuple(card.uuid for card in ranked[:count])
            for uuid in uuids:
                posting = registry.Posting(registry.Reservation(os.getpid(), uuid, 0, "chosen"))
                picks.callback(posting.withdraw)
        yield replace(settings, gpu=GpuChoice("named", uuids, count)) if uuids else settings
