"""Makes `%debug` enter the worker in which the last error was raised, or say that it has gone."""

import sys
from collections.abc import Callable
from typing import Any

from tfalloc_magic.ipython_compat.overrides import override
from tfalloc_magic.notices import say


class CellError(Exception):
    """The cell's own error, as the worker formatted it."""

    traceback: list[str]

    def _render_traceback_(self) -> list[str]:
        return self.traceback


def divert(shell: Any, debug_in_worker: Callable[[], bool]) -> Callable[[], None]:
    """Diverts the shell's debugger, and returns the function that undoes that.

    `debug_in_worker` returns False if that worker has gone.
    """
    in_kernel = shell.debugger

    def debugger(force: bool = False) -> None:
        error = getattr(sys, "last_value", None)
        if not isinstance(error, CellError):
            in_kernel(force)
        # While the error is being shown, the caller is `%pdb`, which the worker has served.
        elif force and sys.exc_info()[1] is not error and not debug_in_worker():
            say(
                "The worker in which that error was raised has ended, and its frames with it. "
                "Run the cell again with `%%tf_isolated keep`, or after `%pdb on`."
            )

    return override(shell, "debugger", debugger)
