"""Every native name of TensorFlow that this package uses, and every write into its memory.

Each function checks what it has found before anything is written, and raises `MissingName` if a
release has changed that. The names are the same in TensorFlow 2.15, 2.19 and 2.22.
"""

import ctypes
import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from tfalloc_magic.system.private_names import MissingName

_LIBRARY = "libtensorflow_framework.so.2"
_DEFAULT_POOL = "cuDeviceGetDefaultMemPool"
_PROCESS_STATE = "_ZN10tensorflow15GPUProcessState9singletonEPS0_"
_DEFAULT_OPTIONS = "_ZN10tensorflow29_GPUOptions_default_instance_E"
_GET_ALLOCATOR = (
    "_ZN10tensorflow15GPUProcessState15GetGPUAllocatorERKNS_10GPUOptionsEN3tsl3gtl7IntTypeINS4_"
    "15TfDeviceId_tag_EiEEmRKSt6vectorIS8_SaIS8_EE"
)
_POOL_ALLOCATOR_TABLE = "_ZTVN15stream_executor27GpuCudaMallocAsyncAllocatorE"
_SET_LOG_LEVEL = b"14SetMinLogLevelENS0_18LogSeverityAtLeastE\0"

_WORD = ctypes.sizeof(c_void_p)
_MOST_ZEROED = 4 << 20
_ALLOCATOR_WORDS = 10
"""The pool's handle is among the allocator's first words (2.15), or just behind one (from 2.19)."""

_lent: list[object] = []
"""What TensorFlow has a pointer to, and so must never be freed."""


def _path() -> str:
    folder = os.path.dirname(sys.modules["tensorflow"].__file__ or "")
    return os.path.realpath(os.path.join(folder, _LIBRARY))


def _symbol(name: str) -> Any:
    try:
        return ctypes.CDLL(_path(), mode=os.RTLD_NOLOAD)[name]
    except (OSError, AttributeError):
        raise MissingName(f"{name} in {_LIBRARY}") from None


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, c_void_p).value or 0


def _read(address: int, size: int) -> bytes:
    """Returns this process's bytes at an address, or none if it is not valid."""
    with suppress(OSError, OverflowError), open("/proc/self/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
    return b""


def _places_of(value: int, address: int, size: int) -> list[int]:
    """Returns the address of each word in a range that has this value."""
    data, word, found, at = _read(address, size), struct.pack("P", value), [], -1
    while (at := data.find(word, at + 1)) >= 0:
        found += [address + at] if at % _WORD == 0 else []
    return found


def _the_only(places: list[int], what: str) -> int:
    if len(set(places)) != 1:
        raise MissingName(f"TensorFlow's pointer to {what}")
    return places[0]


def _variables() -> list[tuple[int, int]]:
    """Returns the ranges that have the library's variables, which lie after its code."""
    ranges: list[tuple[int, int]] = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(digits, 16) for digits in span.split("-"))
        if line.endswith(_LIBRARY):
            ranges = [] if "x" in permissions else [*ranges, (start, end)]
        elif ranges and ranges[-1][1] == start and inode == "0":  # Those that start as zeros.
            return [*ranges, (start, min(end, start + _MOST_ZEROED))]
    return ranges


def _redirect(old: int, new: Any, what: str) -> Callable[[], None]:
    """Changes the library's one pointer to `old`. Returns what changes it back."""
    places = [at for start, end in _variables() for at in _places_of(old, start, end - start)]
    place = _the_only(places, what)

    def write(value: int) -> None:
        try:  # Unlike an assignment, this can write to a read-only page.
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), struct.pack("P", value), place)
        except OSError:
            raise MissingName(f"Write access to TensorFlow's pointer to {what}") from None

    _lent.append(new)
    write(_address(new))
    return functools.partial(write, old)


def offer_pool(device: int, take: Callable[[], c_void_p]) -> None:
    """Has TensorFlow get its pool from `take()`, the one time that it asks for the default one."""

    def get_pool(result: Any, device: int) -> int:
        undo()
        result[0] = take()
        return 0

    # TensorFlow calls the driver through a table, each of whose entries is filled at its first use.
    if _symbol(_DEFAULT_POOL)(ctypes.byref(c_void_p()), device):
        raise MissingName(_DEFAULT_POOL)
    callback = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(c_void_p), c_int)(get_pool)
    undo = _redirect(_address(ctypes.CDLL("libcuda.so.1")[_DEFAULT_POOL]), callback, _DEFAULT_POOL)


def pool_in_allocator(handle: c_void_p) -> c_void_p:
    """Returns the word in which TensorFlow's first GPU allocator has this pool, to assign to.

    TensorFlow must have taken the pool. Otherwise this call would make an allocator.
    """
    get_state, get_allocator = _symbol(_PROCESS_STATE), _symbol(_GET_ALLOCATOR)
    get_state.restype = get_allocator.restype = c_void_p
    no_peers = (c_void_p * 3)()  # An empty std::vector.
    options = _symbol(_DEFAULT_OPTIONS)
    allocator = get_allocator(c_void_p(get_state(None)), options, 0, c_size_t(0), no_peers) or 0
    words = list(memoryview(_read(allocator, _ALLOCATOR_WORDS * _WORD)).cast("P"))
    if words[:1] != [_address(_symbol(_POOL_ALLOCATOR_TABLE)) + 2 * _WORD]:
        raise MissingName("TensorFlow's allocator for a pool")
    places = _places_of(_address(handle), allocator, _ALLOCATOR_WORDS * _WORD)
    places = places or [
        at for word in words for at in _places_of(_address(handle), word, 2 * _WORD)
    ]
    return c_void_p.from_address(_the_only(places, "its pool"))


def send_log_to(fd: int) -> None:
    """Has TensorFlow's native log, and no other library's, written to this descriptor."""
    libc = ctypes.CDLL(None)
    libc.fdopen.restype = c_void_p
    stream = c_void_p(libc.fdopen(fd, b"w"))
    libc.setbuf(stream, None)
    stderr = c_void_p.in_dll(libc, "stderr")
    _redirect(ctypes.addressof(stderr), ctypes.pointer(stream), "stderr")
    with suppress(MissingName):  # In 2.15, the logger has kept the stream since its first line.
        _redirect(_address(stderr), stream, "stderr")


@functools.cache
def abseil_level_setter() -> Callable[[int], object] | None:
    """Returns ``absl::SetMinLogLevel``, or None, at the cost of a few more lines of log.

    The symbol has Abseil's release in it, so it is searched for.
    """
    with (
        suppress(OSError, ValueError, MissingName),
        open(_path(), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        # The exported names are near the start of the file.
        if (at := image.find(_SET_LOG_LEVEL, 0, 32 << 20)) > 0:
            name = image[image.rfind(b"\0", 0, at) + 1 : at + len(_SET_LOG_LEVEL) - 1]
            setter: Callable[[int], object] = _symbol(name.decode())
            return setter
    return None
