"""The agent on the compute node: starts a worker there and passes its events on."""

from __future__ import annotations

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from ...errors import TfallocError, WorkerError
from ...settings import parse
from .. import deaths
from ..attend import Audience
from ..channel import Message
from ..handle import Handle
from ..interrupts import Interrupts
from ..local import launch_here
from . import folder
from .tunnel import Tunnel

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
        tunnel.send(Message("failed", {"type": "WorkerError", "text": deaths.explain_own(error)}))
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
