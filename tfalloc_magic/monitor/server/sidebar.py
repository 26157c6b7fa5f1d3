"""Renders a view as the JSON that the sidebar and the status bar draw.

labextension/src/view.ts declares the same fields, and says what each one is. Times are counted from
the snapshot's own, because the browser's clock may differ from the server's.
"""

import os
from typing import Any

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.server.kernels import Kernel
from tfalloc_magic.monitor.view_model import NOTEWORTHY, Holding, Place, Segment, View
from tfalloc_magic.monitor.wording import NOT_AVAILABLE, size
from tfalloc_magic.units import format_duration

_Json = dict[str, Any]

_STOPPABLE_ROLES = ("worker", "kept", "task", "child")
_SUSPENDABLE_ROLES = ("kernel", "kept")


def render(view: View, kernels: list[Kernel]) -> _Json:
    """Returns the view for a server with these kernels. Only their processes get buttons."""
    kernel_by_pid: dict[int | None, Kernel] = {kernel.pid: kernel for kernel in kernels}
    owners = view.by_owner()
    return {
        "places": [_place(place) for place in view.places],
        "owners": [
            _owner(key, holdings, kernel_by_pid.get(holdings[0].process.kernel), view)
            for key, holdings in owners.items()
        ],
        "statuses": {k.id: _status(owners.get(str(k.pid), []), view) for k in kernels},
    }


def _text(text: str, tooltip: str | None) -> _Json:
    return {"text": text, "tooltip": tooltip}


def _name(process: Process) -> str:
    """Returns the owner's name. Only a description gets a capital: a real name keeps its case."""
    return (wording.nameless_owner(process) or "").capitalize() or wording.owner(process)


def _role(process: Process) -> str:
    return wording.role(process).capitalize() or "Process"


def _total(holdings: list[Holding]) -> str:
    """Returns what the holdings hold together, which is unknown if any one's figure is."""
    figures = [holding.memory for holding in holdings]
    return size(None if None in figures else sum(filter(None, figures)))


def _place(place: Place) -> _Json:
    card = place.card
    return {
        "label": place.label,
        "name": _text(place.name, f"{place.name}\n{card.uuid if card else ''}".strip()),
        "error": place.error and f"{NOT_AVAILABLE}: {place.error}",
        "used": _text(size(place.used), card.unknown.get("used") if card else None),
        "total": None if place.total is None else size(place.total),
        "free": None if place.free is None else size(place.free),
        "unattributed": size(place.unattributed) if place.lists_unattributed else None,
        "segments": [_segment(segment, place) for segment in place.segments()],
        "sensors": _sensors(card) if card else None,
        "sample": {"memory": place.percent_used, "load": place.load},
    }


def _segment(segment: Segment, place: Place) -> _Json:
    if segment.process:
        name = "Reserved for " * (segment.kind == "reserved") + _name(segment.process)
    else:
        name = "Unattributed" if place.card else "Other programs"
    return {
        "kind": segment.kind,
        "percent": place.percent(segment.size),
        "colour": segment.colour,
        "tooltip": f"{name}: {size(segment.size)}",
    }


def _sensors(card: Card) -> _Json:
    heat = NOT_AVAILABLE if card.temperature is None else card.temperature
    power = NOT_AVAILABLE if card.power is None else round(card.power)
    limit = f"Limit: {card.power_limit:.0f} W" if card.power_limit else "Power"
    return {
        "load": _text(wording.load(card), card.unknown.get("utilization")),
        "temperature": _text(f"{heat} °C", card.unknown.get("temperature", "Temperature")),
        "power": _text(f"{power} W", card.unknown.get("power", limit)),
    }


def _owner(key: str, holdings: list[Holding], kernel: Kernel | None, view: View) -> _Json:
    """Returns a notebook or another program. `kernel` is set if this server runs it."""
    first = holdings[0].process
    name = _name(first)
    holds = any(holding.state == "held" for holding in holdings)
    return {
        "key": key,
        "name": _text(name, first.notebook or first.command or first.unknown.get("user")),
        "aside": os.path.dirname(kernel.path or "") if kernel else first.user,
        "colour": holdings[0].colour,
        "total": _text(_total(holdings), first.unknown.get("memory")) if holds else None,
        "kernel": kernel and kernel.as_json(),
        "suspend": _suspend(holdings, kernel) if kernel and view.snapshot.cards else None,
        "lone": len(holdings) == 1 and first.share is None and first.role in (None, "kernel"),
        "holdings": [_holding(holding, name, kernel, view) for holding in holdings],
    }


def _identity(process: Process) -> _Json:
    """Returns what names a process in a request to act on it."""
    return {"pid": process.pid, "started": process.started}


def _suspend(holdings: list[Holding], kernel: Kernel) -> _Json | None:
    """Returns the process for a Suspend button to name, if the kernel is to have one."""
    holders = (h.process for h in holdings if h.state == "held")
    process = next((each for each in holders if each.role in _SUSPENDABLE_ROLES), None)
    return _identity(process) if process and kernel.state != "busy" else None


def _holding(holding: Holding, owner: str, kernel: Kernel | None, view: View) -> _Json:
    process, now = holding.process, view.snapshot.time
    label = wording.command(process) if process.role == "child" else _role(process)
    age = "" if process.started is None else f" · {wording.rough_duration(now - process.started)}"
    held = holding.state == "held"
    # Any other reservation or place in the queue may be for a worker that does not exist yet.
    ours = kernel is not None and (held or process.suspended)
    return {
        "process": _identity(process),
        "place": holding.place,
        "state": holding.state,
        "label": _text(label, process.command or process.unknown.get("command")),
        "figure": _text(_figure(holding), process.unknown.get("memory")),
        "details": f"{holding.place} · pid {process.pid}{age}",
        "idle": _idle(process, kernel, now) if kernel and held and view.snapshot.cards else None,
        "note": (note := holding.note) and note[0].upper() + note[1:],
        "countdown": _countdown(process, now),
        "releasable": ours and wording.is_resting(process),
        "releaseWarning": _release_warning(process, owner),
        "stop": _stop(process, owner) if ours and process.role in _STOPPABLE_ROLES else None,
    }


def _figure(holding: Holding) -> str:
    """Returns ``1.5 GiB``, ``1.5 / 4 GiB``, ``4 GiB reserved``, ``waiting for 4 GiB`` or so."""
    held, share = size(holding.memory), size(holding.process.share)
    if holding.state == "suspended":
        return "suspended"
    if holding.state != "held":
        return f"{share} reserved" if holding.state == "reserved" else f"waiting for {share}"
    if holding.process.share is None:
        return held
    # The sidebar is narrow, so a unit that both figures have is written once.
    return f"{held.removesuffix(share[share.index(' ') :])} / {share}"


def _idle(process: Process, kernel: Kernel, now: float) -> str | None:
    """Returns the mark for a process that holds GPU memory while its kernel runs nothing."""
    # A worker or a task is at work by definition, even while its kernel is not.
    if kernel.state != "idle" or process.role in ("worker", "task") or process.waiting_for:
        return None
    seconds = now - (kernel.last_activity or now)
    return f"idle {wording.rough_duration(seconds)}" if seconds >= 60 else "idle"


def _countdown(process: Process, now: float) -> str | None:
    """Returns the time until a kept worker's release, unless no timer runs for it."""
    if process.role != "kept" or (seconds := wording.seconds_to_release(process, now)) is None:
        return None
    whole = int(seconds)
    if whole < 1:
        return "Releasing…"
    clock = f"{whole // 60}:{whole % 60:02}"
    return f"Release in {clock if whole < 3600 else format_duration(whole)}"


def _release_warning(process: Process, owner: str) -> str | None:
    """Returns what to confirm before a release, if that would end work."""
    if not process.waiting_for:
        return None
    return (
        f"The kept worker of {owner} is waiting for {wording.printable(process.waiting_for)}. "
        "A release ends that work, and brings the values back as they are now."
    )


def _stop(process: Process, owner: str) -> _Json:
    """Returns the words of a Stop button, and of the dialog that asks for confirmation."""
    kept = process.role == "kept"
    loss = "Values that it has not handed back are" if kept else "Its unfinished work is"
    return {
        "label": f"Stop {_role(process).lower()} of {owner}",
        "question": f"Stop this {'process' if process.role == 'child' else 'worker'}?",
        "warning": f"{_role(process)} (pid {process.pid}) of {owner} will end. {loss} lost. "
        "The kernel keeps running.",
    }


def _status(holdings: list[Holding], view: View) -> _Json:
    """Returns the status bar's text for the notebook that has these holdings."""
    cards = view.snapshot.cards
    lines = [
        f"{_role(h.process)}: {size(h.memory)} on {h.place}" for h in holdings if h.state == "held"
    ]
    if not cards:
        return _text(f"Host: {_total(holdings)}", "\n".join(lines + view.notices))
    if not lines and any(holding.state == "waiting" for holding in holdings):
        return _text("GPU: waiting", "This notebook is waiting for its share to become free.")
    if not lines and (suspended := [h for h in holdings if h.process.suspended]):
        costs = (
            f"{_role(h.process)}, {h.place}: {wording.suspension(h.process)}" for h in suspended
        )
        return _text("GPU: suspended", "\n".join(costs))
    # In a container the driver may give the host's pids, or none. Then absence proves nothing.
    named = any(process.started for card in cards for process in card.processes)
    if not named and any((card.used or 0) >= NOTEWORTHY for card in cards):
        why = "The driver names no process that can be seen from here."
        return _text(f"GPU: {NOT_AVAILABLE}", why)
    tooltip = "\n".join(lines) or "No process of this notebook is listed on a GPU."
    return _text(f"GPU: {_total(holdings)}", tooltip)
