"""Lets the tfalloc processes of all users tell each other their roles and reservations.

The registry needs no daemon and no shared file: it is a set of names of Linux abstract sockets.
A posting is a bound socket that nobody listens on. Its name is the whole message, every user can
read it in /proc/net/unix, and it vanishes with its process. Postings are advisory: anyone can bind
any name, so a reader trusts nothing in them beyond their shape.

Users of different releases share a machine, so these names must never change:

    tfalloc1/L/PID/ROLE/OWNER/CELL/RELEASE_AT/TICKET     a `Label`; only TICKET is in base 36
    tfalloc1/L/.../TICKET/TEXT                           one with `waiting_for`, URL-quoted
    tfalloc1/RX/PID/SIZE/OWNER/TICKET/MARK/UUID          a `Reservation`; numbers are in base 36
                                                         and X is the initial of its state
    tfalloc1/SX/PID/JOB/CELL/RELEASE_AT/MIB/TICKET/ROLE/TEXT    a `SlurmJob`, in the same way
    tfalloc1/N/PID/KIND/TIME/TICKET                      a `Note`; only TICKET is in base 36
    tfalloc1/Q/PID                                       where a kernel answers its own server
    tfalloc1/B/PID/HOLDER/SIZE/PPM/ALL/TICKET/UUID       a `Bound`, in the same way
    tfalloc1/turn                                        the lock that `turn` takes

A reader skips a role, state or kind that is new to it, and whatever follows a label's ticket.
"""

import errno
import itertools
import os
import re
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import ClassVar, Literal, cast, get_args
from urllib.parse import quote_plus, unquote_plus

Role = Literal["kernel", "worker", "kept", "task", "template", "spare"]


@dataclass(frozen=True)
class Label:
    """An entry that says what a process is, and for whom it works."""

    pid: int
    role: Role
    owner: int
    """The kernel or script that it works for."""
    cell: int = 0
    """The execution count of the cell that it runs; 0 if none."""
    release_at: int = 0
    """When an idle kept worker will be released, in seconds since the epoch; 0 otherwise."""
    waiting_for: str = ""
    """The work that keeps an idle kept worker from its release. It is cut to fit."""


@dataclass(frozen=True)
class Note:
    """An entry that says what has happened to a process.

    ``busy``: this kernel runs a cell. ``idle``: its last cell has ended. ``stopped``: the sidebar
    has told this process to end.
    """

    pid: int
    kind: str
    time: float
    """When it happened, in seconds since the epoch. It is posted to the millisecond."""


_tickets = itertools.count()


def new_ticket() -> int:
    """Returns a number that sorts by time across processes, and so gives a place in a queue."""
    # The low 16 bits keep apart the tickets that are drawn at the same moment.
    return time.monotonic_ns() >> 16 << 16 | (os.getpid() * 251 + next(_tickets)) & 0xFFFF


@dataclass(frozen=True)
class Reservation:
    """An entry for a share of one GPU, which a process has (``held``) or queues for (``waiting``).

    ``chosen`` marks the GPU that ``gpu=auto`` picked for a process that has no share, so that
    others spread out. Its size is only what a CUDA context needs.

    Two states reserve nothing. ``suspended`` has the room that a suspended process will need, and
    ``yielding`` marks an idle process that would suspend for another.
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


@dataclass(frozen=True)
class SlurmJob:
    """An entry for a worker on a Slurm node, which cannot post to this machine's registry."""

    pid: int
    """The process here that runs its srun."""
    state: str = "queued"
    """queued, starting or running."""
    job: int = 0
    """Slurm's id for it; 0 until that is known."""
    detail: str = ""
    """While it is queued, Slurm's reason; afterwards, the node. It is cut to fit."""
    role: Role = "worker"
    cell: int = 0
    release_at: int = 0
    memory: int = 0
    """The bytes that it holds on the node's GPUs, in whole MiB; 0 if that is not known."""


@dataclass(frozen=True)
class Bound:
    """An entry for the share that a process, and what it starts, should keep to on one GPU.

    It reserves nothing, and so stays up while a reservation lapses or is suspended.
    """

    ANY_GPU: ClassVar[str] = "any"
    """The `uuid` for a share from TFALLOC_DEFAULTS, whose GPUs have not been chosen yet."""

    pid: int
    holder: int
    """The process whose share it is: `pid` itself, or one that started it."""
    uuid: str
    size: int
    parts_per_million: int = 0
    """The share as a part of the GPU, if `size` is 0."""
    binds_all: bool = False

    def size_on(self, total: int | None) -> int:
        """Returns the share in bytes on a GPU of this size, or 0 if that is not known."""
        return self.size or self.parts_per_million * (total or 0) // 1_000_000


_MAX_NAME_BYTES = 107
_STATES = {"h": "held", "w": "waiting", "c": "chosen", "s": "suspended", "y": "yielding"}
_JOB_STATES = {"q": "queued", "s": "starting", "r": "running"}
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes a forked child's copies of the sockets, which would keep the parent's entries up."""
    for posted in list(_sockets):
        posted.close()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_close_in_child)


def _prefix() -> str:
    """Returns the start of every name. Tests set the variable to get a registry of their own."""
    return f"tfalloc1{os.environ.get('_TFALLOC_REGISTRY', '')}/"


def _base36(number: int) -> str:
    """Returns a number in base 36, because a name has room for only 107 bytes."""
    rest, digit = divmod(max(number, 0), 36)
    return (_base36(rest) if rest else "") + "0123456789abcdefghijklmnopqrstuvwxyz"[digit]


def _quoted(text: str, room: int) -> str:
    """Returns a text URL-quoted, so that it cannot pass for a name, and cut to `room` bytes."""
    # One character at a time, so that no cut falls within one.
    pieces = [quote_plus(character, "()'\",:", errors="replace") for character in text[: room + 1]]
    if sum(map(len, pieces)) <= room:
        return "".join(pieces)
    starts = itertools.accumulate(pieces, initial="")
    return max((start for start in starts if len(start) <= room - 3), key=len, default="") + "..."


def _name(entry: Label | Reservation | Bound | SlurmJob | Note) -> str:
    """Returns an entry as the name of a socket, without the prefix."""
    if isinstance(entry, Note):
        return f"N/{entry.pid}/{entry.kind}/{entry.time:.3f}/{_base36(new_ticket())}"
    if isinstance(entry, Label):
        fields = f"{entry.pid}/{entry.role}/{entry.owner}/{entry.cell}/{entry.release_at}"
        # The ticket lets two equal labels be up at once.
        name = f"L/{fields}/{_base36(new_ticket())}"
        room = _MAX_NAME_BYTES - len(f"{_prefix()}{name}/")
        return f"{name}/{_quoted(entry.waiting_for, room)}" if entry.waiting_for else name
    if isinstance(entry, SlurmJob):
        figures = entry.pid, entry.job, entry.cell, entry.release_at, entry.memory >> 20
        name = f"S{entry.state[0]}/{'/'.join(map(_base36, (*figures, new_ticket())))}/{entry.role}/"
        return name + _quoted(entry.detail, _MAX_NAME_BYTES - len(_prefix() + name))
    if isinstance(entry, Bound):
        sizes = entry.size, entry.parts_per_million, entry.binds_all, new_ticket()
        return f"B/{'/'.join(map(_base36, (entry.pid, entry.holder, *sizes)))}/{entry.uuid}"
    numbers = (entry.pid, entry.size, entry.owner, entry.ticket, entry.mark)
    return f"R{entry.state[0]}/{'/'.join(map(_base36, numbers))}/{entry.uuid}"


def address(name: str) -> str:
    """Returns the address of the socket with this name."""
    return f"\0{_prefix()}{name}"


def bind(name: str) -> socket.socket | None:
    """Returns a socket with this name, or `None` if another socket has it."""
    if not hasattr(socket, "AF_UNIX"):  # On Windows the registry stays empty.
        return socket.socket()
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    _sockets.add(bound)
    try:
        bound.bind(address(name))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            return None
        # Only Linux has abstract sockets. Elsewhere the registry stays empty, and nobody waits.
    return bound


class Posting:
    """An entry that is in the registry until it is withdrawn or this process ends."""

    def __init__(self, entry: Label | Reservation | Bound | SlurmJob | Note) -> None:
        self.entry = entry
        self._socket = bind(_name(entry))

    def withdraw(self) -> None:
        """Takes the entry out of the registry. It may be called more than once."""
        if self._socket:
            self._socket.close()

    def inheritable_fds(self) -> list[int]:
        """Lets the posting survive ``exec``. Returns the descriptors to give to `inherit`."""
        if not self._socket or self._socket.fileno() < 0:
            return []
        self._socket.set_inheritable(True)
        return [self._socket.fileno()]


class CellNote:
    """Keeps the registry told whether a kernel runs a cell, and if not, since when."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._posting: Posting | None = None

    def post(self, busy: bool) -> None:
        """Replaces the note. With no descriptor to spare there is none, which is never false."""
        previous, self._posting = self._posting, None
        with suppress(OSError):
            self._posting = Posting(Note(self._pid, "busy" if busy else "idle", time.time()))
        if previous:
            previous.withdraw()

    def withdraw(self) -> None:
        """Takes the note out of the registry."""
        if self._posting:
            self._posting.withdraw()


# Only this list keeps the inherited sockets from being collected, and so closed.
_inherited: list[socket.socket] = []


def inherit(descriptors: list[int]) -> None:
    """Takes over the postings from before an ``exec``, and hides them from child processes."""
    for descriptor in descriptors:
        _inherited.append(socket.socket(fileno=descriptor))
        _inherited[-1].set_inheritable(False)
        _sockets.add(_inherited[-1])


@contextmanager
def turn(patience: float = 1.0) -> Iterator[None]:
    """Lets one process at a time choose a GPU, which saves the others a retry.

    Anyone can hold the lock for ever. So after `patience` seconds the caller goes ahead without
    it, and must not rely on it for safety.
    """
    deadline = time.monotonic() + patience
    while not (lock := bind("turn")) and time.monotonic() < deadline:
        time.sleep(0.003)
    try:
        yield
    finally:
        if lock:
            lock.close()


def socket_table() -> str:
    """Returns Linux's list of sockets. A caller of several readers can give each the same one."""
    try:
        with open("/proc/net/unix", encoding="ascii", errors="replace") as table:
            return table.read()
    except OSError:
        return ""


def read_notes(table: str | None = None) -> list[Note]:
    """Returns every note on this machine."""
    pattern = rf" @{re.escape(_prefix())}N/(\d{{1,18}})/([a-z]+)/(\d{{1,12}}\.\d{{3}})/"
    found = re.findall(pattern, table or socket_table())
    return [Note(int(pid), kind, float(when)) for pid, kind, when in found]


def read_bounds(table: str | None = None) -> list[Bound]:
    """Returns the bound of every process on this machine that has a share."""
    pattern = rf" @{re.escape(_prefix())}B/{'([0-9a-z]{1,13})/' * 5}\w+/([\w/-]+)"
    bounds = []
    for *numbers, uuid in re.findall(pattern, table or socket_table()):
        pid, holder, size, parts, binds_all = (int(digits, 36) for digits in numbers)
        bounds.append(Bound(pid, holder, uuid, size, parts, bool(binds_all)))
    return bounds


def read_slurm_jobs(table: str | None = None) -> list[SlurmJob]:
    """Returns the entry of every Slurm worker that was started from this machine."""
    numbers, roles = "([0-9a-z]{1,13})/" * 6, "|".join(get_args(Role))
    pattern = rf" @{re.escape(_prefix())}S([qsr])/{numbers}({roles})/(\S*)"
    by_ticket = {}
    for state, *figures, role, detail in re.findall(pattern, table or socket_table()):
        pid, job, cell, release_at, mib, ticket = (int(digits, 36) for digits in figures)
        by_ticket[ticket] = SlurmJob(
            pid, _JOB_STATES[state], job, unquote_plus(detail), role, cell, release_at, mib << 20
        )
    # A change is posted before its predecessor is withdrawn, so the later ticket wins.
    latest = {entry.pid: entry for _, entry in sorted(by_ticket.items())}
    return [latest[pid] for pid in sorted(latest)]


def read(table: str | None = None) -> tuple[list[Label], list[Reservation]]:
    """Returns every label and reservation on this machine."""
    text = table or socket_table()
    start, number = f" @{re.escape(_prefix())}", r"(\d{1,18})"
    roles = "|".join(get_args(Role))
    labels = [
        Label(int(pid), cast(Role, role), int(owner), int(cell), int(release), unquote_plus(work))
        for pid, role, owner, cell, release, work in re.findall(
            rf"{start}L/{number}/({roles})/{number}/{number}/{number}/\w*/?(\S*)", text
        )
    ]
    reservations: dict[tuple[int, str], Reservation] = {}
    for state, *numbers, uuid in re.findall(
        rf"{start}R([hwcsy])/{'([0-9a-z]{1,13})/' * 5}([\w/-]+)", text
    ):
        pid, size, owner, ticket, mark = (int(digits, 36) for digits in numbers)
        entry = Reservation(pid, uuid, size, _STATES[state], owner, ticket, mark)
        # A change is posted before its predecessor is withdrawn, so both may show for a moment.
        if state != "w" or (ticket, uuid) not in reservations:
            reservations[ticket, uuid] = entry
    return labels, list(reservations.values())
