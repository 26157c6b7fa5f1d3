"""Output that stays within bounds: the latest lines in memory (`Tail`) or in a file (`LogFile`).

Both get their lines from a `LineSplitter`, which gives what a terminal would end up showing.

A `LogFile` queues lines briefly, and writes them in batches to its `Store`. That appends to the
file or replaces it in one step, so the file is valid at any moment. Trimming means writing the file
again, so a log may grow a tenth past its `tail` between trims, and is trimmed exactly at the close.
"""

import errno
import fcntl
import itertools
import os
import re
import shlex
import stat
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tfalloc_magic.errors import SettingsError

MAX_LINE = 16 * 1024
"""The most bytes of one line that a bounded log keeps. It keeps the end."""

_CUT = b"[...] "
# Nested progress bars go up with an escape, and come down again with a newline.
_UP_AND_DOWN = re.compile(rb"\x1b\[A(?:\x1b\[A(?:\x1b\[A\n)?\n)?\n")
_CONTINUATION = bytes(range(0x80, 0xC0))
"""The bytes that follow the first of a character in UTF-8."""


def _last_state(line: bytes) -> bytes:
    """Returns what is left of a line after its carriage returns and backspaces."""
    state = line.rstrip(b"\r\b").rpartition(b"\r")[2]
    if b"\b" not in state:
        return state
    shown = bytearray()
    for piece in re.findall(rb"\x08+|[^\x08]+", state):
        if piece[0] != 8:
            shown += piece
            continue
        for _ in range(min(len(piece), len(shown))):  # A backspace removes a whole character.
            while shown and shown.pop() in _CONTINUATION:
                pass
    return bytes(shown)


class LineSplitter:
    """A splitter of bytes into lines, each in its final state and at most `longest` bytes."""

    def __init__(self, longest: int = MAX_LINE) -> None:
        self._longest = longest
        self._partial = bytearray()
        """What has come since the last newline."""
        self._compact_at = 4096

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that this data completes, without their newlines."""
        if b"\n" not in data:
            self._partial += data
            self._compact()
            return []
        if self._partial:
            data = bytes(self._partial) + data
        if b"\x1b[A" in data:
            data = _UP_AND_DOWN.sub(b"\r", data)
        lines = data.split(b"\n")
        self._partial[:] = lines.pop()
        self._compact()
        # Each pass over the lines is skipped if it can be, to keep up with a flood of plain output.
        if b"\r" in data or b"\b" in data:
            lines = [_last_state(line) for line in lines]
        if len(data) > self._longest and max(map(len, lines), default=0) > self._longest:
            lines = [self._bounded(line) for line in lines]
        return lines

    def unfinished(self) -> bytes:
        """Returns the present state of the line that has no newline yet."""
        return self._bounded(_last_state(bytes(self._partial)))

    def _bounded(self, line: bytes) -> bytes:
        """Cuts the start off a line that is too long, between two characters."""
        if len(line) <= self._longest:
            return line
        return _CUT + line[len(_CUT) - self._longest :].lstrip(_CONTINUATION)

    def _compact(self) -> None:
        """Drops what can no longer show from the unfinished line, whenever that has doubled."""
        if len(self._partial) <= self._compact_at:
            return
        # Trailing moves of the cursor are kept, since they still act on what follows.
        moves = self._partial[len(self._partial.rstrip(b"\r\b")) :]
        moves = bytearray(b"\r") if b"\r" in moves else moves[: self._longest]
        self._partial[:] = self.unfinished() + moves
        self._compact_at = max(4096, 2 * len(self._partial))


class Tail:
    """The latest lines of a stream. An unfinished line counts as one."""

    def __init__(self, lines: int) -> None:
        self._limit = lines
        self._splitter = LineSplitter()
        self._kept: deque[bytes] = deque(maxlen=lines)
        self._count = 0

    def write(self, data: bytes) -> None:
        finished = self._splitter.feed(data)
        self._count += len(finished)
        self._kept.extend(finished)

    @property
    def dropped(self) -> int:
        """How many earlier lines `text` leaves out."""
        return max(0, self._count + bool(self._splitter.unfinished()) - self._limit)

    def text(self) -> str:
        """Returns the latest lines, as a terminal would show them."""
        lines = [*self._kept, self._splitter.unfinished()]
        if lines[-1]:  # The unfinished line may push out the oldest.
            lines = lines[-self._limit :]
        return b"\n".join(lines).decode(errors="replace")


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


def check_writable(path: str) -> None:
    """Refuses a path that no log could be written to. Unlike a `LogFile`, it makes no file."""
    target = nearest = os.path.abspath(path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    if os.path.isdir(target):
        example = shlex.quote(os.path.join(path, "run.log"))
        raise SettingsError(f"logfile={path} is a folder. Name a file, as in logfile={example}")
    if not os.access(nearest, os.W_OK) or (nearest != target and not os.path.isdir(nearest)):
        raise SettingsError(f"logfile={path} cannot be written. Choose another.")
    if os.path.isfile(target):
        with suppress(OSError), (store := Store(path, print)).opened():
            _refuse_binary(store, path)


def _refuse_binary(store: "Store", path: object) -> None:
    if store.looks_binary():
        raise SettingsError(f"logfile={path}: that is not a text file. Choose another.")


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
                _refuse_binary(self._store, path)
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


_BLOCK = 1 << 18
_HEAD = 256
"""How many of a file's first bytes its mark covers."""
_ATTRIBUTE = "user.tfalloc"


def _write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


class Store:
    """A log's file. Others may append to it, replace it or remove it between two uses.

    So it is opened anew for each batch, and every other method is called inside `opened`.
    """

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = os.path.abspath(path)
        self._warn = warn
        self._fd = -1
        self._seen = (-1, -1)
        """The inode and the size that this object left the file with."""
        self._ours = False
        """Whether tfalloc wrote the file, so that its older lines may be dropped."""
        self.regular = True
        """False for a pipe or a device, which can only be appended to."""
        self.changed = False
        """Whether someone else has touched the file since this object last did."""

    def _sibling(self, suffix: str) -> str:
        """Returns the path of a hidden file beside the log, with a name that is not too long."""
        folder, name = os.path.split(self._path)
        return os.path.join(folder, f".{name[:200]}.{suffix}")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the file open and locked, and sets `regular` and `changed` for the block."""
        self._open_locked()
        try:
            status = os.fstat(self._fd)
            self.changed = self.regular and (status.st_ino, status.st_size) != self._seen
            if self.changed:
                self._ours = not status.st_size or self._is_marked()
            yield
            status = os.fstat(self._fd)
            self._seen = (status.st_ino, status.st_size)
        finally:
            os.close(self._fd)

    def _open_locked(self) -> None:
        """Opens the file and locks it, so that two writers do not lose each other's lines.

        After a quarter of a second it goes on without the lock, so that no holder can stall us.
        """
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        deadline = time.monotonic() + 0.25
        while True:
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            self._fd = os.open(self._path, flags, 0o666)
            self.regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
            if not self.regular or time.monotonic() > deadline:
                return
            self._path = os.path.realpath(self._path)  # Replace a link's target, not the link.
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder of the lock may have replaced the file since it was opened.
                if os.path.samestat(os.fstat(self._fd), os.stat(self._path)):
                    return
            except (BlockingIOError, FileNotFoundError):
                time.sleep(0.002)
            except OSError:  # This file system has no locks.
                return
            os.close(self._fd)

    def looks_binary(self) -> bool:
        """Says whether this is somebody's data, such as a model's weights, and not a log."""
        return self.regular and not self._ours and b"\0" in os.pread(self._fd, 4096, 0)

    def ends_a_line(self) -> bool:
        """Says whether the file is empty or ends in a newline."""
        size = os.fstat(self._fd).st_size
        return not size or os.pread(self._fd, 1, size - 1) == b"\n"

    def last_lines(self, count: int) -> tuple[int, int]:
        """Returns where the last `count` whole lines start, and how many of them there are."""
        end, found = os.fstat(self._fd).st_size, 0
        while end:
            start = max(0, end - _BLOCK)
            block = os.pread(self._fd, end - start, start)
            if found + (here := block.count(b"\n")) > count:
                return start + len(block.rsplit(b"\n", count - found + 1)[0]) + 1, count
            found, end = found + here, start
        return 0, found

    def append(self, data: bytes) -> None:
        """Adds all of `data` to the file, or none of it."""
        size = os.fstat(self._fd).st_size
        try:
            _write_all(self._fd, data)
        except OSError:
            with suppress(OSError):  # Leave no half of a line.
                os.ftruncate(self._fd, size)
            raise
        if self.regular and self._ours and size < _HEAD:
            self._mark(self._fd)

    def replace(self, keep: int, data: bytes, tidy: Callable[[bytes], bytes]) -> None:
        """Leaves the last `keep` whole lines, each block passed through `tidy`, and then `data`.

        The new content goes to a draft, which then takes the file's place in one step.
        """
        start, end = self.last_lines(keep)[0], self.last_lines(0)[0]
        if start and not self._ours:
            self._set_aside()
        blocks = (
            tidy(os.pread(self._fd, min(_BLOCK, end - at), at)) for at in range(start, end, _BLOCK)
        )
        draft = self._sibling("new")
        try:
            with suppress(FileNotFoundError):
                os.unlink(draft)
            new = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        except PermissionError:  # Only the file is ours to write, not its folder.
            content = b"".join([*blocks, data])
            os.ftruncate(self._fd, 0)
            self.append(content)
            return
        try:
            with suppress(OSError):
                fcntl.flock(new, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(new, stat.S_IMODE(os.fstat(self._fd).st_mode))
            for block in itertools.chain(blocks, [data]):
                _write_all(new, block)
            if self._ours:
                self._mark(new)
            os.replace(draft, self._path)
        except BaseException:
            os.close(new)
            with suppress(OSError):
                os.unlink(draft)
            raise
        os.close(self._fd)
        self._fd = new

    def _set_aside(self) -> None:
        """Keeps a file that tfalloc did not write as NAME.old, before lines are cut from it."""
        names = (f"{self._path}.old{number or ''}" for number in itertools.count())
        backup = next(name for name in names if not os.path.lexists(name))
        try:
            os.link(self._path, backup)
        except OSError:  # No hard link is possible here.
            os.rename(self._path, backup)
        self._ours = True
        self._warn(f"{self._path} was not written by tfalloc, so it is kept whole as {backup}.")

    # A file is ours if a mark has the checksum of its first bytes. So one that was overwritten
    # since is not. The mark is an extended attribute, or a hidden file where there are none.

    def _mark(self, descriptor: int) -> None:
        """Records that the open file is ours."""
        head = os.pread(descriptor, _HEAD, 0)
        mark = b"%d %d" % (len(head), zlib.crc32(head))
        try:
            os.setxattr(descriptor, _ATTRIBUTE, mark)
        except (OSError, AttributeError) as error:  # Python has `setxattr` only on Linux.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                return
            with suppress(OSError), open(self._sibling("tfalloc"), "wb", opener=_no_links) as file:
                file.write(mark)

    def _is_marked(self) -> bool:
        """Says whether the file has a mark that fits its first bytes."""
        try:
            try:
                mark = os.getxattr(self._fd, _ATTRIBUTE)
            except (OSError, AttributeError):
                with open(self._sibling("tfalloc"), "rb", opener=_no_links) as file:
                    mark = file.read(64) or b""
            length, checksum = map(int, mark.split())
            head = os.pread(self._fd, min(length, _HEAD), 0)
        except (OSError, ValueError):
            return False
        return bool(head) and zlib.crc32(head) == checksum


def _no_links(path: str, flags: int) -> int:
    """Opens a mark's file. In a shared folder, a link or a pipe may have been put there."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
