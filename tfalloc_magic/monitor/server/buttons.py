"""Chooses the sidebar's buttons. Each is offered only where it can work, and says what it frees."""

from typing import Any

from tfalloc_magic.gpus.model import Process
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.server.kernels import Kernel
from tfalloc_magic.monitor.view_model import NOTEWORTHY, Holding, View
from tfalloc_magic.monitor.wording import size
from tfalloc_magic.system.platforms import IS_LINUX

Button = dict[str, Any]

_WORDS = {
    "trim": ("Trim", "Trimming…"),
    "suspend": ("Suspend", "Suspending…"),
    "resume": ("Resume", "Resuming…"),
    "interrupt": ("Interrupt", "Interrupting…"),
    "give-up": ("Give up", "Giving up the reservation…"),
    "release": ("Release", "Releasing…"),
    "stop": ("Stop", "Stopping…"),
    "shutdown": ("Shut Down", "Shutting down…"),
}
"""Each action's name, and what the sidebar says while it is under way."""


def identity(process: Process) -> dict[str, Any]:
    """Returns what names a process in a request to act on it."""
    return {"pid": process.pid, "started": process.started}


def button(action: str, process: Process, tooltip: str = "", effect: str = "") -> Button:
    """Returns a button, for the sidebar or for a dialog."""
    text, progress = _WORDS[action]
    words = {"text": text, "tooltip": tooltip, "effect": effect, "progress": progress}
    return {"action": action, "process": identity(process), **words}


def of_kernel(holdings: list[Holding], kernel: Kernel, view: View) -> list[Button]:
    """Returns the buttons of a notebook that has these holdings, the gentlest first."""
    offers = (
        _trim(_at_rest(holdings, kernel)),
        suspend(holdings, kernel, view),
        _resume(_at_rest(holdings, kernel), view),
        _give_up(holdings),
        _interrupt(holdings, kernel),
        button("shutdown", holdings[0].process, "Shut down its kernel. You are asked first"),
    )
    return [offer for offer in offers if offer]


def of_process(holding: Holding) -> list[Button]:
    """Returns the buttons of a worker, or of a program that a cell has started."""
    process, offered = holding.process, []
    if is_releasable(holding):
        tooltip = "Bring its values back and end it. You are asked first if anything would be lost"
        offered.append(button("release", process, tooltip))
    if process.role in (*wording.WORKERS, "child"):
        offered.append(button("stop", process, "End this process. You are asked first"))
    return offered


def is_releasable(holding: Holding) -> bool:
    """Returns whether the process is a resting kept worker that a local signal can reach."""
    return wording.is_resting(holding.process) and not holding.job


def _at_rest(holdings: list[Holding], kernel: Kernel) -> list[Holding]:
    """Returns the holdings of the kernel and its kept worker, unless a cell is running."""
    own = [h for h in holdings if h.process.role in ("kernel", "kept") and h.place != "Host"]
    return own if kernel.state != "busy" and IS_LINUX else []


def _trim(own: list[Holding]) -> Button | None:
    if (cached := sum(holding.cached for holding in own)) < NOTEWORTHY:
        return None
    return button("trim", own[0].process, "Give the cache back", f"frees up to {size(cached)}")


def suspend(holdings: list[Holding], kernel: Kernel, view: View) -> Button | None:
    """Returns the button to suspend, unless that would free nothing."""
    own = [holding for holding in _at_rest(holdings, kernel) if not holding.process.trimmed]
    if not (holders := [holding for holding in own if holding.kind == "held"]):
        return None
    from tfalloc_magic.suspension.support import why_not_on  # Late: it needs Linux.

    pids = {holding.process.pid for holding in holders}
    gpus = [c.uuid for c in view.snapshot.cards if any(p.pid in pids for p in c.processes)]
    is_ruled_out = bool(why_not_on(view.snapshot, gpus))
    freed = sum(holding.freed(is_ruled_out or holding.process.only_trims) for holding in own)
    stays = sum(holding.taken for holding in holdings) - freed
    if any(holding.memory is None for holding in holders) and not is_ruled_out:
        effect = "frees its own GPU memory"
    elif freed:
        # Named apart, since the row's own figure is only what is held.
        reserved = sum(holding.reserved for holding in own)
        held = freed - reserved
        parts = [size(held)] if held else []
        if reserved:
            parts.append(f"the {size(reserved)} reserved")
        effect = "frees " + " and ".join(parts)
        effect += f", while {size(stays)} stays on the GPU" * bool(stays)
    else:
        return None
    return button("suspend", holders[0].process, f"Suspend {effect}. It loses nothing.", effect)


def _resume(own: list[Holding], view: View) -> Button | None:
    """Returns the button to resume, unless that would have to queue."""
    away = [h for h in own if h.kind == "suspended" or h.process.trimmed]
    reach = {place.label: (place.room or 0) + place.on_demand for place in view.places}
    parts = [part for holding in away for part in holding.parts or (holding,)]
    if not away or any(p.process.lost or (p.process.share or 0) > reach[p.place] for p in parts):
        return None
    need = sum(holding.process.share or 0 for holding in away)
    effect = f"takes {size(need)} on {away[0].place}" * bool(need)
    return button("resume", away[0].process, "The next use of the GPU would resume it too", effect)


def _give_up(holdings: list[Holding]) -> Button | None:
    """Returns the button for a kernel that has reserved a share, and is on no GPU."""
    own = [holding for holding in holdings if holding.process.role == "kernel"]
    if [h.kind for h in own] != ["reserved"] or own[0].process.suspended:
        return None
    tooltip = "Let others have this memory. The share is reserved again once it is needed"
    return button("give-up", own[0].process, tooltip, f"frees the {size(own[0].reserved)} reserved")


def _interrupt(holdings: list[Holding], kernel: Kernel) -> Button | None:
    """Until its worker has started, a worker's place in the queue is the kernel's too."""
    queued = (h.process for h in holdings if h.kind in ("reserved", "waiting"))
    process = next((p for p in queued if p.role == "kernel" and not p.stuck), None)
    if not (process and kernel.state == "busy" and kernel.takes_sigint):
        return None
    return button("interrupt", process, "Interrupt the running cell")
