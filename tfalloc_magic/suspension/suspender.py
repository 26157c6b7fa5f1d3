"""Suspends and resumes this process, through its guardian.

    RUNNING ──> SUSPENDING ──> SUSPENDED ──> RUNNING
                    └─ refused ─> RUNNING  └─ the restore fails ─> LOST

In every state but RUNNING, the fault guard, the entry hook and the proxy for NVML are in place.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from importlib.util import find_spec

from tfalloc_magic.errors import SuspendError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.nvml_proxy import proxy
from tfalloc_magic.notices import say
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import fault_guard, messages, support
from tfalloc_magic.suspension.entry_hook import EntryHook
from tfalloc_magic.suspension.guardian_link import GuardianLink
from tfalloc_magic.suspension.threads import thread_ids
from tfalloc_magic.units import format_duration

_GUARDIAN_NEEDS = {"pynvml": "nvidia-ml-py", "psutil": "psutil"}
_LOST = (
    "This process's GPU state is lost: the driver could not restore it ({}), most likely because "
    "a program outside tfalloc took the memory at that moment. Variables in host memory, such as "
    "arrays and data frames, are intact. Save them without using the GPU, and restart the kernel."
)


class State(Enum):
    RUNNING = auto()
    SUSPENDING = auto()
    SUSPENDED = auto()
    LOST = auto()
    """The driver could not restore the process, and never can."""


class Unsupported(SuspendError):
    """This process cannot be suspended, now or later."""


class Suspender:
    """This process's state of suspension. Any thread may use it."""

    def __init__(self) -> None:
        self.state = State.RUNNING
        self.size = 0
        """The bytes that have left the GPUs."""
        self.owner = 0
        """For a worker, its kernel."""
        self.wait: float | None = None
        """The setting of that name."""
        self.on_suspend: Callable[[], None] = lambda: None
        self.resumed_at = 0.0
        self.in_cell = False
        """Whether the user is waiting for a cell, as opposed to a completion or the like."""
        self.may_resume: Callable[[], bool] = lambda: True
        """Whether the calling thread may bring the process back. A variable viewer's may not."""
        self.changed = threading.Condition()
        self._link = GuardianLink(self.changed, self._handle)
        self._hook = EntryHook(self._on_entry)
        self._probes: list[threading.Thread] = []
        self._may_probe = threading.Event()
        self._one_waiter = threading.RLock()  # A garbage collection can enter a framework again.
        self._refusal: messages.Refused | None = None
        self._news: list[str] = []
        self._busy = self._guardian_is_new = False
        os.register_at_fork(after_in_child=self._forget_in_child)

    def why_not(self) -> str | None:
        """Returns why this process can never be suspended, as far as it can tell by itself."""
        missing = [name for module, name in _GUARDIAN_NEEDS.items() if not find_spec(module)]
        if missing and self._link.python == sys.executable:
            return f"{sys.executable} lacks {' and '.join(missing)}, which pip can install."
        if self._refusal and self._refusal.lasting:
            return self._refusal.reason
        return support.why_not_here(this_process.plan)

    def begin_suspend(self, gpus: dict[int, str]) -> None:
        """Asks for the suspension of a running process, given `cuda.contexts()`."""
        with self.changed:
            if self.state is not State.RUNNING:
                return
            if reason := self.why_not():
                raise Unsupported(reason)
            grants = this_process.plan.grants if this_process.plan else ()
            reserved = {grant.uuid: grant.reserve for grant in grants if grant.share}
            shares = {uuid: reserved.get(uuid, 0) for uuid in gpus.values()}
            self._link.start()
            self._start_probes(gpus)
            self.state, self._refusal = State.SUSPENDING, None
            fault_guard.install()
            proxy.engage(self._link.python)
            self._link.send(messages.Suspend(shares, self.owner))
            self._hook.arm()  # Last, since it may act at once, and waits for the answer.

    def await_suspend(self) -> None:
        """Waits for a suspension that is under way. Raises SuspendError if it is refused."""
        with self.changed:
            self.changed.wait_for(lambda: self.state is not State.SUSPENDING)
            if self.state is State.RUNNING and (refusal := self._refusal):
                raise (Unsupported if refusal.lasting else SuspendError)(refusal.reason)

    def _start_probes(self, gpus: dict[int, str]) -> None:
        """Starts a thread for each GPU that will block in the driver, once that is suspended."""
        self._may_probe, self._probes = threading.Event(), []
        for number in gpus:
            ready = threading.Event()
            probe = threading.Thread(
                target=cuda.call_with_context,
                args=(number, ready, self._may_probe),
                name="tfalloc-probe",
                daemon=True,
            )
            with suppress(RuntimeError):  # With no thread, the guardian falls back on asking us.
                probe.start()
                ready.wait()
                self._probes.append(probe)

    def resume(self, patience: float) -> None:
        """Returns once the process is running, after queueing for room for up to `patience`.

        If it is refused or interrupted, the process stays suspended and whole.
        """
        with self._one_waiter, self.changed:
            self.changed.wait_for(lambda: self.state is not State.SUSPENDING)
            if self.state is State.SUSPENDED:
                self._refusal = None
                self._link.send(messages.Resume(patience))
                try:
                    while self.state is State.SUSPENDED and not self._refusal:
                        self.changed.wait()
                        if self._guardian_is_new:  # It knows nothing of our request.
                            self._guardian_is_new = False
                            self._link.send(messages.Resume(patience))
                        self._report()
                except KeyboardInterrupt:
                    self._link.send(messages.Cancel())
                    raise
                if self._refusal:
                    raise SuspendError(f"This process stays suspended. {self._refusal.reason}")
            if self.state is State.LOST and self._refusal:
                self._news.clear()
                raise SuspendError(self._refusal.reason)

    def patience(self) -> float:
        """Returns how long a resume may queue. Without `wait`, that is until it is interrupted."""
        return YEAR if self.wait is None else self.wait

    def _on_entry(self) -> None:
        __tracebackhide__ = True
        thread = threading.current_thread()
        if self.state is not State.RUNNING and not thread.name.startswith("tfalloc-"):
            if not self.may_resume():
                raise SuspendError("The notebook is suspended. Run %tfalloc resume to see this.")
            # Outside a cell there is no button to interrupt the kernel's own thread.
            may_queue = self.in_cell or thread is not threading.main_thread()
            self.resume(self.patience() if may_queue else 0)

    def set_busy(self, busy: bool) -> None:
        """Is called at the start and the end of each request, on the thread that serves it."""
        with self.changed:
            self._busy = busy
            if self.state is not State.RUNNING:
                self._link.send(messages.Busy(busy))
                self._link.drain()
            if self.state is not State.RUNNING:
                fault_guard.install()
                self._hook.arm()
            self._report()

    def _report(self) -> None:
        """Prints from the user's own thread, which is how the line reaches the right cell."""
        while self._news:
            say(self._news.pop(0))

    def stop_resuming(self) -> None:
        """Lets exit handlers enter a framework without bringing the process back."""
        self._hook.disarm()

    def _handle(self, message: object) -> None:
        """Follows the guardian. It runs with the lock held."""
        match message:
            case messages.Suspended(size):
                self._guardian_is_new = self.state is State.SUSPENDED
                self.state, self.size = State.SUSPENDED, size
                this_process.hold.replace_reservations([])
                self._may_probe.set()
                self._link.send(messages.Busy(self._busy))
                self._describe_threads()
                self.on_suspend()
            case messages.Ping():
                self._describe_threads()
            case messages.Waiting(text):
                self._news.append(text)
            case messages.Refused():
                self._refusal = message
                if self.state is State.SUSPENDING:
                    self._run_again()
            case messages.Resumed(seconds, reservations) if self.state is not State.RUNNING:
                if self.state is State.SUSPENDED:
                    this_process.hold.replace_reservations(reservations)
                    self._news.append(f"Resumed in {format_duration(seconds)}.")
                self._link.send(messages.Reserved())
                self._refusal = None
                self._run_again()
            case messages.Lost(reason):
                self.state, self._refusal = State.LOST, messages.Refused(_LOST.format(reason), True)
                self._news.append(self._refusal.reason)
            case None:
                self._replace_guardian()

    def _replace_guardian(self) -> None:
        """Starts another if there is work to finish. It then says how the process stands."""
        if self.state is State.SUSPENDING and not self._link.has_unfinished_work():
            self._handle(messages.Refused("its helper process ended."))
        elif self.state in (State.SUSPENDING, State.SUSPENDED):
            time.sleep(0.2)  # One that fails at its start must not be restarted flat out.
            with suppress(SuspendError):  # Each later message tries again.
                self._link.start()

    def _describe_threads(self) -> None:
        python = {thread.native_id for thread in threading.enumerate()}
        probes = [probe.native_id for probe in self._probes if probe.native_id]
        self._link.send(messages.Threads(probes, thread_ids(os.getpid()) - python))

    def _run_again(self) -> None:
        self.state, self.resumed_at = State.RUNNING, time.monotonic()
        self._may_probe.set()
        self._hook.disarm()
        fault_guard.remove()
        proxy.disengage()

    def _forget_in_child(self) -> None:
        """Leaves the guardian to the parent. A forked child cannot use the GPU in any case."""
        self._link.close()
        self.changed, self._one_waiter = threading.Condition(), threading.RLock()
        self._link = GuardianLink(self.changed, self._handle)
        self._run_again()
