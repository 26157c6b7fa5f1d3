"""Sees to it that no process outlives its owner.

The kernel cannot clean up after its own SIGKILL, and a template that is importing TensorFlow
cannot watch anything. So between them stands a *supervisor*, which does nothing but wait for either
to end. It must stay small, so this module imports little.

The supervisor, the template and each worker are subreapers: each inherits the orphans below it. A
subreaper can end a whole tree by killing only its own children, whose ids cannot be reused before
it reaps them.
"""

import os
import select
import signal
import time
from collections.abc import Container
from contextlib import suppress

from tfalloc_magic.system import syscalls
from tfalloc_magic.system.procfs import child_finder

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Makes this process the parent of every orphan below it."""
    syscalls.prctl(_PR_SET_CHILD_SUBREAPER, 1)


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


HANGUP_GRACE = 2.0
"""Seconds that a worker outlives its owner at most. With Jupyter's 2.5, that is within its 5."""


def supervise(owner: int, child: int, grace: float = 0) -> int:
    """Ends every descendant once `owner` or `child` has ended, or on SIGTERM.

    With a `grace`, the child is first asked to stop. Returns the child's exit code.
    """
    alarm = ChildAlarm()
    poll = select.poll()
    poll.register(alarm.fd, select.POLLIN)
    with suppress(OSError):  # Without a pidfd, the timeout below notices.
        poll.register(syscalls.pidfd_open(owner), select.POLLIN)
    while (code := _exit_code(child)) is None and os.getppid() == owner:
        if alarm.fd in dict(poll.poll(500)) and alarm.says_stop():
            break
    if code is None and grace:
        os.kill(child, signal.SIGTERM)
        deadline = time.monotonic() + grace
        while (code := _exit_code(child)) is None and time.monotonic() < deadline:
            time.sleep(0.01)
    end_children()
    return 128 + signal.SIGTERM if code is None else code


def _exit_code(child: int) -> int | None:
    """Reaps the child if it has ended, and returns its exit code as a shell reports it."""
    pid, status = os.waitpid(child, os.WNOHANG)
    if not pid:
        return None
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
