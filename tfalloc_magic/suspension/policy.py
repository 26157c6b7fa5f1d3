"""Decides when this process suspends: after a time, at another's demand, or after each cell.

A process is *idle* while it serves no cell or widget, and none of its threads is using the GPU.
Suspending ends nothing, so a thread that sleeps, or a child process, is no reason to stay.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from types import FrameType
from weakref import WeakSet

from tfalloc_magic.errors import SuspendError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.registry import Note, Signs
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.claims import YIELD_AFTER
from tfalloc_magic.shares.machine import should_give_way
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import entry_hook, turns
from tfalloc_magic.suspension.suspender import State, Suspender
from tfalloc_magic.system import procfs, shutdown
from tfalloc_magic.system.notices import mention, say
from tfalloc_magic.system.tracker import Request, tracker
from tfalloc_magic.system.units import format_size

_PASSING = OSError, ImportError
"""What may spoil one look: no descriptor is left, or a script's worker lacks psutil."""
_RETRY = 60.0
"""Seconds until another try at a checkpoint, after a refusal that may pass."""
_SURVEY = 2.0
"""Seconds for which the answers that are slow to find, and seldom change, are used again."""
_ASKING = 2.0
"""Seconds for which a process with no share asks the idle holders to give way."""
_STAYS = (1.0, 4.0, 16.0, 64.0, 256.0)
"""Seconds that the process stays, by how often in a row a thread has soon brought it back."""


class Policy:
    """Applies `suspend=` to this process, once `attach` has been called."""

    def __init__(self) -> None:
        self.suspender = Suspender(self._on_entry, self._on_resume)
        self.owners_settings: Settings | None = None
        """In a worker, the settings of the latest request, whose `wait` outranks its own."""
        self.is_paused = False
        """Whether a worker's cell is yet to return its values, so that it is not idle."""
        self._setting: float | str = "off"
        self._takes_turns = self._is_attached = self._is_for_thread = False
        self._timer: threading.Thread | None = None
        self._worked_at = self._suspended_at = self._asked_at = self._surveyed_at = 0.0
        self._stays_until = 0.0
        self._is_in_request = False
        """Whether a request runs, or has ended and the report of its restore is yet to come."""
        self._cpu_times: dict[int, int] = {}
        self._returns = self._thread_count = 0
        self._held: dict[str, int] = {}
        self._can_checkpoint = True
        self._told: set[str] = set()
        self._offers, self._notes = Signs(), Signs()
        self._wanting, self._unbounded = Signs(), Signs()
        self._hidden: dict[threading.Thread, set[threading.Thread]] = {}
        """By the thread that serves a hidden request: the other threads at its start."""
        self._hidden_threads: WeakSet[threading.Thread] = WeakSet()
        """Those that hidden requests have started. VS Code reads variables in such a thread."""

    def attach(self) -> None:
        """Starts to follow the requests, if it has not yet."""
        if not self._is_attached:
            self._is_attached = True
            tracker.listen(self._begin, self._end)
            budget, suspender = this_process.budget, self.suspender
            budget.resume, budget.make_way = self.resume, self._make_way_after_error
            budget.suspended_size = lambda: (
                None if suspender.is_on_gpu else sum(suspender.sizes.values())
            )
            os.register_at_fork(after_in_child=lambda: self.follow("off"))

    def follow(self, setting: float | str | None, takes_turns: bool = True) -> None:
        """Takes a new value of `suspend`. Unless it `takes_turns`, only the timer counts."""
        with self.suspender.changed:
            self._setting = "off" if setting is None else setting
            self._takes_turns = takes_turns and self._setting != "off"
            if self._setting != "off" and not self._timer:
                self.attach()
                timer = threading.Thread(target=self._run, name="tfalloc-idle", daemon=True)
                with suppress(RuntimeError):  # Out of threads. The next setting tries again.
                    timer.start()
                    self._timer = timer

    # What the user asks for

    def suspend(self) -> str:
        """Suspends now, whatever the setting, and returns the text to show."""
        self.attach()
        if self._has_nothing_to_keep():
            this_process.hold.replace_reservations([])
            line = "This process holds no GPU memory, so there is nothing to suspend."
        else:
            self.suspender.suspend()
            line = self._outcome()
        return " ".join([line, *_programs_on_gpus()])

    def resume(self) -> None:
        """Returns once the process is running. It may queue for as long as `wait` allows."""
        __tracebackhide__ = True
        self.suspender.resume(self._wait(), self._make_way)

    def prepare_exit(self) -> None:
        """Lets the process end without coming back to the GPU for a framework's tidying up."""
        self.follow("off")
        self.suspender.is_ending = True
        self.suspender.follow_state()
        if not self.suspender.is_on_gpu:
            shutdown.forget_handlers_of(entry_hook.FRAMEWORKS)

    def _wait(self) -> float | None:
        return (self.owners_settings or this_process.in_force()).wait

    def _has_nothing_to_keep(self) -> bool:
        """Returns whether a framework is yet to start, and will then queue for the share itself."""
        is_running = self.suspender.state is State.RUNNING
        is_given = this_process.hold.is_reserved_elsewhere and self.suspender.shares()
        return is_running and not (is_given or cuda.has_context())

    def _outcome(self) -> str:
        suspender = self.suspender
        if suspender.state is State.LOST:
            self.resume()  # It raises the error that says so.
        if suspender.state is State.RUNNING:
            return "This process was suspended, but something needed the GPU again at once."
        if suspender.state is not State.TRIMMED:
            size = format_size(sum(suspender.sizes.values()))
            return f"Suspended: {size} has left the GPU, until some code needs it again."
        if not suspender.reason:
            return "This process holds no GPU memory, and has given up its reservation."
        held = sum(turns.listed(os.getpid(), card) for card in turns.read_gpus().cards)
        return (
            f"This process has given back what it can, and still holds "
            f"{format_size(held) if held else 'its tensors'} on the GPU. That cannot move to host "
            f"memory: {suspender.reason}"
        )

    # Requests

    def _begin(self, request: Request) -> None:
        self._is_in_request = True
        if request.kind == "hidden":
            self._hidden[threading.current_thread()] = set(threading.enumerate())
        with self.suspender.changed:
            self.suspender.begin_request()
            if request.kind != "hidden":
                self._withdraw_offers()
            is_running = self.suspender.state is State.RUNNING
            if request.kind == "cell" and is_running and self._is_unbounded() and turns.any_rest():
                self.suspender.hook.arm()  # To make way, if this turns out to be GPU work.

    def _end(self, request: Request) -> None:
        if earlier := self._hidden.pop(threading.current_thread(), None):
            self._hidden_threads.update(set(threading.enumerate()) - earlier)
        self.suspender.follow_state()
        try:
            if request.kind != "hidden":
                self.suspender.tell_news()
        finally:
            self._is_in_request = False
        if request.kind == "cell":
            self.after_cell()

    def after_cell(self) -> None:
        """Offers to give way, or under `suspend=now` returns once the process is suspended."""
        with suppress(*_PASSING):
            self._look(is_after_cell=True)
        if self._setting == "now":  # The timer may have begun first.
            self.suspender.await_answer()
            self._tell_what_stays()

    def _on_entry(self, frame: FrameType) -> None:
        """Runs just before code that is likely to use the GPU."""
        __tracebackhide__ = True
        request, thread = tracker.current(), threading.current_thread()
        if self.suspender.state is State.RUNNING:
            if request:
                self.suspender.hook.disarm()
                self._make_way()
        elif self._works_for_frontend(request, thread):
            if not self.suspender.is_on_gpu:
                raise SuspendError("The notebook is suspended. Run %tfalloc resume to see this.")
        elif request or entry_hook.is_called_by_user(frame):
            # Outside a cell there is no button to interrupt the kernel's own thread.
            may_queue = tracker.is_serving("cell") or thread is not threading.main_thread()
            self._is_for_thread = request is None
            self.suspender.resume(self._wait() if may_queue else 0, self._make_way)

    def _works_for_frontend(self, request: Request | None, thread: threading.Thread) -> bool:
        if request:
            return request.kind == "hidden"
        is_new = any(thread not in earlier for earlier in list(self._hidden.values()))
        # A pool's thread may have been started by a hidden request, and now serve a cell.
        return (is_new or thread in self._hidden_threads) and not tracker.is_serving("cell")

    def _on_resume(self) -> None:
        self._worked_at = time.monotonic()
        if self._worked_at - self._suspended_at > _RETRY:
            self._returns = 0
        if self._is_for_thread or not (self._is_in_request or tracker.is_serving()):
            self._is_for_thread = False
            self._stays_until = self._worked_at + _STAYS[min(self._returns, len(_STAYS) - 1)]
            self._returns, self._thread_count = self._returns + 1, _count_threads()

    # Turns with no share

    def _is_unbounded(self) -> bool:
        is_bounded = this_process.hold.is_bounded() or self.suspender.shares()
        return self._takes_turns and not is_bounded

    def _make_way(self, always: bool = False) -> int:
        """Asks the idle holders to give way, and returns the bytes that it has waited for."""
        if not self._is_unbounded():
            return 0
        with self.suspender.changed:
            suspender, plan = self.suspender, this_process.plan
            gpus = [*(cuda.contexts().values() if suspender.is_on_gpu else suspender.sizes)]
            gpus = gpus or ([grant.uuid for grant in plan.grants] if plan else turns.first_gpu())
            self._ask_for(gpus)
        try:
            return turns.await_way(gpus, always)
        finally:
            self._asked_at = time.monotonic()

    def _ask_for(self, gpus: list[str]) -> None:
        self._asked_at = float("inf")
        self._wanting.show("wanting", {offer.uuid: 0 for offer in turns.posted(gpus, "yielding")})
        # Until there is a guardian to hold the process still, a restore waits for this sign.
        unguarded = [] if self.suspender.has_guardian else gpus
        self._unbounded.show("unbounded", dict.fromkeys(unguarded, 0))

    def _make_way_after_error(self) -> str:
        if size := self._make_way(always=True):
            return f"Idle notebooks have now given back {format_size(size)}: run the cell again."
        return ""

    def _mind_restores(self, gpus: list[str]) -> None:
        """Sees to it that a process with no share holds still while another is restored."""
        suspender = self.suspender
        if not (gpus and self._is_unbounded()):
            suspender.hold_still_on([])
        elif suspender.has_guardian or turns.posted(gpus, "suspended", "yielding"):
            self._survey(gpus)
            if self._can_checkpoint and not suspender.has_guardian:
                self._unbounded.show("unbounded", dict.fromkeys(gpus, 0))
                self._asked_at = max(self._asked_at, time.monotonic())
            suspender.hold_still_on(gpus if self._can_checkpoint else [])

    # The timer

    def _run(self) -> None:
        while True:
            # Looks are frequent around the moment from which the process would give way.
            is_fresh = 0 < time.monotonic() - self._idle_since() < YIELD_AFTER + 1
            time.sleep(0.05 if is_fresh and self._offers.are_up else 0.3)
            with suppress(*_PASSING):
                self._look()
            with self.suspender.changed:
                if self._setting == "off":
                    self._timer = None
                    for signs in (self._offers, self._notes, self._wanting, self._unbounded):
                        signs.withdraw()
                    return self.suspender.hold_still_on([])

    def _idle_since(self) -> float:
        return max(tracker.last_active, self._worked_at)

    def _may_suspend(self) -> bool:
        return self._setting != "off" and not (self.is_paused or tracker.is_serving())

    def _look(self, is_after_cell: bool = False) -> None:
        """Suspends if it is time to."""
        with self.suspender.changed:
            if time.monotonic() > self._asked_at + _ASKING:
                self._wanting.withdraw()
                self._unbounded.withdraw()
            if self._setting == "off" or not self._is_due(is_after_cell):
                return None
            if self._has_nothing_to_keep():
                this_process.hold.replace_reservations([])
                return self._withdraw_offers()
            since = self._idle_since()
        self._suspended_at = time.monotonic()
        self.suspender.suspend(lambda: self._may_suspend() and self._idle_since() == since)
        with self.suspender.changed:
            if self.suspender.state is not State.RUNNING:
                self._withdraw_offers()
        return self._tell_what_stays()

    def _is_due(self, is_after_cell: bool) -> bool:
        """Returns whether to suspend now. Until then it keeps the offer to give way up to date."""
        suspender, now = self.suspender, time.monotonic()
        if not suspender.is_on_gpu:
            self._withdraw_offers()
            return False
        in_use = list(cuda.contexts().values())
        self._mind_restores(in_use)
        if suspender.state is State.TRIMMED:
            self._withdraw_offers()
            may_pass = bool(suspender.reason) and not suspender.is_reason_lasting
            return may_pass and now > self._suspended_at + _RETRY and self._may_suspend()
        if not self._may_suspend():
            return False
        hold = this_process.hold
        reserved = suspender.shares() if hold.is_reserved_elsewhere else {}
        gpus = sorted({*in_use, *reserved, *(entry.uuid for entry in hold.reservations())})
        if not gpus or self._is_kept_by_thread():
            self._withdraw_offers()
            return False
        if is_after_cell:  # A survey would slow every cell down.
            self._held = turns.held_by(os.getpid(), in_use) if in_use and self._takes_turns else {}
        else:
            self._survey(in_use)
        idle = now - self._idle_since()
        limit = None if isinstance(self._setting, str) else self._setting
        self._post_offers(gpus, limit)
        if self._setting == "now":
            return is_after_cell or idle > 0.2
        is_asked = self._takes_turns and idle >= YIELD_AFTER
        return (limit is not None and idle >= limit) or (is_asked and should_give_way(os.getpid()))

    def _is_kept_by_thread(self) -> bool:
        """Returns whether a thread is at work in a framework, or keeps resuming the process."""
        frames, before, self._cpu_times = sys._current_frames(), self._cpu_times, {}
        del frames[threading.get_ident()]  # That cycle would keep all the others' variables alive.
        for thread in threading.enumerate():
            frame = frames.get(thread.ident or 0)
            if frame and thread.native_id and entry_hook.is_called_by_user(frame):
                stat = procfs.stat(f"self/task/{thread.native_id}")
                used = self._cpu_times[thread.native_id] = stat.cpu_time if stat else 0
                if entry_hook.is_at_work(frame) and used != before.get(thread.native_id):
                    self._worked_at = time.monotonic()
                    return True
        if _count_threads() < self._thread_count:
            self._stays_until = self._returns = self._thread_count = 0
        return time.monotonic() < self._stays_until

    def _survey(self, in_use: list[str]) -> None:
        if time.monotonic() > self._surveyed_at + _SURVEY and in_use:
            self._surveyed_at = time.monotonic()
            self._held = turns.held_by(os.getpid(), in_use)
            self._can_checkpoint = not self.suspender.why_not()

    def _post_offers(self, gpus: list[str], limit: float | None) -> None:
        pid, since = os.getpid(), time.time() - (time.monotonic() - self._idle_since())
        notes = [Note(pid, "suspends", 0 if limit is None else round(since + limit))]
        self._notes.replace(notes + [Note(pid, "trims", 0)] * (not self._can_checkpoint))
        if self._takes_turns:
            held = {uuid: self._held.get(uuid, 0) for uuid in gpus}
            self._offers.show("yielding", held, this_process.hold.owner)

    def _withdraw_offers(self) -> None:
        self._offers.withdraw()
        self._notes.withdraw()

    def _tell_what_stays(self) -> None:
        """Says once what a suspension that nobody asked for has left on the GPU."""
        suspender = self.suspender
        if suspender.state is State.LOST:
            suspender.tell_news()
        elif suspender.state is not State.RUNNING:
            is_partial = suspender.state is State.TRIMMED and suspender.reason
            topic = "".join(filter(str.isalpha, suspender.reason))  # Its figures may change.
            if is_partial and topic not in self._told:
                self._told.add(topic)
                say(self._outcome())
            for line in _programs_on_gpus():
                if (program := line.rpartition("holds")[0]) not in self._told:
                    self._told.add(program)
                    mention(line)


def _count_threads() -> int:
    return sum(not thread.name.startswith("tfalloc-") for thread in threading.enumerate())


def _programs_on_gpus() -> list[str]:
    """Returns a sentence for each program that this process has started, if it is on a GPU."""
    import psutil  # Late, as in `turns.read_gpus`.

    from tfalloc_magic.gpus import sampler

    listed = {process.pid for card in sampler.cards().cards for process in card.processes}
    if not (listed := listed - {os.getpid()}):
        return []
    pids = listed & {child.pid for child in psutil.Process().children(recursive=True)}
    return [
        f"A program that a cell started, pid {p.pid} ({(p.command or '')[:60]!r}), still holds "
        f"{format_size(p.memory) if p.memory else 'GPU memory'}."
        for card in (sampler.snapshot().cards if pids else ())
        for p in card.processes
        if p.pid in pids and p.role in ("child", None)
    ]


policy = Policy()
