"""Runs a notebook's cells in workers.

    inputs ──> worker ──> output, displays, questions ──> Relay ──> the notebook's own IPython
                  └─────> values ──> the notebook's variables

An *isolated* cell begins with `%%tf_isolated`, and its values come back when it ends. A *routed*
cell is an ordinary one under `isolate=all`, whose values stay in the worker until its release.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from IPython.core.error import UsageError

from tfalloc_magic.isolation.activity import any_side_work
from tfalloc_magic.isolation.cells import advice, release_notices
from tfalloc_magic.isolation.cells.manager import WorkerManager
from tfalloc_magic.isolation.cells.parked_help import ParkedHelp
from tfalloc_magic.isolation.cells.relay import GaugeRelay, Relay
from tfalloc_magic.isolation.cells.session import WorkerSession
from tfalloc_magic.isolation.frameworks import preloading
from tfalloc_magic.isolation.ipython_compat import override
from tfalloc_magic.isolation.values import analysis, buffers
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.handle import PendingRequest, Stopped
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import ErrorReport
from tfalloc_magic.isolation.workers.shell_state import KernelShellState
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.environment import LOG_LEVEL, MASK
from tfalloc_magic.shares.watch import watch
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.tracker import Request, tracker


class CellError(Exception):
    """The cell's own error, as the worker formatted it."""

    traceback: list[str]

    def _render_traceback_(self) -> list[str]:
        return self.traceback


def _divert_debugger(shell: Any, debug_in_worker: Callable[[], bool]) -> Callable[[], None]:
    """Makes `%debug` enter the worker that had the last error. Returns what undoes that.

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


@dataclass
class _Run:
    """One cell on its way through a worker."""

    source: str
    """The cell as Python."""
    settings: Settings
    session: WorkerSession
    request: PendingRequest
    relay: Relay
    hint: str | None = None
    """How isolation may have caused the cell's error."""


class CellRunner:
    """Runs the cells of one shell in its `WorkerManager`'s worker."""

    def __init__(self, shell: Any) -> None:
        self.manager = WorkerManager(shell.user_ns, self._relay_between_cells)
        self._shell, self._shell_state = shell, KernelShellState(shell)
        self._requests_since_routed: int | None = None
        """The kernel's requests since the last cell, if that was routed."""
        self._stop_listening = tracker.listen(self._before_request, self._after_request)
        self._failed: tuple[WorkerSession, Settings] | None = None
        """Where the latest error of a cell was raised."""
        self._undo = [ParkedHelp(shell).close, _divert_debugger(shell, self._debug)]

    def _debug(self) -> bool:
        """Runs `%debug` in the worker that had the latest error, if that is still kept."""
        if not self._failed or self._failed[0] is not self.manager.session:
            return False
        settings = replace(self._failed[1], keep=True, timeout=None, tail=None, logfile=None)
        self.run_isolated("%debug", settings, "", is_plain=True)
        return True

    def _relay_between_cells(self, interrupts: Interrupts) -> Relay:
        return Relay(Settings(), interrupts, self.manager.forward)

    def _before_request(self, request: Request) -> None:
        if self._requests_since_routed is not None:
            self._requests_since_routed += 1
        if threading.current_thread() is threading.main_thread():  # Not in a subshell.
            self.manager.commit_released()
        if request.kind == "cell":  # Nobody would see the news elsewhere.
            self.manager.report()

    def _after_request(self, request: Request) -> None:
        _free_overwritten_files(request)
        if request.kind == "cell" and threading.current_thread() is threading.main_thread():
            self.manager.free_deleted()

    def close(self) -> None:
        """Releases the kept worker, and leaves the shell as it was."""
        self.manager.release()
        self.manager.refuse_if_held("The extension stays loaded")
        self.manager.close()
        self._stop_listening()
        for undo in self._undo:
            undo()

    def run_isolated(self, code: str, settings: Settings, heading: str, is_plain: bool) -> None:
        """Runs a `%%tf_isolated` cell, and brings its values back.

        A cell that `is_plain` asks nothing of its worker, so a held one will do.
        """
        source = self._as_python(code)
        self._refuse_misspellings(source, settings)
        with self._running(source, settings, GaugeRelay, any_held=is_plain) as run:
            session, self._requests_since_routed = run.session, None
            outcome = self._execute(run, code, heading, session.link.send_inputs)
            # A cell that a typo kept from running must not end what earlier cells have kept.
            is_typo = session.was_kept and outcome.error and not analysis.parse(source)
            if (settings.keep or is_typo) and not run.request.release_wanted:
                session.fetch(run.request, settings.outputs)
            else:
                asked = settings.keep and run.request.release_wanted
                occasion = release_notices.REQUESTED if asked else release_notices.END_OF_CELL
                session.release(run.request, occasion, settings.outputs)
            self._finish(run, outcome)

    def _refuse_misspellings(self, source: str, settings: Settings) -> None:
        shell = self._shell
        cell = settings, source, shell.user_ns, shell.history_manager.input_hist_raw
        if advice.misspelling(*cell):
            self.manager.refresh()  # The variable may be only in a kept worker.
            if error := advice.misspelling(*cell):
                raise error

    def _as_python(self, code: str) -> str:
        try:
            return str(self._shell.transform_cell(code))
        except Exception:  # The worker will report the error, as IPython does.
            return ""

    def run_routed(self, code: str, settings: Settings) -> None:
        """Runs an ordinary cell in the kept worker. `settings.keep` must be on."""
        with self._running(self._as_python(code), settings, Relay) as run:
            session, link = run.session, run.session.link
            if not session.has_namespace:
                send = link.send_namespace
            elif self._requests_since_routed == 1:  # Only this cell, so nothing has changed here.
                send = link.send_unchanged
            else:
                send = link.send_inputs
            self._requests_since_routed = None  # If the inputs do not arrive, they are sent again.
            outcome = self._execute(run, code, "", send)
            session.has_namespace, self._requests_since_routed = True, 0
            # A variable that was set too late takes a new worker, unless it is one of these two.
            if {*outcome.late_variables} - {MASK, LOG_LEVEL}:
                session.release(run.request, release_notices.OTHER_SETTINGS)
            elif run.request.release_wanted:
                session.release(run.request, release_notices.REQUESTED)
            else:
                link.last_value = link.result_placeholder() if run.relay.showed_result else None
            self._finish(run, outcome)

    @contextmanager
    def _running(
        self, source: str, settings: Settings, kind: type[Relay], any_held: bool = False
    ) -> Iterator[_Run]:
        """Finds a worker for the block, and afterwards ends the cell's output."""
        with self.manager.using() as interrupts:
            self.manager.report(interrupts)
            relay, session = kind(settings, interrupts, self.manager.forward), None
            try:
                with exit_reasons.explaining_os_errors():
                    self._prepare_imports(source, relay, interrupts)
                    session = self.manager.session_for(settings, relay, interrupts, any_held)
                    request = PendingRequest(session.handle, relay, interrupts, settings.timeout)
                    yield _Run(source, settings, session, request, relay)
            except KeyboardInterrupt as interrupt:
                raise Stopped(str(interrupt) or "Interrupted before the cell started.") from None
            finally:
                relay.close()
                if session and isinstance(relay, GaugeRelay):
                    stays = "held" if session.held else "kept"
                    outcome = stays if session.alive else "released"
                    relay.show_summary(outcome, session.link.costliest)

    def _prepare_imports(self, source: str, relay: Relay, interrupts: Interrupts) -> None:
        """Releases a kept worker whose template has fixed what the cell sets before its imports."""
        if not (kept := self.manager.session):
            preloading.forget_presets()
        if preloading.note_cell(source) and kept and not kept.held:
            request = PendingRequest(kept.handle, relay, interrupts)
            kept.release(request, release_notices.OTHER_SETTINGS)

    def _execute(
        self,
        run: _Run,
        code: str,
        heading: str,
        send: Callable[[str, list[str]], tuple[Payload, list[str]]],
    ) -> protocol.CellFinished:
        """Sends the inputs with `send`, one of the link's methods, and waits for the cell's end."""
        source, keep = run.source, bool(run.settings.keep)
        context = self._shell_state.context(source, autoreload=keep)
        assert context.shell is not None
        extra = [*(run.settings.inputs or ()), *(name for *_, name in context.shell.own_magics)]
        run.session.handle.post(protocol.SetLabel("kept" if keep else "worker", context.count))
        run.relay.supply = run.session.link.send_missing

        def pack() -> tuple[protocol.RunCell, list[str]]:
            inputs, notices = send(source, extra)
            return protocol.RunCell(inputs, code, heading, context, run.settings.wait), notices

        with watch.over_worker(run.session.handle.plan):
            outcome = run.session.run_cell(run.request, source, pack)
        run.request.tell(map(_too_late, outcome.late_variables))
        if outcome.error:
            run.hint = advice.hint_for(outcome.error, run.session.link.withholds)
            self._failed = run.session, run.settings
        return outcome

    def _finish(self, run: _Run, outcome: protocol.CellFinished) -> None:
        """Does in the kernel what the cell did besides setting variables, and raises its error."""
        run.session.was_kept = True
        if run.relay.showed_result and (result := run.session.link.last_value) is not None:
            self._shell.displayhook.update_user_ns(result)
            self._shell.displayhook.fill_exec_result(result)
        self._shell_state.apply(outcome.shell)
        run.relay.perform(outcome.frontend_actions)
        run.session.follow_suspend(run.request, run.settings)
        for line in run.relay.postponed_magics:
            self._shell.run_line_magic("tfalloc", line)
        _raise_if_failed(outcome.error, run)


def _free_overwritten_files(request: Request) -> None:
    """Keeps the kernel from holding a returned array twice, once a cell has overwritten it."""
    if request.kind == "cell" and (regions := buffers.overwritten()) and not any_side_work():
        for region in regions:
            buffers.detach(region)


def _too_late(name: str) -> str:
    if name == MASK:
        return f"A worker's GPU is chosen with gpu=, not by setting {MASK} in it."
    framework = "JAX" if name.startswith("JAX_") else "TensorFlow"
    return (
        f"{framework} was already imported when this cell set {name}. "
        "It takes effect in the next worker."
    )


def _raise_if_failed(error: ErrorReport | None, run: _Run) -> None:
    """Raises the cell's error, timeout or interrupt, so that it is shown once and stops Run All."""
    request, relay = run.request, run.relay
    if request.timed_out:
        timeout = request.timeout_error("was interrupted. What it had done so far is kept")
        where = error.traceback[:-1] if error and error.traceback else []
        lines = [*where, *timeout._render_traceback_()]
        timeout._render_traceback_ = lambda: lines  # type: ignore[method-assign]
        relay.log(lines)
        raise timeout
    if error is None:
        if request.interrupt_missed:
            raise Stopped("The cell had already finished, and its results are kept.")
        return
    if error.traceback is None:
        raise UsageError(error.text)
    remedy = exit_reasons.advice_for_error(error, request.handle.plan) or run.hint
    # Frontends show the name of the class, whose original may not be importable here.
    failure = type(error.name, (CellError,), {})("\n".join(filter(None, [error.text, remedy])))
    failure.traceback = [*error.traceback, *([f"\ntfalloc: {remedy}"] if remedy else [])]
    relay.log(failure.traceback)
    raise failure
