"""Follows one worker that runs a notebook's cells, from its start to its end.

             ┌──────┐  watch   ┌──────┐
    start ──>│READY │─────────>│ IDLE │
             │      │<─────────│      │
             └┬──^─┬┘   wake   └──┬───┘
      request │  │ │ release      │ the timer, or the sidebar
             ┌v──┴┐└─────>┌───────v─┐       ┌────────┐  commit  ┌──────┐
             │BUSY│       │RELEASING│──────>│RELEASED│─────────>│CLOSED│
             └────┘       └─────────┘       └────────┘          └──────┘

A release that the worker refuses goes back to where it came from, and a death leads from any state
to CLOSED. In IDLE, and in a release that began there, the session belongs to its `IdleMonitor`.
That thread never touches the notebook's variables, so the values wait in RELEASED for the kernel's
next request.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.transfer.sync.link import KernelLink
from tfalloc_magic.transfer.wire.payload import Payload
from tfalloc_magic.workers import exit_reasons, protocol
from tfalloc_magic.workers.handle import Handle, Listener
from tfalloc_magic.workers.idle_monitor import IdleMonitor, NextCheck
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.request import PendingRequest, Stopped

DEFAULT_IDLE = 300.0
"""Seconds until a kept worker is released, unless `idle` says otherwise."""

_RECHECK = 1.0
"""Seconds between two looks at the work that keeps an idle worker from its release."""

Sender = Callable[[], tuple[Payload, list[str]]]
"""Packs a cell's inputs, and returns them with the notices about them."""


class State(Enum):
    READY = auto()
    """The kernel is using the worker, and has no request under way."""
    BUSY = auto()
    """The worker runs a cell, answers a question or returns values."""
    IDLE = auto()
    """The worker is kept between cells."""
    RELEASING = auto()
    """The worker returns its values for the last time."""
    RELEASED = auto()
    """The worker has been told to exit, and its values are not yet in the notebook."""
    CLOSED = auto()


_TRANSITIONS = {
    State.READY: {State.BUSY, State.IDLE, State.RELEASING},
    State.BUSY: {State.READY},
    State.IDLE: {State.READY, State.RELEASING},
    State.RELEASING: {State.RELEASED, State.READY, State.IDLE},
}


class WorkerSession:
    """A worker, its state, and the record of what it holds that the notebook does not."""

    def __init__(self, handle: Handle, settings: Settings, namespace: dict[str, Any]) -> None:
        self.state = State.READY
        self.handle = handle
        self.link = KernelLink(namespace)
        self.idle_limit = DEFAULT_IDLE
        self.has_namespace = False
        """Whether it has been sent all variables, and not only those that its cells read."""
        self.unreturned: list[str] = []
        """The source of the cells that have run since values last came back."""
        self.news: list[str] = []
        """Notices that arose while no cell was running."""
        self._cells_run = 0
        self._waited_for_work = False
        self._settings = settings.pick(Scope.WORKER.keys)
        self._monitor: IdleMonitor | None = None
        self._released: protocol.Values | None = None

    @property
    def alive(self) -> bool:
        """Whether the worker can still be given work."""
        return self.state in _TRANSITIONS

    def suits(self, settings: Settings) -> bool:
        """Returns whether a cell with these settings may run in this worker."""
        return settings.pick(Scope.WORKER.keys) == self._settings

    def _enter(self, state: State) -> None:
        assert state in _TRANSITIONS[self.state], f"{self.state} cannot lead to {state}"
        self.state = state

    @contextmanager
    def _serving(self, request: PendingRequest, state: State) -> Iterator[None]:
        """Is in `state` for the block. If that fails, the error says what died with the worker."""
        before = self.state
        self._enter(state)
        try:
            yield
        except BaseException as error:
            if request.refused and self._cells_run:  # It may hold the only copy of some values.
                self._enter(before)
                raise
            losses = self._losses()
            self.close()
            traceback.clear_frames(error.__traceback__)  # They may hold large values.
            if isinstance(error, TfallocError | Stopped):
                raise type(error)(f"{error}\n{losses}") from None
            raise
        if self.state is State.BUSY:
            self._enter(before)

    def run_cell(
        self,
        request: PendingRequest,
        source: str,
        send: Sender,
        message: Callable[[Payload], protocol.RunCell],
    ) -> protocol.CellFinished:
        """Sends a cell's inputs, and runs it. `source` is the cell as Python."""
        with self._serving(request, State.BUSY):
            request.listener.on_ready(self.handle)
            # Half a send would leave a kept worker's link out of step. A new one can be dropped.
            with nullcontext() if self._cells_run else request.interrupts.abortable():
                payload, notices = send()
            self.unreturned.append(source)
            for text in notices:
                request.listener.notice(text)
            outcome = request.send(message(payload), protocol.CellFinished)
            request.listener.on_finished(self.handle)
        return outcome

    def count_cell(self) -> None:
        """Notes that a cell is over and the worker stays, so that its death now costs more."""
        self._cells_run += 1

    def ask(self, request: PendingRequest, question: protocol.Message) -> Any:
        """Returns the worker's answer to a question between cells."""
        with self._serving(request, State.BUSY):
            return request.send(question, protocol.Answer).value

    def fetch(self, request: PendingRequest, only: tuple[str, ...] | None = None) -> list[str]:
        """Updates the notebook from the worker, which stays. Returns the notices."""
        with self._serving(request, State.BUSY):
            return self._commit(request.send(protocol.Collect(only), protocol.Values))

    def release(self, request: PendingRequest, only: tuple[str, ...] | None = None) -> list[str]:
        """Updates the notebook from the worker, and ends that. Returns the notices."""
        with self._serving(request, State.RELEASING):
            notices = self._commit(self._collect_final(request, only))
        self.state = State.CLOSED
        request.await_exit()
        return notices

    def _collect_final(
        self, request: PendingRequest, only: tuple[str, ...] | None = None
    ) -> protocol.Values:
        values = request.send(protocol.CollectFinal(only), protocol.Values)
        self.handle.post(protocol.Exit())
        self._enter(State.RELEASED)
        return values

    def _commit(self, values: protocol.Values) -> list[str]:
        """Puts collected values in the notebook, and returns the notices."""
        notices = self.link.receive(values.payload)
        self.unreturned.clear()
        if values.unfinished:
            notices.append(
                "These were still running, and ended with the worker: "
                f"{', '.join(values.unfinished)}. Wait for them in the cell, or use keep."
            )
        return notices

    def watch(self, listener: Listener) -> None:
        """Hands the worker to an idle monitor, until `wake`."""
        self._enter(State.IDLE)
        self._waited_for_work = False
        self._monitor = IdleMonitor(
            self.handle, listener, self.idle_limit, lambda event: self._on_idle(event, listener)
        )

    def wake(self) -> None:
        """Takes the worker back from its idle monitor. It first waits for a release under way."""
        if self._monitor:
            self._monitor.stop()
            self._monitor = None
        if self.state is State.IDLE:
            self._enter(State.READY)

    def _on_idle(self, event: protocol.Message | None, listener: Listener) -> NextCheck | None:
        """Acts on the monitor's finding, and returns what it should wait for next."""
        request = PendingRequest(self.handle, listener, Interrupts())
        try:
            if isinstance(event, protocol.Exited):
                raise TfallocError(exit_reasons.explain(event, self.handle.plan, ""))
            if event is None and (work := request.send(protocol.AskBusy(), protocol.Answer).value):
                self._waited_for_work = True
                return _RECHECK, work[0]
            if event is None and self._waited_for_work:  # The idle time begins only now.
                self._waited_for_work = False
                return self.idle_limit, ""
            self._enter(State.RELEASING)
            self._released = self._collect_final(request)
        except (TfallocError, OSError) as error:
            if request.refused:
                self.state = State.IDLE
                self.news[:] = [f"The idle worker was not released: {error}"]
                return max(self.idle_limit, 60), ""
            self.news.append(f"{error} {self._losses()}")
            self.close()
        else:
            request.await_exit()
        return None

    def commit_released(self) -> None:
        """Puts the values of an idle release in the notebook, if any are waiting."""
        values, self._released = self._released, None
        if values:  # The monitor's thread may still be waiting for the worker's exit.
            try:
                self.news += self._commit(values)
            except (TfallocError, OSError) as error:
                self.news.append(f"{error} {self._losses()}")
            self.state = State.CLOSED
            self.link.close()

    def close(self) -> None:
        """Kills the worker, if it still runs."""
        self.state = State.CLOSED
        self.link.close()
        self.handle.close()

    def _losses(self) -> str:
        """Says what the worker's death has cost."""
        if not self._cells_run:
            return "The variables are as they were before the cell."
        lost, reverted = self.link.losses(self.unreturned)
        sentences = []
        if lost:
            sentences.append(f"Lost with the kept worker: {', '.join(lost)}.")
        if reverted:
            sentences.append(f"Back at their last parked state: {', '.join(reverted)}.")
        return " ".join(sentences) or "The variables are at their last parked state."
