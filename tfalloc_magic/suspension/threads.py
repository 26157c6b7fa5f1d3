"""Tells from outside, through /proc, whether a thread of a suspended process wants the GPU."""

import ctypes
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.suspension.fault_guard import WAKE
from tfalloc_magic.suspension.messages import Threads

_SAME_LOCK = 48
"""A condition variable has this many bytes, and its waiters sleep on different words in it."""
_STACK_WORDS = 48
"""From the top of a waiting thread's stack, the frames of libc and their caller fit in this."""
_WAKES = 30
_DRIVER_LIBRARIES = re.compile(r"/lib(cuda|nvidia-ml)\.so")


class CannotInspect(Exception):
    """The system does not show where threads wait, as under a strict ptrace policy."""


def thread_ids(pid: int) -> set[int]:
    """Returns the ids of a process's threads."""
    with suppress(OSError):
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    return set()


def _read(pid: int, thread: int, name: str) -> bytes:
    fd = os.open(f"/proc/{pid}/task/{thread}/{name}", os.O_RDONLY)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def _is_in_guard(pid: int, thread: int) -> bool:
    """Returns whether the thread is in the handler, which blocks SIGSEGV but no other fault."""
    with suppress(OSError, IndexError):
        blocked = int(_read(pid, thread, "status").partition(b"SigBlk:")[2].split()[0], 16)
        return bool(blocked >> signal.SIGSEGV - 1 & 1) and not blocked >> signal.SIGILL - 1 & 1
    return False


def wake_guarded(pid: int) -> set[int]:
    """Ends the sleep of each thread that is in the fault guard, and returns those."""
    if not (tgkill := getattr(ctypes.CDLL(None), "tgkill", None)):  # They wake within 11 s.
        return set()
    return {t for t in thread_ids(pid) if _is_in_guard(pid, t) and not tgkill(pid, t, WAKE)}


class Inspector:
    """Looks at the threads of one process during one suspension."""

    def __init__(self, pid: int, known: Threads) -> None:
        self._pid, self._known = pid, known
        self._suspects: dict[int, list[int]] = {}
        self._driver_code = [
            range(*(int(address, 16) for address in line.split()[0].split("-")))
            for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
            if _DRIVER_LIBRARIES.search(line) and "x" in line.split()[1]
        ]

    def has_stuck_thread(self) -> bool:
        """Returns whether some thread can go on only after the restore.

        A native thread in the fault guard does not count, since one of TensorFlow's always is.
        One that is blocked in the driver does: JAX has such threads work for a Python thread.
        """
        everyone = thread_ids(self._pid) - {*self._known.probes}
        python = everyone - self._known.native
        if any(_is_in_guard(self._pid, thread) for thread in python):
            return True
        probes = list(filter(None, map(self._system_call, self._known.probes)))
        if not probes:
            raise CannotInspect
        calls = {thread: call for thread in everyone if (call := self._system_call(thread))}
        for number, address, *_ in calls.values():
            if any(number == p[0] and abs(address - p[1]) < _SAME_LOCK for p in probes):
                return True
        # NVML and a few calls such as cuInit wait elsewhere. A stack can mislead, so look twice.
        before, self._suspects = self._suspects, {}
        for thread in python & calls.keys():
            if calls[thread][0] == probes[0][0] and self._is_called_by_driver(calls[thread][-2]):
                self._suspects[thread] = calls[thread]
        return any(before.get(thread) == call for thread, call in self._suspects.items())

    def keeps_faulting(self) -> bool:
        """Returns whether, after the restore, a Python thread faults each time that it is woken."""
        for _ in range(_WAKES):
            time.sleep(0.1)
            if not wake_guarded(self._pid) - self._known.native:
                return False
        return True

    def _system_call(self, thread: int) -> list[int] | None:
        """Returns the number and arguments of the call that a thread waits in, then sp and pc."""
        with suppress(OSError, ValueError):  # It has ended, or reads "running".
            return [int(word, 0) for word in _read(self._pid, thread, "syscall").split()]
        return None

    def _is_called_by_driver(self, stack_pointer: int) -> bool:
        with suppress(OSError, TypeError), open(f"/proc/{self._pid}/mem", "rb", 0) as memory:
            words = memoryview(os.pread(memory.fileno(), 8 * _STACK_WORDS, stack_pointer)).cast("Q")
            return any(word in code for word in words for code in self._driver_code)
        return False
