"""Overrides the private methods of ipykernel's shell, for a worker.

If a release stops calling one of them, an error is shown twice or a worker keeps a copy of its
output. Nothing else depends on them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell


class QuietShell(ZMQInteractiveShell):
    """A shell that leaves it to the kernel to show a cell's error and to keep its history."""

    withheld: list[tuple[Any, list[str] | None]] | None = None
    """While a cell runs: the errors that may be the one that ends it, each with its traceback."""

    def _withholds(self, error: Any, lines: list[str] | None) -> bool:
        """Keeps the error back, unless the cell goes on or the debugger is about to start."""
        result = self.displayhook.exec_result
        ends_cell = result is None or result.error_in_exec is error
        if self.withheld is None or self.call_pdb or not ends_cell:
            return False
        self.withheld.append((error, lines))
        return True

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        if not self._withholds(evalue, stb):
            super()._showtraceback(etype, evalue, stb)  # type: ignore[no-untyped-call]

    def show_usage_error(self, exc: Any) -> None:
        if not self._withholds(exc, None):
            super().show_usage_error(exc)  # type: ignore[no-untyped-call]

    def show_withheld(self, error: Any, lines: list[str] | None) -> None:
        """Shows an error that turned out not to end the cell."""
        if lines is None:
            self.show_usage_error(error)
        else:
            self._showtraceback(type(error), error, lines)

    def enable_gui(self, gui: Any = None) -> None:
        """Does nothing for `%matplotlib`, as a worker runs no GUI's loop between cells."""

    @contextmanager
    def _tee(self, channel: Any) -> Iterator[None]:
        """Keeps no copy of the output, as IPython 9 would. The kernel has one."""
        yield

    def _format_exception_for_storage(self, exception: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Keeps no copy of a traceback either, since formatting it twice is slow."""
        return {"ename": type(exception).__name__, "evalue": "", "traceback": []}
