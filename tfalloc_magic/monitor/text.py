"""Renders a view for a terminal. Every string is wrapped in `Text`, so none is read as markup."""

import io

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.view_model import Place, Row, View

_BAR_WIDTH = 20
_COLUMNS = ("On", "Owner", "Role", "Memory", "Share", "User", "PID", "Age", "Command")
_DISPENSABLE_COLUMNS = ("Command", "Age")  # In the order in which a narrow terminal loses them.
_NUMBER_COLUMNS = ("Memory", "Share", "PID", "Age")
_COLUMN_GAP = 2
_MAX_OWNER_WIDTH = 28
_MIN_COMMAND_WIDTH = 20


def render(view: View, console: Console) -> Group:
    """Returns the bars, the table, its notes and the notices, fitted to the console."""
    blocks: list[Text | Table] = []
    label_width = max((len(place.label) for place in view.places), default=0)
    for place in view.places:
        label, name = place.label.ljust(label_width), wording.printable(place.name)
        title = Text.assemble((label, "bold"), "  ", name)
        if place.error:
            blocks.append(title.append(f"  {wording.NOT_AVAILABLE}: {place.error}", "red"))
            continue
        blocks.append(title.append(f"  {wording.sensors(place.card)}", "dim"))
        bar, usage = _bar(place, console), wording.usage(place.used, place.total)
        blocks.append(Text.assemble(" " * label_width, "  ", bar, "  ", usage))
    blocks += [Text(), _table(view, console.width)]
    if notes := [_note(row) for row in view.rows() if row.note]:
        blocks += [Text(), *notes]
    if view.notices:
        blocks += [Text(), *(Text(notice, "yellow") for notice in view.notices)]
    return Group(*blocks)


def plain(view: View) -> str:
    """Returns the same without colours, for a notebook's text/plain output."""
    text = io.StringIO()
    console = Console(file=text, width=100, color_system=None, force_jupyter=False)
    console.print(render(view, console))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _bar(place: Place, console: Console) -> Text:
    used, reserved, free = "#+." if console.options.ascii_only else "█▒░"
    bar, end = Text(), 0
    for segment in place.segments():
        # Each segment's end is rounded, and not its width, so that the errors do not add up.
        end += segment.size
        width = min(_BAR_WIDTH, round(_BAR_WIDTH * end / (place.total or 1))) - len(bar)
        bar.append((reserved if segment.kind == "reserved" else used) * width, segment.colour)
    return bar.append(free * (_BAR_WIDTH - len(bar)), "dim")


def _note(row: Row) -> Text:
    """Returns a row's note as a line apart, since a row of the table cannot span its columns."""
    name = Text(row.cells["Owner"], row.colour)
    name.truncate(_MAX_OWNER_WIDTH, overflow="ellipsis")
    return Text.assemble(name, f" (pid {row.cells['PID']}, {row.cells['On']}): {row.note}")


def _table(view: View, width: int) -> Table | Text:
    """Returns the table of processes, or a sentence if there are none."""
    rows = []
    for row in view.rows():
        cells = {name: Text(row.cells.get(name, "")) for name in _COLUMNS}
        cells["Owner"].stylize(row.colour)
        if not (row.process and row.process.notebook):  # Then a whole command may be its name.
            cells["Owner"].truncate(_MAX_OWNER_WIDTH, overflow="ellipsis")
        rows.append(cells)
    if not rows:
        return Text(wording.nobody(view.snapshot), "dim")
    columns = _fitting_columns(rows, width)
    table = Table(box=None, pad_edge=False, expand="Command" in columns)
    for name in columns:
        # What still does not fit wraps, if it is a name. A figure is never cut.
        table.add_column(
            name,
            justify="right" if name in _NUMBER_COLUMNS else "left",
            no_wrap=name not in ("Owner", "Role"),
            overflow="ellipsis" if name == "Command" else "fold",
            ratio=1 if name == "Command" else None,
        )
    for cells in rows:
        table.add_row(*(cells[name] for name in columns))
    return table


def _fitting_columns(rows: list[dict[str, Text]], width: int) -> list[str]:
    """Returns the columns that have any text, less the dispensable ones that do not fit."""
    widths = {name: max(cells[name].cell_len for cells in rows) for name in _COLUMNS}
    widths = {name: max(len(name), need) + _COLUMN_GAP for name, need in widths.items() if need}
    if "Command" in widths:
        widths["Command"] = _MIN_COMMAND_WIDTH
    for name in _DISPENSABLE_COLUMNS:
        if sum(widths.values()) - _COLUMN_GAP > width:
            widths.pop(name, None)
    return list(widths)
