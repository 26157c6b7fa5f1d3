"""Takes the later statements away from a cell that IPython has begun to run.

IPython has no hook between two statements, and its record of the current cell is shared with
subshells. So this reads the variables of its loop, in this thread's innermost `run_ast_nodes`.
"""

import ast
import inspect
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.private_names import MissingName


@dataclass
class RunningCell:
    """A call of `run_ast_nodes` that is under way."""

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
