"""Following a worker through one request: its events, interrupts, the timeout and its death."""

from __future__ import annotations

import signal
import time
from collections import deque

from tfalloc_magic import errors
from tfalloc_magic.errors import TfallocError, WorkerError, WorkerTimeoutError
from tfalloc_magic.units import format_duration
from tfalloc_magic.workers import exit_reasons
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts

TIMEOUT_GRACE = 3.0
"""Seconds between the interrupt at a timeout and the kill."""
EXIT_GRACE = 30.0
"""Seconds that exit handlers may take."""
_TICK = 0.05


class Audience:
    """Whoever follows a worker. This one looks away."""

    def waiting(self, what: str) -> None:
        """The worker has not started yet, for this reason."""

    def notice(self, text: str) -> None:
        """Something that the user should know."""

    def hear(self, event: Message, handle: Handle) -> None:
        """Output, a display, or a question."""
        if event.kind in ("input", "magic"):
            handle.post(Message("reply", {"id": event.data["id"], "error": "EOFError"}))

    def begin(self, handle: Handle) -> None:
        """The worker is ready, and is about to get its request."""

    def measure(self, handle: Handle) -> None:
        """The user's code has finished, and the worker still holds its memory."""

    def tick(self, handle: Handle) -> None:
        """Called often while the worker lives."""


class Stopped(KeyboardInterrupt):
    """An interrupt that did not land in the user's code, so it has no traceback worth showing."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


Stopped.__name__ = Stopped.__qualname__ = "KeyboardInterrupt"


class Attendance:
    """One cell or call, from its request to the worker's exit."""

    def __init__(
        self,
        handle: Handle,
        audience: Audience,
        interrupts: Interrupts,
        timeout: float | None = None,
    ) -> None:
        self.handle = handle
        self.timed_out = False
        self.release_asked = False
        self.refused = False
        """The worker turned a request down, and is otherwise well."""
        self._audience, self._interrupts, self._timeout = audience, interrupts, timeout
        self._running_since: float | None = None
        self._interrupted_at: float | None = None
        self._hinted = False
        self._recent_errors: deque[bytes] = deque(maxlen=4)

    def request(self, message: Message, answer: str) -> Message:
        self.handle.post(message)
        return self.until(answer)

    def until(self, kind: str, limit: float | None = None) -> Message:
        """The next event of that kind. If an error is raised, the caller closes the handle."""
        deadline = None if limit is None else time.monotonic() + limit
        while True:
            self._escalate()
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError
            event = self.handle.next_event(_TICK)
            if event is not None:
                if event.kind in ("finished", "answer"):
                    self._running_since = None
                if event.kind == kind:
                    return event
                self._handle(event)
            self._audience.tick(self.handle)

    def _handle(self, event: Message) -> None:
        if event.kind == "started":
            self._running_since = time.monotonic()
            for text in event.data["notices"]:
                self._audience.notice(text)
        elif event.kind == "release":
            self.release_asked = True
        elif event.kind == "failed":
            self.refused = True
            raise failure(event)
        elif event.kind == "exit":
            recent = b"".join(self._recent_errors).decode(errors="replace")
            raise WorkerError(exit_reasons.explain(event, self.handle.plan, recent))
        else:
            if event.data.get("stream") == "stderr":
                self._recent_errors.append(event.blobs[0][-2000:])
            self._audience.hear(event, self.handle)
            event.close()

    def _escalate(self) -> None:
        if self._interrupts.count > 1:
            raise Stopped("Interrupted twice, so the worker was killed.")
        if self._running_since is None:
            return
        now = time.monotonic()
        overdue = self._timeout is not None and now - self._running_since > self._timeout
        if self._interrupted_at is None:
            if self._interrupts.count or overdue:
                self.timed_out = overdue
                self._interrupted_at = now
                self.handle.signal(signal.SIGINT)
        elif now - self._interrupted_at > TIMEOUT_GRACE:
            if overdue:
                raise self.timeout_error("did not stop when interrupted, so it was killed")
            if not self._hinted:
                self._hinted = True
                self._audience.notice(
                    "The worker has not stopped yet. Interrupt again to kill it, "
                    "and lose what it has done."
                )

    @property
    def interrupt_missed(self) -> bool:
        """The user interrupted, but only after the code had finished."""
        return bool(self._interrupts.count) and self._interrupted_at is None

    def timeout_error(self, fate: str) -> WorkerTimeoutError:
        assert self._timeout is not None
        limit = format_duration(self._timeout)
        return WorkerTimeoutError(f"The worker ran past its timeout of {limit} and {fate}.")

    def dismiss(self) -> None:
        """Lets the worker, which has been sent `exit`, flush its files. Then sees it gone."""
        try:
            if self.until("exit", EXIT_GRACE).data["code"]:
                self._audience.notice("The worker died before its exit handlers had finished.")
        except (TimeoutError, Stopped):
            self._audience.notice("The worker was killed before its exit handlers had finished.")
        finally:
            self.handle.close()


def failure(event: Message) -> TfallocError:
    """The error that a `failed` event stands for."""
    kind = getattr(errors, event.data["type"], None)
    if isinstance(kind, type) and issubclass(kind, TfallocError):
        return kind(event.data["text"])
    return WorkerError(f"The worker failed outside your code:\n{event.data['text']}")
