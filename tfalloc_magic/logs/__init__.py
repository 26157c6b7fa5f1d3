"""Output that stays within bounds: the latest lines in memory, and in a file."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.logs.file import Store
from tfalloc_magic.logs.lines import MAX_LINE, Lines

_BATCH = 0.02
"""A line reaches the file at most this many seconds late."""
_REDRAW = 1.0
"""How often an unfinished line, such as a progress bar, is brought up to date in the file."""
_RETRY = 1.0
_LONGEST_UNBOUNDED = 4 << 20
_BACKLOG = 10_000
"""Lines of an unbounded log that wait in memory while the disk is full."""


def slack(tail: int) -> int:
    """How many lines more than `tail` a file may have until it is closed."""
    return tail // 10


class Tail:
    """The latest lines of a stream. An unfinished line counts as one."""

    def __init__(self, lines: int) -> None:
        self._most = lines
        self._lines = Lines()
        self._kept: deque[bytes] = deque(maxlen=lines)
        self._count = 0

    def write(self, data: bytes) -> None:
        finished = self._lines.feed(data)
        self._count += len(finished)
        self._kept.extend(finished)

    @property
    def dropped(self) -> int:
        return max(0, self._count + bool(self._lines.unfinished()) - self._most)

    def text(self) -> str:
        unfinished = self._lines.unfinished()
        kept = list(self._kept)[bool(unfinished) and len(self._kept) == self._most :]
        return b"\n".join([*kept, unfinished]).decode(errors="replace")


class LogFile:
    """Continues a file with a stream's lines, and keeps only the latest `tail` of them, if given.

    A file that cannot be opened is an error. A failure after that goes to `warn`, once, possibly
    from another thread, and writing resumes when it can.
    """

    def __init__(
        self, path: str | os.PathLike[str], tail: int | None, warn: Callable[[str], None]
    ) -> None:
        self._path, self._tail, self._warn = os.fspath(path), tail, warn
        self._store = Store(self._path, warn)
        self._lines = Lines(MAX_LINE if tail else _LONGEST_UNBOUNDED)
        self._pending: deque[bytes] = deque(maxlen=tail)
        self._shown = b""
        """The unfinished line that ends the file."""
        self._count = 0
        """The file's whole lines."""
        self._redraws = 0
        """Earlier states of progress bars in the file. They count against the slack."""
        self._flush_at, self._redraw_at = 0.0, time.monotonic() + _REDRAW
        self._timer: threading.Timer | None = None
        self._timer_at = 0.0
        self._lock = threading.RLock()
        self._warned = self._closed = False
        try:
            with self._store.opened():
                if self._store.looks_binary():
                    raise SettingsError(f"logfile={path}: that is not a text file. Choose another.")
                self._update(b"")
                self._pending = self._new_queue()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise SettingsError(
                    f"logfile={path} cannot be written: {error.strerror}. Choose another."
                ) from None
            self._failed(error)

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._closed:
                return
            self._pending.extend(self._lines.feed(data))
            now = time.monotonic()
            due = self._flush_at if self._pending else max(self._flush_at, self._redraw_at)
            if now >= due:
                self._flush()
            elif self._timer is None or due < self._timer_at:
                self._schedule(due)

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if self._lines.unfinished():
                self._pending.extend(self._lines.feed(b"\r\n"))
            self._flush()

    def _new_queue(self) -> deque[bytes]:
        """Makes the queue of pending lines. A pipe cannot be trimmed, so it gets every line."""
        return deque(maxlen=self._tail if self._store.regular else None)

    def _schedule(self, due: float) -> None:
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
        self._cancel()
        now, unfinished = time.monotonic(), self._lines.unfinished()
        redraw = now >= self._redraw_at
        try:
            with self._store.opened():
                self._update(unfinished if redraw else b"" if self._pending else self._shown)
        except OSError as error:
            self._failed(error)
            return
        self._pending = self._new_queue()
        if redraw or not unfinished:
            self._redraw_at = now + _REDRAW
        self._flush_at = time.monotonic() + _BATCH
        if unfinished != self._shown and not self._closed:
            self._schedule(self._redraw_at)

    def _update(self, unfinished: bytes) -> None:
        """Writes the pending lines, and this state of the line after them."""
        store, tail = self._store, self._tail if self._store.regular else None
        if store.changed:
            self._shown = b""
            if not store.ends_a_line():
                store.append(b"\n")
            self._count = store.last_lines(2 * tail + 1)[1] if tail else 0
        data = b"\n".join([*self._pending, unfinished])
        new = len(self._pending) + bool(unfinished)
        # The file only grows between replacements, since `tail -F` starts again when it shrinks.
        redraws = self._redraws + (not data.startswith(self._shown))
        # A burst may have pushed lines out of a full queue. What the file holds is older still,
        # and would stand above a gap.
        overflowed = len(self._pending) == tail
        if tail and (
            overflowed
            or self._count + new + redraws > tail + (0 if self._closed else slack(tail))
            or (self._closed and redraws)
        ):
            if new > tail:
                data = data.partition(b"\n")[2]
            keep = min(self._count, max(0, tail - new))
            store.replace(keep, data, _without_redraws if redraws else bytes)
            self._count, self._redraws = keep + data.count(b"\n"), 0
        else:
            store.append(data[len(self._shown) :] if redraws == self._redraws else b"\r" + data)
            self._count, self._redraws = self._count + len(self._pending), redraws
        self._pending.clear()
        self._shown = unfinished

    def _failed(self, error: OSError) -> None:
        self._flush_at = time.monotonic() + _RETRY
        self._pending = deque(self._pending, maxlen=self._tail or _BACKLOG)
        if not self._warned:
            self._warned = True
            self._warn(
                f"{self._path} cannot be written: {error.strerror}. The work goes on, and the log "
                "will resume if it can, perhaps with lines missing."
            )


def _without_redraws(block: bytes) -> bytes:
    return b"\n".join(line.rstrip(b"\r").rpartition(b"\r")[2] for line in block.split(b"\n"))
