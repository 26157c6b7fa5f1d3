"""What tfalloc processes of all users tell each other, as names of Linux abstract sockets.

A posting is a bound socket that nobody listens on. Its name is the whole message, every user can
read it in /proc/net/unix, and it vanishes with its process. Postings are advisory: anyone can bind
any name, so a reader trusts nothing in them beyond their shape.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, cast

Role = Literal["kernel", "worker", "kept", "task", "template", "spare"]


@dataclass(frozen=True)
class Label:
    """What a process is."""

    pid: int
    role: Role
    owner: int
    """The kernel or script that it works for."""
    cell: int = 0
    """The execution count of the cell that it runs; 0 if none."""
    release_at: int = 0
    """When an idle kept worker will be released, in seconds since the epoch; 0 otherwise."""


_tickets = itertools.count()


def new_ticket() -> int:
    """A number that sorts by time across processes. Its low bits keep simultaneous ones apart."""
    return time.monotonic_ns() >> 16 << 16 | (os.getpid() * 251 + next(_tickets)) & 0xFFFF


@dataclass(frozen=True)
class Reservation:
    """A share of one GPU that a process was promised (``held``) or queues for (``waiting``).

    ``chosen`` marks the GPU that ``gpu=auto`` picked for a process that has no share, so that
    others spread out. Its size is only what a CUDA context needs.
    """

    pid: int
    uuid: str
    size: int
    state: str = "held"
    owner: int = 0
    """For a worker's reservation, its kernel or script; otherwise 0."""
    ticket: int = field(default_factory=new_ticket, compare=False)
    """The place in the queue. It stays the same from waiting to release."""
    mark: int = field(default=0, compare=False)
    """While waiting, the monotonic second of the last sign of life. Afterwards, the MiB that
    processes outside this container held when the share was granted."""


_STATES = {"h": "held", "w": "waiting", "c": "chosen"}
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for posted in list(_open):
        posted.close()


os.register_at_fork(after_in_child=_close_in_child)


def _prefix() -> str:
    return f"tfalloc1{os.environ.get('_TFALLOC_REGISTRY', '')}/"


def _digits(number: int) -> str:
    """Base 36, because a name has room for only 107 bytes."""
    rest, digit = divmod(max(number, 0), 36)
    return (_digits(rest) if rest else "") + "0123456789abcdefghijklmnopqrstuvwxyz"[digit]


def _name(entry: Label | Reservation) -> str:
    if isinstance(entry, Label):
        fields = "/".join(str(value) for value in vars(entry).values())
        return f"L/{fields}/{_digits(new_ticket())}"
    numbers = (entry.pid, entry.size, entry.owner, entry.ticket, entry.mark)
    return f"R{entry.state[0]}/{'/'.join(map(_digits, numbers))}/{entry.uuid}"


def _bind(name: str) -> socket.socket | None:
    """``None`` if another socket has the name."""
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    _open.add(bound)
    try:
        bound.bind(f"\0{_prefix()}{name}")
    except OSError as error:  # Only Linux has abstract sockets; elsewhere the board stays empty.
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
    return bound


class Posting:
    """Keeps an entry on the board until it is withdrawn or this process ends."""

    def __init__(self, entry: Label | Reservation) -> None:
        self.entry = entry
        self._socket = _bind(_name(entry))

    def withdraw(self) -> None:
        if self._socket:
            self._socket.close()

    def inheritable_fds(self) -> list[int]:
        """Lets the posting survive ``exec``. Returns the descriptors to give to `inherit`."""
        if not self._socket or self._socket.fileno() < 0:
            return []
        self._socket.set_inheritable(True)
        return [self._socket.fileno()]


_inherited: list[socket.socket] = []


def inherit(descriptors: list[int]) -> None:
    """Keeps postings from before an ``exec``, and keeps them from this process's children."""
    for descriptor in descriptors:
        _inherited.append(socket.socket(fileno=descriptor))
        _inherited[-1].set_inheritable(False)
        _open.add(_inherited[-1])


@contextmanager
def turn(patience: float = 1.0) -> Iterator[None]:
    """Lets one process at a time choose a GPU. Anyone can sit on the name, so after `patience`
    seconds the caller goes ahead without it, and must not rely on it for safety."""
    deadline = time.monotonic() + patience
    while not (lock := _bind("turn")) and time.monotonic() < deadline:
        time.sleep(0.003)
    try:
        yield
    finally:
        if lock:
            lock.close()


def read() -> tuple[list[Label], list[Reservation]]:
    """Everything on the board."""
    try:
        with open("/proc/net/unix", encoding="ascii", errors="replace") as table:
            text = table.read()
    except OSError:
        return [], []
    start, number = f" @{re.escape(_prefix())}", r"(\d{1,18})"
    roles = "kernel|worker|kept|task|template|spare"
    labels = [
        Label(int(pid), cast(Role, role), int(owner), int(cell), int(release_at))
        for pid, role, owner, cell, release_at in re.findall(
            f"{start}L/{number}/({roles})/{number}/{number}/{number}/", text
        )
    ]
    reservations: dict[tuple[int, str], Reservation] = {}
    for state, *numbers, uuid in re.findall(
        rf"{start}R([hwc])/{'([0-9a-z]{1,13})/' * 5}([\w/-]+)", text
    ):
        pid, size, owner, ticket, mark = (int(digits, 36) for digits in numbers)
        entry = Reservation(pid, uuid, size, _STATES[state], owner, ticket, mark)
        # A change is posted before its predecessor is withdrawn, so both may show for a moment.
        if state != "w" or (ticket, uuid) not in reservations:
            reservations[ticket, uuid] = entry
    return labels, list(reservations.values())
