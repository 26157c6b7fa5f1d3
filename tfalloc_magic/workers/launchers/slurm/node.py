"""The agent on the compute node: starts a worker there and passes its events on."""

from __future__ import annotations

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from tfalloc_magic.errors import TfallocError, WorkerError
from tfalloc_magic.settings import parse
from tfalloc_magic.workers import exit_reasons
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.local import launch_here
from tfalloc_magic.workers.launchers.slurm import folder
from tfalloc_magic.workers.launchers.slurm.tunnel import Tunnel
from tfalloc_magic.workers.request import Audience

_MEMORY_PERIOD = 0.5


class _Forward(Audience):
    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel

    def waiting(self, what: str) -> None:
        self._tunnel.send(Message("waiting", {"what": what}))

    def hear(self, event: Message, handle: Handle) -> None:
        self._tunnel.send(event)


def main(options: dict[str, Any]) -> NoReturn:
    files, host = Path(options["folder"]), os.environ.get("SLURMD_NODENAME", os.uname().nodename)
    tunnel = Tunnel(0, 1, files)
    tunnel.send(Message("node", {"host": host, "job": os.environ.get("SLURM_JOB_ID", "")}))
    try:
        if not os.access(files, os.W_OK):
            raise WorkerError(
                f"The node {host} cannot see {files}, where large values travel. "
                f"Set {folder.VARIABLE} to a folder that it shares with the kernel's machine."
            )
        settings, audience = parse(options["settings"]), _Forward(tunnel)
        handle = launch_here(settings, audience, Interrupts(), options["front"], spare=False)
        try:
            ready = {"pid": handle.pid, "python": handle.python, "plan": handle.plan.to_json()}
            tunnel.send(Message("ready", ready))
            _pass_on(handle, tunnel)
        finally:
            handle.close()
    except TfallocError as error:
        tunnel.send(Message("failed", {"type": type(error).__name__, "text": str(error)}))
    except OSError as error:
        tunnel.send(
            Message("failed", {"type": "WorkerError", "text": exit_reasons.explain_own(error)})
        )
    os._exit(0)


def _pass_on(handle: Handle, tunnel: Tunnel) -> None:
    next_sample = 0.0
    while not tunnel.ended:
        event = handle.next_event(_MEMORY_PERIOD, wake=tunnel.read_fd)
        if time.monotonic() > next_sample or (event and event.kind == "finished"):
            next_sample = time.monotonic() + _MEMORY_PERIOD
            tunnel.send(Message("memory", asdict(handle.memory())))
        if event:
            tunnel.send(event)
            if event.kind == "exit":
                return
        tunnel.pull()
        while message := tunnel.take():
            if message.kind == "signal":
                handle.signal(message.data["number"])
            else:
                handle.post(message)
