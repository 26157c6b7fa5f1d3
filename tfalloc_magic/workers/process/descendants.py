"""Keeps hold of descendants, so that none outlives its owner.

A subreaper inherits the orphans below it. It can therefore end a whole tree by killing only its
own children, whose ids cannot be reused before it reaps them.
"""

import ctypes
import os
import signal
from collections.abc import Container
from contextlib import suppress

from tfalloc_magic.activity.procfs import child_finder

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def become_subreaper() -> None:
    """Makes this process the parent of every orphan below it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parent_death(parent: int, number: int) -> None:
    """Has this process signalled when its parent ends, or now if that has already happened.

    Linux watches the thread that forked us, so the parent must fork from its main thread.
    """
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def family(pid: int) -> list[int]:
    """Returns the process and its descendants."""
    members, children = [pid], child_finder()
    for member in members:
        members += children(member)
    return members


def end_children(keep: Container[int] = ()) -> None:
    """Kills and reaps each child but those to `keep`, and then the orphans that this leaves."""
    untouchable: set[int] = set()
    while doomed := {pid for pid in child_finder()(os.getpid()) if pid not in keep} - untouchable:
        for pid in doomed:
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:  # It has become another user, as under sudo.
                untouchable.add(pid)
        for pid in doomed - untouchable:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


class ChildAlarm:
    """A descriptor, `fd`, that becomes readable when a child ends or SIGTERM arrives."""

    _SIGNALS = (signal.SIGCHLD, signal.SIGTERM)

    def __init__(self) -> None:
        self.fd, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        signal.set_wakeup_fd(self._bell, warn_on_full_buffer=False)
        for number in self._SIGNALS:
            signal.signal(number, lambda *_: None)

    def says_stop(self) -> bool:
        """Empties `fd`, which must be readable, and returns whether SIGTERM has arrived."""
        return signal.SIGTERM in os.read(self.fd, 4096)

    def close(self) -> None:
        """Gives the signals their default actions again."""
        signal.set_wakeup_fd(-1)
        os.close(self._bell)
        os.close(self.fd)
        for number in self._SIGNALS:
            signal.signal(number, signal.SIG_DFL)
