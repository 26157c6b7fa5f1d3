"""Writes a message and its buffers into a payload, reads them out, and tells if a buffer changed.

Each of the largest buffers gets a file of its own: one write, then a private mapping that is freed
with its array. The other buffers share one file and are copied out of it, so that no survivor keeps
its neighbours alive.

Linux copies a page of a private mapping when it is written to. So the pagemap shows whether a large
array has changed, in far less time than a comparison takes. A written array takes its memory twice,
once in the file. `move_pages` and `detach` let go of that file.
"""

import ctypes
import errno
import functools
import hashlib
import heapq
import io
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values.payload import Payload, shortage
from tfalloc_magic.system.syscalls import new_fd

_MAP_FIXED = 0x10
_MREMAP_TO = 0x1 | 0x2  # MREMAP_MAYMOVE and MREMAP_FIXED.
_MREMAP_DONTUNMAP = 0x4
_SAMPLES = 16
_CHUNK = 32 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.restype = ctypes.c_void_p
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def address(buffer: memoryview | mmap.mmap) -> int:
    """Returns where a buffer starts in memory."""
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


class Mapping(mmap.mmap):
    """A whole file, copied on write. `original` is a second mapping that nothing writes to."""

    original: "Mapping | None"


# By address: the mappings that arrays live on.
_writable: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()


def map_file(fd: int, size: int, protection: int = mmap.PROT_READ) -> Mapping:
    """Maps a whole file privately, without keeping a descriptor of it."""
    # Given a file, mmap.mmap keeps a descriptor open for each mapping. So it gets anonymous
    # memory to own and unmap, and the file is laid over that.
    region = Mapping(-1, size, flags=mmap.MAP_PRIVATE, prot=protection)
    start = address(region)
    if _libc.mmap(start, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, fd, 0) != start:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return region


def map_writable(fd: int, size: int) -> Mapping:
    """Maps a file for an array to live on, together with its unchanging original."""
    region = map_file(fd, size, mmap.PROT_READ | mmap.PROT_WRITE)
    region.original = map_file(fd, size)
    _writable[address(region)] = region
    return region


def forget_originals() -> None:
    """Unmaps the originals that are no baseline, as each doubles an array's address space."""
    for region in list(_writable.values()):
        region.original = None


def _region_of(buffer: memoryview) -> Mapping | None:
    """Returns the mapping of which a buffer is the whole, if there is one."""
    region = _writable.get(address(buffer)) if buffer.nbytes >= mmap.PAGESIZE else None
    return region if region is not None and len(region) == buffer.nbytes else None


def move_pages(source: memoryview, target: memoryview) -> bool:
    """Gives one mapped buffer another's content without a copy, and lets go of its own file.

    Returns False, and changes nothing, if either is not mapped, or Linux is older than 5.13.
    """
    new, old = _region_of(source), _region_of(target)
    if new is None or old is None or len(new) != len(old) or _untouched_original(source) is None:
        return False
    # The source stays mapped, or its owner would later unmap whatever had taken its place.
    flags, start = _MREMAP_TO | _MREMAP_DONTUNMAP, address(old)
    if _libc.mremap(address(new), len(new), len(new), flags, start) != start:
        return False
    old.original = new.original
    return True


def overwritten() -> list[Mapping]:
    """Returns the mappings that are mostly written to, and so take their file's memory twice."""
    found = []
    with suppress(OSError):
        for region in list(_writable.values()):
            step = max(mmap.PAGESIZE, len(region) // _SAMPLES)
            starts = range(address(region), address(region) + len(region), step)
            if 2 * sum(_has_own_pages(start, 1) for start in starts) > len(starts):
                found.append(region)
    return found if found and _pagemap_tells() else []


def detach(region: Mapping) -> None:
    """Moves a mapping's content to ordinary memory at the same address, which frees its file.

    No other thread may write to it meanwhile.
    """
    start, flags = address(region), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    del _writable[start]
    region.original = None
    for place in range(start, start + len(region), _CHUNK):
        size = min(_CHUNK, start + len(region) - place)
        copy = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if copy == ctypes.c_void_p(-1).value:  # Memory is short, and the rest stays as it is.
            return
        ctypes.memmove(copy, place, size)
        if _libc.mremap(copy, size, size, _MREMAP_TO, place) != place:
            _libc.munmap(copy, size)
            return


def _has_own_pages(start: int, size: int) -> bool:
    """Tells if a page has been copied on write: it is swapped out, or present and not a file's."""
    first, count = start // mmap.PAGESIZE, -(-size // mmap.PAGESIZE)
    # A small read is not buffered, as Linux would look up a thousand pages for it.
    with open("/proc/self/pagemap", "rb", buffering=0 if count == 1 else -1) as pagemap:
        pagemap.seek(first * 8)
        entries = pagemap.read(count * 8)
    if len(entries) != count * 8:
        return True
    bits = np.frombuffer(entries, np.uint64) >> np.uint64(61)  # Present, swapped, a file's.
    return bool(((bits != 0) & (bits != 0b101)).any())


@functools.cache
def _pagemap_tells() -> bool:
    """Tells whether the pagemap shows writes. Sandboxes lack it, or fill it with zeros."""
    fd = new_fd()
    try:
        os.write(fd, b"0")
        region = map_writable(fd, 1)
        region[0] = 1
        return _has_own_pages(address(region), 1)
    except OSError:
        return False
    finally:
        os.close(fd)


def _untouched_original(buffer: memoryview) -> Mapping | None:
    """Returns the original of a mapped buffer, if the pagemap shows no write to it."""
    if not _writable or (region := _region_of(buffer)) is None or region.original is None:
        return None
    try:
        is_clean = _pagemap_tells() and not _has_own_pages(address(region), len(region))
        return region.original if is_clean else None
    except OSError:
        return None


Fingerprint = bytes | Mapping


def fingerprint(buffer: memoryview) -> Fingerprint:
    """Returns something that `matches` the buffer for as long as its content stays the same."""
    region = _region_of(buffer)
    if region is not None and region.original is not None and matches(region.original, buffer):
        return region.original
    return _digest(buffer)


def matches(known: Fingerprint, buffer: memoryview) -> bool:
    """Tells whether a buffer still has the content that a fingerprint was taken of."""
    if isinstance(known, bytes):
        return known == _digest(buffer)
    if len(known) != buffer.nbytes:
        return False
    if _untouched_original(buffer) is known:
        return True
    return not _libc.memcmp(address(known), address(buffer), len(known))


def _digest(buffer: memoryview) -> bytes:
    return hashlib.sha1(buffer, usedforsecurity=False).digest()


# Packing and unpacking

LARGE = 1 << 20  # The least size of a buffer that may get a file of its own.
_MAX_OWN_FILES = 12
_MAX_HEADER = 32 << 10  # What is left over needs no file up to this size.

Unpacked = tuple[Any, list[memoryview]]
"""A message and its buffers, which are writable."""


def _write(buffers: Sequence[memoryview]) -> int:
    """Returns the descriptor of a new file that holds the buffers, one after another."""
    fd = new_fd()
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(buffers)
    except BaseException:
        os.close(fd)
        raise
    return fd


class SharedBuffers:
    """Copies of what the tasks of a sweep were given. What has not changed is copied only once."""

    LIMIT = 6
    """How many large copies keep a descriptor. A queue may be longer than `ulimit -n`."""

    def __init__(self) -> None:
        self._large: weakref.WeakValueDictionary[bytes, Mapping] = weakref.WeakValueDictionary()
        """By a sample of their content, since a reducer may make a new buffer each time."""
        self._files: dict[int, tuple[int, object]] = {}
        self._small: dict[bytes, bytes] = {}
        self._earlier: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def begin(self) -> None:
        """Starts on the next task, which shares small pieces only with the one before it."""
        self._earlier, self._small = self._small, {}

    def intern(self, piece: bytes) -> bytes:
        """Returns these bytes, as the object that the previous task has if there is one."""
        return self._small.setdefault(piece, self._earlier.get(piece, piece))

    def copy_of(self, buffer: memoryview) -> memoryview:
        """Returns the buffer's present content, in memory that nothing writes to."""
        if buffer.nbytes < LARGE:
            return memoryview(self.intern(bytes(buffer)))
        sample = bytes(buffer.cast("B")[:: buffer.nbytes >> 10 | 1])
        with self._lock:
            copy = self._large.get(sample)
            if copy is None or not matches(copy, buffer):
                try:
                    copy = self._large[sample] = self._store(buffer)
                except OSError as error:
                    raise _failure("written", "sending", error) from error
            return memoryview(copy)

    def _store(self, buffer: memoryview) -> Mapping:
        with Payload(b"", [fd := _write([buffer])]).closed_on_error():
            copy = map_file(fd, buffer.nbytes)
        self._files[address(copy)] = fd, copy
        if len(self._files) > self.LIMIT:
            os.close(self._files.pop(next(iter(self._files)))[0])
        return copy

    def file_of(self, copy: memoryview) -> int:
        """Returns a new descriptor of a file with what `copy_of` has returned."""
        with self._lock:
            if (key := address(copy)) not in self._files:
                # The entry keeps `copy` mapped, so that no other copy can get its address.
                self._files[key] = self._files.pop(address(self._store(copy)))[0], copy
            self._files[key] = self._files.pop(key)  # Files are closed oldest first.
            return os.dup(self._files[key][0])

    def close(self) -> None:
        """Closes the files. Descriptors that were handed out stay valid."""
        with self._lock:
            self._small, self._earlier = {}, {}
            while self._files:
                os.close(self._files.popitem()[1][0])


def pack(
    message: Any,
    buffers: Sequence[memoryview],
    shared: SharedBuffers | None = None,
    in_band: bool = False,
) -> tuple[Payload, dict[int, int]]:
    """Returns the payload, and by index the descriptors of the buffers with their own files.

    The message's pickle and the other buffers follow each other, in the header or in a last file.
    A payload that is `in_band` has no file. That takes more copies, so it should be small.
    """
    sizes = [buffer.nbytes for buffer in buffers]
    large = (index for index, size in enumerate(sizes) if size >= LARGE and not in_band)
    own = heapq.nlargest(_MAX_OWN_FILES, large, key=sizes.__getitem__)
    text = pickle.dumps((message, sizes, own), 5)
    rest = [memoryview(text), *(buffer for i, buffer in enumerate(buffers) if i not in own)]
    payload = Payload(b"")
    try:
        with payload.closed_on_error():
            for index in own:
                buffer = buffers[index]
                payload.fds.append(shared.file_of(buffer) if shared else _write([buffer]))
            if in_band or sum(buffer.nbytes for buffer in rest) <= _MAX_HEADER:
                payload.header = b"".join(rest)
            else:
                payload.fds.append(_write(rest))
    except OSError as error:
        raise _failure("written", "sending", error) from error
    return payload, dict(zip(own, payload.fds, strict=False))


def _failure(step: str, side: str, error: BaseException) -> TravelError:
    why = f"the {side} process {cause}" if (cause := shortage(error)) else repr(error)
    return TravelError(
        f"The values could not be {step}: {why}. The variables are as they were. "
        "Free some memory or open files, or use fewer values in one cell or call."
    )


def _fd(payload: Payload, place: int) -> int:
    """Returns one of a payload's files. They are all lost on the way to a process at its limit."""
    if not payload.fds:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return payload.fds[place]


def _own_buffer(fd: int, size: int) -> memoryview:
    if os.fstat(fd).st_size != size:  # Reading a mapping past the end would be a SIGBUS.
        raise EOFError("a file is cut short")
    return memoryview(map_writable(fd, size))


def _next_buffer(file: io.BufferedIOBase, size: int) -> memoryview:
    if file.readinto(buffer := bytearray(size)) != size:
        raise EOFError("a file is cut short")
    return memoryview(buffer)


def unpack(payload: Payload) -> Unpacked:
    """Reads all of a payload, and closes it."""
    try:
        header = payload.header
        with io.BytesIO(header) if header else open(_fd(payload, -1), "rb", closefd=False) as file:
            file.seek(0)
            message, sizes, own = pickle.load(file)
            fds = {index: _fd(payload, place) for place, index in enumerate(own)}
            return message, [
                _own_buffer(fds[index], size) if index in fds else _next_buffer(file, size)
                for index, size in enumerate(sizes)
            ]
    except (OSError, EOFError, IndexError, MemoryError, pickle.UnpicklingError) as error:
        raise _failure("read", "receiving", error) from error
    finally:
        payload.close()
