"""SIGINT as a counter, so that an interrupt cannot land between two steps that belong together."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """How often the user has asked to stop. Another thread may ask too, by raising `count`."""

    def __init__(self) -> None:
        self.count = 0
        self._raising = False

    def handle(self, *_: object) -> None:
        self.count += 1
        if self._raising:
            raise KeyboardInterrupt

    @contextmanager
    def counting(self) -> Iterator[Interrupts]:
        """Takes over SIGINT. Only the main thread is ever interrupted, so others need nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        previous = signal.signal(signal.SIGINT, self.handle)
        try:
            yield self
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)

    @contextmanager
    def raising(self, only_new: bool = False) -> Iterator[None]:
        """For a step that may be long and is safe to abandon."""
        self._raising = True
        try:
            if not only_new:
                self.check()
            yield
        finally:
            self._raising = False

    def check(self) -> None:
        if self.count:
            raise KeyboardInterrupt


@contextmanager
def deferred() -> Iterator[None]:
    """Holds an interrupt back until the block has ended."""
    with Interrupts().counting() as interrupts:
        yield
    if interrupts.count:
        signal.raise_signal(signal.SIGINT)
