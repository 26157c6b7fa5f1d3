"""Tells the monitor what only the kernel knows: when its last cell ended, and what is at stake."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfalloc_magic.activity import unfinished_work
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.registry import CellNote
from tfalloc_magic.monitor.questions import Answerer
from tfalloc_magic.shares.process import this_process

if TYPE_CHECKING:
    from tfalloc_magic.workers.manager import WorkerManager


class SidebarLink:
    """One shell's note in the registry, and its answers. `manager` is None until there is one."""

    def __init__(self, shell: Any, manager: Callable[[], WorkerManager | None]) -> None:
        self._shell, self._manager = shell, manager
        self._running: set[int] = set()
        """The cells that are running, by the id of their `ExecutionInfo`."""
        self._note = CellNote(os.getpid())
        self._note.post(busy=shell.displayhook.exec_result is not None)
        self._hooks = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)
        self._answerer = Answerer(
            {
                "kernel": self._describe_kernel,
                "worker": self._describe_worker,
                "release": self._forecast,
                "held": self._held,
                "give up": _give_up_share,
            }
        )

    def close(self) -> None:
        """Leaves the shell as it was."""
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)
        self._note.withdraw()
        self._answerer.close()

    def _before_cell(self, info: Any) -> None:
        if info.store_history:  # VS Code's own requests are not silent, but stay out of that.
            self._running.add(id(info))
            self._note.post(busy=True)

    def _after_cell(self, result: Any) -> None:
        info = getattr(result, "info", None)  # A cell that was cancelled has no result.
        if info is None or info.store_history:
            self._running = self._running - {id(info)} if info else set()
            self._note.post(busy=bool(self._running))

    def _describe_kernel(self) -> dict[str, list[str]]:
        """Returns the kernel's variables, and the threads, tasks and processes at work in it."""
        from tfalloc_magic.transfer.sync.variables import variables_in  # Loading must be quick.

        found = variables_in(self._shell.user_ns).items()
        return {
            "variables": [name for name, value in found if type(value) is not types.ModuleType],
            "work": [work for work in unfinished_work() if work != "the main thread"],
        }

    def _describe_worker(self) -> dict[str, Any] | None:
        """Returns what the death of the cells' worker would cost. A busy one cannot list work."""
        from tfalloc_magic.workers.protocol import AskBusy
        from tfalloc_magic.workers.session import State

        if not ((manager := self._manager()) and (session := manager.session)):
            return None
        lost, reverted = session.losses()
        work = manager.ask(AskBusy()) if session.state is State.IDLE else None
        return {"pid": session.handle.pid, "lost": lost, "reverted": reverted, "work": work}

    def _forecast(self) -> list[str] | None:
        """Returns a sentence for each thing that a release would end or lose."""
        manager = self._manager()
        return manager.if_idle(lambda s, request: s.forecast(request)) if manager else None

    def _held(self) -> list[str]:
        """Returns the variables for which an idle worker has been kept from its release."""
        from tfalloc_magic.workers.session import State

        session = (manager := self._manager()) and manager.session
        return list(session.held) if session and session.state is State.IDLE else []


def _give_up_share() -> bool:
    """Ends the reservation of a `%tfalloc` line. A framework that starts later reserves anew."""
    if this_process.hold.ticket is None or cuda.contexts():
        return False
    this_process.hold.replace_reservations([])
    return True
