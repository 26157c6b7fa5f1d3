"""Decides which actions the sidebar offers for a notebook and for each of its processes."""

from typing import Any

from tfalloc_magic.gpus.model import Process
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.server.kernels import Kernel
from tfalloc_magic.monitor.view_model import Holding
from tfalloc_magic.platforms import IS_LINUX

Button = dict[str, Any]

_WORDS = {
    "interrupt": ("Interrupt", "Interrupting…"),
    "give-up": ("Give up", "Giving up the reservation…"),
    "suspend": ("Suspend", "Suspending…"),
    "release": ("Release", "Releasing…"),
    "stop": ("Stop", "Stopping…"),
    "shutdown": ("Shut Down", "Shutting down…"),
}
"""Each action's name, and what the sidebar says while it is under way."""
_STOPPABLE_ROLES = ("worker", "kept", "task", "child")


def identity(process: Process) -> dict[str, Any]:
    """Returns what names a process in a request to act on it."""
    return {"pid": process.pid, "started": process.started}


def button(action: str, process: Process, tooltip: str = "", text: str = "") -> Button:
    """Returns a button, for the sidebar or for a dialog."""
    name, progress = _WORDS[action]
    return {
        "action": action,
        "process": identity(process),
        "text": text or name,
        "tooltip": tooltip,
        "progress": progress,
    }


def suspendable(holdings: list[Holding], kernel: Kernel) -> Process | None:
    """Returns a process for a request to suspend to name, if that would free any GPU memory."""
    holders = (h.process for h in holdings if h.state == "held" and h.place != "Host")
    process = next((each for each in holders if each.role in ("kernel", "kept")), None)
    return process if kernel.state != "busy" and IS_LINUX else None


def is_releasable(holding: Holding) -> bool:
    """Returns whether it is a resting kept worker that a signal from here can reach."""
    return wording.is_resting(holding.process) and not holding.job


def of_kernel(holdings: list[Holding], name: str, kernel: Kernel) -> list[Button]:
    """Returns the buttons beside the name of a notebook that has these holdings."""
    offered = [button("shutdown", holdings[0].process, f"Shut down the kernel of {name}")]
    if process := suspendable(holdings, kernel):
        tooltip = f"Suspend {name}: free its GPU memory, and keep its variables"
        offered.insert(0, button("suspend", process, tooltip))
    return offered


def of_holding(
    holding: Holding, siblings: list[Holding], name: str, kernel: Kernel | None
) -> list[Button]:
    """Returns the buttons of one of the `siblings`, which are all that its notebook has."""
    process, offered = holding.process, []
    if is_releasable(holding):
        tooltip = "Bring its values back and end it. You are asked first if anything would be lost"
        offered.append(button("release", process, tooltip, "Release now"))
    if process.role in _STOPPABLE_ROLES:
        is_program = process.role == "child"
        what = (
            wording.shorten(wording.command(process), 60) if is_program else wording.role(process)
        )
        offered.append(button("stop", process, f"Stop {what}" + f" of {name}" * bool(kernel)))
    elif kernel and holding.state in ("reserved", "waiting"):
        # Until its worker has started, a worker's place in the queue is the kernel's too.
        if kernel.state == "busy" and kernel.takes_sigint:
            offered.append(button("interrupt", process, f"Interrupt the running cell of {name}"))
        on_gpu = any(h.state == "held" and h.process.pid == process.pid for h in siblings)
        if holding.state == "reserved" and not (on_gpu or process.suspended):
            tooltip = "Let others have this memory. The share is reserved again once it is needed"
            offered.append(button("give-up", process, tooltip))
    return offered
