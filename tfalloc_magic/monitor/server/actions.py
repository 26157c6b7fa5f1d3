"""Stops or releases a worker by signal, which works while its kernel is busy."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator

import psutil
from tornado.web import HTTPError

from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.processes import ProcessTable

_GRACE_SECONDS = 2.0


class _Target:
    """A process to signal, which cannot be confused with a later one that has the same pid."""

    def __init__(self, process: psutil.Process, pidfd: int | None) -> None:
        self._process = process
        self._pidfd = pidfd

    def send(self, number: int) -> None:
        """Sends a signal. A process that has already ended is no error."""
        try:
            if self._pidfd is None:
                self._process.send_signal(number)  # It compares start times first.
            else:
                signal.pidfd_send_signal(self._pidfd, number)
        except (ProcessLookupError, psutil.NoSuchProcess):
            pass
        except (PermissionError, psutil.AccessDenied):
            raise HTTPError(403, "That process runs as another user.") from None

    def has_ended(self) -> bool:
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def find(pid: int, started: float, kernels: Collection[int]) -> tuple[psutil.Process, int]:
    """Returns the process that the client saw, and which of `kernels` it is or descends from."""
    lineage = ProcessTable().lineage(pid)
    if not lineage or lineage[0].started != started:
        raise HTTPError(410, "That process has already ended.")
    for ancestor in lineage:
        if ancestor.pid in kernels:
            return lineage[0].process, ancestor.pid
    raise HTTPError(403, "That process does not belong to a kernel of this server.")


@contextlib.contextmanager
def _target(pid: int, started: float, kernels: Collection[int]) -> Iterator[_Target]:
    """Yields the process, if it is the one that the client saw and one of `kernels` started it.

    The pidfd is opened before the checks, so it is for the process that passed them.
    """
    with contextlib.ExitStack() as stack:
        try:
            pidfd = os.pidfd_open(pid)
            stack.callback(os.close, pidfd)
        except (OSError, AttributeError):  # The process has ended, or this system has no pidfds.
            pidfd = None
        process, kernel = find(pid, started, kernels)
        if pid == kernel:
            raise HTTPError(403, "That process is a kernel. Shut it down instead.")
        yield _Target(process, pidfd)


def stop(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks the process to end, and kills it if it has not after two seconds."""
    with _target(pid, started, kernels) as target:
        target.send(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not target.has_ended():
            if time.monotonic() > deadline:
                target.send(signal.SIGKILL)
                return
            time.sleep(0.02)


def release(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks a kept worker to hand its values back and end."""
    with _target(pid, started, kernels) as target:
        labels, _ = registry.read()
        if not any(label.pid == pid and label.role == "kept" for label in labels):
            raise HTTPError(409, "That process is not a kept worker, so it cannot be released.")
        target.send(signal.SIGURG)
