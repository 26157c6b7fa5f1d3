"""Interrupts, stops or releases a process by signal, which works while its kernel is busy."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator

import psutil
from tornado.web import HTTPError

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.owners import Owners
from tfalloc_magic.gpus.processes import ProcessTable
from tfalloc_magic.monitor import questions

_GRACE_SECONDS = 2.0
_NOTE_SECONDS = 60.0
"""How long the note of a stop stays up, for the kernel to find when it learns of the death."""
_MAX_RELEASE_SECONDS = 600.0
_SETTLE_SECONDS = 1.0
"""A release has begun by then. A worker that is idle again afterwards has not been released."""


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


def is_stray(pid: int) -> bool:
    """Returns whether a kernel of this server once started the process, as its environment says."""
    info = ProcessTable().get(pid)
    return bool(info and info.is_ours and info.server == os.getpid())


def find(pid: int, started: float, kernels: Collection[int]) -> tuple[psutil.Process, int | None]:
    """Returns the process that the client saw, and which of `kernels` it is or comes from.

    That is None for a program that has outlived its kernel.
    """
    lineage = Owners(ProcessTable(), dict.fromkeys(kernels)).lineage(pid)
    if not lineage or lineage[0].started != started:
        raise HTTPError(410, "That process has already ended.")
    kernel = next((ancestor.pid for ancestor in lineage if ancestor.pid in kernels), None)
    if kernel is None and not is_stray(pid):
        raise HTTPError(403, "That process does not belong to a kernel of this server.")
    return lineage[0].process, kernel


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
        yield _Target(find(pid, started, kernels)[0], pidfd)


def interrupt(pid: int, started: float, kernels: Collection[int]) -> None:
    """Interrupts the one process.

    Jupyter's own interrupt also reaches the programs that cells have started, and a second one
    kills a worker.
    """
    with _target(pid, started, kernels) as target:
        target.send(signal.SIGINT)


def stop(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks the process to end, and kills it if it has not after two seconds."""
    with _target(pid, started, kernels) as target:
        if pid in kernels:
            raise HTTPError(403, "That process is a kernel. Shut it down instead.")
        note = registry.Posting(registry.Note(pid, "stopped", time.time()))
        timer = threading.Timer(_NOTE_SECONDS, note.withdraw)
        timer.daemon = True
        timer.start()
        target.send(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not target.has_ended():
            if time.monotonic() > deadline:
                target.send(getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has none.
                return
            time.sleep(0.02)


def release(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks a kept worker to hand its values back and end."""
    with _target(pid, started, kernels) as target:
        if pid in kernels:
            raise HTTPError(403, "That process is a kernel. Shut it down instead.")
        if not _kept_label(pid):
            raise HTTPError(409, "That process is not a kept worker, so it cannot be released.")
        target.send(signal.SIGURG)


def _kept_label(pid: int) -> registry.Label | None:
    labels, _ = registry.read()
    return next((label for label in labels if label.pid == pid and label.role == "kept"), None)


async def await_release(pid: int) -> str:
    """Returns what to say once a worker has been released, or raises with why it stays."""
    began = time.monotonic()
    while (label := _kept_label(pid)) and time.monotonic() < began + _MAX_RELEASE_SECONDS:
        if label.cell:
            return "The worker has begun a cell, and will be released when that ends."
        if time.monotonic() > began + _SETTLE_SECONDS and (
            held := await asyncio.to_thread(questions.ask, label.owner, "held")
        ):
            raise TfallocError(
                f"The worker stays, since {', '.join(held)} could not be brought back. "
                "The notebook's next cell will say what to do."
            )
        await asyncio.sleep(0.2)
    if label:
        raise TfallocError("The worker has not been released after 10 minutes.")
    return "The worker has ended, and its share is free."


def give_up_share(pid: int, started: float, kernels: Collection[int]) -> None:
    """Has a kernel withdraw the reservation for a share that it has not begun to use."""
    find(pid, started, kernels)
    if not questions.ask(pid, "give up"):
        raise HTTPError(
            409,
            "This reservation cannot be given up from here: a worker or a framework is about to "
            "use it, or the kernel does not answer. Interrupt the cell, or shut the kernel down.",
        )
