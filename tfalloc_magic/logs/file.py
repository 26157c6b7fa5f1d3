"""The file under a log: appended to, or replaced in one step, so that it is valid at any moment."""

from __future__ import annotations

import errno
import fcntl
import itertools
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_BLOCK = 1 << 18
_HEAD = 256
_ATTRIBUTE = "user.tfalloc"


def _write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


class Store:
    """Others may append to the file, replace it or remove it between two uses."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = os.path.abspath(path)
        self._warn = warn
        self._fd = -1
        self._seen = (-1, -1)
        self._ours = False
        self.regular = True
        self.changed = False
        """Whether someone else has touched the file since this object last did."""

    def _beside(self, suffix: str) -> str:
        folder, name = os.path.split(self._path)
        return os.path.join(folder, f".{name[:200]}.{suffix}")

    @contextmanager
    def opened(self) -> Iterator[None]:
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
        """The lock keeps two writers from losing each other's lines. No holder can stall us."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        deadline = time.monotonic() + 0.25
        while True:
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            self._fd = os.open(self._path, flags, 0o666)
            self.regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
            if not self.regular or time.monotonic() > deadline:
                return
            self._path = os.path.realpath(self._path)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(self._fd), os.stat(self._path)):
                    return
            except (BlockingIOError, FileNotFoundError):
                time.sleep(0.002)
            except OSError:  # This file system has no locks.
                return
            os.close(self._fd)

    def looks_binary(self) -> bool:
        return self.regular and not self._ours and b"\0" in os.pread(self._fd, 4096, 0)

    def ends_a_line(self) -> bool:
        size = os.fstat(self._fd).st_size
        return not size or os.pread(self._fd, 1, size - 1) == b"\n"

    def last_lines(self, count: int) -> tuple[int, int]:
        """Where the last `count` whole lines start, and how many of them there are."""
        end, found = os.fstat(self._fd).st_size, 0
        while end:
            start = max(0, end - _BLOCK)
            block = os.pread(self._fd, end - start, start)
            if found + (here := block.count(b"\n")) > count:
                return start + len(block.rsplit(b"\n", count - found + 1)[0]) + 1, count
            found, end = found + here, start
        return 0, found

    def append(self, data: bytes) -> None:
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
        """Leaves the last `keep` whole lines, each block passed through `tidy`, and then `data`."""
        start, end = self.last_lines(keep)[0], self.last_lines(0)[0]
        if start and not self._ours:
            self._set_aside()
        blocks = (
            tidy(os.pread(self._fd, min(_BLOCK, end - at), at)) for at in range(start, end, _BLOCK)
        )
        draft = self._beside("new")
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
        names = (f"{self._path}.old{number or ''}" for number in itertools.count())
        backup = next(name for name in names if not os.path.lexists(name))
        try:
            os.link(self._path, backup)
        except OSError:
            os.rename(self._path, backup)
        self._ours = True
        self._warn(f"{self._path} was not written by tfalloc, so it is kept whole as {backup}.")

    # A file is ours if a mark has the checksum of its first bytes. So one that was overwritten
    # since is not. The mark is an extended attribute, or a hidden file where there are none.

    def _mark(self, descriptor: int) -> None:
        head = os.pread(descriptor, _HEAD, 0)
        mark = b"%d %d" % (len(head), zlib.crc32(head))
        try:
            os.setxattr(descriptor, _ATTRIBUTE, mark)
        except (OSError, AttributeError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                return
            with suppress(OSError), open(self._beside("tfalloc"), "wb", opener=_no_links) as file:
                file.write(mark)

    def _is_marked(self) -> bool:
        try:
            try:
                mark = os.getxattr(self._fd, _ATTRIBUTE)
            except (OSError, AttributeError):
                with open(self._beside("tfalloc"), "rb", opener=_no_links) as file:
                    mark = file.read(64) or b""
            length, checksum = map(int, mark.split())
            head = os.pread(self._fd, min(length, _HEAD), 0)
        except (OSError, ValueError):
            return False
        return bool(head) and zlib.crc32(head) == checksum


def _no_links(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
