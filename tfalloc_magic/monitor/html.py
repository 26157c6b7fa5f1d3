"""Renders a view as HTML, in pieces, so that the widget can send only the pieces that changed.

`bundle` joins the pieces into the static view, an output that needs no kernel to be read.
"""

import itertools
import os
import time
from collections.abc import Sequence
from html import escape
from importlib import resources

from tfalloc_magic.gpus.model import Process, Snapshot
from tfalloc_magic.monitor import terminal as text
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.view_model import Place, Row, Segment, View, breakdown

_COLUMNS = ("Owner", "State", "Use", "Memory", "Share", "On", "Role", "User", "PID")
_MAX_NAME_LENGTH = 32

_Point = tuple[float, int]


def style() -> str:
    """Returns the style sheet, which every output carries since no extension may be installed."""
    sheet = resources.files(__package__).joinpath("monitor.css").read_text(encoding="utf-8")
    return f"<style>{' '.join(sheet.split())}</style>"


def _is_mine(process: Process | None) -> bool:
    """Returns whether the process is, or works for, the kernel that is drawing."""
    return bool(process and process.started and os.getpid() in (process.kernel, process.pid))


def heading(place: Place) -> str:
    """Returns the line above a bar: the GPU's name, its sensors, and how full it is."""
    room = "" if place.room is None else f", <b>room for {wording.room(place.room)}</b>"
    return (
        f'<div class="tfm-heading"><b>{place.label}</b> '
        f'<span class="tfm-name">{escape(wording.printable(place.name))}</span> '
        f'<span class="tfm-muted">{wording.sensors(place.card)}</span> '
        f'<span class="tfm-fill">{"" if place.error else place.usage()}{room}</span></div>'
    )


def bar(place: Place) -> str:
    """Returns the bar that divides a place among its holders, or the reason why there is none."""
    if place.error:
        return f'<div class="tfm-error">{wording.NOT_AVAILABLE}: {escape(place.error)}</div>'
    return _bar(place.segments(), place.total or 1, f"{place.label}: {place.usage()}")


def _bar(segments: list[Segment], whole: int, label: str) -> str:
    parts = "".join(
        f'<span class="tfm-{part.kind}{" tfm-mine" * _is_mine(part.process)}"'
        f' title="{escape(str(part))}"'
        f' style="width:{100 * part.size / whole:.1f}%;color:{part.colour}"></span>'
        for part in segments
    )
    return f'<div class="tfm-bar" role="img" aria-label="{escape(label)}">{parts}</div>'


def history(memory: Sequence[int | None], load: Sequence[int | None]) -> str:
    """Returns a chart of percentages, oldest first: memory as an area, and load as a line."""
    area = "".join(f"M{run[0][0]:g},100L{_path(run)}L{run[-1][0]:g},100Z" for run in _runs(memory))
    line = "".join(f"M{_path(run)}" for run in _runs(load))
    return (
        '<svg class="tfm-history" viewBox="0 -3 100 103" preserveAspectRatio="none" role="img">'
        f'<title>Recent memory (area) and load (line)</title><path class="tfm-area" d="{area}"/>'
        f'<path class="tfm-load" d="{line}"/></svg>'
    )


def _path(points: list[_Point]) -> str:
    return "L".join(f"{x:g},{y}" for x, y in points)


def _runs(values: Sequence[int | None]) -> list[list[_Point]]:
    """Returns the stretches between unknown values, as points of the chart.

    A level stretch has two points however long it lasts, so a quiet GPU's chart stays the same and
    is not sent again.
    """
    values = [*values, *values] if len(values) == 1 else values  # One point would draw nothing.
    runs: list[list[_Point]] = [[]]
    for value, group in itertools.groupby(enumerate(values), key=lambda item: item[1]):
        if value is None:
            runs.append([])
            continue
        steps = [step for step, _ in group]
        for step in sorted({steps[0], steps[-1]}):
            runs[-1].append((round(100 * step / (len(values) - 1), 1), 100 - value))
    return [run for run in runs if run]


def table(view: View) -> str:
    """Returns the table of processes, without the columns that are empty in every row."""
    rows = list(view.rows())
    if not rows:
        return f'<div class="tfm-muted">{wording.nobody(view.snapshot)}</div>'
    filled = {"Use", *(name for row in rows for name, cell in row.cells.items() if cell)}
    columns = [name for name in _COLUMNS if name in filled]
    head = "".join(f'<th class="tfm-{name.lower()}">{name}</th>' for name in columns)
    largest = max((holding.taken for holding in view.holdings), default=0)
    body = "".join(_row(row, columns, largest) for row in rows)
    return f'<div class="tfm-table"><table><tr>{head}</tr>{body}</table></div>'


def _row(row: Row, columns: list[str], largest: int) -> str:
    """Returns a row, whose bar is full at `largest` bytes."""
    process = row.holding.process if row.holding else None
    cells = {name: escape(row.cells.get(name, "")) for name in columns}
    mine, name = _is_mine(process), wording.shorten(row.cells["Owner"], _MAX_NAME_LENGTH)
    cells["Owner"] = (
        f'<span class="tfm-dot" style="color:{row.colour}"></span>{escape(name)}'
        + ' <span class="tfm-tag">this notebook</span>' * mine
    )
    segments = breakdown([row.holding]) if row.holding else []
    cells["Use"] = _bar(segments, largest, ", ".join(map(str, segments)))
    details = (process.notebook, process.command, row.note) if process else ()
    title = "\n".join(wording.printable(text) for text in details if text)
    state = row.cells.get("State", "").partition(" ")[0]
    lines = ["".join(f'<td class="tfm-{name.lower()}">{cell}</td>' for name, cell in cells.items())]
    if row.note and not (row.holding and row.holding.is_away):
        lines.append(f'<td class="tfm-note" colspan="{len(cells)}">{escape(row.note)}</td>')
    start = f'<tr class="tfm-is-{state}{" tfm-mine" * mine}" title="{escape(title)}">'
    return "".join(f"{start}{line}</tr>" for line in lines)


def taken(snapshot: Snapshot) -> str:
    """Returns the date and time of a snapshot."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(snapshot.time))


def clock(snapshot: Snapshot, paused: bool = False) -> str:
    """Returns the live widget's time. Unless it is replaced soon, the style sheet marks it as old.

    The marking needs no message, which a dead or disconnected kernel could not send.
    """
    advice = "Run any cell to go on." if paused else "If that lasts, run %tfalloc monitor again."
    return (
        f'<div class="tfm-time{" tfm-paused" * paused}"><span class="tfm-veil"></span>'
        f'<span class="tfm-fresh tfm-muted">Updated {taken(snapshot)}</span>'
        f'<span class="tfm-old"><b>Not live.</b> Last updated {taken(snapshot)}. {advice}</span>'
        "</div>"
    )


def notices(view: View) -> str:
    return "".join(f'<div class="tfm-muted">{escape(notice)}</div>' for notice in view.notices)


def bundle(snapshot: Snapshot) -> dict[str, str]:
    """Returns a MIME bundle, with plain text and dated HTML."""
    view = View(snapshot)
    places = "".join(
        f'<div class="tfm-place">{heading(place)}{bar(place)}</div>' for place in view.places
    )
    return {
        "text/plain": text.plain(view),
        "text/html": (
            f'{style()}<div class="tfm">{places}{table(view)}'
            f'{notices(view)}<div class="tfm-muted">As of {taken(snapshot)}</div></div>'
        ),
    }
