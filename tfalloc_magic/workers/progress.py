"""Draws an Executor's progress bar: a display in Jupyter, and a line on a terminal."""

import sys
import threading
import time
from collections import Counter
from typing import Literal

from tfalloc_magic.frontend import LiveDisplay, current_frontend, status_line
from tfalloc_magic.notices import say
from tfalloc_magic.units import format_duration

_PERIOD = 0.2
_WIDTH = 20
_MAX_NOTICES = 100


class Progress:
    """Counts the tasks of a sweep. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._waiting_for = ""
        self._said: set[str] = set()
        self._began = self._next_draw = 0.0
        self._timer: threading.Timer | None = None
        self._display = LiveDisplay() if current_frontend() == "jupyter" else None

    def add(self) -> None:
        """Counts a new task."""
        self._began = self._began or time.monotonic()
        self._count(all=1)

    def count_running(self, change: int) -> None:
        """Counts a worker that has started (+1) or gone (-1)."""
        self._waiting_for = ""
        self._count(running=change)

    def wait(self, what: str) -> None:
        """Shows the first line of what a task is waiting for."""
        self._waiting_for = what.partition("\n")[0]
        self._count()

    def finish(self, how: Literal["done", "failed", "cancelled"]) -> None:
        """Counts a task that has ended."""
        self._count(ended=1, **{str(how): 1})

    def notice(self, text: str) -> None:
        """Prints a notice once, however many tasks have the same thing to say."""
        with self._lock:
            if text not in self._said and len(self._said) < _MAX_NOTICES:
                self._said.add(text)
                say(text)

    def _count(self, **changes: int) -> None:
        """Adds to the counts, and draws them now or, if they were just drawn, shortly."""
        with self._lock:
            self._counts.update(changes)
            if self._counts["ended"] == self._counts["all"] or time.monotonic() >= self._next_draw:
                self._draw()
            elif self._timer is None:
                self._timer = threading.Timer(_PERIOD, self._draw)
                self._timer.daemon = True
                try:
                    self._timer.start()
                except RuntimeError:  # Out of threads, or Python is exiting.
                    self._timer = None

    def _draw(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer, self._next_draw = None, time.monotonic() + _PERIOD
            counts = self._counts
            complete = counts["ended"] == counts["all"]
            parts = [f"{counts['ended']} of {counts['all']} tasks"]
            parts += [f"{counts[k]} {k}" for k in ("running", "failed", "cancelled") if counts[k]]
            parts.append(format_duration(round(time.monotonic() - self._began, 1)))
            parts.append("" if complete else self._waiting_for)
            filled = counts["ended"] / counts["all"]
            bundle = status_line(parts, filled)
            if self._display:
                self._display.show(bundle)
            elif sys.stderr and sys.stderr.isatty():
                bar = ("#" * round(filled * _WIDTH)).ljust(_WIDTH, ".")
                text = f"[{bar}] {bundle['text/plain']}"[:79]
                print(f"\r{text}\x1b[K", end="\n" * complete, file=sys.stderr, flush=True)
