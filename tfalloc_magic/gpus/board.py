"""What tfalloc processes of all users tell each other, as names of Linux abstract sockets.

A posting is a bound socket that nobody listens on. Its name is the whole message, every user can
read it in /proc/net/unix, and it vanishes with its process. Postings are advisory: anyone can bind
any name, so a reader trusts nothing in them beyond their shape.
"""

from __future__ import annotations

import os
import re
import socket
import time
import weakref
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Reservation:
    """A share of one card that a process was promised (``held``) or queues for (``waiting``)."""

    pid: int
    uuid: str
    size: int
    state: str = "held"


_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for posted in list(_open):
        posted.close()


os.register_at_fork(after_in_child=_close_in_child)


def _prefix() -> str:
    return f"tfalloc1{os.environ.get('_TFALLOC_BOARD', '')}/"


class Posting:
    """Keeps an entry on the board until it is withdrawn or this process ends."""

    def __init__(self, entry: Label | Reservation) -> None:
        self.entry = entry
        fields = "/".join(str(value) for value in vars(entry).values())
        unique = f"{time.monotonic_ns() % 16**6:x}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        _open.add(self._socket)
        try:
            self._socket.bind(f"\0{_prefix()}{type(entry).__name__[0]}/{fields}/{unique}")
        except OSError:  # Only Linux has abstract sockets; elsewhere the board stays empty.
            self._socket.close()

    def withdraw(self) -> None:
        self._socket.close()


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
    reservations = [
        Reservation(int(pid), uuid, int(size), state)
        for pid, uuid, size, state in re.findall(
            rf"{start}R/{number}/([\w-]+)/{number}/(\w+)/", text
        )
    ]
    return labels, reservations
