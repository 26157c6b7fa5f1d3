"""Suspends and resumes this process.

             trim, and give          the guardian
             up the share            checkpoints
    RUNNING ───────────────> TRIMMED ──────────> SUSPENDING ──> SUSPENDED ──> LOST
       ^                       │  ^─── refused ──────┘              │
       └─── queue for room ────┴────────── and restore ─────────────┘

The state is worked out from the last order and report, and `follow_state` makes all else agree
with it. So an interrupt, wherever it lands, leaves nothing half done for long.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from enum import Enum, auto
from importlib.util import find_spec
from types import FrameType

from tfalloc_magic.errors import ShareError, SuspendError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.nvml_proxy import proxy
from tfalloc_magic.gpus.registry import Note, Reservation, Signs
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.claims import Claim
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import fault_guard, support, threads, turns
from tfalloc_magic.suspension.entry_hook import EntryHook
from tfalloc_magic.suspension.guardian_link import GuardianLink, Report
from tfalloc_magic.system.notices import mention, say
from tfalloc_magic.system.tracker import tracker
from tfalloc_magic.system.units import format_duration

_LOST = (
    "This process's GPU state is lost: {} Variables in host memory, such as arrays and data "
    "frames, are intact. Save them without using the GPU, and restart the kernel."
)


class State(Enum):
    RUNNING = auto()
    TRIMMED = auto()
    """It has given up its caches and its reservation, and is still on the GPU."""
    SUSPENDING = auto()
    SUSPENDED = auto()
    LOST = auto()
    """The driver could not restore the process, and never can."""


class Suspender:
    """This process's state of suspension. Any thread may use it."""

    def __init__(
        self, on_entry: Callable[[FrameType], None], on_resume: Callable[[], None]
    ) -> None:
        self.changed = threading.Condition()
        self.hook = EntryHook(on_entry)
        self.on_give_up: Callable[[], None] = lambda: None
        """Withdraws a reservation that another process keeps for this one."""
        self.carry_on: Callable[[SuspendError], object] = lambda error: None
        """Fails the request that the main thread is stuck in for good, and serves the next ones."""
        self.reason = ""
        """Why the last suspension got no further than TRIMMED."""
        self.is_reason_lasting = False
        self.is_ending = False
        """Whether exit handlers are running, which may enter a framework and leave it suspended."""
        self._on_resume = on_resume
        self._link = GuardianLink(self.changed, self._handle)
        self._given_up_at = 0.0
        self._claim: Claim | None = None
        """The room for a restore that has been ordered."""
        self._signs = Signs()
        self._news: list[tuple[Callable[[str], None], str]] = []
        os.register_at_fork(after_in_child=self._forget_in_child)

    @property
    def state(self) -> State:
        link = self._link
        if link.report.status != "running":
            return State.LOST if link.report.status == "lost" else State.SUSPENDED
        if link.is_open and link.order.goal == "suspend":
            return State.SUSPENDING
        return State.TRIMMED if self._given_up_at else State.RUNNING

    @property
    def is_on_gpu(self) -> bool:
        """Whether calls to the driver work."""
        return self.state in (State.RUNNING, State.TRIMMED)

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes that have left each GPU, by UUID."""
        return {} if self.is_on_gpu else self._link.report.sizes

    def shares(self) -> dict[str, int]:
        """Returns the bytes of the share on each GPU that has one."""
        grants = this_process.plan.grants if this_process.plan else ()
        return {grant.uuid: grant.reserve for grant in grants if grant.share}

    def why_not(self) -> str | None:
        """Returns why this process, which is on a GPU, can never be checkpointed."""
        if self.is_reason_lasting:
            return self.reason
        if not find_spec("pynvml"):
            proxy.engage(self._link.python)
        return support.why_not(turns.read_gpus(), this_process.plan)

    def suspend(self, is_still_due: Callable[[], bool] = lambda: True) -> None:
        """Gets as far as it safely can. `is_still_due` is asked after the trim, which is slow."""
        this_process.budget.trim()
        with self.changed:
            with this_process.budget.lock:
                if self.is_on_gpu and is_still_due():
                    self._give_up()
                    self._order_checkpoint()
                    self.follow_state()
            self.await_answer()

    def _give_up(self) -> None:
        """Gives up the share before the checkpoint, so that the next process need not wait."""
        this_process.can_resize()  # `%tfalloc` asks this, and the first answer needs the driver.
        self._given_up_at = time.time()
        this_process.hold.replace_reservations([])
        self.on_give_up()

    def _order_checkpoint(self) -> None:
        if not (gpus := list(cuda.contexts().values())):
            self.reason = ""
            return
        lasting = self.why_not()
        reason = lasting or support.why_not_now(sum(turns.held_by(os.getpid(), gpus).values()))
        self.reason, self.is_reason_lasting = reason or self._start_guardian(), bool(lasting)
        if not self.reason:
            fault_guard.install(self._on_abandon)
            proxy.engage(self._link.python)
            self._link.give(
                "suspend",
                shares=self.shares(),
                gpus=gpus,
                owner=this_process.hold.owner,
                native=threads.native(),
            )

    def _start_guardian(self) -> str:
        """Returns why it cannot start, or ""."""
        try:
            self._link.start()
        except (OSError, RuntimeError) as error:
            return f"its helper process cannot start ({error})."
        return ""

    def hold_still_on(self, gpus: list[str]) -> None:
        """Has the guardian lock this running process whenever another is restored on these GPUs."""
        if not (gpus and self._start_guardian()):
            self._link.amend(unbounded=gpus)

    @property
    def has_guardian(self) -> bool:
        return self._link.is_started

    def await_answer(self) -> None:
        """Waits until the guardian has carried out or refused the last order."""
        with self.changed:
            while not self.changed.wait_for(lambda: not self._link.is_open, timeout=1):
                self._link.repeat()  # An interrupt may have kept it from being sent.

    def resume(self, wait: float | None, make_way: Callable[[], object]) -> None:
        """Returns once the process is running, after queueing for room for up to `wait` seconds.

        If it is refused or interrupted, the process stays suspended and whole.
        """
        __tracebackhide__ = True
        patience = YEAR if wait is None else wait
        deadline, tries = time.monotonic() + patience, 0
        while True:
            self.await_answer()
            if (state := self.state) is State.RUNNING:
                return self.tell_news()
            if state is State.LOST:
                raise self._loss()
            if tries and state is State.SUSPENDED and (report := self._link.report).reason:
                if report.is_lasting or time.monotonic() > deadline:
                    raise SuspendError(f"This process stays suspended and whole: {report.reason}")
                if tries == 1:
                    mention(f"Waiting, since {report.reason}")
                patience = max(0.0, deadline - time.monotonic())
            make_way()
            if claim := self._queue(state, patience):
                tries += 1
                self._use_room(state, claim)

    def _queue(self, state: State, patience: float) -> Claim | None:
        """Returns the room, or None if another thread has meanwhile changed the state."""
        __tracebackhide__ = True
        shares, sizes = self.shares(), self.sizes
        if not turns.needs(shares, sizes):
            return Claim(Plan(), [])
        own_use = this_process.budget.own_use()
        request = turns.room(os.getpid(), this_process.hold.owner, shares, sizes, patience, own_use)
        try:
            return request.wait(mention, cancelled=lambda: self.state is not state)
        except ShareError as error:
            raise SuspendError(f"This process stays suspended and whole. {error}") from None
        except KeyboardInterrupt:
            if self.state is state:
                raise
            return None

    def _use_room(self, state: State, claim: Claim) -> None:
        with self.changed:
            if self.state is not state or self._link.is_open:
                claim.release()
            elif state is State.TRIMMED:
                self._claim = claim
                self._run_again(claim.reservations())
            else:
                self._claim = claim
                self._link.give("restore")
            self.follow_state()

    def _run_again(self, reservations: list[Reservation]) -> None:
        shares = self.shares()
        this_process.hold.replace_reservations([r for r in reservations if r.uuid in shares])
        self._given_up_at = 0.0
        self._on_resume()

    def _handle(self, before: Report, report: Report) -> None:
        """Follows the guardian. It runs in the link's thread, with the lock held."""
        if report.status == "running" and before.status != "running":
            self._run_again(self._claim.reservations() if self._claim else report.reservations)
            self._news.append((mention, f"Resumed in {format_duration(report.seconds)}."))
        elif report.status == "running" and report.reason:
            self.reason, self.is_reason_lasting = report.reason, report.is_lasting
        elif report.status == "lost":
            self._news.append((say, _LOST.format(report.reason)))
        self.follow_state()

    def follow_state(self) -> None:
        """Makes the guards and the registry agree with the state."""
        with self.changed:
            link, state, pid = self._link, self.state, os.getpid()
            if self._claim and not link.is_open:
                self._claim.release()
                self._claim = None
            if self.is_on_gpu:
                fault_guard.remove()
                if proxy.is_engaged and find_spec("pynvml"):
                    proxy.disengage()
                link.amend(goal=link.order.goal if link.is_open else "run")
            else:
                fault_guard.install(self._on_abandon)
                link.amend(is_busy=self.is_ending or tracker.is_serving())
            self.hook.disarm() if state is State.RUNNING or self.is_ending else self.hook.arm()
            needs = turns.needs(link.order.shares, self.sizes)
            signs = [
                Reservation(pid, uuid, size, "suspended", link.order.owner)
                for uuid, size in needs.items()
                if state in (State.SUSPENDED, State.LOST)
            ]
            kind = {State.TRIMMED: "trimmed", State.LOST: "lost"}.get(state)
            notes = [Note(pid, kind, self._given_up_at)] if kind else []  # type: ignore[arg-type]
            notes += [Note(pid, "trims", 0)] * self.is_reason_lasting
            self._signs.replace([*signs, *notes])

    def begin_request(self) -> None:
        """Sees that all is in place for code that may get stuck, and hold the GIL."""
        with self.changed:
            self._link.catch_up()
            self.follow_state()

    def tell_news(self) -> None:
        """Prints from the user's own thread, which is how a line reaches the right cell."""
        with self.changed:
            self._link.catch_up()  # A cell that was stuck can end just before the report comes.
            news, self._news = self._news, []
        for tell, text in news:
            tell(text)

    def _loss(self) -> SuspendError:
        self._news.clear()
        return SuspendError(_LOST.format(self._link.report.reason))

    def _on_abandon(self) -> None:
        """Runs on top of a call to the driver that will never end, and so never returns itself."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGSEGV, fault_guard.ABANDON])
        with self.changed:
            self.changed.wait_for(lambda: self.state is State.LOST)
        if threading.current_thread() is threading.main_thread():
            self.carry_on(self._loss())
        threading.Event().wait()  # Unlike the call, this lets go of the GIL.

    def _forget_in_child(self) -> None:
        """Leaves the guardian to the parent. A forked child cannot use the GPU in any case."""
        self._link.close()
        self.changed, self._given_up_at, self._claim = threading.Condition(), 0.0, None
        self._link = GuardianLink(self.changed, self._handle)
        self.hook.disarm()
        fault_guard.remove()
