"""Saves a worker's files when its owner ends without having been able to send `Exit`.

Jupyter terminates a kernel 2.5 s after asking it to stop, which may be in the middle of a cell or a
transfer, and a kernel may crash. The template then sends the worker SIGHUP, and kills it if it
takes longer than `supervisor.HANGUP_GRACE`.
"""

import os
import select
import signal
from contextlib import suppress
from typing import NoReturn

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.process import shutdown, suspending


def exit_on_hangup() -> None:
    """Has SIGHUP end this worker as `Exit` would, whatever Python code it is running."""
    worker = os.getpid()

    def on_signal(*_: object) -> None:
        if os.getpid() != worker:  # A fork has copies of the worker's buffers.
            _die()
        if shutdown.has_begun():  # An exit handler is running, and may not finish in time.
            _discard_unread_output()
            shutdown.flush_writers()
        else:
            hang_up()

    signal.signal(signal.SIGHUP, on_signal)


def hang_up() -> NoReturn:
    """Flushes the files, runs the exit handlers, and ends."""
    signal.signal(signal.SIGHUP, lambda *_: _discard_unread_output())
    try:
        _discard_unread_output()
        with suspending.serving(protocol.Exit()):
            shutdown.run_exit_handlers()
    finally:
        _die()


def _discard_unread_output() -> None:
    """Keeps a handler's `print` from failing on a pipe whose reader has gone."""
    poll = select.poll()
    for fd in (1, 2):
        poll.register(fd, 0)  # Errors are always reported.
    for fd, _ in poll.poll(0):
        with suppress(OSError):  # Out of descriptors.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _die() -> NoReturn:
    """Ends by SIGHUP, so that an owner that is still there reports the right cause."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGHUP)
    os._exit(1)
