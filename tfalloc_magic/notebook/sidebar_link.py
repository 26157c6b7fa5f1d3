"""Tells the monitor what only the kernel knows: when its last cell ended, and what is at stake."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.registry import CellNote
from tfalloc_magic.monitor.questions import Answerer
from tfalloc_magic.shares import upkeep
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.tracker import Request, tracker

if TYPE_CHECKING:
    from tfalloc_magic.isolation.kernel import Isolation


class SidebarLink:
    """One shell's note in the registry, and its answers. `isolation` is None until it is used."""

    def __init__(self, shell: Any, isolation: Callable[[], Isolation | None]) -> None:
        self._shell, self._isolation = shell, isolation
        self._note = CellNote(os.getpid())
        self._note.post(busy=tracker.is_serving("cell"))
        self._stop_listening = tracker.listen(self._post_note, self._post_note)
        self._answerer = Answerer(
            {
                "kernel": self._describe_kernel,
                "worker": self._describe_worker,
                "release": self._forecast,
                "held": self._held,
                "give up": _give_up_share,
                "variables": self._variables,
                "trim": self._trim,
            }
        )

    def close(self) -> None:
        """Leaves the shell as it was."""
        self._stop_listening()
        self._note.withdraw()
        self._answerer.close()

    def _post_note(self, request: Request) -> None:
        if request.kind == "cell":
            self._note.post(busy=tracker.is_serving("cell"))

    def _describe_kernel(self) -> dict[str, list[str]]:
        """Returns the kernel's variables, and the threads, tasks and processes at work in it."""
        from tfalloc_magic.isolation.activity import unfinished_work
        from tfalloc_magic.isolation.values.analysis import variables_in

        found = variables_in(self._shell.user_ns).items()
        return {
            "variables": [name for name, value in found if type(value) is not types.ModuleType],
            "work": [work for work in unfinished_work() if work != "the main thread"],
        }

    def _describe_worker(self) -> dict[str, Any] | None:
        return isolation.describe_worker() if (isolation := self._isolation()) else None

    def _forecast(self) -> Any:
        return isolation.forecast() if (isolation := self._isolation()) else None

    def _held(self) -> list[str]:
        return isolation.held_for() if (isolation := self._isolation()) else []

    def _variables(self) -> list[tuple[str, int]] | None:
        """Returns the names and sizes that `%tfalloc vars` lists, unless code is running."""
        if (own := upkeep.variable_sizes()) is None:
            return None
        return sorted([*own, *(self._ask_worker("sizes") or ())], key=lambda pair: -pair[1])

    def _trim(self) -> str | None:
        if tracker.is_serving("cell", "widget"):
            return None
        if not (of_worker := self._ask_worker("trim")):
            return upkeep.trim_now()
        return f"Worker: {of_worker}" + (f"\nKernel: {upkeep.trim_now()}" * upkeep.holds_gpu())

    def _ask_worker(self, action: Literal["trim", "sizes"]) -> Any:
        return isolation.ask_of_memory(action) if (isolation := self._isolation()) else None


def _give_up_share() -> bool:
    """Ends the reservation of a `%tfalloc` line. A framework that starts later reserves anew."""
    if not this_process.hold.will_lapse() or cuda.contexts():
        return False
    this_process.hold.replace_reservations([])
    return True
