"""Implements `%%tfalloc setup`: runs the cell, and decides which earlier one it replaces."""

import ast
import re
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.isolation.state import setup_cells
from tfalloc_magic.isolation.state.setup_cells import SetupCell
from tfalloc_magic.isolation.values.encoder import Dispatcher

USAGE = "Write `%%tfalloc setup`, or `%%tfalloc setup NAME`, with the code on the lines below it."
_UNNAMED = "An edit will replace the cell only if both have one name: `%%tfalloc setup NAME`."

_origins: dict[str, tuple[str, str]] = {}
"""By the id of a set-up cell: its name and its id in the notebook, each "" if it has none."""


def run(shell: Any, line: str, text: str) -> str:
    """Runs a set-up cell here and has later workers run it. Returns what to tell the user."""
    heading = re.fullmatch(r"\s*set[-_ ]?up(?:\s+([\w.-]+))?\s*(#.*)?", line, re.IGNORECASE)
    if not heading:
        raise SettingsError(f"{USAGE} Settings go on a `%tfalloc` line, with one percent sign.")
    source = shell.transform_cell(text)
    if setup_cells.awaits(source):
        raise SettingsError("A set-up cell cannot use `await` outside a function.")
    request = getattr(shell.displayhook.exec_result, "info", None)
    origin = (heading[1] or "").lower(), getattr(request, "cell_id", None) or ""
    cell = setup_cells.run_first(source, shell.user_ns, Dispatcher(shell.user_ns).reduce)
    _origins[cell.id] = origin
    cells = list(setup_cells.cells)
    index = _replaced_by(cell, cells)
    is_empty = all(isinstance(node, ast.Pass) for node in ast.parse(source).body)
    cells[index : index + 1] = [] if is_empty else [cell]
    is_new = index == len(setup_cells.cells)
    setup_cells.put_in_force(cells)
    if is_empty:
        return "This set-up cell is empty." if is_new else f"Removed set-up cell {index + 1}."
    verb = "Added" if is_new else "Replaced"
    said = f"{verb} set-up cell {index + 1}. Each worker runs it before its next cell."
    return said if any(origin) else f"{said} {_UNNAMED}"


def _replaced_by(new: SetupCell, cells: list[SetupCell]) -> int:
    """Returns the position of the cell that `new` replaces, or else the end of the list.

    That is the cell with the same name, else with the same id in the notebook, else the same code.
    """
    for kind, mark in enumerate(_marks(new)):
        known = [_marks(old)[kind] for old in cells]
        if mark and mark in known:
            return known.index(mark)
    return len(cells)


def _marks(cell: SetupCell) -> tuple[str, str, str]:
    return *_origins[cell.id], cell.source


def listing() -> str:
    """Returns a line for each set-up cell, under a heading, or "" if there is none."""
    lines = []
    for number, cell in enumerate(setup_cells.cells, 1):
        code = [line.strip() for line in cell.source.splitlines() if line.strip()]
        first = next((line for line in code if not line.startswith(("import ", "from "))), code[0])
        name = _origins.get(cell.id, ("",))[0]
        more = f" ({len(code)} lines)" if len(code) > 1 else ""
        lines.append(f"  {number}. {name + ': ' if name else ''}{first[:70]}{more}")
    return "\n".join(["Set-up cells, which every worker runs first:", *lines, ""]) if lines else ""


def clear() -> None:
    """Forgets the set-up cells. What they have done in the kernel stays."""
    setup_cells.put_in_force([])
    _origins.clear()
