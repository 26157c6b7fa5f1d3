"""An Executor's progress bar: a display in Jupyter, and a line on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections import Counter

from tfalloc_magic.ipython.status_line import line
from tfalloc_magic.units import format_duration
from tfalloc_magic.workers.launchers.templates import this_front

_PERIOD = 0.2
_WIDTH = 20


class Progress:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._waiting_for = ""
        self._said: set[str] = set()
        self._began = self._next_draw = 0.0
        self._timer: threading.Timer | None = None
        self._slot = None
        if this_front() == "jupyter":
            from tfalloc_magic.ipython.relay import Slot

            self._slot = Slot(sys.modules["IPython"].get_ipython())

    def add(self) -> None:
        with self._lock:
            self._began = self._began or time.monotonic()
            self._counts["all"] += 1
            self._changed()

    def count_running(self, change: int) -> None:
        with self._lock:
            self._counts["running"] += change
            self._waiting_for = ""
            self._changed()

    def wait(self, what: str) -> None:
        with self._lock:
            self._waiting_for = what.partition("\n")[0]
            self._changed()

    def finish(self, how: str) -> None:
        """`how` is "done", "failed" or "cancelled"."""
        with self._lock:
            self._counts[how] += 1
            self._counts["ended"] += 1
            self._changed()

    def notice(self, text: str) -> None:
        """Once, however many tasks have the same thing to say."""
        with self._lock:
            if text not in self._said and len(self._said) < 100:
                self._said.add(text)
                print(f"tfalloc: {text}", file=sys.stderr, flush=True)

    def _changed(self) -> None:
        complete = self._counts["ended"] == self._counts["all"]
        if complete or time.monotonic() >= self._next_draw:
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
            bundle = line(parts, filled)
            if self._slot:
                self._slot.show(bundle)
            elif sys.stderr and sys.stderr.isatty():
                bar = ("#" * round(filled * _WIDTH)).ljust(_WIDTH, ".")
                text = f"[{bar}] {bundle['text/plain']}"[:79]
                print(f"\r{text}\x1b[K", end="\n" * complete, file=sys.stderr, flush=True)
