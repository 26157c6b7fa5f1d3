"""Follows a worker from its owner's side.

Handle           the worker, wherever it runs: a stream of events, and a few controls
Listener         shows those events
PendingRequest   waits for one answer, and meanwhile serves the events, interrupts and the timeout
"""

import signal
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tfalloc_magic.errors import TravelError, WorkerError, WorkerTimeoutError
from tfalloc_magic.isolation.values.payload import shortage
from tfalloc_magic.isolation.values.watchdog import PATIENCE
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.channel import close_all
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import Memory, Message, Question, Reply
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.system.units import format_duration

if TYPE_CHECKING:
    from tfalloc_magic.isolation.values.buffers import Unpacked

IMPORTING = "Importing the frameworks"
"""What the first worker of a template waits for."""


class Handle(ABC):
    """A worker as its owner sees it, wherever it runs: a stream of events, and a few controls."""

    pid = 0
    plan: Plan
    place = ""
    """Where it runs, if that is not this machine."""

    @abstractmethod
    def post(self, message: Message) -> None:
        """Sends a message to the worker, without waiting."""

    @abstractmethod
    def next_event(self, timeout: float | None, wake: int | None = None) -> Message | None:
        """Returns the next event: None after `timeout`, or once descriptor `wake` is readable."""

    @abstractmethod
    def waiting_for(self) -> str | None:
        """Returns what delays the worker's start, if there is anything to say now."""

    @abstractmethod
    def signal(self, number: int) -> None:
        """Sends a signal to the worker and its process group."""

    @abstractmethod
    def memory(self) -> Memory:
        """Returns what the worker and its descendants hold."""

    @abstractmethod
    def close(self) -> None:
        """Kills the worker if it still runs, and returns when it and its descendants are gone."""


class Listener:
    """Shows what a worker does. This base class shows nothing."""

    def on_wait(self, what: str) -> None:
        """Shows why the worker has not started yet."""

    def on_ready(self, handle: Handle) -> None:
        """Is called when the worker is about to get its cell or call."""

    def on_event(self, event: Message, handle: Handle) -> None:
        """Shows output or a display, or answers a question."""
        if isinstance(event, Question):
            handle.post(Reply(event.id))

    def on_tick(self, handle: Handle) -> None:
        """Is called many times a second during a request."""

    def on_transfer(self, describe: Callable[[], str] | None) -> None:
        """Is called when a cell's transfer begins, and with None when it has ended."""

    def on_finished(self, handle: Handle) -> None:
        """Is called when the user's code has ended, and the worker still holds its memory."""

    def notice(self, text: str) -> None:
        """Tells the user something."""


def await_ready(
    handle: Handle, listener: Listener, interrupts: Interrupts
) -> protocol.Exited | None:
    """Returns None once the worker is ready. If it ends first, this closes it and returns why."""
    try:
        while True:
            interrupts.check()
            match event := handle.next_event(0.1):
                case None:
                    if what := handle.waiting_for():
                        listener.on_wait(what)
                case protocol.Waiting(what):
                    listener.on_wait(what)
                case protocol.Hello(pid):
                    handle.pid = pid
                case protocol.Ready(plan):
                    handle.plan = plan
                    return None
                case protocol.Exited():
                    handle.close()
                    return event
                case protocol.Failed(error):
                    raise error
                case _:
                    listener.on_event(event, handle)
    except BaseException:
        handle.close()
        raise


M = TypeVar("M", bound=Message)

_INTERRUPT_GRACE = 3.0
"""Seconds after an interrupt until a timeout kills."""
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
        self.in_step = True
        """Whether the worker is alive and owes no answer, as after one that was `Failed`."""
        self.started = False
        """Whether the user's code has begun."""
        self.impatient = False
        """Whether to abandon an object that blocks a transfer. An interrupt turns this on."""
        self.stakes: Callable[[], str] = lambda: "what it has done"
        """Returns what a kill would lose."""
        self.say: Callable[[str], None] = listener.notice
        self._timeout = timeout
        self._running_since: float | None = None
        """Set only while the user's code runs."""
        self._interrupted_at: float | None = None
        self._interrupts_seen = 0
        self._warned = False
        """Whether the user has been told what another interrupt of this wait would cost."""
        self._next_nudge = 0.0
        self._recent_errors: deque[bytes] = deque(maxlen=4)

    def tell(self, notices: Iterable[str]) -> None:
        """Says each of the notices."""
        for text in notices:
            self.say(text)

    def send(self, message: Message, answer: type[M]) -> M:
        """Posts the message, and waits for its answer."""
        self.handle.post(message)
        return self.wait(answer)

    def wait(self, answer: type[M], limit: float = float("inf")) -> M:
        """Returns the next event of that type. After an error, the caller closes the handle."""
        deadline, self.in_step = time.monotonic() + limit, False
        while time.monotonic() < deadline:
            self._answer_interrupts(answer)
            if self._running_since is not None:
                self._interrupt_code(self._running_since)
            elif self.impatient and answer is not protocol.Exited:
                self._nudge()
            if event := self.handle.next_event(_TICK):
                if isinstance(event, protocol.Finished | protocol.Answer | protocol.Failed):
                    self._running_since = None
                if isinstance(event, answer):
                    self.in_step, self._warned = True, False
                    return event
                self._dispatch(event)
            self.listener.on_tick(self.handle)
        raise TimeoutError

    def collect(self, message: protocol.Collect | None) -> tuple[protocol.Values, "Unpacked"]:
        """Asks for the values, and for fewer until this process can take them. Any thread may.

        A call's result comes unasked, and so has no `message`.
        """
        from tfalloc_magic.isolation.values.buffers import unpack  # Slurm's agent needs no NumPy.

        owner = "the kernel" if message else "the caller"
        while True:
            values = self.send(message, protocol.Values) if message else self.wait(protocol.Values)
            try:
                return values, unpack(values.payload)
            except TravelError as error:
                if not (cause := shortage(error)):
                    raise
                message = replace(message or protocol.Collect(None), refusal=f"{owner} {cause}")

    def _dispatch(self, event: Message) -> None:
        match event:
            case protocol.Started(notices):
                self._running_since, self.started, self.impatient = time.monotonic(), True, False
                self.listener.on_transfer(None)
                self.tell(notices)
            case protocol.ReleaseWanted():
                self.release_wanted = True
            case protocol.Failed(error):
                self.in_step = True
                raise error
            case protocol.Exited():
                recent = b"".join(self._recent_errors).decode(errors="replace")
                pid, plan = self.handle.pid, self.handle.plan
                raise WorkerError(exit_reasons.explain(event, pid, plan, recent))
            case _:
                if isinstance(event, protocol.Printed) and event.stream == "stderr":
                    self._recent_errors.append(event.data[-2000:])
                self.listener.on_event(event, self.handle)
                close_all(event.fds)

    def _answer_interrupts(self, awaited: type[Message]) -> None:
        """Says what a second interrupt would cost, and gives up at one that comes after that."""
        count = self.interrupts.count
        is_new, self._interrupts_seen = count > self._interrupts_seen, count
        if self.interrupts.cancelled() or (is_new and self._warned):
            raise Stopped("Interrupted twice, so the worker was killed.")
        if is_new:
            self._warned, self.impatient = True, self._running_since is None
            if awaited is protocol.Exited:
                doing = "The worker is running its exit handlers"
                stakes = "what they have yet to do"
            elif awaited is protocol.Values:
                doing, stakes = "The values are still on their way back", self.stakes()
            else:
                doing, stakes = "Interrupting", self.stakes()
            self.say(f"{doing}. Interrupt again to kill the worker, and lose {stakes}.")

    def _interrupt_code(self, since: float) -> None:
        """Interrupts the user's code at the first request or the timeout, and later gives up."""
        now = time.monotonic()
        overdue = self._timeout is not None and now - since > self._timeout
        if self._interrupted_at is None:
            if self.interrupts.requested or overdue:
                self.timed_out, self._interrupted_at = overdue, now
                self.handle.signal(signal.SIGINT)
        elif overdue and now - self._interrupted_at > _INTERRUPT_GRACE:
            raise self.timeout_error("did not stop when interrupted, so it was killed")

    def _nudge(self) -> None:
        if time.monotonic() > self._next_nudge:
            self._next_nudge = time.monotonic() + PATIENCE
            self.handle.signal(protocol.NUDGE)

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
        self._interrupts_seen = self.interrupts.count  # The earlier ones were for the values.
        try:
            if self.wait(protocol.Exited, _EXIT_GRACE).code:
                self.say("The worker died before its exit handlers had finished.")
        except (TimeoutError, Stopped):
            self.say("The worker was killed before its exit handlers had finished.")
        finally:
            self.handle.close()
