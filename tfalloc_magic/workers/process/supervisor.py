"""Runs the small process between a kernel and what it launches.

The kernel cannot clean up after its own SIGKILL, and a template that is importing TensorFlow
cannot watch anything. The supervisor does nothing but wait for either of them to end.
"""

import os
import select
import signal
import time
from contextlib import suppress

from tfalloc_magic import syscalls
from tfalloc_magic.workers.process import descendants

HANGUP_GRACE = 2.0
"""Seconds that a worker outlives its owner at most. With Jupyter's 2.5, that is within its 5."""


def supervise(owner: int, child: int, grace: float = 0) -> int:
    """Ends every descendant once `owner` or `child` has ended, or on SIGTERM.

    With a `grace`, the child is first asked to stop. Returns the child's exit code.
    """
    alarm = descendants.ChildAlarm()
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
    descendants.end_children()
    return 128 + signal.SIGTERM if code is None else code


def _exit_code(child: int) -> int | None:
    """Reaps the child if it has ended, and returns its exit code as a shell reports it."""
    pid, status = os.waitpid(child, os.WNOHANG)
    if not pid:
        return None
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code
