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

Values reach the kernel in steps that neither a limit nor an interrupt can spoil:

    kernel                          worker
    Collect ──────────────────────> packs what fits
    unpacks it  <────────────────── Values      If that fails: Collect again, with the refusal
    commits it
    Committed, Declined or Exit ──> only now counts the values as delivered, or ends
"""

import contextvars
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from queue import SimpleQueue
from typing import Any

from tfalloc_magic.errors import SuspendError, TfallocError
from tfalloc_magic.isolation.cells import release_notices
from tfalloc_magic.isolation.cells.release_notices import Occasion, listed
from tfalloc_magic.isolation.transfer.link import KernelLink
from tfalloc_magic.isolation.transfer.messages import Receipt, withheld_from
from tfalloc_magic.isolation.values.buffers import Unpacked
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.values.watchdog import PATIENCE, Watchdog
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.handle import Handle, Listener, PendingRequest, Stopped
from tfalloc_magic.isolation.workers.interrupts import Interrupts, handling
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.settings.readers import YEAR


@contextmanager
def _interruptible(
    interrupts: Interrupts, say: Callable[[str], None], impatient: bool = False
) -> Iterator[Callable[[], bool]]:
    """Lets interrupts cut a commit short, an object at a time. Yields the test for a full stop.

    After the first, or from the start if `impatient`, an object that blocks is abandoned. The
    second stops the commit, unless it ends within a moment anyway.
    """
    said, stop_at = False, float("inf")
    with ExitStack() as stack:

        def start_watchdog() -> None:
            stack.enter_context(handling(signal.SIGALRM, Watchdog().look))
            before = signal.setitimer(signal.ITIMER_REAL, 0.01, PATIENCE)
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *before)

        def on_interrupt() -> None:
            nonlocal said, stop_at
            if said:
                stop_at = min(stop_at, time.monotonic() + PATIENCE)
                return
            said = True
            if not impatient:
                start_watchdog()
            say(
                "The kernel is still rebuilding the values. Interrupt again to stop that, and "
                "have the rest stay parked or in the worker."
            )

        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            if impatient:
                start_watchdog()
            interrupts.on_request = on_interrupt
        try:
            yield lambda: time.monotonic() > stop_at
        finally:
            interrupts.on_request = None


NextCheck = tuple[float, str]
"""The seconds until the next check, and the work that the release is waiting for, if any."""
Act = Callable[[protocol.Message | None], NextCheck | None]


class IdleMonitor:
    """A thread that shows what an idle worker prints, and reports when it should be released.

    One thread serves all of a notebook's workers, and starts before their cells do, since a cell
    may use up the threads that the user is allowed.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._wake: tuple[int, int] | None = None
        """A pipe on which the thread, while there is one, waits beside the worker's descriptors."""
        self._stopping = False
        self._resting = threading.Event()
        self._resting.set()

    def start(self) -> None:
        """Starts the thread, unless it runs. Raises OSError or RuntimeError at a limit."""
        if not self._wake:
            self._wake = os.pipe()
            try:
                threading.Thread(target=self._serve, name="tfalloc-kept", daemon=True).start()
            except RuntimeError:
                self._close_pipe()
                raise

    def close(self) -> None:
        """Ends the thread, which must be watching nothing."""
        if self._wake:
            self._jobs.put(None)
            self._close_pipe()

    def _close_pipe(self) -> None:
        ends, self._wake = self._wake or (), None
        for fd in ends:
            os.close(fd)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                traceback.print_exc()
            del job  # The job refers to the session.
            self._resting.set()

    def watch(self, handle: Handle, listener: Listener, check: NextCheck, act: Act) -> None:
        """Watches until `stop`, or until `act` returns None in place of the next check.

        `act` gets the event `Exited` or `ReleaseWanted`, or None when the check is due.
        """
        self.start()
        self._resting.clear()
        # ipykernel tells by a context variable under which cell output belongs.
        run = contextvars.copy_context().run
        self._jobs.put(partial(run, self._run, handle, listener, check, act))

    def _run(self, handle: Handle, listener: Listener, check: NextCheck | None, act: Act) -> None:
        while check:
            event = self._wait(handle, listener, *check)
            if event is None and self._stopping:
                return
            check = act(event)

    def _wait(
        self, handle: Handle, listener: Listener, limit: float, waiting_for: str
    ) -> protocol.Message | None:
        """Returns the event to act on, or None when the time is up or the monitor is stopped."""
        assert self._wake
        deadline = time.monotonic() + limit
        release_at = 0 if waiting_for else round(time.time() + limit)
        handle.post(protocol.SetLabel("kept", 0, release_at, waiting_for))
        while not self._stopping and (left := deadline - time.monotonic()) > 0:
            # `poll` takes at most 24 days, and idle=never is longer.
            event = handle.next_event(min(left, 3600), wake=self._wake[0])
            if isinstance(event, protocol.Exited | protocol.ReleaseWanted):
                return event
            if isinstance(event, protocol.Prompt):  # No cell is running that could show it.
                handle.post(protocol.Reply(event.id))
            elif event:
                listener.on_event(event, handle)
        return None

    def stop(self, meanwhile: Callable[[], None]) -> None:
        """Stops watching. Waits for a release under way, and often calls `meanwhile`."""
        if self._wake and not self._resting.is_set():
            self._stopping = True
            os.write(self._wake[1], b".")
            try:
                while not self._resting.wait(0.05):
                    meanwhile()
            finally:
                os.read(self._wake[0], 1)
                self._stopping = False


DEFAULT_IDLE = 300.0
"""Seconds until a kept worker is suspended, unless `idle` or `suspend` says otherwise."""


def idle_limit(settings: Settings) -> float:
    """Returns the seconds until a kept worker is released.

    A release can lose things, so only `idle` asks for one. But nothing else would end a Slurm job.
    """
    if settings.idle is not None:
        return settings.idle
    return DEFAULT_IDLE if settings.on == "slurm" else YEAR


_RECHECK = 1.0
"""Seconds between two looks at the work that keeps an idle worker from its release."""

Packer = Callable[[], tuple[protocol.RunCell, list[str]]]
"""Packs a cell with its inputs, and returns that with the notices about the inputs."""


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
        self.idle_limit = idle_limit(settings)
        self.has_namespace = False
        """Whether the worker has been sent all variables, not only those that its cells read."""
        self.unreturned: list[str] = []
        """The source of the cells that have run since values last came back."""
        self.held: dict[str, str] = {}
        """The variables that the latest return could not deliver, each with the reason."""
        self.news: list[str] = []
        """Notices that arose while no cell was running."""
        self.wait = settings.wait
        """How long a suspended worker may queue for room, to return its values."""
        self.was_kept = False
        """Whether an earlier cell has run in the worker, so that its death costs more."""
        self._may_be_suspended = False
        self._waited_for_work = False
        self._settings = settings.pick(Scope.WORKER.keys)
        self._dispensable: Collection[str] = ()
        """The held variables of which the user has been told that a release gives them up."""
        self._has_run_since_held = False
        self._idle_interrupts = Interrupts()
        self._released: tuple[protocol.Values, Unpacked, Occasion] | None = None
        """The values of an idle release, which have changed no variable yet."""

    @property
    def alive(self) -> bool:
        """Whether the worker can still be given work."""
        return self.state in _TRANSITIONS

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
            # A worker that has run a cell may have the only copy of some values.
            if self.alive and request.in_step and (self.was_kept or request.started):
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

    def run_cell(self, request: PendingRequest, source: str, pack: Packer) -> protocol.CellFinished:
        """Sends a cell's inputs, and runs it. `source` is the cell as Python."""
        with self._serving(request, State.BUSY):
            request.listener.on_ready(self.handle)
            self.link.confirm()
            self.unreturned.append(source)
            request.listener.on_transfer(lambda: self.link.describe("Sending {} to the worker"))
            try:
                with request.interrupts.abortable():
                    message, notices = pack()
                request.tell(notices)
                outcome = request.send(message, protocol.CellFinished)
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

    def ask(self, request: PendingRequest, question: protocol.Message) -> Any:
        """Returns the worker's answer to a question between cells."""
        with self._serving(request, State.BUSY):
            return request.send(question, protocol.Answer).value

    def resize(self, request: PendingRequest, settings: Settings) -> bool:
        """Has the worker take another size of share, if only that differs in these settings.

        Returns whether the worker now suits the settings. Raises if the share is not free, or is
        less than what is in use.
        """
        wanted = settings.pick(Scope.WORKER.keys)
        resized = replace(self._settings, frac=wanted.frac, mem=wanted.mem)
        names_size = wanted.pick(("frac", "mem")).given()
        can_try = wanted == resized and wanted.on != "slurm" and names_size
        order = protocol.Upkeep("resize", settings.pick(("frac", "mem", "wait", "quota")))
        if can_try and wanted != self._settings and self.ask(request, order):
            self._settings = wanted
        return wanted == self._settings

    def follow_suspend(self, request: PendingRequest, settings: Settings) -> None:
        """Has a worker that stays follow `suspend=` while it is idle, or else the default timer."""
        order = protocol.SetSuspend(settings)
        if settings.suspend is None and settings.idle is None and settings.on != "slurm":
            order = protocol.SetSuspend(replace(settings, suspend=DEFAULT_IDLE), takes_turns=False)
        if self.alive and (self._may_be_suspended or order.settings.suspend is not None):
            self.set_suspend(request, order)

    def set_suspend(self, request: PendingRequest, order: protocol.SetSuspend) -> Any:
        """Gives an order after which the worker may be suspended, and returns its answer."""
        self._may_be_suspended = True
        return self.ask(request, order)

    def _await_gpu(self, request: PendingRequest) -> None:
        """Has a suspended worker resume ahead of a transfer, where a refusal would cost values.

        If that is refused or interrupted, it raises, and the worker stays suspended and whole.
        """
        if self._may_be_suspended:
            self.ask(request, protocol.SetSuspend(Settings(wait=self.wait), "fetch"))

    def preview_release(self, request: PendingRequest) -> str:
        """Returns what a release would end or lose."""
        return release_notices.forecast(self._preview(request), self.held)

    def forecast(self, request: PendingRequest) -> list[str]:
        """Returns the preview as sentences, for the sidebar's release, which gives no value up."""
        found = self._preview(request)
        return release_notices.costs(replace(found, withheld=self.held | found.withheld), {})

    def _preview(self, request: PendingRequest) -> protocol.Forecast:
        with self._serving(request, State.BUSY):
            request.impatient = bool(self.held)  # As the release would be.
            return request.send(protocol.Preview(None), protocol.Forecast)

    def free_deleted(self, request: PendingRequest, names: dict[str, bool]) -> None:
        """Frees at both ends what the kernel has deleted, unless the worker is suspended."""
        if self.ask(request, protocol.Drop(names)):
            self.link.note_dropped(names)
            self.fetch(request)

    def fetch(self, request: PendingRequest, only: tuple[str, ...] | None = None) -> None:
        """Updates the notebook from the worker, which stays."""
        self._await_gpu(request)
        with self._serving(request, State.BUSY):
            receipt, values = self._deliver(request, protocol.Collect, only, ())
        request.tell(values.notices + receipt.notices + self._hold(receipt.undelivered))

    def release(
        self,
        request: PendingRequest,
        occasion: Occasion,
        only: tuple[str, ...] | None = None,
        give_up: bool = False,
    ) -> bool:
        """Updates the notebook from the worker, and ends it. Returns False if it is held instead.

        With `give_up`, a value that the user was warned of holds no worker.
        """
        self._await_gpu(request)
        dispensable = self._dispensable if give_up else ()
        request.impatient |= give_up and bool(self.held)  # The undelivered value may block.
        with self._serving(request, State.RELEASING):
            receipt, values = self._deliver(request, protocol.CollectFinal, only, dispensable)
            if not receipt.worker_stays:
                self._dismiss()
        if self.alive:
            request.tell(values.notices + receipt.notices + self._hold(receipt.undelivered))
            return False
        try:
            request.await_exit()
        finally:
            self.close()
        request.tell(
            values.notices + release_notices.released(receipt, values.unfinished, occasion)
        )
        return True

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
            values, unpacked = request.collect(kind(None if self.held else only))
            with _interruptible(request.interrupts, request.say, request.impatient) as stop:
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

    def _hold(self, undelivered: dict[str, str], told: bool = True) -> list[str]:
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
        meanwhile()  # Shows what an interrupt has done to the release.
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
                raise TfallocError(exit_reasons.explain(event, self.handle.pid, self.handle.plan))
            if event is None and (work := request.send(protocol.AskBusy(), protocol.Answer).value):
                self._waited_for_work = True
                return _RECHECK, work[0]
            if event is None and self._waited_for_work:  # The idle time begins only now.
                self._waited_for_work = False
                return self.idle_limit, ""
            if self._may_be_suspended:  # No cell is running in which to wait for room.
                request.send(protocol.SetSuspend(Settings(wait=0), "fetch"), protocol.Answer)
            self._enter(State.RELEASING)
            values, unpacked = request.collect(protocol.CollectFinal(None))
            if undelivered := withheld_from(unpacked):
                self.handle.post(protocol.Declined())
        except (Exception, Stopped) as error:
            if isinstance(error, Stopped) or not request.in_step:
                self.news.append(f"{error} {self._describe_losses()}")
                self.close()
                return None
            if isinstance(error, SuspendError):
                self.news += [f"The worker was not released. {error}"] * bool(event)
                return max(self.idle_limit, _RECHECK), "room on the GPU"
            undelivered = self._decline(error)
        if undelivered:
            self.state = State.IDLE
            self.news += self._hold(undelivered, told=False)
            return self._timer()
        self._dismiss()
        self._released = values, unpacked, occasion
        request.await_exit()
        return None

    def commit_released(self, interrupts: Interrupts, say: Callable[[str], None]) -> None:
        """Puts the values of an idle release in the notebook, if any are waiting."""
        released, self._released = self._released, None
        if released:  # The monitor's thread may still be waiting for the worker's exit.
            values, unpacked, occasion = released
            try:
                with interrupts.counting(), _interruptible(interrupts, say) as stop:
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
        if not self.was_kept:
            return "The variables are as they were before the cell."
        lost, reverted = self.losses()
        sentences = []
        if lost:
            sentences.append(f"Lost with the kept worker: {', '.join(lost)}.")
        if reverted:
            sentences.append(f"Back at their last parked state: {', '.join(reverted)}.")
        return " ".join(sentences) or "The variables are at their last parked state."
