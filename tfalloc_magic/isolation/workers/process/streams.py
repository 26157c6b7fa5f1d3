"""Makes a worker's standard output and error plain pipes, for Python and native code alike.

What is in a pipe survives the worker's crash, and a full pipe slows the worker down instead of
filling anyone's memory.
"""

import ctypes
import fcntl
import io
import os
import sys
import termios
import threading
import time
from contextlib import suppress
from typing import Any

from tfalloc_magic.system import procfs

_LINE_BUFFERED = 1  # _IOLBF
# Writes in a fifth of a second: of lines, for a flood to begin, and of blocks, for it to go on.
_FLOOD, _EBB = 2_000, 25
_libc = ctypes.CDLL(None)


def open_streams() -> None:
    """Replaces the streams. Do so before any import, as logging keeps the first that it sees."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        buffer = io.BufferedWriter(io.FileIO(fd, "w", closefd=False))
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


class Streams:
    """Puts descriptors 1 and 2 on the owner's pipes, and keeps them flushed."""

    def __init__(self, stdout: int, stderr: int) -> None:
        self._pipes = (stdout, stderr)  # Our own copies: a cell may redirect descriptors 1 and 2.
        self._streams: tuple[Any, Any] = (sys.stdout, sys.stderr)
        self._flushing = threading.RLock()
        self.batches_floods = self._flooding = False
        """Whether a flood is written in blocks, since a write for each line would take most of
        its time. A crash in a flood then loses the last block."""
        self._writes = 0
        self.flush()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        with suppress(ValueError):  # C buffers a pipe in blocks, which would show late.
            _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, _LINE_BUFFERED, 4096)
        # A child that is forked in the middle of a flush would find the stream locked for ever.
        os.register_at_fork(
            before=self._flushing.acquire,
            after_in_parent=self._flushing.release,
            after_in_child=self._renew_lock,
        )

    def _renew_lock(self) -> None:
        self._flushing._at_fork_reinit()  # type: ignore[attr-defined]

    def start_flushing(self) -> None:
        """Starts the thread that shows `print(".", end="")` within a moment, as a kernel does."""
        threading.Thread(target=self._flush_often, name="tfalloc-flush", daemon=True).start()

    def _flush_often(self) -> None:
        while True:
            time.sleep(0.2)
            with self._flushing:
                self._flush_python()
                if self.batches_floods:
                    self._follow_flood()

    def _follow_flood(self) -> None:
        """Switches stdout from lines to blocks when a flood begins, and back when it ebbs."""
        before, self._writes = self._writes, _count_writes()
        flooding = self._writes - before > (_EBB if self._flooding else _FLOOD)
        if flooding != self._flooding:
            self._flooding = flooding
            with suppress(ValueError, OSError, RuntimeError):
                self._streams[0].reconfigure(line_buffering=not flooding)

    def _flush_python(self) -> None:
        for stream in self._streams:
            with suppress(ValueError, OSError, RuntimeError):
                stream.flush()

    def flush(self) -> None:
        """Flushes Python's buffers and C's."""
        self._flush_python()
        _libc.fflush(None)

    def drain(self) -> None:
        """Waits until the relay has read what was printed, so that a message cannot overtake it.

        The wait is bounded, since a background process may keep a pipe from ever being empty.
        """
        self.flush()
        deadline = time.monotonic() + 2
        while any(map(_unread, self._pipes)) and time.monotonic() < deadline:
            time.sleep(0.0001)


def _count_writes() -> int:
    """Returns how many writes the main thread has made, or 0 where Linux does not say."""
    counts = procfs.read(f"self/task/{os.getpid()}", "io").partition(b"syscw:")[2].split()
    return int(counts[0]) if counts else 0


def _unread(pipe: int) -> bool:
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
