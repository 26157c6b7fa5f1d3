"""Counts SIGINT, so that an interrupt cannot land between two steps that belong together."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """The user's requests to stop. The first interrupts a worker's code; the second kills it."""

    def __init__(self) -> None:
        self.requested = False
        self.kill_requested = False
        self._raising = False

    def on_signal(self, *_: object) -> None:
        """Handles SIGINT."""
        self.requested, self.kill_requested = True, self.requested
        if self._raising:
            raise KeyboardInterrupt

    def cancel(self) -> None:
        """Asks for the kill at once. Any thread may call this."""
        self.requested = self.kill_requested = True

    def clear(self) -> None:
        """Forgets the requests so far."""
        self.requested = self.kill_requested = False

    def check(self) -> None:
        """Raises KeyboardInterrupt if there has been a request."""
        if self.requested:
            raise KeyboardInterrupt

    @contextmanager
    def counting(self) -> Iterator["Interrupts"]:
        """Takes over SIGINT. Only the main thread is ever interrupted, so others need nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        previous = signal.signal(signal.SIGINT, self.on_signal)
        try:
            yield self
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Lets a new request raise KeyboardInterrupt, in a long step that is safe to abandon."""
        self._raising = True
        try:
            yield
        finally:
            self._raising = False

    @contextmanager
    def abortable(self) -> Iterator[None]:
        """Like `raising`, but an earlier request also stops the step, before it begins."""
        with self.raising():
            self.check()
            yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds an interrupt back until the block has ended."""
    with Interrupts().counting() as interrupts:
        yield
    if interrupts.requested:
        signal.raise_signal(signal.SIGINT)
