"""Every message between a process and its guardian, and the socket that carries them."""

import pickle
import select
import socket
from contextlib import suppress
from dataclasses import dataclass

from tfalloc_magic.gpus.registry import Reservation

_MAX_SIZE = 1 << 17


# From the process


@dataclass
class Suspend:
    """Asks for the suspension. It is answered by `Suspended` or `Refused`."""

    shares: dict[str, int]
    """For each GPU that the process is on, by UUID, the bytes reserved there. 0 is no share."""
    owner: int
    """For a worker, its kernel; otherwise 0."""


@dataclass
class Threads:
    """Answers `Suspended` and `Ping`, with what the guardian needs to tell a stuck thread."""

    probes: list[int]
    """The threads that are blocked in the driver on purpose, to show where that waits."""
    native: set[int]
    """The threads that run no Python."""


@dataclass
class Busy:
    """Says whether the user is waiting for a request, so that a stuck thread is urgent."""

    busy: bool


@dataclass
class Resume:
    """Asks for the restore within `patience` seconds. `Resumed`, `Refused` or `Lost` follows."""

    patience: float


class Cancel:
    """Takes a `Resume` out of the queue."""


class Reserved:
    """Answers `Resumed`: the process has posted its own reservations."""


# From the guardian


@dataclass
class Suspended:
    """Says that this many bytes have left the GPUs."""

    size: int


@dataclass
class Refused:
    """Says why a request was not carried out. The process is as it was."""

    reason: str
    lasting: bool = False
    """Whether another try would fail too."""


@dataclass
class Waiting:
    """Says who has the memory that a `Resume` is queueing for."""

    text: str


@dataclass
class Resumed:
    """Says that the state is back on the GPUs, and which reservations the process should keep."""

    seconds: float
    reservations: list[Reservation]


@dataclass
class Lost:
    """Says that the restore has failed for good."""

    reason: str


class Ping:
    """Asks a process whose threads cannot be inspected to show that it is not stuck."""


class Connection:
    """One end of a socket of whole packets, so that a new guardian can take over at any moment."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` has said.

    def send(self, message: object) -> None:
        """Sends a message. If the peer is gone, `receive` will say so."""
        with suppress(OSError):
            self.socket.send(pickle.dumps(message), socket.MSG_NOSIGNAL)

    def wait(self, timeout: float | None) -> None:
        """Returns when there is something to receive, or after `timeout` seconds."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        poll.poll(None if timeout is None else timeout * 1000)

    def receive(self) -> object | None:
        """Returns the next message, or None if there is none yet. Raises EOFError at the end."""
        try:
            data = self.socket.recv(_MAX_SIZE, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except ConnectionError:
            data = b""
        message: object = pickle.loads(data)  # No data raises EOFError.
        return message
