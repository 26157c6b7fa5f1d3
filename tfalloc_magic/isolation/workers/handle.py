"""Defines the two sides of following a worker: its `Handle`, and a `Listener` to its events."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import Memory, Message, Question, Reply
from tfalloc_magic.shares.plan import Plan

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
