"""Carries short records between all users and containers of a machine, as locks on one file.

The file is the driver's library, since the container toolkit and Apptainer mount the host's copy
into every container. Anyone who can read a file can take a read lock on any range of it, even far
beyond its end, and can ask who has locked a range. A lock vanishes with its last descriptor. So
the first and last byte of a lock can carry two numbers, and nothing is ever written.

A record has a slot, and a slot is a *head* in the lower half of the offsets and a few *cells* in
the upper half:

    head    starts at a hash of the body; its length is the *gauge*, a number that can change
    cells   the *body*, bytes that never change

Changing a lock's length is one atomic call, so a reader sees either the old gauge or the new one.
This module knows nothing of what the records mean.
"""

import ctypes
import functools
import hashlib
import os
import random
import re
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO

from tfalloc_magic.system import procfs
from tfalloc_magic.system.platforms import IS_LINUX

if IS_LINUX:
    import fcntl

_SLOTS = 2048
_HEAD = 1 << 51
"""The width of a head. The hash has the lower half of it, and the gauge has 50 bits."""
_CELLS, _CELL, _CELL_BYTES = 8, 1 << 48, 11
"""A cell's lock holds half of its bytes in its start, and half in its length."""
_HALF = 4 * _CELL_BYTES
LONGEST_BODY = _CELLS * _CELL_BYTES

# These locks belong to a descriptor, not a process. Conda's Python lacks the constants.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")

_records: weakref.WeakSet["Record"] = weakref.WeakSet()
_bodies: dict[int, bytes] = {}
"""The bodies of the last reading, by their hash. With these a reading takes one call a record."""


@functools.cache
def _library() -> str | None:
    """Returns the path of the driver's library. Loading it starts neither NVML nor CUDA."""
    # An image may have a libcuda of its own, so that serves only where there is no NVML.
    for name in ("libnvidia-ml.so", "libcuda.so") if IS_LINUX else ():
        with suppress(OSError):
            ctypes.CDLL(f"{name}.1")
            maps = os.fsdecode(procfs.read("self", "maps"))
            if found := re.search(rf" (/.*/{name}[.\d]*)$", maps, re.MULTILINE):
                return found[1]
    return None


def _open() -> FileIO | None:
    """Opens the file that carries the locks. A machine with no driver has none, and needs none."""
    path = os.environ.get("_TFALLOC_LOCKS") or _library()  # Tests set it for a table of their own.
    return FileIO(path) if IS_LINUX and path and os.path.exists(path) else None


def _set(file: FileIO, kind: int, start: int, length: int) -> None:
    fcntl.fcntl(file, _F_OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))


def _find(file: FileIO, start: int, length: int) -> tuple[int, int] | None:
    """Returns the start and length of a lock in this range that is not held through `file`."""
    query = _FLOCK.pack(fcntl.F_WRLCK, 0, start, length, 0)
    kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(file, _F_OFD_GETLK, query))
    return None if kind == fcntl.F_UNLCK else (start, length)


def _cell(slot: int, number: int) -> int:
    return _SLOTS * _HEAD + (slot * _CELLS + number) * _CELL


def _hash(body: bytes) -> int:
    return int.from_bytes(hashlib.sha256(body).digest()[:8], "big") % (_HEAD // 2)


def _heads(file: FileIO) -> Iterator[tuple[int, int, int]]:
    """Yields the slot, hash and gauge of each head. Linux names one lock a call, in no order."""
    unsearched = [(0, _SLOTS)]
    while unsearched:
        low, high = unsearched.pop()
        if low < high and (lock := _find(file, low * _HEAD, (high - low) * _HEAD)):
            slot, hashed = divmod(lock[0], _HEAD)
            if slot >= low:
                yield slot, hashed, lock[1] - 1
            # A lock that is not ours may span many slots. Length 0 means that it has no end.
            after = (sum(lock) - 1) // _HEAD + 1 if lock[1] else high
            unsearched += (low, slot), (after, high)


def _body(file: FileIO, slot: int, hashed: int) -> bytes | None:
    """Returns the body that has this hash, or None if the slot's record is garbled or has gone."""
    body = b""
    for number in range(_CELLS):
        if not (lock := _find(file, _cell(slot, number), _CELL)):
            break
        upper, lower = lock[0] % (1 << _HALF), (lock[1] - 1) % (1 << _HALF)
        body += (upper << _HALF | lower).to_bytes(_CELL_BYTES, "big")
        if _hash(body) == hashed:
            return body
    return None


def read() -> dict[int, tuple[bytes, int]]:
    """Returns the body and gauge of each record on this machine, by its slot.

    A body ends in up to ten zero bytes that were not posted.
    """
    global _bodies
    found, bodies = {}, {}
    with suppress(OSError):
        if file := _open():
            with file:
                for slot, hashed, gauge in _heads(file):
                    if body := _bodies.get(hashed) or _body(file, slot, hashed):
                        found[slot], bodies[hashed] = (body, gauge), body
    _bodies = bodies
    return found


class Record:
    """A record that is up until it is withdrawn or this process ends.

    `inherited` is the descriptor and slot of one from before an ``exec``.
    """

    def __init__(self, body: bytes, gauge: int, inherited: tuple[int, int] | None = None) -> None:
        self._body = body + bytes(-len(body) % _CELL_BYTES)
        self._hash = _hash(self._body)
        self._file: FileIO | None = None
        self._slot: int | None = None
        if inherited:
            self._file, self._slot = FileIO(inherited[0]), inherited[1]
            os.set_inheritable(inherited[0], False)
        else:
            self._file = _open()
        _records.add(self)
        self.set_gauge(gauge)

    @property
    def is_hidden(self) -> bool:
        """Whether other locks take up every slot, so that nobody can see this record."""
        return self._file is not None and self._slot is None

    def set_gauge(self, gauge: int) -> None:
        """Changes the gauge. If another lock has come to cover the record, the record moves."""
        if not (file := self._file):
            return
        try:
            if self._slot is None or self._is_shared(file, self._slot):
                self._take_slot(file)
            if self._slot is not None:
                start = self._slot * _HEAD + self._hash
                _set(file, fcntl.F_RDLCK, start, gauge + 1)
                _set(file, fcntl.F_UNLCK, start + gauge + 1, _HEAD - self._hash - gauge - 1)
        except OSError:  # The file system has no locks, so nobody has records, and nobody waits.
            self.withdraw()

    def _take_slot(self, file: FileIO) -> None:
        """Posts the body in a free slot. Of two that try one slot, at least one sees the other."""
        taken = {slot for slot, _, _ in _heads(file)}
        free = [slot for slot in range(_SLOTS) if slot not in taken]
        old, self._slot = self._slot, None
        # The lowest slots come first, since a table without gaps is read faster. After a
        # clash the two would try the same slots in step, but for the shuffle.
        near = random.SystemRandom().sample(free[1:17], len(free[1:17]))
        for slot in free[:1] + near + free[17:]:
            for number, at in enumerate(range(0, len(self._body), _CELL_BYTES)):
                cell = int.from_bytes(self._body[at : at + _CELL_BYTES], "big")
                upper, lower = divmod(cell, 1 << _HALF)
                _set(file, fcntl.F_RDLCK, _cell(slot, number) + upper, lower + 1)
            if not self._is_shared(file, slot):
                self._slot = slot
                break
            self._clear(file, slot)
        if old is not None and old != self._slot:
            self._clear(file, old)

    @staticmethod
    def _is_shared(file: FileIO, slot: int) -> bool:
        return bool(_find(file, slot * _HEAD, _HEAD) or _find(file, _cell(slot, 0), _CELLS * _CELL))

    @staticmethod
    def _clear(file: FileIO, slot: int) -> None:
        _set(file, fcntl.F_UNLCK, slot * _HEAD, _HEAD)
        _set(file, fcntl.F_UNLCK, _cell(slot, 0), _CELLS * _CELL)

    def withdraw(self) -> None:
        """Takes the record down. A second call does nothing."""
        file, self._file = self._file, None
        if file:
            # Closing would not do, while a child between its fork and its exec has the descriptor.
            with file, suppress(OSError):
                _set(file, fcntl.F_UNLCK, 0, 0)

    def bequeath(self) -> tuple[int, int] | None:
        """Lets the record survive ``exec``, and returns the value for `inherited`."""
        if self._file is None or self._slot is None:
            return None
        os.set_inheritable(self._file.fileno(), True)
        return self._file.fileno(), self._slot

    def forget(self) -> None:
        """Closes this process's descriptor, and leaves the record to others that have it."""
        file, self._file = self._file, None
        if file:
            file.close()

    __del__ = forget


def _forget_in_child() -> None:
    """Closes a forked child's descriptors, which would keep the parent's records up."""
    for record in list(_records):
        record.forget()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_forget_in_child)
