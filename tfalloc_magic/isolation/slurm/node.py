"""Runs on the compute node: starts a worker there, and passes messages both ways."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tfalloc_magic.errors import TfallocError, WorkerError
from tfalloc_magic.gpus import registry
from tfalloc_magic.isolation.slurm.tunnel import VARIABLE, Tunnel
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.handle import Handle, Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.local import launch_here
from tfalloc_magic.settings import GpuChoice, Settings, parse
from tfalloc_magic.shares.machine import read_machine
from tfalloc_magic.shares.planner import candidates
from tfalloc_magic.system.frontend import Frontend

_MEMORY_PERIOD = 0.5


class _Forwarder(Listener):
    """Passes on what happens while the worker starts."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel

    def on_wait(self, what: str) -> None:
        self._tunnel.send(protocol.Waiting(what))

    def on_event(self, event: protocol.Message, handle: Handle) -> None:
        self._tunnel.send(event)


def main(folder: str, settings: str, frontend: Frontend, gpus_to_pick: int) -> NoReturn:
    """Serves one worker over stdin and stdout. Large values go through the shared `folder`."""
    host = os.environ.get("SLURMD_NODENAME", os.uname().nodename)
    tunnel = Tunnel(0, 1, Path(folder))
    tunnel.send(protocol.NodeAssigned(host, os.environ.get("SLURM_JOB_ID", "")))
    try:
        if not os.access(folder, os.W_OK):
            raise WorkerError(
                f"The node {host} cannot see {folder}, through which large values are transferred. "
                f"Set {VARIABLE} to a folder that it shares with the kernel's machine."
            )
        with exit_reasons.explaining_os_errors(), ExitStack() as stack:
            wanted = parse(settings)
            if gpus_to_pick:
                wanted = stack.enter_context(emptiest_gpus(wanted, gpus_to_pick))
            handle = launch_here(wanted, _Forwarder(tunnel), Interrupts(), frontend)
            try:
                tunnel.send(protocol.Hello(handle.pid))
                tunnel.send(protocol.Ready(handle.plan))
                _pass_on(handle, tunnel)
            finally:
                handle.close()
    except TfallocError as error:
        tunnel.send(protocol.Failed(error))
    os._exit(0)


def _pass_on(handle: Handle, tunnel: Tunnel) -> None:
    """Relays until either side ends. It also reports the memory, which the kernel cannot see."""
    next_sample = 0.0
    while not tunnel.ended:
        event = handle.next_event(_MEMORY_PERIOD, wake=tunnel.read_fd)
        if time.monotonic() > next_sample or isinstance(event, protocol.Finished):
            next_sample = time.monotonic() + _MEMORY_PERIOD
            tunnel.send(handle.memory())
        if event:
            tunnel.send(event)
        if isinstance(event, protocol.Exited):
            return
        tunnel.pull()
        while message := tunnel.take():
            if isinstance(message, protocol.Signal):
                handle.signal(message.number)
            else:
                handle.post(message)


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
