"""Tells the monitor what only the kernel knows.

That is when its last cell ended, what an action would cost, and under VS Code, which has no
server, which notebook it serves.
"""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.notebooks import Publisher
from tfalloc_magic.gpus.registry import Label, Posting, Signs, cell_note
from tfalloc_magic.monitor.questions import Answerer
from tfalloc_magic.shares import upkeep
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.tracker import Request, tracker

if TYPE_CHECKING:
    from tfalloc_magic.isolation.kernel import Isolation


class SidebarLink:
    """One shell's entries in the registry, and its answers. `isolation` is None until used."""

    def __init__(self, shell: Any, isolation: Callable[[], Isolation | None]) -> None:
        self._isolation = isolation
        self._shell, self._publisher, self._note = shell, Publisher(), Signs()
        self._label = Posting(Label(os.getpid(), "kernel", os.getpid()))
        self._stop_listening = tracker.listen(self._update, self._update)
        self._update(Request("cell"))
        self._answerer = Answerer(
            {
                "kernel": self._describe_kernel,
                "worker": lambda: (used := isolation()) and used.describe_worker(),
                "release": lambda: (used := isolation()) and used.forecast(),
                "held": lambda: used.held_for() if (used := isolation()) else [],
                "give up": _give_up_share,
                "variables": self._variables,
                "trim": self._trim,
            }
        )

    def close(self) -> None:
        """Leaves the shell as it was."""
        self._stop_listening()
        self._publisher.publish({})
        self._note.withdraw()
        self._answerer.close()
        self._label.withdraw()

    def _update(self, request: Request) -> None:
        """Posts whether a cell runs, and publishes the path that VS Code puts in a variable."""
        if request.kind == "cell":
            self._note.replace([cell_note(os.getpid(), tracker.is_serving("cell"))])
        # The name stays if the variable goes, as at `%reset`.
        if type(path := self._shell.user_ns.get("__vsc_ipynb_file__")) is str:
            with suppress(AttributeError):  # A terminal's shell has no kernel.
                self._publisher.publish({self._shell.kernel.parent.abs_connection_file: path})

    def _describe_kernel(self) -> dict[str, list[str]]:
        """Returns the kernel's variables, and the threads, tasks and processes at work in it."""
        from tfalloc_magic.isolation.activity import unfinished_work
        from tfalloc_magic.isolation.values.analysis import variables_in

        found = variables_in(self._shell.user_ns).items()
        return {
            "variables": [name for name, value in found if type(value) is not types.ModuleType],
            "work": [work for work in unfinished_work() if work != "the main thread"],
        }

    def _variables(self) -> list[tuple[str, int]] | None:
        """Returns the names and sizes that `%tfalloc vars` lists, unless code is running."""
        if (own := upkeep.variable_sizes()) is None:
            return None
        of_worker = (used := self._isolation()) and used.ask_of_memory("sizes")
        return sorted([*own, *(of_worker or ())], key=lambda pair: -pair[1])

    def _trim(self) -> str | None:
        if tracker.is_serving("cell", "widget"):
            return None
        if not (of_worker := (used := self._isolation()) and used.ask_of_memory("trim")):
            return upkeep.trim_now()
        return f"Worker: {of_worker}" + (f"\nKernel: {upkeep.trim_now()}" * upkeep.holds_gpu())


def _give_up_share() -> bool:
    """Ends the reservation of a `%tfalloc` line. A framework that starts later reserves anew."""
    if not this_process.hold.will_lapse() or cuda.contexts():
        return False
    this_process.hold.replace_reservations([])
    return True
