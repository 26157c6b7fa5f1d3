"""Decides when this process suspends: after a time, at another's demand, or after each cell."""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress

from tfalloc_magic.activity import unfinished_work
from tfalloc_magic.errors import SuspendError
from tfalloc_magic.frameworks import gpu_use
from tfalloc_magic.gpus import cuda, registry
from tfalloc_magic.notices import say_once
from tfalloc_magic.shares.claims import YIELD_AFTER
from tfalloc_magic.shares.machine import live_reservations
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import support
from tfalloc_magic.suspension.suspender import State, Suspender, Unsupported
from tfalloc_magic.units import format_size

_TICK = 0.5
_RETRY = 60.0
"""Seconds until another try after a refusal that may pass, such as for lack of host memory."""
_AFTER_RESUME = 1.0
"""Seconds that `suspend=now` leaves to a thread that has brought the process back."""


class Policy:
    """Applies `suspend=` to this process. The kernel or worker reports each request to it."""

    def __init__(self) -> None:
        self.suspender = Suspender()
        self._setting: float | str = "off"
        self._requests = 0
        """How many are being served."""
        self._idle_since = time.monotonic()
        self._not_before = 0.0
        self._offers: list[registry.Posting] = []
        self._timer: threading.Thread | None = None

    @property
    def suspended(self) -> bool:
        """Whether the process's GPU state is off the GPU, or on its way."""
        return self.suspender.state is not State.RUNNING

    def follow(self, setting: float | str | None) -> None:
        """Takes a new value of `suspend`."""
        with self.suspender.changed:
            self._setting, self._not_before = "off" if setting is None else setting, 0.0
            if self._setting != "off" and not (self._timer and self._timer.is_alive()):
                self._timer = threading.Thread(target=self._run, name="tfalloc-idle", daemon=True)
                with suppress(RuntimeError):  # Out of threads. The next request tries again.
                    self._timer.start()

    def begin_request(self) -> None:
        """Notes that the user has asked for something, which may need the GPU."""
        with self.suspender.changed:
            self._requests += 1
            self._offer([])
            self.suspender.set_busy(True)

    def end_request(self) -> None:
        """Notes that the request has been served."""
        with self.suspender.changed:
            self._requests = max(0, self._requests - 1)
            self.suspender.set_busy(self._requests > 0)

    def restart_idle_time(self) -> None:
        """Notes that the user is there. A variable inspector's request does not show that."""
        self._idle_since = time.monotonic()

    def end_activity(self) -> None:
        """Starts the idle time at the end of a cell, and suspends at once under `suspend=now`."""
        self.restart_idle_time()
        self._look(settled=True)
        if self._setting == "now":  # The timer may have begun first. It reports a refusal too.
            with suppress(SuspendError):
                self.suspender.await_suspend()

    def suspend(self) -> str:
        """Suspends now, whatever the setting, and returns the line to show."""
        self.suspender.set_busy(self._requests > 0)
        if not self.suspended:
            if not (gpus := cuda.contexts()):
                return "This process holds no GPU memory, so there is nothing to suspend."
            try:
                if busy := _threads_in_frameworks():
                    raise SuspendError(f"thread {busy[0]} is at work in a framework.")
                self.suspender.begin_suspend(gpus)
                self._await_suspend()
            except SuspendError as error:
                raise SuspendError(_explain(error)) from None
        work = unfinished_work()
        size = format_size(self.suspender.size)
        line = f"Suspended: {size} has left the GPU, until some code needs it again."
        if not self.suspended:
            line = "It was suspended, but something needed the GPU again at once."
        return f"{line} Still at work: {', '.join(work)}." if work else line

    def resume(self) -> str:
        """Resumes now, and returns the line to show if it has printed none."""
        if not self.suspended:
            return "This process is not suspended."
        self.suspender.resume(self.suspender.patience())
        return ""

    def can_work(self) -> bool:
        """Returns whether the setting will free the GPU that this process is on."""
        if self._setting == "off" or self.suspended:
            return self._setting != "off"
        if not (gpus := cuda.contexts()):
            return False
        if not (reason := self.suspender.why_not()):
            from tfalloc_magic.gpus import sampler  # Only a process that is on a GPU needs NVML.

            reason = support.why_not(sampler.cards(), gpus.values(), os.getpid())
        if reason:
            say_once(support.explain(reason))
        return not reason

    def _run(self) -> None:
        while self._setting != "off":
            time.sleep(_TICK)
            self._look(settled=time.monotonic() > self.suspender.resumed_at + _AFTER_RESUME)
        self._offer([])

    def _look(self, settled: bool) -> None:
        """Suspends if it is time to. `settled` is false just after a resume."""
        try:
            with self.suspender.changed:
                gpus = self._due() if settled else None
                if gpus is None:
                    return
                if not gpus:  # It has reserved a share, and not used it yet.
                    this_process.hold.replace_reservations([])
                    return
                self.suspender.begin_suspend(gpus)
            self._await_suspend()
        except SuspendError as error:
            lasting = isinstance(error, Unsupported)
            self._not_before = float("inf") if lasting else time.monotonic() + _RETRY
            self._offer([])
            say_once(_explain(error))

    def _due(self) -> dict[int, str] | None:
        """Returns the GPUs to leave if the process should suspend now, and otherwise None."""
        now = time.monotonic()
        if self._setting == "off" or self._requests or self.suspended or now < self._not_before:
            return None
        gpus = cuda.contexts()
        uuids = {*gpus.values(), *(entry.uuid for entry in this_process.hold.reservations())}
        if not uuids:
            self._offer([])
            return None
        if unfinished_work() or _threads_in_frameworks():
            self._idle_since = now
            self._offer([])
            return None
        self._offer(sorted(uuids))
        idle = now - max(self._idle_since, self.suspender.resumed_at)
        if self._setting == "now" or (not isinstance(self._setting, str) and idle >= self._setting):
            return gpus
        wanted = idle >= YIELD_AFTER and any(
            entry.state == "waiting" and entry.uuid in uuids for entry in live_reservations()
        )
        return gpus if wanted else None

    def _await_suspend(self) -> None:
        self.suspender.await_suspend()
        self._offer([])

    def _offer(self, uuids: list[str]) -> None:
        """Tells others that this process would leave these GPUs, so that they give it time to."""
        with self.suspender.changed:
            if uuids != [posting.entry.uuid for posting in self._offers]:  # type: ignore[union-attr]
                for posting in self._offers:
                    posting.withdraw()
                offers = (registry.Reservation(os.getpid(), uuid, 0, "yielding") for uuid in uuids)
                self._offers = list(map(registry.Posting, offers))


def _threads_in_frameworks() -> list[str]:
    """Names the other threads that are in a framework's operation, past the entry hook."""
    frames = sys._current_frames()
    return [
        thread.name
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and (frame := frames.get(thread.ident or 0))
        and gpu_use.is_framework_code(frame)
        and any(f.f_globals.get("__name__") == "__main__" for f, _ in traceback.walk_stack(frame))
    ]


def _explain(error: SuspendError) -> str:
    if isinstance(error, Unsupported):
        return support.explain(str(error))
    return f"This process was not suspended: {error}"


policy = Policy()
