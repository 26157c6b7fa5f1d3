"""Writes a stream to a log file, and keeps that file to its latest lines.

Lines wait in a short queue and are written in batches. Trimming means writing the file again, so a
bounded log may grow a tenth past its `tail` between trims, and is trimmed exactly when it closes.
"""

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.logs.lines import MAX_LINE, LineSplitter
from tfalloc_magic.logs.store import Store

_BATCH = 0.02
"""A line reaches the file at most this many seconds late."""
_REDRAW = 1.0
"""How often an unfinished line, such as a progress bar, is brought up to date in the file."""
_RETRY = 1.0
"""Seconds between attempts to write after a failure."""
_MAX_UNBOUNDED_LINE = 4 << 20
"""The most bytes of one line that a log with no `tail` keeps."""
_BACKLOG = 10_000
"""Lines of an unbounded log that wait in memory while the disk is full."""


class LogFile:
    """A file that is continued with a stream's lines, and keeps the latest `tail`, if given.

    A file that cannot be opened is an error. A failure after that goes to `warn`, once, possibly
    from another thread, and writing resumes when it can.
    """

    def __init__(
        self, path: str | os.PathLike[str], tail: int | None, warn: Callable[[str], None]
    ) -> None:
        self._path, self._tail, self._warn = os.fspath(path), tail, warn
        self._store = Store(self._path, warn)
        self._splitter = LineSplitter(MAX_LINE if tail else _MAX_UNBOUNDED_LINE)
        self._pending: deque[bytes] = deque(maxlen=tail)
        self._shown = b""
        """The unfinished line that ends the file."""
        self._count = 0
        """How many whole lines the file has."""
        self._redraws = 0
        """Earlier states of progress bars in the file. Until a trim, each counts as a line."""
        self._flush_at, self._redraw_at = 0.0, time.monotonic() + _REDRAW
        """The earliest times at which lines, and the unfinished line, are written next."""
        self._timer: threading.Timer | None = None
        self._timer_at = 0.0
        self._lock = threading.RLock()
        self._warned = self._closed = False
        try:
            with self._store.opened():
                if self._store.looks_binary():
                    raise SettingsError(f"logfile={path}: that is not a text file. Choose another.")
                self._update(b"")
        except OSError as error:  # A full disk may get room again, so it is only a warning.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise SettingsError(
                    f"logfile={path} cannot be written: {error.strerror}. Choose another."
                ) from None
            self._failed(error)

    def write(self, data: bytes) -> None:
        """Queues the lines that `data` completes, and writes them now or sets a timer for it."""
        with self._lock:
            if self._closed:
                return
            self._pending.extend(self._splitter.feed(data))
            now = time.monotonic()
            due = self._flush_at if self._pending else max(self._flush_at, self._redraw_at)
            if now >= due:
                self._flush()
            elif self._timer is None or due < self._timer_at:
                self._schedule(due)

    def close(self) -> None:
        """Writes what is left, and trims the file to exactly `tail` lines."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if self._splitter.unfinished():  # After "cursor up", a bare newline would end no line.
                self._pending.extend(self._splitter.feed(b"\r\n"))
            self._flush()

    def _schedule(self, due: float) -> None:
        """Sets the timer that flushes at `due`, in case nothing more is written by then."""
        self._cancel()
        self._timer_at = due
        self._timer = threading.Timer(due - time.monotonic(), self._on_timer)
        self._timer.name, self._timer.daemon = "tfalloc-log", True
        with suppress(RuntimeError):  # With no thread, the next write or the close does it.
            self._timer.start()

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _on_timer(self) -> None:
        with self._lock:
            if not self._closed:
                self._flush()

    def _flush(self) -> None:
        """Writes what is due, and sets the times for the next flush and the next redraw."""
        self._cancel()
        now, unfinished = time.monotonic(), self._splitter.unfinished()
        redraw = now >= self._redraw_at
        try:
            with self._store.opened():
                # Between redraws, the last line stays as it is shown, unless it has been finished.
                self._update(unfinished if redraw else b"" if self._pending else self._shown)
        except OSError as error:
            self._failed(error)
            return
        if redraw or not unfinished:
            self._redraw_at = now + _REDRAW
        self._flush_at = time.monotonic() + _BATCH
        if unfinished != self._shown and not self._closed:
            self._schedule(self._redraw_at)

    def _update(self, unfinished: bytes) -> None:
        """Writes the pending lines, then this state of the unfinished one, and trims if need be."""
        store = self._store
        tail = self._tail if store.regular else None  # A pipe cannot be trimmed: it gets all.
        if store.changed:  # Go on below what the other writer left, and count the lines again.
            self._shown = b""
            if not store.ends_a_line():
                store.append(b"\n")
            self._count = store.last_lines(2 * tail + 1)[1] if tail else 0
        data = b"\n".join([*self._pending, unfinished])
        new = len(self._pending) + bool(unfinished)
        # The file only grows between replacements, since `tail -F` starts again when it shrinks.
        # So a progress bar is redrawn as on a terminal, after a carriage return.
        redraws = self._redraws + (not data.startswith(self._shown))
        # A burst may have pushed lines out of a full queue. What the file holds is older still,
        # and would stand above a gap.
        overflowed = len(self._pending) == tail
        too_long = tail and self._count + new + redraws > tail + (0 if self._closed else tail // 10)
        if tail and (overflowed or too_long or (self._closed and redraws)):
            if new > tail:  # The unfinished line pushes out the oldest.
                data = data.partition(b"\n")[2]
            keep = min(self._count, max(0, tail - new))
            store.replace(keep, data, _without_redraws if redraws else bytes)
            self._count, self._redraws = keep + data.count(b"\n"), 0
        else:
            store.append(data[len(self._shown) :] if redraws == self._redraws else b"\r" + data)
            self._count, self._redraws = self._count + len(self._pending), redraws
        self._pending = deque(maxlen=tail)
        self._shown = unfinished

    def _failed(self, error: OSError) -> None:
        """Warns once of a failed write, and holds a bounded queue of lines for the next attempt."""
        self._flush_at = time.monotonic() + _RETRY
        self._pending = deque(self._pending, maxlen=self._tail or _BACKLOG)
        if not self._warned:
            self._warned = True
            self._warn(
                f"{self._path} cannot be written: {error.strerror}. The work goes on, and the log "
                "will resume if it can, perhaps with lines missing."
            )


def _without_redraws(block: bytes) -> bytes:
    """Drops the earlier states of progress bars from a block of lines."""
    return b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in block.split(b"\n"))
