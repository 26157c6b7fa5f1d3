"""Implements `tfalloc status`, and renders a view as text.

Every string is wrapped in `Text`, so that Rich reads none as markup.
"""

import io
import json
import os
import socket
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.gpus.sampler import remembering, settled_snapshot, snapshot
from tfalloc_magic.monitor import view_model, wording
from tfalloc_magic.monitor.view_model import Place, Row, View
from tfalloc_magic.system.platforms import cache_home

_WATCH_SECONDS = 1.0


def status(watch: bool, as_json: bool, by_user: bool = False) -> int:
    """Prints the machine once, or each second until Ctrl-C, and returns the exit status.

    Watching redraws a terminal in place. Anything else gets one sample after another, and JSON has
    one line for each.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A notebook's name may not fit the locale.
    # A file or a pipe gets whole lines, as grep needs.
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    data = view_model.by_user if by_user else view_model.document

    try:
        if as_json:
            for sample in samples(watch):
                print(json.dumps(data(sample), indent=None if watch else 2), flush=True)
        elif watch and console.is_terminal and not console.is_dumb_terminal:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for sample in samples(watch):
                    live.update(render(View(sample), console, by_user), refresh=True)
        else:
            for sample in samples(watch):
                text = plain(View(sample), by_user, console)
                print(text, end="\n\n" if watch else "\n", flush=True)
    except BrokenPipeError:  # As in `tfalloc status --watch | head`. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 0 if watch else 130
    return 0


def samples(watch: bool) -> Iterator[Snapshot]:
    """Yields a snapshot that says who is idle and, if watching, another each second."""
    # Only an earlier look can tell how long a script has been idle. Hosts may share a home folder.
    with remembering(cache_home() / f"idle-{socket.gethostname()}.json"):
        first = settled_snapshot()
    yield first
    while watch:
        time.sleep(_WATCH_SECONDS)
        yield snapshot()


_BAR_WIDTH = 20
_COLUMNS = ("On", "Owner", "Role", "Memory", "Share", "User", "PID", "Age", "State", "Command")
_DISPENSABLE_COLUMNS = ("Command", "Age")  # In the order in which a narrow terminal loses them.
_NUMBER_COLUMNS = ("Memory", "Share", "PID", "Age")
_COLUMN_GAP = 2
_MAX_OWNER_WIDTH = 28
_MIN_COMMAND_WIDTH = 20
_MIN_OWNER_WIDTH = 20


def render(view: View, console: Console, by_user: bool = False) -> Group:
    """Returns the bars, the table, its notes and the notices, or else each user's totals."""
    if by_user:
        return render_users(view)
    blocks: list[Text | Table] = []
    label_width = max((len(place.label) for place in view.places), default=0)
    for place in view.places:
        label, name = place.label.ljust(label_width), wording.printable(place.name)
        title = Text.assemble((label, "bold"), "  ", name)
        if place.error:
            blocks.append(title.append(f"  {wording.NOT_AVAILABLE}: {place.error}", "red"))
            continue
        blocks.append(title.append(f"  {wording.sensors(place.card)}", "dim"))
        room = "" if place.room is None else f", room for {wording.room(place.room)}"
        bar = _bar(place, console)
        blocks.append(Text.assemble(" " * label_width, "  ", bar, "  ", place.usage(), room))
    blocks += [Text(), _table(view, console.width)]
    if notes := [_note(row) for row in view.rows() if row.note]:
        blocks += [Text(), *notes]
    if view.notices:
        blocks += [Text(), *(Text(notice, "yellow") for notice in view.notices)]
    return Group(*blocks)


def render_users(view: View) -> Group:
    """Returns the table of each user's totals, with what no user accounts for below it."""
    table, now = Table(box=None, pad_edge=False), view.snapshot.time
    for name in ("User", "Held", "Reserved", "Idle", "Idle for", "Longest idle", "On"):
        is_figure = name not in ("User", "Longest idle", "On")
        table.add_column(
            name, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"
        )
    for user in view_model.user_totals(view):
        idle_for = wording.idle_time(user.idle_since, user.idle_at_least, now) or "<1 min"
        name = wording.shorten(wording.printable(user.idle_owner or ""), _MAX_OWNER_WIDTH)
        cells = [
            wording.printable(user.user or "unknown"),
            *map(wording.size, (user.held, user.reserved, user.idle)),
            *((idle_for, f"{name} (pid {user.idle_pid})") if user.idle_pid else ("", "")),
            wording.places(user.gpus),
        ]
        table.add_row(*map(Text, cells))
    rest = [Text(line, "dim") for line in view.remainders()]
    rest += [Text(f"{p.label}: {p.error}", "red") for p in view.places if p.error]
    rest += [Text(notice, "yellow") for notice in view.notices]
    first = table if table.rows else Text(wording.nobody(view.snapshot), "dim")
    return Group(first, *([Text(), *rest] if rest else []))


def plain(view: View, by_user: bool = False, console: Console | None = None) -> str:
    """Returns `render` as text. With no console it has no colours, for a notebook's text/plain."""
    if console is None:
        console = Console(file=io.StringIO(), width=100, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(render(view, console, by_user))
    # Rich pads each line to the console's width.
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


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
    name = Text(wording.shorten(row.cells["Owner"], _MAX_OWNER_WIDTH), row.colour)
    return Text.assemble(name, f" (pid {row.cells['PID']}, {row.cells['On']}): {row.note}")


def _table(view: View, width: int) -> Table | Text:
    """Returns the table of processes, or a sentence if there are none."""
    rows = []
    for row in view.rows():
        cells = {name: Text(row.cells.get(name, "")) for name in _COLUMNS}
        name = row.cells["Owner"]
        # A whole command is the name of what is no notebook.
        if not (row.holding and wording.notebook(row.holding.process)):
            name = wording.shorten(name, _MAX_OWNER_WIDTH)
        cells["Owner"] = Text(name, row.colour)
        cells["User"].truncate(_MIN_OWNER_WIDTH, overflow="ellipsis")
        rows.append(cells)
    if not rows:
        return Text(wording.nobody(view.snapshot), "dim")
    widths = _fitting_columns(rows, width)
    room = width - sum(widths.values()) + widths["Owner"]
    if room < min(_MIN_OWNER_WIDTH, widths["Owner"] - _COLUMN_GAP):
        room += widths.pop("Role", 0)
    columns = list(widths)
    for cells in rows:
        cells["Owner"].plain = wording.shorten(cells["Owner"].plain, max(room, _MIN_OWNER_WIDTH))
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


def _fitting_columns(rows: list[dict[str, Text]], width: int) -> dict[str, int]:
    """Returns the widths of the columns with any text, less dispensable ones that do not fit."""
    widths = {name: max(cells[name].cell_len for cells in rows) for name in _COLUMNS}
    widths = {name: max(len(name), need) + _COLUMN_GAP for name, need in widths.items() if need}
    if "Command" in widths:
        widths["Command"] = _MIN_COMMAND_WIDTH
    for name in _DISPENSABLE_COLUMNS:
        if sum(widths.values()) - _COLUMN_GAP > width:
            widths.pop(name, None)
    return widths
