"""The file under a log: appended to, or replaced in one step, so that it is valid at any moment."""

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
