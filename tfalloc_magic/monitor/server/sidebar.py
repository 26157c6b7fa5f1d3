"""Renders a view as the JSON that the sidebar and the status bar draw, with the buttons.

labextension/src/view.ts declares the same fields, and says what each one is. Times are counted from
the snapshot's time, because the browser's clock may differ from the server's.
"""

import os
from collections.abc import Collection, Iterable
from typing import Any

from tfalloc_magic.gpus.model import Process
from tfalloc_magic.monitor import view_model, wording
from tfalloc_magic.monitor.server.kernels import Kernel, Session
from tfalloc_magic.monitor.view_model import NOTEWORTHY, Holding, Place, Segment, View, total
from tfalloc_magic.monitor.wording import NOT_AVAILABLE, printable, size
from tfalloc_magic.system.platforms import IS_LINUX

_Json = dict[str, Any]

_LAST_RANK = 10**6
_MAX_VARIABLES = 5


def render(view: View, kernels: list[Kernel], strays: Collection[int] = ()) -> _Json:
    """Returns the view for a server with these kernels.

    Only their processes get buttons, and the `strays` that its earlier kernels have left running.
    """
    kernel_by_pid: dict[int | None, Kernel] = {kernel.pid: kernel for kernel in kernels}
    owners = view.by_owner()
    largest = max((sum(h.taken for h in holdings) for holdings in owners.values()), default=0)
    nobody = [] if owners else [wording.nobody(view.snapshot)]
    return {
        "places": [_place(place, view) for place in view.places],
        "owners": [
            {
                "key": key,
                "segments": _bar(view_model.breakdown(holdings), largest),
                **_owner(holdings, kernel_by_pid.get(holdings[0].process.kernel), view, strays),
            }
            for key, holdings in owners.items()
        ],
        "users": [_user(user, view) for user in view_model.user_totals(view, wording.IDLE_AFTER)],
        "remarks": [*(view.remainders() or nobody), *view.notices],
        "statuses": {k.id: _status(owners.get(str(k.pid), []), view) for k in kernels},
    }


def variables(found: list[tuple[str, int]] | None) -> _Json:
    """Returns the list for an open row, given the names and sizes that its kernel has told."""
    if found is None:
        why = "Its variables show here between cells, once it has run %load_ext tfalloc_magic."
        return {"view": [], "message": why}
    shown, rest = found[:_MAX_VARIABLES], found[_MAX_VARIABLES:]
    shown += [(f"{len(rest)} more", sum(held for _, held in rest))] * bool(rest)
    return {
        "view": [{"name": _text(name, name), "figure": size(held)} for name, held in shown],
        "message": None if found else "No variable holds GPU memory.",
    }


def _text(text: str, tooltip: str | None) -> _Json:
    return {"text": printable(text), "tooltip": tooltip}


def _sentences(phrases: Iterable[str | None]) -> list[str]:
    return [printable(phrase[0].upper() + phrase[1:]) for phrase in phrases if phrase]


def _role(process: Process) -> str:
    return wording.role(process).capitalize() or "Process"


def _total(holdings: list[Holding]) -> str:
    return size(total(holding.memory for holding in holdings))


def _bar(segments: list[Segment], whole: int) -> list[_Json]:
    return [
        {"kind": s.kind, "percent": 100 * s.size / whole, "colour": s.colour, "tooltip": str(s)}
        for s in segments
    ]


def _place(place: Place, view: View) -> _Json:
    card = place.card
    details = (
        place.name + f" · driver {view.snapshot.driver}" * bool(view.snapshot.driver),
        place.usage(),
        place.on_demand and f"Idle notebooks would give back {size(place.on_demand)}",
        card and card.compute_mode != "default" and f"Its compute mode is {card.compute_mode}",
        wording.sensors(card),
    )
    return {
        "label": place.label,
        "room": wording.room(place.room),
        "segments": _bar(place.segments(), place.total or 1),
        "error": place.error,
        "details": [printable(line) for line in details if line],
        "sample": {"memory": place.percent_used, "load": place.load},
    }


def _user(user: view_model.Totals, view: View) -> _Json:
    """Returns a user's line. Its figure counts reservations, as the idle part of it does."""
    time = wording.idle_time(user.idle_since, user.idle_at_least, view.snapshot.time)
    longest = wording.shorten(user.idle_owner or "", 28)
    details = (
        f"{size(user.held)} held and {size(user.reserved)} reserved on {wording.places(user.gpus)}",
        user.idle_pid and f"{size(user.idle)} of that is idle. Longest: {longest}, {time}",
    )
    return {
        "name": _text(user.user or "Unknown", user.user),
        "figure": size(total([user.held, user.reserved])),
        "details": [printable(line) for line in details if line],
    }


def _owner(
    holdings: list[Holding], kernel: Kernel | None, view: View, strays: Collection[int]
) -> _Json:
    """Returns a notebook or another program. `kernel` is set if this server runs it."""
    first, state = holdings[0].process, view.state(holdings)
    path, name = wording.notebook(first), view.name(first)
    is_ours = kernel is not None or first.pid in strays
    taken = sum(holding.taken for holding in holdings)
    places = {part.place for holding in holdings for part in holding.parts or (holding,)}
    where = wording.places([p.label for p in view.places if p.label in places] or ["Slurm"])
    is_away = all(holding.is_away for holding in holdings)
    rank = _LAST_RANK if is_away else int(not is_ours)
    if state.kind == "waiting" and not taken:
        rank = 1 + min(filter(None, (holding.process.place for holding in holdings)), default=1)
    # Only a description gets a capital: a real name keeps its case.
    shown_name = (wording.nameless_owner(first) or "").capitalize() or wording.owner(first)
    origin = (None if kernel else first.user, path and "/" in name and f"{os.path.dirname(name)}/")
    return {
        "name": _text(shown_name, path or first.command or first.unknown.get("notebook")),
        "origin": printable(" · ".join(part for part in origin if part)),
        "state": {"kind": state.kind, "text": str(state)},
        "rank": rank,
        "total": None if is_away else _total(holdings),
        "where": f"of {size(taken)} · " * any(h.reserved for h in holdings) + where,
        "alerts": _sentences(alert for holding in holdings for alert in view.alerts(holding)),
        "kernel": kernel and kernel.as_json(),
        "sessions": [_session(session, view) for session in kernel.sessions] if kernel else [],
        "variables": _whom_to_ask(holdings, kernel) if kernel and view.snapshot.cards else None,
        "buttons": _kernel_buttons(holdings, kernel, view) if kernel else [],
        "processes": [
            {**_process(h, view), "buttons": _process_buttons(h) if is_ours else []}
            for h in holdings
        ],
    }


def _session(session: Session, view: View) -> _Json:
    name = printable(view.names.get(session.title or "", session.title or ""))
    return {"name": name, "path": session.path, "type": session.type}


def _whom_to_ask(holdings: list[Holding], kernel: Kernel) -> _Json | None:
    """Names a process whose variables can be listed now, which those of a running cell cannot."""
    processes = [h.process for h in holdings if h.kind in ("held", "suspended")]
    processes = [p for p in processes if p.role in ("kernel", "kept") and not p.lost]
    if not processes or kernel.state == "busy":
        return None
    revision = str([(process.pid, process.live) for process in processes])
    return {"process": _identity(processes[0]), "revision": revision}


def _process(holding: Holding, view: View) -> _Json:
    process, now = holding.process, view.snapshot.time
    label = wording.command(process) if process.role == "child" else _role(process)
    figure = view_model.figure(holding) or str(view.state([holding]).kind)
    release = wording.seconds_to_release(process, now) if process.role == "kept" else None
    details = (
        f"{holding.place} · pid {process.pid}",
        ", ".join(f"{size(p.memory)} on {p.place}" for p in holding.parts if p.memory),
        None if release is None else f"release in {wording.countdown(release)}",
        *wording.remarks(process),
    )
    return {
        "key": f"{process.key} {holding.kind}",
        "name": _text(label, process.command),
        "figure": f"{size(holding.reserved)} reserved" if holding.kind == "reserved" else figure,
        "details": _sentences(details),
    }


def _status(holdings: list[Holding], view: View) -> _Json:
    """Returns the status bar's text for the notebook that has these holdings."""
    cards = view.snapshot.cards
    lines = [
        f"{_role(h.process)}: {size(h.memory)} on {h.place}" for h in holdings if h.kind == "held"
    ]
    notes = (note for h in holdings for note in (*view.alerts(h), *wording.remarks(h.process)))
    why = "\n".join(_sentences(notes))
    if not (cards and lines) and (job := next((h for h in holdings if h.job), None)) and job.job:
        return _text(f"Slurm: {view_model.figure(job) or job.job.state}", why)
    if not cards:
        return _text(f"Host: {_total(holdings)}", "\n".join(lines + view.notices))
    kind = view.state(holdings).kind if holdings and not lines else ""
    if kind in ("waiting", "suspended", "lost"):
        return _text(f"GPU: {kind}", why)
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


# The buttons. Each is offered only where it can work, and says what it frees.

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


def _identity(process: Process) -> dict[str, Any]:
    """Returns what names a process in a request to act on it."""
    return {"pid": process.pid, "started": process.started}


def button(action: str, process: Process, tooltip: str = "", effect: str = "") -> Button:
    """Returns a button, for the sidebar or for a dialog."""
    text, progress = _WORDS[action]
    words = {"text": text, "tooltip": tooltip, "effect": effect, "progress": progress}
    return {"action": action, "process": _identity(process), **words}


def _kernel_buttons(holdings: list[Holding], kernel: Kernel, view: View) -> list[Button]:
    """Returns the buttons of a notebook that has these holdings, the gentlest first."""
    offers = (
        _trim(_at_rest(holdings, kernel)),
        suspend_button(holdings, kernel, view),
        _resume(_at_rest(holdings, kernel), view),
        _give_up(holdings),
        _interrupt(holdings, kernel),
        button("shutdown", holdings[0].process, "Shut down its kernel. You are asked first"),
    )
    return [offer for offer in offers if offer]


def _process_buttons(holding: Holding) -> list[Button]:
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


def suspend_button(holdings: list[Holding], kernel: Kernel, view: View) -> Button | None:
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
    """Returns the button for a kernel that queues, for itself or for a worker yet to start."""
    queued = (h.process for h in holdings if h.kind in ("reserved", "waiting"))
    process = next((p for p in queued if p.role == "kernel" and not p.stuck), None)
    if not (process and kernel.state == "busy" and kernel.takes_sigint):
        return None
    return button("interrupt", process, "Interrupt the running cell")
