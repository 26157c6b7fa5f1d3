"""Maps a payload's files privately, and tells whether a buffer has changed."""

import ctypes
import functools
import hashlib
import mmap
import os
import weakref

import numpy as np

from tfalloc_magic.transfer.wire.payload import new_fd

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def address(buffer: memoryview | mmap.mmap) -> int:
    """Returns where a buffer starts in memory."""
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


class Mapping(mmap.mmap):
    """A whole file, copied on write. `original` is a second mapping that nothing writes to."""

    original: "Mapping"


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


def _has_own_pages(region: Mapping) -> bool:
    """Tells if a page has been copied on write: it is swapped out, or present and not a file's."""
    first, count = address(region) // mmap.PAGESIZE, -(-len(region) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb") as pagemap:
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
        return _has_own_pages(region)
    except OSError:
        return False
    finally:
        os.close(fd)


def _untouched_original(buffer: memoryview) -> Mapping | None:
    """Returns the original of a mapped buffer, if the pagemap shows no write to it."""
    if not _writable or buffer.nbytes < mmap.PAGESIZE:
        return None
    region = _writable.get(address(buffer))
    if region is None or len(region) != buffer.nbytes:
        return None
    try:
        return region.original if _pagemap_tells() and not _has_own_pages(region) else None
    except OSError:
        return None


Fingerprint = bytes | Mapping


def fingerprint(buffer: memoryview) -> Fingerprint:
    """Returns something that `matches` the buffer for as long as its content stays the same."""
    region = _writable.get(address(buffer)) if buffer.nbytes >= mmap.PAGESIZE else None
    if region is not None and matches(region.original, buffer):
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
