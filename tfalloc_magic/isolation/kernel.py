"""Isolates the cells of one shell. The magics and the sidebar reach workers only through this.

The module is imported at a notebook's first use of isolation, so no other notebook pays for it.
"""

import threading
from contextlib import suppress
from typing import Any, Literal

from tfalloc_magic.isolation.cells import setup_magic
from tfalloc_magic.isolation.cells.routing import Router
from tfalloc_magic.isolation.cells.session import DEFAULT_IDLE, State, WorkerSession, idle_limit
from tfalloc_magic.isolation.state import baseline
from tfalloc_magic.isolation.workers import local, protocol
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.units import format_duration


class Isolation:
    """One shell's isolated cells, set-up cells and kept worker, until `close`."""

    def __init__(self, shell: Any) -> None:
        baseline.begin()
        self._shell = shell
        self._router = Router(shell)
        self._runner = self._router.runner
        self._manager = self._runner.manager

    # For the magics

    def run_cell(self, line: str, cell: str, given: Settings) -> None:
        """Runs a `%%tf_isolated` cell, whose first `line` has `given` these settings."""
        heading = f"# %%tf_isolated {' '.join(line.split())}".rstrip() + "\n"
        is_plain = not given.pick(Scope.WORKER.keys).given()
        self._runner.run_isolated(cell, given.over(this_process.in_force()), heading, is_plain)

    def run_setup_cell(self, line: str, cell: str) -> str:
        """Runs a `%%tfalloc setup` cell, and returns the line to show."""
        self.refresh()  # The cell may read what only a kept worker has.
        return setup_magic.run(self._shell, line, cell)

    def list_setup_cells(self) -> str:
        """Returns the lines that `%tfalloc` shows about set-up cells, or "" if there is none."""
        return setup_magic.listing()

    def refresh(self) -> None:
        """Brings the notebook's variables up to date with the kept worker, which stays."""
        self._manager.refresh()

    def describe_routing(self) -> str:
        """Returns the answer to `isolate=all`."""
        settings, line = this_process.in_force(), "Cells now run in a kept worker"
        if (limit := idle_limit(settings)) < YEAR:
            return f"{line}, which is released after {format_duration(limit)} idle."
        if settings.idle is None and settings.suspend is None:
            return f"{line}, which is suspended after {format_duration(DEFAULT_IDLE)} idle."
        return f"{line}."

    def follow_settings(self, settings: Settings, line: str) -> None:
        """Applies `isolate` and `idle`, and starts the template that the next cell would need.

        `line` is that of the `%tfalloc` which has just changed the settings, or "".
        """
        if settings.isolate == "all":
            self._router.start(line)
        else:
            self._router.stop()
        self._manager.set_idle_limit(settings.idle)
        warming = threading.Thread(target=_warm, args=(settings,), name="tfalloc-warm", daemon=True)
        with suppress(RuntimeError):  # No thread is left. The next cell then starts the template.
            warming.start()

    def follow_suspend(self, settings: Settings) -> None:
        """Gives `suspend=` to the kept worker, if there is one."""
        self._manager.with_kept(WorkerSession.follow_suspend, settings)

    def suspend_or_resume(self, action: Literal["suspend", "resume"]) -> Any:
        """Has the kept worker do that now. Returns its answer, or None if there is no worker."""
        order = protocol.SetSuspend(this_process.in_force(), action)
        return self._manager.with_kept(WorkerSession.set_suspend, order)

    def look_after_memory(self, action: Literal["trim", "vars"]) -> str | None:
        """Has the kept worker do that. Returns the text to show, if there is a worker."""
        return self._manager.with_kept(WorkerSession.ask, protocol.Upkeep(action))

    def resize(self, settings: Settings) -> None:
        """Gives the kept worker the share in these settings, if it can take that in place."""
        self._manager.with_kept(WorkerSession.resize, settings)

    def preview_release(self) -> str | None:
        """Returns what a release would end or lose, or None if no worker is kept."""
        return self._manager.with_kept(WorkerSession.preview_release)

    def release(self) -> bool:
        """Serves `%tfalloc release`, and returns whether a worker was kept."""
        if has_ended := self._manager.release(give_up=True):  # A held one has had its notices.
            print("Released the kept worker; its values are parked.")
        return has_ended is not None

    def reset(self) -> None:
        """Releases the kept worker and forgets the set-up cells. A held worker makes this fail."""
        self._manager.release(give_up=True)
        self._manager.refuse_if_held("Nothing has been reset")
        setup_magic.clear()

    def close(self) -> None:
        """Releases the kept worker, and leaves the shell as it was. A held one makes this fail."""
        self._router.stop()
        self._runner.close()
        setup_magic.clear()

    # For the sidebar, which asks from a thread of its own

    def describe_worker(self) -> dict[str, Any] | None:
        """Returns what the death of the cells' worker would cost. A busy one cannot list work."""
        if not (session := self._manager.session):
            return None
        lost, reverted = session.losses()
        work = self._manager.ask(protocol.AskBusy()) if session.state is State.IDLE else None
        return {"pid": session.handle.pid, "lost": lost, "reverted": reverted, "work": work}

    def ask_of_memory(self, action: Literal["trim", "sizes"]) -> Any:
        """Returns the kept worker's answer to the sidebar, or None unless there is an idle one."""
        return self._manager.ask(protocol.Upkeep(action))

    def forecast(self) -> Any:
        """Returns a sentence for each thing that a release would end or lose, or else None."""
        return self._manager.if_idle(WorkerSession.forecast)

    def held_for(self) -> list[str]:
        """Returns the variables for which an idle worker is held."""
        session = self._manager.session
        return list(session.held) if session and session.state is State.IDLE else []


def _warm(settings: Settings) -> None:
    with suppress(Exception):  # The next cell will say why the template does not start.
        local.warm(settings)
