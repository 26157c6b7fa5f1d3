"""Renders a view as the JSON that the sidebar and the status bar draw.

labextension/src/view.ts declares the same fields, and says what each one is. Times are counted from
the snapshot's own, because the browser's clock may differ from the server's.
"""

import os
from collections.abc import Collection
from typing import Any

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.monitor import users, wording
from tfalloc_magic.monitor.server import buttons
from tfalloc_magic.monitor.server.kernels import Kernel, Session
from tfalloc_magic.monitor.view_model import (
    NOTEWORTHY,
    Holding,
    Place,
    Segment,
    View,
    figure,
    total,
)
from tfalloc_magic.monitor.wording import NOT_AVAILABLE, size
from tfalloc_magic.units import format_duration

_Json = dict[str, Any]


def render(view: View, kernels: list[Kernel], strays: Collection[int] = ()) -> _Json:
    """Returns the view for a server with these kernels.

    Only their processes get buttons, and the `strays` that its earlier kernels have left running.
    """
    kernel_by_pid: dict[int | None, Kernel] = {kernel.pid: kernel for kernel in kernels}
    owners = view.by_owner()
    return {
        "places": [_place(place) for place in view.places],
        "owners": [
            _owner(key, holdings, kernel_by_pid.get(holdings[0].process.kernel), view, strays)
            for key, holdings in owners.items()
        ],
        "users": [_user(user, view) for user in users.totals(view)],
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
    return size(total(holding.memory for holding in holdings))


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
        "remainder": place.remainder.capitalize(),
        "segments": [_segment(segment, place) for segment in place.segments()],
        "sensors": _sensors(card) if card else None,
        "sample": {"memory": place.percent_used, "load": place.load},
    }


def _segment(segment: Segment, place: Place) -> _Json:
    if segment.process:
        name = "Reserved for " * (segment.kind == "reserved") + _name(segment.process)
    else:
        name = place.remainder.capitalize()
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


def _user(user: users.Totals, view: View) -> _Json:
    details = [wording.places(user.gpus)]
    if user.reserved:
        details.append(f"{size(user.reserved)} reserved")
    time = wording.idle_time(user.idle_since, user.idle_at_least, view.snapshot.time)
    idle = f"{size(user.idle)} idle" + f", longest {time}" * bool(time)
    longest = f"Idle for longest: {user.idle_owner} (pid {user.idle_pid})"
    return {
        "name": user.user or "Unknown",
        "total": size(user.held),
        "details": " · ".join(details),
        "idle": _text(idle, longest) if user.idle_pid else None,
    }


def _owner(
    key: str, holdings: list[Holding], kernel: Kernel | None, view: View, strays: Collection[int]
) -> _Json:
    """Returns a notebook or another program. `kernel` is set if this server runs it."""
    first = holdings[0].process
    path, name = wording.notebook(first), view.name(first)
    holds = any(holding.state == "held" for holding in holdings)
    is_ours = kernel is not None or first.pid in strays
    drawn = [
        _holding(h, buttons.of_holding(h, holdings, name, kernel) if is_ours else [], view)
        for h in holdings
    ]
    is_plain = first.share is None and first.role in (None, "kernel") and not drawn[0]["buttons"]
    return {
        "key": key,
        "name": _text(_name(first), path or first.command or first.unknown.get("user")),
        # Where the name has a namesake, the folders that tell them apart must not be cut away.
        "folder": os.path.dirname(name if "/" in name or not kernel else path or "")
        if path
        else "",
        "user": None if kernel else first.user,
        "colour": holdings[0].colour,
        "total": _text(_total(holdings), first.unknown.get("memory")) if holds else None,
        "kernel": kernel and kernel.as_json(),
        "sessions": [_session(session, view) for session in kernel.sessions] if kernel else [],
        "buttons": buttons.of_kernel(holdings, name, kernel) if kernel else [],
        "lone": len(holdings) == 1 and is_plain,
        "holdings": drawn,
    }


def _session(session: Session, view: View) -> _Json:
    title = session.title or ""
    return {"name": view.names.get(title, title), "path": session.path, "type": session.type}


def _holding(holding: Holding, offered: list[_Json], view: View) -> _Json:
    process, now = holding.process, view.snapshot.time
    label = wording.command(process) if process.role == "child" else _role(process)
    age = "" if process.started is None else f" · {wording.rough_duration(now - process.started)}"
    parts = "\n".join(f"{part.place}: {_figure(part)}" for part in holding.parts)
    blocks = holding.state in ("held", "reserved")
    return {
        "process": buttons.identity(process),
        "state": holding.state,
        "label": _text(label, process.command or process.unknown.get("command")),
        "figure": _text(_figure(holding), process.unknown.get("memory") or parts or None),
        "details": _text(f"{holding.place} · pid {process.pid}{age}", parts or None),
        "idle": _idle(process.idle_since, process.idle_at_least, view) if blocks else None,
        "note": (note := holding.note) and note[0].upper() + note[1:],
        "overShare": any(part.process.over_share for part in (holding, *holding.parts)),
        "countdown": _countdown(process, now),
        "buttons": offered,
    }


def _figure(holding: Holding) -> str:
    """Returns ``1.5 GiB``, ``1.5 / 4 GiB``, ``4 GiB reserved``, ``waiting for 4 GiB`` or so."""
    held, share = size(holding.memory), size(holding.process.share)
    if holding.state in ("suspended", "slurm"):
        return figure(holding)
    if holding.state != "held":
        return f"{share} reserved" if holding.state == "reserved" else f"waiting for {share}"
    if holding.process.share is None:
        return held
    # The sidebar is narrow, so a unit that both figures have is written once.
    return f"{held.removesuffix(share[share.index(' ') :])} / {share}"


def _idle(since: float | None, at_least: bool, view: View) -> _Json | None:
    """Returns the mark for memory that is held or reserved while nothing runs."""
    if since is None:
        return None
    why = "It has done no work while it was watched, and may have been idle for longer"
    time = wording.idle_time(since, at_least, view.snapshot.time)
    return _text(f"idle {time}".strip(), why if at_least else "No cell or other work has run")


def _countdown(process: Process, now: float) -> str | None:
    """Returns the time until a kept worker's release, unless no timer runs for it."""
    if process.role != "kept" or (seconds := wording.seconds_to_release(process, now)) is None:
        return None
    whole = int(seconds)
    if whole < 1:
        return "Releasing…"
    clock = f"{whole // 60}:{whole % 60:02}"
    return f"Release in {clock if whole < 3600 else format_duration(whole)}"


def _status(holdings: list[Holding], view: View) -> _Json:
    """Returns the status bar's text for the notebook that has these holdings."""
    cards = view.snapshot.cards
    lines = [
        f"{_role(h.process)}: {size(h.memory)} on {h.place}" for h in holdings if h.state == "held"
    ]
    jobs = [holding for holding in holdings if holding.job]
    if jobs and not (cards and lines):
        return _text(f"Slurm: {figure(jobs[0])}", "\n".join(job.note or "" for job in jobs))
    if not cards:
        return _text(f"Host: {_total(holdings)}", "\n".join(lines + view.notices))
    if not lines and any(holding.state == "waiting" for holding in holdings):
        return _text("GPU: waiting", "This notebook is waiting for its share to become free.")
    if not lines and (suspended := [h for h in holdings if h.process.suspended]):
        costs = (
            f"{_role(h.process)}, {h.place}: {wording.suspension(h.process)}" for h in suspended
        )
        return _text("GPU: suspended", "\n".join(costs))
    # The notebook may well be on the GPU that does not say.
    if not lines and (silent := [c for c in cards if c.error or "processes" in c.unknown]):
        why = silent[0].error or silent[0].unknown["processes"]
        return _text(f"GPU: {NOT_AVAILABLE}", f"{wording.gpu_label(silent[0])}: {why}.")
    # In a container the driver may give the host's pids, or none. Then absence proves nothing.
    named = any(process.started for card in cards for process in card.processes)
    if not named and any((card.used or 0) >= NOTEWORTHY for card in cards):
        why = "The driver names no process that can be seen from here."
        return _text(f"GPU: {NOT_AVAILABLE}", why)
    tooltip = "\n".join(lines) or "No process of this notebook is listed on a GPU."
    return _text(f"GPU: {_total(holdings)}", tooltip)
