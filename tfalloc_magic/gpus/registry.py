"""The registry: the table in which the processes of all users tell each other what they do.

    Label         what a process is, and for whom it works
    Note          when a kernel's cell began or ended, or a process was stopped
    Reservation   the memory that a process has been granted on a GPU, or waits for
    Bound         the share that a process and its programs should keep to
    Part          how much of that share is for one of several programs
    Usage         what is live and cached in an idle kernel or kept worker
    SlurmJob      a worker on another node

`Posting(entry)` puts up an entry of any kind, and `read(kind)` returns those of all processes. An
entry vanishes with its process. Entries are advisory: anyone can post anything, so a reader trusts
nothing in them beyond their shape.

Reservations reach every container: see `reservations`. The other kinds are about pids, and so stay
within one container. `sockets` carries each of those as a name of about 100 bytes: the initial of
its kind, a number that tells equal entries apart, and its fields, all joined by "|". A new kind
needs only a dataclass with an initial of its own, whose fields are numbers, choices (`Literal`) and
at most one text.
"""

import functools
import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from io import FileIO
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, get_args
from urllib.parse import quote_plus, unquote_plus

from tfalloc_magic.gpus import locks, reservations, sockets
from tfalloc_magic.gpus.reservations import Reservation as Reservation
from tfalloc_magic.gpus.reservations import ReservationState as ReservationState
from tfalloc_magic.system import syscalls

Role = Literal["kernel", "worker", "kept", "task", "template", "spare"]


@dataclass(frozen=True)
class Entry:
    """A row of the registry.

    A change is posted before the old entry is withdrawn, so both may be up for a moment. Of the
    entries with one `subject`, `read` returns only the one with the highest `rank`.
    """

    pid: int

    def subject(self) -> Hashable:
        return self

    def rank(self) -> tuple[int, ...]:
        return ()


@dataclass(frozen=True)
class Label(Entry):
    """An entry that says what a process is, and for whom it works."""

    role: Role
    owner: int
    """The kernel or script that the process works for."""
    cell: int = 0
    """The execution count of the cell that the process runs; 0 if none."""
    release_at: int = 0
    """When an idle kept worker will be released, in seconds since the epoch; 0 otherwise."""
    waiting_for: str = ""
    """The work that keeps an idle kept worker from its release. Only its user can read it."""

    def subject(self) -> Hashable:
        return self.pid

    def rank(self) -> tuple[int, ...]:
        """The label with more to say wins."""
        return self.role != "spare", self.role != "kernel", self.cell


@dataclass(frozen=True)
class Note(Entry):
    """An entry that says what has happened to a process.

    ``busy``: this kernel runs a cell. ``idle``: its last cell has ended. ``stopped``: the sidebar
    has told this process to end.

    The rest are about suspension, and are posted by the kernel or kept worker itself. ``suspends``:
    it is idle, and its timer will fire at `time`, or never if that is 0. Either way it would give
    way to a process that needs the room. ``trims``: it cannot be checkpointed, so suspending frees
    only its caches and its reservation. ``trimmed``: it is suspended in that way now. ``lost``: its
    GPU state is gone for good. Its ``suspended`` reservation then stays up, to keep it in sight.
    ``stuck``, from its guardian: it waits for room inside a call to the driver.
    """

    kind: Literal["busy", "idle", "stopped", "suspends", "trims", "trimmed", "lost", "stuck"]
    time: float
    """When that happened, in seconds since the epoch, to the millisecond."""


@dataclass(frozen=True)
class Bound(Entry):
    """An entry for the share that a process, and what it starts, should keep to on one GPU.

    A bound reserves nothing, and so stays up while a reservation lapses or is suspended.
    """

    ANY_GPU: ClassVar[str] = "any"
    """The `uuid` for a share from TFALLOC_DEFAULTS, whose GPUs have not been chosen yet."""

    holder: int
    """The process that took the share: `pid` itself, or a process that started `pid`."""
    uuid: str
    size: int
    parts_per_million: int = 0
    """The share as a part of the GPU, if `size` is 0."""
    binds_all: bool = False

    def size_on(self, total: int | None) -> int:
        """Returns the share in bytes on a GPU of this size, or 0 if the size is not known."""
        return self.size or self.parts_per_million * (total or 0) // 1_000_000


@dataclass(frozen=True)
class Part(Entry):
    """An entry for a program that draws on another process's share, beside other programs."""

    holder: int
    since: float
    """When the program joined the share, in seconds since the epoch."""
    size: int = 0
    """The most that the program will take on each GPU; 0 until it starts its GPU work."""
    is_fork: bool = False
    """Whether it has joined by being forked, and not by importing a framework."""

    def subject(self) -> Hashable:
        return self.pid

    def rank(self) -> tuple[int, ...]:
        return (self.size,)


@dataclass(frozen=True)
class Usage(Entry):
    """An entry for the bytes of a process's tensors, and those that a trim would give back."""

    live: int
    cached: int


@dataclass(frozen=True)
class SlurmJob(Entry):
    """An entry for a worker on a Slurm node. `pid` is the process here that runs its srun."""

    state: Literal["queued", "starting", "running"] = "queued"
    job: int = 0
    """Slurm's id for the job; 0 until that is known."""
    detail: str = ""
    """While the job is queued, Slurm's reason; afterwards, the node. The text is cut to fit."""
    role: Role = "worker"
    cell: int = 0
    release_at: int = 0
    memory: int = 0
    """The bytes that the worker holds on the node's GPUs; 0 if that is not known."""

    def subject(self) -> Hashable:
        return self.pid


_E = TypeVar("_E", bound=Entry | Reservation)


class _Format(NamedTuple):
    """How one type of field stands in a name."""

    pattern: str
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _base36(number: float) -> str:
    rest, digit = divmod(max(round(number), 0), 36)
    return (_base36(rest) if rest else "") + "0123456789abcdefghijklmnopqrstuvwxyz"[digit]


def _quoted(text: str, room: int) -> str:
    """Returns a text URL-quoted, so that it cannot pass for a name, and cut to `room` bytes."""
    # One character at a time, so that no cut falls within a character.
    pieces = [quote_plus(each, "()'\",:/", errors="replace") for each in text[: room + 1]]
    if sum(map(len, pieces)) <= room:
        return "".join(pieces)
    starts = itertools.accumulate(pieces, initial="")
    return max((start for start in starts if len(start) <= room - 3), key=len, default="") + "..."


_NUMBER = "([0-9a-z]{1,13})"
_FORMATS: dict[object, _Format] = {
    int: _Format(_NUMBER, _base36, lambda digits: int(digits, 36)),
    bool: _Format("([01])", _base36, lambda digit: digit == "1"),
    float: _Format(_NUMBER, lambda x: _base36(x * 1000), lambda digits: int(digits, 36) / 1000),
    str: _Format("([^|]*)", lambda _: "{text}", unquote_plus),  # `_name` fits the text in last.
}


def _choice(choices: tuple[str, ...]) -> _Format:
    """Returns the format of a `Literal`: the choice's position, as one digit."""
    pattern = f"([0-{len(choices) - 1}])"
    return _Format(pattern, lambda word: str(choices.index(word)), lambda at: choices[int(at)])


@functools.cache
def _formats(kind: type[Any]) -> dict[str, _Format]:
    """Returns the format of each field of a kind of entry."""
    return {f.name: _FORMATS.get(f.type) or _choice(get_args(f.type)) for f in fields(kind)}


def _name(entry: Entry, copy: int) -> str:
    """Returns an entry as a name. The entry's text gets the room that the other fields leave."""
    kind: Any = type(entry)
    written = (each.write(getattr(entry, name)) for name, each in _formats(kind).items())
    name = "|".join([f"{kind.__name__[0]}{copy}", *written])
    text = "".join(getattr(entry, f.name) for f in fields(entry) if f.type is str)
    return name.format(text=_quoted(text, sockets.longest_name() - len(name.format(text=""))))


def read(kind: type[_E], names: list[str] | None = None) -> list[_E]:
    """Returns the entries of one kind. Calls can share one list of `sockets.names`."""
    if kind is Reservation:
        # With none posted, NVML need not start.
        return reservations.survey()[1] if locks.read() else []  # type: ignore[return-value]
    entries = _read_names(kind, sockets.names() if names is None else names)
    return [_reveal(entry) if kind is Label else entry for entry in entries]  # type: ignore[misc]


def _read_names(kind: Any, names: list[str]) -> list[Any]:
    formats = _formats(kind).values()
    pattern = re.compile(r"\|".join([rf"{kind.__name__[0]}\d+", *(f.pattern for f in formats)]))
    entries = [
        kind(*(each.read(text) for each, text in zip(formats, found.groups(), strict=True)))
        for found in map(pattern.fullmatch, names)
        if found
    ]
    return list({entry.subject(): entry for entry in sorted(entries, key=kind.rank)}.values())


class Posting:
    """An entry that is in the registry until it is withdrawn or this process ends."""

    def __init__(self, entry: Entry | Reservation) -> None:
        self.entry = entry
        self._carriers: list[reservations.Posted | socket.socket | FileIO] = []
        if isinstance(entry, Reservation):
            self._carriers.append(reservations.Posted(entry))
            return
        if isinstance(entry, Label) and entry.waiting_for:
            self._carriers.append(private := _hide(entry.waiting_for))
            entry = replace(entry, waiting_for=str(private.fileno()))
        attempts = (sockets.bind(_name(entry, copy)) for copy in itertools.count())
        self._carriers.insert(0, next(filter(None, attempts)))

    def withdraw(self) -> None:
        """Takes the entry out of the registry. A second call does nothing."""
        for carrier in self._carriers:
            carrier.close()


class Signs:
    """The entries that this process has posted for one purpose, which change together."""

    def __init__(self) -> None:
        self._postings: list[Posting] = []

    @property
    def are_up(self) -> bool:
        return bool(self._postings)

    def replace(self, entries: Sequence[Entry | Reservation]) -> None:
        """Posts these in place of the present ones, if they differ."""
        if list(entries) != [posting.entry for posting in self._postings]:
            old, self._postings = self._postings, []
            with suppress(OSError):  # With no descriptor left, no entry is better than a stale one.
                self._postings.extend(map(Posting, entries))
            for posting in old:
                posting.withdraw()

    def show(self, state: ReservationState, sizes: Mapping[str, int], owner: int = 0) -> None:
        """Replaces them by one for each of these GPUs."""
        self.replace([Reservation(os.getpid(), *size, state, owner) for size in sizes.items()])

    def withdraw(self) -> None:
        self.replace([])

    def __enter__(self) -> "Signs":
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()


# What a worker waits for may name a variable or a thread, and all users can read a socket's name.
# So the text is the name of an empty file in memory, which Linux shows only to the same user, and
# the label has that file's descriptor.

UNNAMED_WORK = "unfinished work"


def _hide(text: str) -> FileIO:
    return FileIO(syscalls.memfd_create(f"tfalloc-awaits:{_quoted(text, 200)}"))


def _reveal(label: Label) -> Label:
    """Returns the label with what it waits for, which is put vaguely if we may not know."""
    if not label.waiting_for:
        return label
    link = ""
    with suppress(OSError, ValueError):
        link = os.readlink(f"/proc/{label.pid}/fd/{int(label.waiting_for)}")
    found = re.fullmatch(r"/memfd:tfalloc-awaits:(\S+) \(deleted\)", link)
    return replace(label, waiting_for=unquote_plus(found[1]) if found else UNNAMED_WORK)


def cell_note(pid: int, is_busy: bool) -> Note:
    """Returns the note that a kernel runs a cell from now on, or that its last one has ended."""
    return Note(pid, "busy" if is_busy else "idle", time.time())


@contextmanager
def turn(patience: float = 1.0) -> Iterator[None]:
    """Lets one process at a time choose a GPU, which saves the others a retry.

    Anyone can keep the lock for ever. So after `patience` seconds the caller goes ahead without
    the lock, and must not rely on it for safety.
    """
    deadline = time.monotonic() + patience
    while not (lock := sockets.bind("turn")) and time.monotonic() < deadline:
        time.sleep(0.003)
    try:
        yield
    finally:
        if lock:
            lock.close()
