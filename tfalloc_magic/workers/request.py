"""Waits for a worker's answer, and meanwhile handles its events, interrupts and the timeout."""

import signal
import time
from collections import deque
from typing import TypeVar

from tfalloc_magic.errors import WorkerError, WorkerTimeoutError
from tfalloc_magic.units import format_duration
from tfalloc_magic.workers import exit_reasons, protocol
from tfalloc_magic.workers.channel import close_all
from tfalloc_magic.workers.handle import Handle, Listener
from tfalloc_magic.workers.interrupts import Interrupts

M = TypeVar("M", bound=protocol.Message)

_INTERRUPT_GRACE = 3.0
"""Seconds after an interrupt until a timeout kills, or until the user is told how to."""
_EXIT_GRACE = 30.0
"""Seconds that exit handlers may take."""
_TICK = 0.05


class Stopped(KeyboardInterrupt):
    """An interrupt that did not land in the user's code, so it has no traceback worth showing."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


Stopped.__name__ = Stopped.__qualname__ = "KeyboardInterrupt"  # Frontends go by this name.


class PendingRequest:
    """One thing that the user asked of a worker, such as a cell with the return of its values."""

    def __init__(
        self,
        handle: Handle,
        listener: Listener,
        interrupts: Interrupts,
        timeout: float | None = None,
    ) -> None:
        self.handle, self.listener, self.interrupts = handle, listener, interrupts
        self.timed_out = False
        self.release_wanted = False
        self.refused = False
        """Whether the worker answered with `Failed`, which leaves it alive and well."""
        self._timeout = timeout
        self._running_since: float | None = None
        """Set only while the user's code runs."""
        self._interrupted_at: float | None = None
        self._told_how_to_kill = False
        self._recent_errors: deque[bytes] = deque(maxlen=4)

    def send(self, message: protocol.Message, answer: type[M]) -> M:
        """Posts the message, and waits for its answer."""
        self.handle.post(message)
        return self.wait(answer)

    def wait(self, answer: type[M], limit: float = float("inf")) -> M:
        """Returns the next event of that type. After an error, the caller closes the handle."""
        deadline = time.monotonic() + limit
        while time.monotonic() < deadline:
            self._pass_on_interrupts()
            if event := self.handle.next_event(_TICK):
                if isinstance(event, protocol.Finished | protocol.Answer):
                    self._running_since = None
                if isinstance(event, answer):
                    return event
                self._dispatch(event)
            self.listener.on_tick(self.handle)
        raise TimeoutError

    def _dispatch(self, event: protocol.Message) -> None:
        match event:
            case protocol.Started(notices):
                self._running_since = time.monotonic()
                for text in notices:
                    self.listener.notice(text)
            case protocol.ReleaseWanted():
                self.release_wanted = True
            case protocol.Failed(error):
                self.refused = True
                raise error
            case protocol.Exited():
                recent = b"".join(self._recent_errors).decode(errors="replace")
                raise WorkerError(exit_reasons.explain(event, self.handle.plan, recent))
            case _:
                if isinstance(event, protocol.Printed) and event.stream == "stderr":
                    self._recent_errors.append(event.data[-2000:])
                self.listener.on_event(event, self.handle)
                close_all(event.fds)

    def _pass_on_interrupts(self) -> None:
        """Interrupts the user's code at the first request or the timeout, and later gives up."""
        if self.interrupts.kill_requested:
            raise Stopped("Interrupted twice, so the worker was killed.")
        if self._running_since is None:
            return
        now = time.monotonic()
        overdue = self._timeout is not None and now - self._running_since > self._timeout
        if self._interrupted_at is None:
            if self.interrupts.requested or overdue:
                self.timed_out, self._interrupted_at = overdue, now
                self.handle.signal(signal.SIGINT)
        elif now - self._interrupted_at > _INTERRUPT_GRACE:
            if overdue:
                raise self.timeout_error("did not stop when interrupted, so it was killed")
            if not self._told_how_to_kill:
                self._told_how_to_kill = True
                self.listener.notice(
                    "The worker has not stopped yet. Interrupt again to kill it, "
                    "and lose what it has done."
                )

    @property
    def interrupt_missed(self) -> bool:
        """Whether the user interrupted, but only after the code had finished."""
        return self.interrupts.requested and self._interrupted_at is None

    def timeout_error(self, outcome: str) -> WorkerTimeoutError:
        """Returns the error for the timeout. `outcome` says what became of the worker."""
        limit = format_duration(self._timeout or 0)
        return WorkerTimeoutError(f"The worker ran past its timeout of {limit} and {outcome}.")

    def await_exit(self) -> None:
        """Gives a worker that has been sent `Exit` time to flush its files, and sees it gone."""
        try:
            if self.wait(protocol.Exited, _EXIT_GRACE).code:
                self.listener.notice("The worker died before its exit handlers had finished.")
        except (TimeoutError, Stopped):
            self.listener.notice("The worker was killed before its exit handlers had finished.")
        finally:
            self.handle.close()
