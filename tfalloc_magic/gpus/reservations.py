"""The reservations and the queue, which all users and containers of a machine share.

They are records of `locks`. Anyone can post anything, so a reader relies on a reservation only in
ways that leave less room, never more.

The driver says how much of a GPU is in use, and a reservation how much is promised. So as not to
count memory as both, each reservation says how much of it is in use: a thread of the process that
has posted it measures that twice a second. A figure that is too high would hide the use of some
program that reserves nothing, and so overbook the GPU. `survey` therefore trusts a figure only as
far as it cannot have fallen:

- A figure that is older than `_FRESH` counts as 0, as for a process that is stopped or blocked.
- Whatever the GPU's whole use has fallen by since the figure was measured is taken off the figure.
- A figure is the least of those of the last `_FRESH` seconds, so that one process's growth cannot
  make up for another's fall that is not yet posted.

For a process of the reader's own container that the driver lists, the reader measures afresh.
Under WSL, and in a container whose driver lists the host's pids, nobody can measure that way. A
process then posts what its frameworks count, and that stands in for the driver's figure.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from tfalloc_magic.gpus import locks
from tfalloc_magic.system import procfs
from tfalloc_magic.system.units import MIB

if TYPE_CHECKING:  # To keep it out of %load_ext.
    from tfalloc_magic.gpus.model import Card, Snapshot

ReservationState = Literal[
    "granted", "waiting", "chosen", "suspended", "yielding", "wanting", "unbounded", "restoring",
    "using",
]  # fmt: skip

_BEAT = 0.5
"""Seconds between two measurements, and the unit of a record's clock."""
_FRESH = 2.0
SETTLING = 3 * _FRESH
"""Seconds within which the figures of running processes catch up with a change."""
_SILENCE = 10
"""A waiter or offer that gives no sign of life for this many seconds, as if stopped, is passed."""


def new_ticket() -> int:
    """Returns the microseconds since the epoch, which give a place in a queue."""
    return time.time_ns() // 1000  # Unlike the monotonic clock, it is the same in all containers.


def this_user() -> str:
    """Returns whose turn this process takes: the hub's user, since containers often share a uid."""
    return os.environ.get("JUPYTERHUB_USER") or _login_name(os.getuid())


@functools.cache
def _login_name(uid: int) -> str:
    import pwd  # Late, since Windows lacks it.

    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


@dataclass(frozen=True)
class Reservation:
    """An entry for a share of one GPU, which a process is ``granted`` or is ``waiting`` for.

    ``chosen`` marks the GPU that ``gpu=auto`` picked for a process that has no share, so that
    others spread out. The size is then only what a CUDA context needs.

    The other states reserve nothing. ``suspended`` has the room that a suspended process will need.
    ``yielding`` marks an idle process that would suspend for another, and has what it holds.
    ``wanting`` asks all of those to do so, for a process with no share that starts GPU work.
    ``restoring`` asks each process that is ``unbounded``, and so may take any memory at any moment,
    to hold still. ``using`` has the frameworks' own count of what a process holds, where the
    driver does not list the process. These last four have no size.
    """

    pid: int
    """The pid within `container`. Compare it with a pid of ours only if that is 0."""
    uuid: str
    size: int
    """In bytes. Others read it rounded down to MiB, which is finer than the driver allocates."""
    state: ReservationState = "granted"
    owner: int = 0
    """For a worker's reservation, the worker's kernel or script; otherwise 0."""
    ticket: int = field(default_factory=new_ticket, compare=False)
    """When it was asked for, which stays the same from waiting to release."""
    used: int = field(default=0, compare=False)
    """The part that is surely in use, by the process and by those that it lends to. While waiting,
    the part that needs no new room."""
    user: str = field(default_factory=this_user, compare=False)
    container: int = 0
    """0 for the reader's own container, and a number of its own for each other one."""
    gpus: int = 1
    """While waiting, how many of the GPUs that it waits on it needs."""
    passed: int = 0
    """While waiting, how often others have been served since its user was: see `turns`."""
    is_over_quota: bool = False
    is_hopeless: bool = False
    """Whether it waits for more than the programs that reserve nothing leave."""

    @property
    def process(self) -> tuple[int, int]:
        """Names its process. Until a worker has started, its reservation has the kernel's pid."""
        return self.container, -self.ticket if self.pid == self.owner else self.pid

    @property
    def lender(self) -> tuple[int, int]:
        """Names the process whose own reservation it draws on, which may be its own."""
        return self.container, self.owner or self.pid


# A reservation as a record. The body has these numbers, with their bits, and then the user's name.

_BITS = {
    "gpu": 23,
    "size": 20,
    "state": 4,
    "pid": 22,
    "owner": 22,
    "container": 20,
    "ticket": 52,
    "gpus": 5,
    "passed": 6,
    "is_over_quota": 1,
    "is_hopeless": 1,
}
_NUMBERS = sum(_BITS.values()) // 8
_STATES = get_args(ReservationState)
# The gauge has the MiB in use, the GPU's whole use at that moment in units of 2 MiB, and the time.
_USED, _WHOLE, _CLOCK = 1 << 19, 1 << 18, 1 << 13


def _gpu_number(uuid: str) -> int:
    return zlib.crc32(uuid.encode()) % (1 << _BITS["gpu"])


def _container() -> int:
    """Returns the number of this container. The library may be on a disk that machines share."""
    boot = zlib.crc32(procfs.read("sys", "kernel/random/boot_id"))
    return (procfs.pid_namespace() + boot) % (1 << _BITS["container"])


def _encode(entry: Reservation) -> bytes:
    values = vars(entry) | {
        "gpu": _gpu_number(entry.uuid),
        "size": entry.size // MIB,
        "state": _STATES.index(entry.state),
        "container": entry.container ^ _container(),
    }
    packed = 0
    for name, bits in _BITS.items():
        packed = packed << bits | max(0, min(values[name], (1 << bits) - 1))
    user = entry.user.encode(errors="replace")[: locks.LONGEST_BODY - _NUMBERS]
    return packed.to_bytes(_NUMBERS, "big") + user


@functools.lru_cache(maxsize=4096)
def _decode(body: bytes, container: int, uuids: tuple[str, ...]) -> Reservation | None:
    """Returns the entry that a body stands for. A GPU that is not among `uuids` gets a number."""
    packed = int.from_bytes(body[:_NUMBERS], "big")
    values: dict[str, Any] = {}
    for name, bits in reversed(_BITS.items()):
        packed, values[name] = divmod(packed, 1 << bits)
    if values["state"] >= len(_STATES):
        return None
    gpu = values.pop("gpu")
    values |= {
        "uuid": next((uuid for uuid in uuids if _gpu_number(uuid) == gpu), str(gpu)),
        "size": values["size"] * MIB,
        "state": _STATES[values["state"]],
        "container": values["container"] ^ container,
        "user": body[_NUMBERS:].rstrip(b"\0").decode(errors="replace"),
    }
    return Reservation(**values)


def _whole(card: Card | None) -> int:
    """Returns the GPU's whole use as the gauge has it."""
    return -(-(card.used or 0) // (2 * MIB)) if card else 0


def _gauge(used: int, whole: int) -> int:
    used = min(used // MIB, _USED - 1) if whole < _WHOLE else 0
    return (used * _WHOLE + whole % _WHOLE) * _CLOCK + int(time.time() / _BEAT) % _CLOCK


# Reading


def survey(*, sensors: bool = False, twice: bool = False) -> tuple[Snapshot, list[Reservation]]:
    """Returns the GPUs, and every reservation that counts, with the use that can be trusted.

    One reading can miss a reservation while another takes its place. Reading `twice` covers that.
    """
    from tfalloc_magic.gpus import hardware  # Late, since gpu=none needs neither NVML nor psutil.

    records = [record for _ in range(1 + twice) for record in locks.read().values()]
    snapshot = hardware.read(sensors=sensors)  # Last, so that it is newer than every figure.
    wholes = {card.uuid: _whole(card) for card in snapshot.cards}
    container, uuids, now = _container(), tuple(wholes), int(time.time() / _BEAT)
    stated: dict[bytes, Reservation] = {}
    for body, gauge in records:
        if not (entry := _decode(body, container, uuids)):
            continue
        used, whole = divmod(gauge // _CLOCK, _WHOLE)
        age = (now - gauge) % _CLOCK * _BEAT
        if age < _SILENCE or entry.state not in ("waiting", "yielding", "wanting"):
            fall = 2 * max(0, whole - wholes.get(entry.uuid, 0))
            used = max(0, used - fall) * MIB if age < _FRESH or entry.state == "waiting" else 0
            # An entry is up twice while one process hands it to another.
            if body not in stated or used < stated[body].used:
                stated[body] = _with_use(entry, used)
    entries = _without_outdated([*stated.values()])
    measured = _measure(snapshot, entries)
    for at, entry in enumerate(entries):
        if not entry.container and entry.state != "waiting":
            entries[at] = _with_use(entry, measured.get((entry.uuid, entry.process), entry.used))
    return snapshot, entries


def _with_use(entry: Reservation, used: int) -> Reservation:
    if used == entry.used:
        return entry
    copy = object.__new__(Reservation)  # `dataclasses.replace` would double the time of a survey.
    vars(copy).update(vars(entry), used=used)
    return copy


def states() -> set[ReservationState]:
    """Returns the states that any entries are in. Unlike `survey`, it reads no GPU."""
    entries = (_decode(body, _container(), ()) for body, _ in locks.read().values())
    return {entry.state for entry in entries if entry}


def _without_outdated(entries: list[Reservation]) -> list[Reservation]:
    """Leaves out the waiting entries whose next version is up already."""
    tickets = {r.ticket for r in entries if r.state == "waiting"}
    versions = [r for r in entries if r.ticket in tickets]
    latest = {
        (r.lender, r.ticket, r.uuid): r
        for r in sorted(versions, key=lambda r: (r.state != "waiting", r.passed))
    }
    return [r for r in entries if r.state != "waiting" or latest[r.lender, r.ticket, r.uuid] is r]


_Uses = dict[tuple[str, tuple[int, int]], int]
"""Bytes in use, by a GPU's UUID and a `Reservation.process`."""


def _listed(snapshot: Snapshot, pids: Collection[int]) -> _Uses:
    """Returns what the driver lists for these processes of this container."""
    return {
        (card.uuid, (0, process.pid)): process.memory
        for card in snapshot.cards
        for process in card.processes
        if process.memory and process.pid in pids and _is_listed_by_own_pid(process.pid)
    }


def _measure(snapshot: Snapshot, entries: Sequence[Reservation]) -> _Uses:
    """Returns the use of each process here for which there is a figure, with its borrowers'."""
    here = [r for r in entries if not r.container and r.pid != r.owner]
    counts = sorted((r for r in here if r.state == "using"), key=lambda r: -r.used)  # Least wins.
    own = {(r.uuid, r.process): r.used for r in counts} | _listed(snapshot, {r.pid for r in here})
    uses = Counter(own)
    for uuid, pid, owner in {(r.uuid, r.pid, r.owner) for r in here if r.state == "granted"}:
        # Anyone can name an owner, which counts only if it has really started the process.
        if owner and (used := own.get((uuid, (0, pid)))) and owner in procfs.lineage(pid):
            uses[uuid, (0, owner)] += used
    return uses


def _is_listed_by_own_pid(pid: int) -> bool:
    """Returns whether a pid in the driver's list means the process that has this pid here.

    In a container the driver may list the host's pids, which here belong to other processes.
    """
    stat = procfs.stat(pid)
    return procfs.in_host_namespace() or bool(stat and _maps_driver(pid, stat.start_time))


@functools.lru_cache(maxsize=1024)
def _maps_driver(pid: int, start_time: int) -> bool:
    with suppress(OSError):
        return procfs.maps_driver(pid)
    return False


# Posting


class Posted:
    """A reservation that is up until it is withdrawn or this process ends."""

    def __init__(self, entry: Reservation, inherited: tuple[int, int] | None = None) -> None:
        self.entry = entry
        gauge = _gauge(entry.used if entry.state == "waiting" else 0, 0)
        self.record = locks.Record(_encode(entry), gauge, inherited)
        # A waiter gives its own signs of life, so that one which is stuck holds up nobody.
        if entry.state not in ("waiting", "suspended"):
            _meter.start(self)

    def renew(self, used: int, card: Card | None = None) -> None:
        """Gives a sign of life, with the use that was measured when the GPU was as in `card`."""
        with _meter.lock:
            self.record.set_gauge(_gauge(used, _whole(card)))

    def bequeath(self) -> list[Any] | None:
        """Lets the reservation survive ``exec``. Returns what `inherit` takes, fit for JSON."""
        place = self.record.bequeath()
        return [vars(self.entry), place] if place else None

    def close(self) -> None:
        """Withdraws the reservation."""
        with _meter.lock:
            _meter.postings.discard(self)
            self.record.withdraw()


class _Meter:
    """Keeps the figures of this process's postings fresh. Its thread ends with the last posting."""

    def __init__(self) -> None:
        self.postings: weakref.WeakSet[Posted] = weakref.WeakSet()
        self.count: Callable[[], dict[str, int]] | None = None
        self._counted: dict[str, Posted] = {}
        self._history: deque[_Uses] = deque([{}], maxlen=round(_FRESH / _BEAT) + 1)
        self.lock = threading.RLock()
        self._is_running = False

    def start(self, *postings: Posted) -> None:
        with suppress(ImportError, RuntimeError), self.lock:  # Without a thread the use is 0.
            # Not in the thread, since a fork in the middle of an import leaves the module locked.
            from tfalloc_magic.gpus import hardware  # noqa: F401

            self.postings.update(postings)
            if not self._is_running:
                threading.Thread(target=self._run, name="tfalloc-meter", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        self._history.append({})
        while not threading.Event().wait(_BEAT):
            with self.lock:
                if not (self.postings or self.count):
                    self._is_running = False
                    return
            with suppress(Exception):  # After a fault on the GPU, every call to a framework fails.
                self._renew()

    def _renew(self) -> None:
        from tfalloc_magic.gpus.model import Snapshot
        from tfalloc_magic.gpus.nvml_proxy import proxy

        me = os.getpid()
        snapshot, entries = (Snapshot(), []) if proxy.is_engaged else survey()
        counts = self.count() if self.count and not _listed(snapshot, [me]) else {}
        for uuid in self._counted.keys() - counts.keys():
            self._counted.pop(uuid).close()
        for uuid in counts.keys() - self._counted.keys():
            self._counted[uuid] = Posted(Reservation(me, uuid, 0, "using"))
        # This process's own count is taken as it is now, and not as it was last posted.
        entries = [r for r in entries if (r.state, r.process) != ("using", (0, me))]
        entries += [_with_use(self._counted[uuid].entry, used) for uuid, used in counts.items()]
        self._history.append(_measure(snapshot, entries))
        cards = {card.uuid: card for card in snapshot.cards}
        with self.lock:
            for posting in list(self.postings):
                key = posting.entry.uuid, posting.entry.process
                posting.renew(min(uses.get(key, 0) for uses in self._history), cards.get(key[0]))


_meter = _Meter()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=lambda: _Meter.__init__(_meter))


def count_with(count: Callable[[], dict[str, int]]) -> None:
    """Sets how this process's frameworks count its use by UUID, in case the driver cannot."""
    if not procfs.in_host_namespace() or os.path.exists("/dev/dxg"):  # WSL has that device.
        _meter.count = count
        _meter.start()


# Only this list keeps the inherited reservations from being collected, and so withdrawn.
_inherited: list[Posted] = []


def inherit(bequests: Sequence[Sequence[Any]]) -> None:
    """Takes over the reservations from before an ``exec``, and hides them from child processes."""
    for fields, (descriptor, slot) in bequests:
        _inherited.append(Posted(Reservation(**fields), (descriptor, slot)))
