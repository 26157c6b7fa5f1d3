"""Keeps the notebook's set-up cells, and runs them in a worker before its variables arrive."""

import ast
import inspect
import linecache
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import uuid4

from tfalloc_magic.isolation.state import baseline, library_changes
from tfalloc_magic.isolation.state.notebook_imports import muted
from tfalloc_magic.isolation.values import analysis, definitions, left_behind, modules
from tfalloc_magic.isolation.values.records import UNSET


class SetupCell(NamedTuple):
    """What a worker needs in order to run a set-up cell."""

    id: str
    source: str
    """The cell as Python, with its magics transformed."""
    own: tuple[str, ...]
    """The variables whose values each process makes for itself: definitions, connections…"""

    def compiled(self) -> types.CodeType:
        """Returns the code, whose source tracebacks and transfers can then find."""
        name = f"<set-up cell {self.id}>"
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        return compile(self.source, name, "exec", dont_inherit=True)

    def names_used(self) -> tuple[str, ...]:
        """Returns the variables that the cell, or a function in it, reads at any time."""
        return analysis.of_code(self.compiled())[0]


cells: list[SetupCell] = []
"""The set-up cells in force, in the order in which they run."""
_have_run: set[str] = set()
_running = ContextVar("running", default=False)


def is_running() -> bool:
    """Tells whether every process runs the present code, whose effects so need no transfer."""
    return _running.get()


@contextmanager
def running() -> Iterator[None]:
    """Marks a block as code that every process runs."""
    token = _running.set(True)
    try:
        yield
    finally:
        _running.reset(token)


def awaits(source: str) -> bool:
    """Tells whether a cell has an `await` outside any function, which a set-up cell cannot."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return bool(compile(source, "<cell>", "exec", flags).co_flags & inspect.CO_COROUTINE)


def run_first(source: str, namespace: dict[str, Any], reduce: left_behind.Reduce) -> SetupCell:
    """Runs a new set-up cell in the kernel, and returns it. It is not yet among the `cells`."""
    cell, before = SetupCell(uuid4().hex[:8], source, ()), dict(namespace)
    baseline.begin()
    with running(), library_changes.not_carried():
        exec(cell.compiled(), namespace)
    own = [
        name
        for name, value in namespace.items()
        if before.get(name, UNSET) is not value
        and (_is_definition(value) or left_behind.obstacle(value, reduce))
    ]
    cell = cell._replace(own=tuple(own))
    _adopt(cell, namespace)
    return cell


def _is_definition(value: Any) -> bool:
    """Tells whether a value is the notebook's function or class, which a library may now hold."""
    return issubclass(type(value), (type, types.FunctionType)) and value.__module__ == "__main__"


def _adopt(cell: SetupCell, namespace: dict[str, Any]) -> None:
    """Makes the cell's own values here stand for those in other processes."""
    _have_run.add(cell.id)
    for name in filter(namespace.__contains__, cell.own):
        value, key = namespace[name], f"{name}_{cell.id}"
        # In this way a class's attributes are still transferred. Those of ctypes cannot be.
        if issubclass(type(value), type) and type(value).__module__ != "_ctypes":
            definitions.register(value, key)
        else:
            setattr(modules.setup_values, key, value)


def put_in_force(new: list[SetupCell]) -> None:
    """Replaces the `cells`. What a dropped one has made is an ordinary value from now on."""
    cells[:] = new
    table, ids = vars(modules.setup_values), tuple(cell.id for cell in new)
    for key in [key for key in table if not key.endswith(ids)]:
        del table[key]


def pending() -> list[SetupCell]:
    """Returns the cells in force that this process has not run."""
    return [cell for cell in cells if cell.id not in _have_run]


def repeat(cell: SetupCell, namespace: dict[str, Any], bind: Callable[[str, Any], None]) -> str:
    """Runs a cell in a worker, silently. Returns a notice if it fails, and otherwise "".

    The notebook may since have changed the variables that it binds. So they replace none that is
    here, and go through `bind`, as the kernel's do, and not back to the kernel.
    """
    before, notice = dict(namespace), ""
    try:
        with running(), library_changes.not_carried(), muted(sys.stdout, sys.stderr):
            exec(cell.compiled(), namespace)
    except Exception as error:
        notice = (
            f"Set-up cell {cells.index(cell) + 1} failed in this worker, so the rest of it is not "
            f"in force: {type(error).__name__}: {error}"
        )
    _adopt(cell, namespace)
    made = {name: value for name, value in namespace.items() if name not in before}
    for name in made:
        del namespace[name]
    namespace.update(before)
    for name, value in made.items():
        bind(name, value)
    return notice
