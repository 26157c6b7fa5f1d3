"""A snapshot as HTML, in pieces, so that the widget can send only those that changed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from html import escape
from importlib import resources

from tfalloc_magic.gpus.model import Process, Snapshot
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.bars import Bar, Colours, Segment

_COLUMNS = ("Owner", "Role", "On", "Memory", "Share", "User", "PID", "Age")


def style() -> str:
    sheet = resources.files(__package__).joinpath("monitor.css").read_text(encoding="utf-8")
    return f"<style>{' '.join(sheet.split())}</style>"


def _is_mine(process: Process | None) -> bool:
    return bool(process and process.started and os.getpid() in (process.kernel, process.pid))


def heading(bar: Bar) -> str:
    figure = "" if bar.error else wording.fill(bar.used, bar.total)
    return (
        f'<div class="tfm-heading"><b>{bar.label}</b> <span class="tfm-name">{escape(bar.name)}'
        f'</span> <span class="tfm-muted">{bar.sensors}</span> <b class="tfm-fill">{figure}</b>'
        "</div>"
    )


def strip(bar: Bar, colours: Colours) -> str:
    if bar.error:
        return f'<div class="tfm-error">{wording.NOT_AVAILABLE}: {escape(bar.error)}</div>'
    total = bar.total
    parts = [_segment(segment, total, colours) for segment in bar.segments] if total else []
    label = f"{bar.label}: {wording.fill(bar.used, total)}"
    return f'<div class="tfm-bar" role="img" aria-label="{label}">{"".join(parts)}</div>'


def _segment(segment: Segment, total: int, colours: Colours) -> str:
    process = segment.process
    name = wording.owner(process) if process else "unattributed"
    title = f"{name}: {wording.size(segment.size)}" + " reserved" * segment.promised
    kind = "tfm-promised" if segment.promised else "tfm-held" if process else "tfm-unattributed"
    return (
        f'<span class="{kind}{" tfm-mine" * _is_mine(process)}" title="{escape(title)}" '
        f'style="width:{100 * segment.size / total:.1f}%;color:{colours.of(process)}"></span>'
    )


def history(memory: Sequence[int | None], load: Sequence[int | None]) -> str:
    """Percentages, oldest first: memory as an area, and load as a line."""
    area = "".join(f"M{run[0][0]:g},100L{_path(run)}L{run[-1][0]:g},100Z" for run in _runs(memory))
    line = "".join(f"M{_path(run)}" for run in _runs(load))
    label = "Recent memory (area) and load (line)"
    return (
        f'<svg class="tfm-history" viewBox="0 -3 100 103" preserveAspectRatio="none" role="img">'
        f'<title>{label}</title><path class="tfm-area" d="{area}"/>'
        f'<path class="tfm-load" d="{line}"/></svg>'
    )


def _path(points: list[tuple[float, int]]) -> str:
    return "L".join(f"{x:g},{y}" for x, y in points)


def _runs(values: Sequence[int | None]) -> list[list[tuple[float, int]]]:
    """The stretches between unknown values. A level one has two points, however long it lasts."""
    values = [*values, *values] if len(values) == 1 else values
    runs: list[list[tuple[float, int]]] = [[]]
    for value, group in itertools.groupby(enumerate(values), key=lambda item: item[1]):
        if value is None:
            runs.append([])
            continue
        steps = [step for step, _ in group]
        for step in sorted({steps[0], steps[-1]}):
            runs[-1].append((round(100 * step / (len(values) - 1), 1), 100 - value))
    return [run for run in runs if run]


def table(snapshot: Snapshot, colours: Colours) -> str:
    rows = [(row.process, row.cells()) for row in wording.rows(snapshot)]
    if not rows:
        return f'<div class="tfm-muted">{wording.nobody(snapshot)}</div>'
    names = [name for name in _COLUMNS if any(cells.get(name) for _, cells in rows)]
    head = "".join(f'<th class="tfm-{name.lower()}">{name}</th>' for name in names)
    body = "".join(_row(process, cells, names, colours) for process, cells in rows)
    return f'<div class="tfm-table"><table><tr>{head}</tr>{body}</table></div>'


def _row(process: Process | None, cells: dict[str, str], names: list[str], colours: Colours) -> str:
    marked = {name: escape(cells.get(name, "")) for name in names}
    mine = _is_mine(process)
    marked["Owner"] = (
        f'<span class="tfm-dot" style="color:{colours.of(process)}"></span>{marked["Owner"]}'
        + ' <span class="tfm-tag">this notebook</span>' * mine
    )
    details = (process.notebook, process.command) if process else ()
    title = "\n".join(wording.printable(text) for text in details if text)
    columns = "".join(f'<td class="tfm-{name.lower()}">{marked[name]}</td>' for name in names)
    return f'<tr class="{"tfm-mine" * mine}" title="{escape(title)}">{columns}</tr>'


def notices(snapshot: Snapshot) -> str:
    return "".join(
        f'<div class="tfm-muted">{escape(notice)}</div>' for notice in wording.notices(snapshot)
    )
