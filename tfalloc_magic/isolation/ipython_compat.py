"""Holds the private names of IPython's shell that isolation uses, and overrides its methods."""

import ast
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import IPython

from tfalloc_magic.system.private_names import Attribute, MissingName, optional

FILENAME_MAP = Attribute("IPython's CachingCompiler", "_filename_map")
INSPECT = Attribute("IPython's InteractiveShell", "_inspect")
SHOW_TRACEBACK = Attribute("IPython's InteractiveShell", "_showtraceback")


def cell_numbers(shell: Any) -> dict[str, int]:
    """Returns the shell's own table of the execution count for each cell's file name."""
    if IPython.version_info < (8,):  # Its own tracebacks name files too.
        return {}
    with optional("tracebacks from a worker name files in place of cells"):
        return cast(dict[str, int], FILENAME_MAP(shell.compile))
    return {}


def show_traceback(shell: Any, name: str, text: str, lines: list[str]) -> None:
    """Shows an error that is already formatted. The public method formats it again."""
    with optional("errors that a worker's callbacks raise are shown as plain text"):
        SHOW_TRACEBACK(shell)(type(name, (Exception,), {}), text, lines)
        return
    print(*lines, sep="\n", file=sys.stderr)


def override(owner: Any, name: str, method: Any) -> Callable[[], None]:
    """Replaces a method on one instance, and returns the function that puts it back.

    If something else has since been put on top, it stays, so `method` must then be harmless.
    """
    before = vars(owner).get(name)
    setattr(owner, name, method)

    def undo() -> None:
        if vars(owner).get(name) is method:
            delattr(owner, name)
            if before is not None:
                setattr(owner, name, before)

    return undo


@dataclass
class RunningCell:
    """A call of `run_ast_nodes` that is under way, from which the later statements can be taken.

    IPython has no hook between two statements, and its record of the current cell is shared with
    subshells. So these fields are the variables of its loop, in this thread's innermost call.
    """

    statement: ast.stmt
    """The statement that is running."""
    name: str
    options: dict[str, Any]
    """The call's keyword arguments."""
    _queue: list[tuple[ast.stmt, str]]

    def take_rest(self) -> list[ast.stmt]:
        """Returns the later statements. IPython will pass only the first of them to `run_code`."""
        statements = [statement for statement, _mode in self._queue]
        following = statements.index(self.statement) + 1
        del self._queue[following + 1 :]
        return statements[following:]


def running_cell() -> RunningCell | None:
    """Returns the cell that this thread is running, if there is one."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "run_ast_nodes":
        frame = frame.f_back
    if frame is None:
        return None
    loop = frame.f_locals
    try:
        options = {name: loop[name] for name in ("interactivity", "compiler", "result")}
        return RunningCell(loop["node"], loop["cell_name"], options, loop["to_run"])
    except KeyError as error:
        raise MissingName(f"The variable {error} of IPython's run_ast_nodes") from None
