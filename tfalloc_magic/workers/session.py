"""Follows one worker that runs a notebook's cells, from its start to its end.

             ┌──────┐  watch   ┌──────┐
    start ──>│READY │─────────>│ IDLE │
             │      │<─────────│      │
             └┬──^─┬┘   wake   └──┬───┘
      request │  │ │ release      │ the timer, or the sidebar
             ┌v──┴┐└─────>┌───────v─┐  Exit  ┌────────┐      ┌──────┐
             │BUSY│       │RELEASING│───────>│RELEASED│─────>│CLOSED│
             └────┘       └─────────┘        └────────┘      └──────┘

The worker is told to exit only when the kernel has all of its values. If it lacks some, the release
goes back to where it came from, and the worker is *held* for them. A death leads from any state to
CLOSED.

In IDLE, and in a release that began there, the session belongs to the `IdleMonitor`. That thread
never touches the notebook's variables, so it only unpacks the values. They wait in RELEASED for the
kernel's next request.
"""

import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.transfer.sync.link import KernelLink
from tfalloc_magic.transfer.sync.messages import Receipt, withheld_from
from tfalloc_magic.transfer.wire.payload import Payload
from tfalloc_magic.workers import delivery, exit_reasons, protocol, release_notices
from tfalloc_magic.workers.handle import Handle, Listener
from tfalloc_magic.workers.idle_monitor import IdleMonitor, NextCheck
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.release_notices import Occasion, listed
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
    """The kernel has the values, and the worker has been told to exit."""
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
        self.held: dict[str, str] = {}
        """The variables that the latest return could not deliver, each with the reason."""
        self.news: list[str] = []
        """Notices that arose while no cell was running."""
        self._cells_run = 0
        self._waited_for_work = False
        self._settings = settings.pick(Scope.WORKER.keys)
        self._dispensable: Collection[str] = ()
        """The held variables of which the user has been told that a release gives them up."""
        self._has_run_since_held = False
        self._idle_interrupts = Interrupts()
        self._released: tuple[delivery.Arrival, Occasion] | None = None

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
        """Is in `state` for the block. If the worker is lost, the error says what died with it."""
        before, request.stakes = self.state, self._stakes
        self._enter(state)
        try:
            yield
        except BaseException as error:
            # Once it has run a cell, it may hold the only copy of some values.
            if self.alive and request.in_step and (self._cells_run or request.started):
                self._enter(before)
                raise
            losses = self._describe_losses()
            self.close()
            traceback.clear_frames(error.__traceback__)  # They may hold large values.
            if isinstance(error, TfallocError | Stopped):
                raise type(error)(f"{error}\n{losses}") from None
            raise
        if self.state is state:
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
            self.link.confirm()
            self.unreturned.append(source)
            request.listener.on_transfer(lambda: self.link.describe("Sending {} to the worker"))
            try:
                with request.interrupts.abortable():
                    payload, notices = send()
                for text in notices:
                    request.listener.notice(text)
                outcome = request.send(message(payload), protocol.CellFinished)
            except BaseException:
                request.listener.on_transfer(None)
                if not request.started:
                    self.link.take_back()
                    self.unreturned.pop()
                raise
            self.link.confirm()
            self._has_run_since_held = True
            request.listener.on_finished(self.handle)
        return outcome

    @property
    def was_kept(self) -> bool:
        """Whether an earlier cell has run in the worker."""
        return self._cells_run > 0

    def count_cell(self) -> None:
        """Notes that a cell is over and the worker stays, so that its death now costs more."""
        self._cells_run += 1

    def ask(self, request: PendingRequest, question: protocol.Message) -> Any:
        """Returns the worker's answer to a question between cells."""
        with self._serving(request, State.BUSY):
            return request.send(question, protocol.Answer).value

    def preview_release(self, request: PendingRequest) -> str:
        """Returns what a release would end or lose."""
        return release_notices.forecast(self._preview(request), self.held)

    def forecast(self, request: PendingRequest) -> list[str]:
        """Returns the same as sentences, for the sidebar's release, which gives no value up."""
        found = self._preview(request)
        return release_notices.costs(replace(found, withheld=self.held | found.withheld), {})

    def _preview(self, request: PendingRequest) -> protocol.Forecast:
        with self._serving(request, State.BUSY):
            request.impatient = bool(self.held)  # As that release would be.
            return request.send(protocol.Preview(None), protocol.Forecast)

    def fetch(self, request: PendingRequest, only: tuple[str, ...] | None = None) -> list[str]:
        """Updates the notebook from the worker, which stays. Returns the notices."""
        with self._serving(request, State.BUSY):
            receipt, values = self._deliver(request, protocol.Collect, only, ())
        return values.notices + receipt.notices + self._hold(receipt.undelivered, told=True)

    def release(
        self,
        request: PendingRequest,
        occasion: Occasion,
        only: tuple[str, ...] | None = None,
        give_up: bool = False,
    ) -> list[str]:
        """Updates the notebook from the worker, and ends that unless it is held. Returns notices.

        With `give_up`, it is not held again for values that the user has been warned of.
        """
        dispensable = self._dispensable if give_up else ()
        request.impatient |= give_up and bool(self.held)  # It may be held for a value that blocks.
        with self._serving(request, State.RELEASING):
            receipt, values = self._deliver(request, protocol.CollectFinal, only, dispensable)
            if not receipt.worker_stays:
                self._dismiss()
        if self.alive:
            return values.notices + receipt.notices + self._hold(receipt.undelivered, told=True)
        try:
            request.await_exit()
        finally:
            self.close()
        return values.notices + release_notices.released(receipt, values.unfinished, occasion)

    def _deliver(
        self,
        request: PendingRequest,
        kind: type[protocol.Collect],
        only: tuple[str, ...] | None,
        dispensable: Collection[str],
    ) -> tuple[Receipt, protocol.Values]:
        """Collects and commits the values, and tells a worker that stays what became of them."""

        def holds(undelivered: Collection[str]) -> bool:
            return any(name not in dispensable for name in undelivered)

        request.listener.on_transfer(lambda: self.link.describe("Bringing {} back"))
        try:
            # `out=` must not leave out a value that the worker is held for.
            values, unpacked = delivery.collect(request, kind(None if self.held else only))
            with delivery.interruptible(request.interrupts, request.say, request.impatient) as stop:
                receipt = self.link.commit(unpacked, holds, stop)
        except Exception as error:
            if not request.in_step:
                raise
            undelivered = self._decline(error)
            stays = kind is protocol.Collect or holds(undelivered)
            return Receipt([], [], [], undelivered, [], stays), protocol.Values(Payload(b""))
        finally:
            request.listener.on_transfer(None)
        self.unreturned.clear()
        if receipt.worker_stays:
            self.handle.post(protocol.Committed(receipt.missed))
        return receipt, values

    def _decline(self, error: Exception) -> dict[str, str]:
        """Drops a return that has failed as a whole. Returns the variables that it concerned."""
        self.handle.post(protocol.Declined())
        traceback.clear_frames(error.__traceback__)
        why = str(error) if isinstance(error, TfallocError) else repr(error)
        return dict.fromkeys(self._at_risk() or ["what the cells made"], why.strip().rstrip("."))

    def _hold(self, undelivered: dict[str, str], told: bool) -> list[str]:
        """Notes what only the worker has, if anything, and returns the notices about that.

        A timer's notice may be shown only as the user's next release begins, so it is not `told`.
        """
        self.held, self._has_run_since_held = undelivered, False
        if told:
            self._dispensable = set(undelivered)
        return release_notices.held(undelivered, told) if undelivered else []

    def _dismiss(self) -> None:
        self._enter(State.RELEASED)
        self.handle.post(protocol.Exit())

    def watch(self, monitor: IdleMonitor, listener: Listener) -> None:
        """Hands the worker to the idle monitor, until `wake`."""
        self._enter(State.IDLE)
        self._waited_for_work = False
        self._idle_interrupts.clear()
        monitor.watch(self.handle, listener, self._timer(), lambda e: self._on_idle(e, listener))

    def _timer(self) -> NextCheck:
        """Returns the first check. For a held worker, only a cell can have changed anything."""
        if self.held and not self._has_run_since_held:
            return YEAR, f"{listed(self.held)} to be saved"
        return self.idle_limit, ""

    def wake(
        self, monitor: IdleMonitor, interrupts: Interrupts, show_news: Callable[[], None]
    ) -> None:
        """Takes the worker back. It waits for a release under way, and passes interrupts on."""

        def meanwhile() -> None:
            if interrupts.requested:
                self._idle_interrupts.count = interrupts.count
                show_news()

        monitor.stop(meanwhile)
        meanwhile()  # What came of the interrupt.
        if self.state is State.IDLE:
            self._enter(State.READY)

    def _on_idle(self, event: protocol.Message | None, listener: Listener) -> NextCheck | None:
        """Acts on the monitor's finding, and returns what it should wait for next."""
        request = PendingRequest(self.handle, listener, self._idle_interrupts)
        request.stakes, request.say = self._stakes, self.news.append
        occasion = (
            release_notices.REQUESTED if event else release_notices.after_idle(self.idle_limit)
        )
        try:
            if isinstance(event, protocol.Exited):
                request.in_step = False
                raise TfallocError(exit_reasons.explain(event, self.handle, ""))
            if event is None and (work := request.send(protocol.AskBusy(), protocol.Answer).value):
                self._waited_for_work = True
                return _RECHECK, work[0]
            if event is None and self._waited_for_work:  # The idle time begins only now.
                self._waited_for_work = False
                return self.idle_limit, ""
            self._enter(State.RELEASING)
            arrival = delivery.collect(request, protocol.CollectFinal(None))
            if undelivered := withheld_from(arrival.unpacked):
                self.handle.post(protocol.Declined())
        except (Exception, Stopped) as error:
            if isinstance(error, Stopped) or not request.in_step:
                self.news.append(f"{error} {self._describe_losses()}")
                self.close()
                return None
            undelivered = self._decline(error)
        if undelivered:
            self.state = State.IDLE
            self.news += self._hold(undelivered, told=False)
            return self._timer()
        self._dismiss()
        self._released = arrival, occasion
        request.await_exit()
        return None

    def commit_released(self, interrupts: Interrupts, say: Callable[[str], None]) -> None:
        """Puts the values of an idle release in the notebook, if any are waiting."""
        released, self._released = self._released, None
        if released:  # The monitor's thread may still be waiting for the worker's exit.
            (values, unpacked), occasion = released
            try:
                with interrupts.counting(), delivery.interruptible(interrupts, say) as stop:
                    receipt = self.link.commit(unpacked, None, stop)
                self.news += release_notices.released(receipt, values.unfinished, occasion)
            except Exception as error:
                losses = self._describe_losses()
                self.news.append(f"The values could not be committed: {error!r}. {losses}")
            self.state = State.CLOSED
            self.link.close()

    def close(self) -> None:
        """Kills the worker, if it still runs."""
        self.state = State.CLOSED
        self.link.close()
        self.handle.close()

    def losses(self) -> tuple[list[str], list[str]]:
        """Returns the variables that the worker's death would lose, and those that it sets back."""
        lost, reverted = self.link.losses(self.unreturned)
        return lost, reverted + sorted(self.held.keys() - {*lost, *reverted})

    def _at_risk(self) -> list[str]:
        """Returns the variables of which the worker may have the only or the newest version."""
        return sorted(name for names in self.losses() for name in names)

    def _stakes(self) -> str:
        names = self._at_risk()
        return "what it has done" + (f" ({listed(names)})" if names else "")

    def _describe_losses(self) -> str:
        """Says what the worker's death has cost."""
        if not self._cells_run:
            return "The variables are as they were before the cell."
        lost, reverted = self.losses()
        sentences = []
        if lost:
            sentences.append(f"Lost with the kept worker: {', '.join(lost)}.")
        if reverted:
            sentences.append(f"Back at their last parked state: {', '.join(reverted)}.")
        return " ".join(sentences) or "The variables are at their last parked state."
