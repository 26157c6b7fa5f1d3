"""Counts SIGINT, so that an interrupt cannot land between two steps that belong together."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from tfalloc_magic.system.syscalls import new_fd


@contextmanager
def handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Takes over a signal. Only the main thread is ever interrupted, so others need nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _is_opening_a_file(frame: FrameType | None) -> bool:
    """Tells whether an exception now would leak a descriptor that nothing owns yet.

    Other threads run during `new_fd`, so interrupts do land there. Those are only counted.
    """
    while frame and frame.f_code is not new_fd.__code__:
        frame = frame.f_back
    return frame is not None


class Interrupts:
    """The user's requests to stop. The first interrupts a worker's code; the second kills it.

    `cancelled` tells whether a sweep's task has been cancelled, which kills its worker at once.
    """

    def __init__(self, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.count = 0
        self.cancelled = cancelled
        self.on_request: Callable[[], None] | None = None
        """Is called by the signal handler, for a wait that has no loop in which to look."""
        self._raising = False

    @property
    def requested(self) -> bool:
        """Whether there has been a request."""
        return self.count > 0 or self.cancelled()

    def on_signal(self, _number: int, frame: FrameType | None) -> None:
        """Handles SIGINT."""
        self.count += 1
        if self.on_request:
            self.on_request()
        if self._raising and not _is_opening_a_file(frame):
            raise KeyboardInterrupt

    def clear(self) -> None:
        """Forgets the requests so far."""
        self.count = 0

    def check(self) -> None:
        """Raises KeyboardInterrupt if there has been a request."""
        if self.requested:
            raise KeyboardInterrupt

    @contextmanager
    def counting(self) -> Iterator["Interrupts"]:
        """Takes over SIGINT."""
        with handling(signal.SIGINT, self.on_signal):
            yield self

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
    """Postpones an interrupt until the block has ended."""
    with Interrupts().counting() as interrupts:
        yield
    if interrupts.requested:
        signal.raise_signal(signal.SIGINT)
