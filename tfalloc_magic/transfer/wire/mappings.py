"""Maps a payload's files privately, and tells whether a buffer has changed."""

import ctypes
import functools
import hashlib
import mmap
import os
import weakref
from contextlib import suppress

import numpy as np

from tfalloc_magic.transfer.wire.payload import new_fd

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
            starts = range(address(region), address(region) + len(region), _step(region))
            if 2 * sum(_has_own_pages(start, 1) for start in starts) > len(starts):
                found.append(region)
    return found if found and _pagemap_tells() else []


def _step(region: Mapping) -> int:
    return max(mmap.PAGESIZE, len(region) // _SAMPLES)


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
