"""Starts this process's guardian, and starts another if that one is gone."""

import ctypes
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import SuspendError
from tfalloc_magic.suspension.messages import Connection
from tfalloc_magic.transfer.wire.payload import new_fd

_PR_SET_PTRACER = 0x59616D61


class GuardianLink:
    """The process's end of the connection. It gives each message to `handle`, holding `lock`.

    `handle` gets None when the guardian and its script have both ended.
    """

    python = sys.executable
    """The guardian's interpreter. A server lends its own to a kernel that lacks this package."""

    def __init__(self, lock: threading.Condition, handle: Callable[[object], None]) -> None:
        self._lock, self._handle = lock, handle
        self._file = -1
        """Where guardians note an unfinished suspension for each other."""
        self._connection: Connection | None = None

    def send(self, message: object) -> None:
        """Sends a message, to a new guardian if there is none."""
        self.start().send(message)

    def start(self) -> Connection:
        """Returns the connection to a guardian that is running or starting."""
        if self._connection is None:
            self._file = self._file if self._file >= 0 else new_fd()
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            options = {"pid": os.getpid(), "socket": far.fileno(), "file": self._file}
            try:
                with near, far:
                    script = subprocess.Popen(
                        boot_command(self.python, "suspension.guardian", options),
                        stdin=subprocess.DEVNULL,
                        pass_fds=[far.fileno(), self._file],
                        start_new_session=True,  # Jupyter interrupts the kernel's process group.
                    )
                    connection = Connection(near.detach())
                threading.Thread(
                    target=self._listen, args=(connection, script), name="tfalloc-link", daemon=True
                ).start()
            except (OSError, RuntimeError) as error:
                raise SuspendError(f"its helper process could not start ({error}).") from None
            # Where Yama is on, only an ancestor may otherwise see where our threads wait.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(script.pid), 0, 0, 0)
            self._connection = connection
        return self._connection

    def _listen(self, connection: Connection, script: subprocess.Popen[bytes]) -> None:
        with suppress(ValueError):  # Another thread has found the end, and closed the socket.
            while True:
                connection.wait(None)
                self.drain()
        script.wait()

    def drain(self) -> None:
        """Handles the messages that have arrived."""
        with self._lock:
            try:
                while self._connection and (message := self._connection.receive()):
                    self._handle(message)
            except EOFError:
                self.close()
                self._handle(None)
            self._lock.notify_all()

    def has_unfinished_work(self) -> bool:
        """Returns whether the last guardian had begun a suspension, and not ended it."""
        return bool(os.fstat(self._file).st_size)

    def close(self) -> None:
        """Closes the connection, at which the guardian ends."""
        if connection := self._connection:
            self._connection = None
            connection.socket.close()
