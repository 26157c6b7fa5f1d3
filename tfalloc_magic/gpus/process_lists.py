"""Reads NVML's lists of the processes on a GPU, from a driver of any age.

The bindings call only the version of each function that was newest when they were written, and
assume one size of entry. Drivers before 510 lack that version, and early releases of 535 fill it
with larger entries, which then read as wrong pids. So this calls the library itself.
"""

import ctypes
import struct
from typing import Any, Literal

from tfalloc_magic.gpus.bindings import library, pynvml
from tfalloc_magic.units import MIB

_INSUFFICIENT_SIZE, _FUNCTION_NOT_FOUND = 7, 13
_VERSIONS = ("_v3", "_v2", "")
_ENTRY = struct.Struct("I4xQ")
"""The pid and the bytes in use, with which an entry begins in every version."""
_ENTRY_SIZES = (24, 32, 16)
"""The usual size; that of early 535; that of drivers from before MIG."""
_PID_LIMIT = 2**23


def running(
    handle: Any, kind: Literal["Compute", "Graphics", "MPSCompute"]
) -> list[tuple[int, int]]:
    """Returns each process in one of the lists, as its pid and its bytes. Raises NVMLError."""
    code = _FUNCTION_NOT_FOUND
    for version in _VERSIONS:
        if function := getattr(library(), f"nvmlDeviceGet{kind}RunningProcesses{version}", None):
            code, count, entries = _call(function, handle)
            if not code:
                return _decode(entries, count)
            if code != _FUNCTION_NOT_FOUND:
                break
    raise pynvml.NVMLError(code)


def _call(function: Any, handle: Any) -> tuple[int, int, bytes]:
    """Returns NVML's code, the number of entries, and a buffer that was large enough for them."""
    room = 32
    while True:
        count, entries = ctypes.c_uint(room), ctypes.create_string_buffer(room * max(_ENTRY_SIZES))
        code = function(handle, ctypes.byref(count), entries)
        if code != _INSUFFICIENT_SIZE or count.value <= room:
            return code, min(count.value, room), entries.raw
        room = 2 * count.value  # More processes may start before the next call.


def _decode(entries: bytes, count: int) -> list[tuple[int, int]]:
    """Reads the entries at the first size that gives only likely pids, or else the usual one.

    At a wrong size, what stands in a pid's place is zero, all ones, or a whole number of MiB.
    """
    readings = [
        [_ENTRY.unpack_from(entries, number * size) for number in range(count)]
        for size in _ENTRY_SIZES
    ]
    likely = (each for each in readings if all(pid < _PID_LIMIT and pid % MIB for pid, _ in each))
    return next(likely, readings[0])
