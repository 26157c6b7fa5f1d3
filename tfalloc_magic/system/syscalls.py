"""Makes the calls to Linux that `os` lacks, in all builds of Python or in some.

conda's are built against the headers of an old system, so they lack more wherever they run.
"""

import ctypes
import functools
import os
import tempfile
from contextlib import suppress

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_SYS_PIDFD_OPEN = 434  # The same on every architecture. libc has a function only from 2.36.


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    """Opens a new file in memory. Raises AttributeError with a libc from before 2018."""
    return _checked(_libc().memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Opens a descriptor that becomes readable when the process ends."""
    return _checked(_libc().syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def fallocate(fd: int, size: int) -> None:
    """Takes space for a file without writing to it, or raises if its file system cannot.

    There, `os.posix_fallocate` would write to every block instead.
    """
    _checked(_libc().fallocate64(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size)))


def prctl(option: int, value: int) -> None:
    """Sets an option of this process, if the system has that option."""
    with suppress(AttributeError):
        _libc().prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def signal_on_parent_death(parent: int, number: int) -> None:
    """Has this process signalled when its parent ends, or now if that has already happened.

    Linux watches the thread that forked us, so the parent must fork from its main thread.
    """
    prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def new_fd() -> int:
    """Opens an empty file with no name, which vanishes with its last descriptor or mapping."""
    with suppress(AttributeError, OSError):
        return memfd_create("tfalloc")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
