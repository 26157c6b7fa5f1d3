"""Implements `%%tfalloc setup`: runs the cell, and decides which earlier one it replaces."""

import ast
import difflib
import re
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.transfer.codec.dispatch import Dispatcher
from tfalloc_magic.transfer.state import setup_cells
from tfalloc_magic.transfer.state.setup_cells import SetupCell

USAGE = "Write `%%tfalloc setup`, or `%%tfalloc setup NAME`, with the code on the lines below it."
_origins: dict[str, tuple[str, str]] = {}
"""By the id of a set-up cell: the name that it was given, and its id in the notebook."""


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
    return f"{verb} set-up cell {index + 1}. Each worker runs it before its next cell."


def _replaced_by(new: SetupCell, cells: list[SetupCell]) -> int:
    """Returns the position of the cell of which this is an edit, or else the end of the list."""
    name, place = _origins[new.id]

    def likeness(old: SetupCell) -> float:
        old_name, old_place = _origins[old.id]
        if (name and name == old_name) or (place and place == old_place):
            return 3
        if old.source == new.source:
            return 2
        # A terminal, for one, does not say which cell it runs.
        is_unknown = not (name or old_name or (place and old_place))
        return _similarity(old.source, new.source) if is_unknown else 0

    best = max(cells, key=likeness, default=None)
    return cells.index(best) if best and likeness(best) > 0.6 else len(cells)


def _similarity(first: str, second: str) -> float:
    """Returns the part of two cells' statements that have the same subject."""
    old, new = _subjects(first), _subjects(second)
    return difflib.SequenceMatcher(None, old, new).ratio() if old and new else 0


def _subjects(source: str) -> list[str]:
    """Returns what each statement sets, defines or calls. Unrelated cells share their imports."""
    subjects = []
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([target, *_]) | ast.AnnAssign(target):
                subjects.append(ast.unparse(target))
            case ast.Expr(ast.Call(callee, arguments, keywords)):
                # `config.update("a", 1)` and `config.update("b", 1)` are about different things.
                about = [
                    *arguments[: len(arguments) > 1],
                    *(ast.Name(str(k.arg)) for k in keywords),
                ]
                subjects.append(" ".join(map(ast.unparse, [callee, *about])))
            case ast.FunctionDef(name) | ast.ClassDef(name):
                subjects.append(name)
            case ast.Import() | ast.ImportFrom():
                pass
            case _:
                subjects.append(ast.unparse(node).partition("\n")[0])
    return subjects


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
