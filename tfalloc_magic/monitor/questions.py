"""Lets the server ask a kernel what an action would cost, even while the kernel runs a cell.

Jupyter's own channels would not do: a busy kernel answers nothing there, and a request counts as
activity. So a kernel that has loaded the extension listens on an abstract socket. A question
is one line, and its answer is JSON. Each end talks only to a process of its own user.
"""

import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tfalloc_magic.gpus import sockets
from tfalloc_magic.system.platforms import IS_LINUX

_TIMEOUT = 5.0
_CREDENTIALS = struct.Struct("iII")


def _peer(connection: socket.socket) -> tuple[int, int]:
    """Returns the pid and the user of the process at the other end."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)[:2]


def ask(kernel: int, question: str, timeout: float = _TIMEOUT) -> Any:
    """Returns the answer of the kernel with this pid, or None if it gives none in time."""
    if not IS_LINUX:
        return None
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(sockets.address(f"Q/{kernel}"))
        if _peer(connection) == (kernel, os.geteuid()):
            connection.sendall(f"{question}\n".encode())
            with connection.makefile("rb") as answer:
                return json.loads(answer.readline())
    return None


class Answerer:
    """Answers each question with its function, in a thread, until `close`."""

    def __init__(self, answers: Mapping[str, Callable[[], object]]) -> None:
        self._answers = answers
        self._socket: socket.socket | None = None
        # Without a descriptor or a thread, the sidebar's dialogs only say less.
        with suppress(OSError, RuntimeError):
            self._socket = sockets.bind(f"Q/{os.getpid()}") if IS_LINUX else None
            # Where the name could not be bound, listening would take some other one.
            if self._socket and self._socket.getsockname():
                self._socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` has said.
                self._socket.listen()
                _start(self._accept, self._socket)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return self.close()
            try:
                if _peer(connection)[1] != os.geteuid():
                    raise PermissionError
                _start(self._answer, connection)  # One answer may take minutes.
            except (OSError, RuntimeError):
                connection.close()

    def _answer(self, connection: socket.socket) -> None:
        # An error would show under whichever cell ran last. The server takes silence for "unknown".
        with suppress(Exception, KeyboardInterrupt), connection, connection.makefile("rb") as line:
            connection.settimeout(_TIMEOUT)
            answer = self._answers[line.readline(100).decode().strip()]()
            connection.sendall(f"{json.dumps(answer)}\n".encode())

    def close(self) -> None:
        """Stops listening, and ends the thread."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Closing would not wake `accept`.
            self._socket.close()


def _start(target: Callable[[socket.socket], None], argument: socket.socket) -> None:
    threading.Thread(target=target, args=[argument], name="tfalloc-answers", daemon=True).start()
