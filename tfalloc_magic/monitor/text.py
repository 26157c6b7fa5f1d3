"""A snapshot for a terminal. Every string is wrapped in Text, so that none is read as markup."""

from __future__ import annotations

import io

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.bars import Bar, Colours, bars

_BAR_WIDTH = 20
_COLUMNS = ("On", "Owner", "Role", "Memory", "Share", "User", "PID", "Age", "Command")
_DISPENSABLE = ("Command", "Age")
_NUMBERS = ("Memory", "Share", "PID", "Age")
_MAX_OWNER = 28
_MIN_COMMAND = 20


def render(snapshot: Snapshot, console: Console) -> Group:
    colours = Colours(snapshot)
    parts: list[Text | Table] = []
    every = bars(snapshot)
    label_width = max((len(bar.label) for bar in every), default=0)
    for bar in every:
        title = Text.assemble((bar.label.ljust(label_width), "bold"), "  ", bar.name)
        if bar.error:
            parts.append(Text.assemble(title, (f"  {wording.NOT_AVAILABLE}: {bar.error}", "red")))
            continue
        parts.append(Text.assemble(title, (f"  {bar.sensors}", "dim")))
        indent = " " * (label_width + 2)
        strip = _strip(bar, colours, console.options.ascii_only)
        parts.append(Text.assemble(indent, strip, "  ", wording.fill(bar.used, bar.total)))
    parts += [Text(), _table(snapshot, colours, console.width)]
    if notices := wording.notices(snapshot):
        parts += [Text(), *(Text(notice, "yellow") for notice in notices)]
    return Group(*parts)


def plain(snapshot: Snapshot) -> str:
    text = io.StringIO()
    console = Console(file=text, width=100, color_system=None, force_jupyter=False)
    console.print(render(snapshot, console))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _strip(bar: Bar, colours: Colours, ascii_only: bool) -> Text:
    used, promised, free = "#+." if ascii_only else "█▒░"
    strip, end = Text(), 0
    for segment in bar.segments if bar.total else ():
        end += segment.size
        cells = min(_BAR_WIDTH, round(_BAR_WIDTH * end / (bar.total or 1))) - len(strip)
        strip.append((promised if segment.promised else used) * cells, colours.of(segment.process))
    return strip.append(free * (_BAR_WIDTH - len(strip)), "dim")


def _table(snapshot: Snapshot, colours: Colours, width: int) -> Table | Text:
    rows = []
    for row in wording.rows(snapshot):
        cells = row.cells()
        texts = {name: Text(cells.get(name, "")) for name in _COLUMNS}
        texts["Owner"].stylize(colours.of(row.process))
        if not (row.process and row.process.notebook):
            texts["Owner"].truncate(_MAX_OWNER, overflow="ellipsis")
        rows.append(texts)
    if not rows:
        return Text(wording.nobody(snapshot), "dim")
    widths = {name: max(texts[name].cell_len for texts in rows) for name in _COLUMNS}
    widths = {name: max(len(name), need) + 2 for name, need in widths.items() if need}
    if "Command" in widths:
        widths["Command"] = _MIN_COMMAND
    for name in _DISPENSABLE:
        if sum(widths.values()) - 2 > width:
            widths.pop(name, None)
    table = Table(box=None, pad_edge=False, expand="Command" in widths)
    for name in widths:
        # What still does not fit wraps, if it is a name. A figure is never cut.
        table.add_column(
            name,
            justify="right" if name in _NUMBERS else "left",
            no_wrap=name not in ("Owner", "Role"),
            overflow="ellipsis" if name == "Command" else "fold",
            ratio=1 if name == "Command" else None,
        )
    for texts in rows:
        table.add_row(*(texts[name] for name in widths))
    return table
