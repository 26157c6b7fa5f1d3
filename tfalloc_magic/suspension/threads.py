"""Tells from outside, through /proc, which threads of a suspended process wait for the GPU.

A thread is *held up* if it is in the fault guard, or if the driver has put it to sleep. Each kind
of call sleeps on a lock of its own, so the sign of that is an address in the driver's code near the
top of the thread's stack.

Only a Python thread can be *stuck*: if it is held up, or waits in a framework while a thread of
that is held up. A native thread alone is no reason to resume, as one of TensorFlow's always is.
"""

import ctypes
import os
import platform
import re
import signal
import threading
import time
from contextlib import suppress

from tfalloc_magic.suspension import fault_guard
from tfalloc_magic.system import procfs

_FUTEX, _TGKILL = {"x86_64": (202, 234), "ppc64le": (221, 250)}.get(platform.machine(), (98, 131))
_NEAR = 48 * 8
"""From the top of a waiting thread's stack, the frames of libc and their caller fit in this."""
_DRIVER = re.compile(rb"/lib(cuda|nvidia-ml)\.so")
_FRAMEWORKS = re.compile(rb"/(tensorflow|torch|jaxlib|jax_plugins|cupy)/.*\.so")
_FAULT = re.compile(rb"\x0b\0{7}[\x01\x02\x80]\0{7}(.{8})", re.DOTALL)
"""A `siginfo_t` for SIGSEGV, as far as the address."""
_WAKES = (0, 0.02, *[0.1] * 30)


def native() -> set[int]:
    """Returns the ids of this process's own threads that run no Python."""
    python = {thread.native_id for thread in threading.enumerate()}
    python.add(os.getpid())  # In a fork, the main thread's id is outdated.
    return procfs.threads(os.getpid()) - python


class Threads:
    """The threads of one process. Each method takes the ids of those that run no Python."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._mapped: list[range] = []
        """The addresses that were valid before the checkpoint."""
        self._code: dict[re.Pattern[bytes], list[range]] = {}
        self._earlier_waits: set[bytes] = set()
        self._suspects: dict[int, bytes] = {}
        self._cost, self._size = 0.0, b""

    def are_visible(self) -> bool:
        """Returns false under a strict ptrace policy, or if the process is not dumpable."""
        return bool(self._wait_of(self._pid))

    def remember(self) -> None:
        """Notes how things stand before the driver has stopped anything."""
        self._mapped, self._code = [span for span, _ in self._read_maps()], {}
        self._earlier_waits = set(map(self._wait_of, procfs.threads(self._pid)))

    def pause(self, is_busy: bool) -> float:
        """Returns the seconds until the next look. An idle process must cost next to nothing."""
        cost = min(self._cost, 0.01)
        return max(0.02, 10 * cost) if is_busy or self._suspects else max(0.5, 500 * cost)

    def any_is_stuck(self, native: set[int]) -> bool:
        """Returns whether a thread needs the restore. That is assumed if nothing can be seen."""
        return bool(self._stuck(native)) or not self.are_visible()

    def wake(self, native: set[int]) -> None:
        """Ends the sleep of each thread in the guard, after the restore."""
        for tries, pause in enumerate(_WAKES):
            time.sleep(pause)  # A thread may have been just about to sleep.
            guarded = set(filter(self._is_in_guard, procfs.threads(self._pid)))
            self._signal(guarded, fault_guard.WAKE)
            if tries >= 2 and not guarded - native:
                return
        # That is a real fault. If the thread holds the GIL, the process cannot remove the guard.
        self._signal(guarded - native, fault_guard.CRASH)

    def abandon_stuck(self, native: set[int]) -> None:
        """Gets the stuck threads out of their calls, once there can be no restore."""
        self._signal(self._stuck(native), fault_guard.ABANDON)

    def _stuck(self, native: set[int]) -> set[int]:
        """Returns the threads that two looks in a row have found stuck in the same way."""
        began, everyone = time.process_time(), procfs.threads(self._pid)
        before, self._suspects = self._suspects, {}
        if (size := procfs.read(self._pid, "statm").partition(b" ")[0]) != self._size:
            self._size, self._code = size, {}  # A cell may have loaded a library.
        for thread in everyone - native:
            wait = self._wait_of(thread)
            if self._is_in_guard(thread) and self._has_really_crashed(wait):
                self._signal({thread}, fault_guard.CRASH)
            elif self._is_held_up(thread, wait) or (
                self._sleeps_in(_FRAMEWORKS, wait)
                and any(self._is_held_up(other, self._wait_of(other)) for other in everyone)
            ):
                self._suspects[thread] = wait
        self._cost = time.process_time() - began
        return {thread for thread, wait in self._suspects.items() if before.get(thread) == wait}

    def _is_held_up(self, thread: int, wait: bytes) -> bool:
        if self._sleeps_in(_DRIVER, wait):  # So do the driver's own threads, such as its handler.
            return not procfs.read(self._pid, f"task/{thread}/comm").startswith(b"cuda")
        return self._is_in_guard(thread)

    def _is_in_guard(self, thread: int) -> bool:
        """Returns whether the thread is in the handler, which blocks SIGSEGV but no other fault."""
        status = procfs.read(self._pid, f"task/{thread}/status")
        blocked = int(found[1], 16) if (found := re.search(rb"SigBlk:\s*(\w+)", status)) else 0
        return bool(blocked >> signal.SIGSEGV - 1 & 1) and not blocked >> signal.SIGILL - 1 & 1

    def _has_really_crashed(self, wait: bytes) -> bool:
        """Returns whether a fault is at an address that no restore would make valid."""
        stack = self._stack(wait, 2 * _NEAR)
        return bool(self._mapped and not self._has_code(_DRIVER, stack[:_NEAR])) and any(
            not any(int.from_bytes(address, "little") in span for span in self._mapped)
            for address in _FAULT.findall(stack)
        )

    def _sleeps_in(self, library: re.Pattern[bytes], wait: bytes) -> bool:
        if not wait.startswith(b"%d " % _FUTEX) or wait in self._earlier_waits:
            return False
        # A stack has leftovers of earlier calls too. A wait with a timeout is most likely Python's
        # own, since the driver's have none, so it counts only if libc's caller is the library.
        has_timeout = wait.split()[4] != b"0x0"
        return self._has_code(library, self._stack(wait, _NEAR // 5 if has_timeout else _NEAR))

    def _has_code(self, library: re.Pattern[bytes], stack: bytes) -> bool:
        if not self._code:
            code = [(span, rest) for span, rest in self._read_maps() if rest[2:3] == b"x"]
            self._code = {
                each: [span for span, rest in code if each.search(rest)]
                for each in (_DRIVER, _FRAMEWORKS)
            }
        words = memoryview(stack[: len(stack) // 8 * 8]).cast("Q")
        return any(word in span for span in self._code[library] for word in words)

    def _wait_of(self, thread: int) -> bytes:
        """Returns the number and arguments of the call that a thread waits in, then sp and pc."""
        return procfs.read(self._pid, f"task/{thread}/syscall")

    def _stack(self, wait: bytes, size: int) -> bytes:
        with suppress(OSError, IndexError), open(f"/proc/{self._pid}/mem", "rb", 0) as memory:
            return os.pread(memory.fileno(), size, int(wait.split()[-2], 16))
        return b""  # It is running.

    def _read_maps(self) -> list[tuple[range, bytes]]:
        rows = re.findall(rb"^(\w+)-(\w+) (.*)", procfs.read(self._pid, "maps"), re.MULTILINE)
        return [(range(int(start, 16), int(end, 16)), rest) for start, end, rest in rows]

    def _signal(self, threads: set[int], number: int) -> None:
        for thread in threads:  # libc has a function for this only from 2.30.
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_TGKILL, self._pid, thread, number)))
