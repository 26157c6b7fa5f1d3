"""The CUDA driver's memory pools: caches that have a hard limit, and can give memory back.

Only a process that has initialised CUDA may use them. Unlike the questions in `cuda`, these calls
wait for as long as the process is suspended.
"""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p

from tfalloc_magic.system.units import MIB

CHUNK = 32 * MIB
"""A pool grows by this much at a time, and the driver rounds its limit up to a multiple of it."""

_OUT_OF_MEMORY = 2
_RELEASE_THRESHOLD, _RESERVED, _USED = 4, 5, 7  # Of CUmemPool_attribute.


class PoolError(Exception):
    """The driver lacks a call, or has refused it."""

    def __init__(self, call: str, code: int | None = None) -> None:
        super().__init__(f"{call} failed with error {code}" if code else f"there is no {call}")
        self.code = code


def _call(name: str, *arguments: object) -> None:
    if not (function := getattr(ctypes.CDLL("libcuda.so.1"), name, None)):
        raise PoolError(name)
    if code := function(*arguments):
        raise PoolError(name, code)


@contextmanager
def on(device: int) -> Iterator[None]:
    """Makes a GPU's primary context current in this thread."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)


def free_memory(device: int) -> int:
    """Returns the bytes that no process holds on the GPU with this CUDA number."""
    free, total = c_size_t(), c_size_t()
    with on(device):
        _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


class Pool:
    """One pool, on the GPU with the CUDA number `device`."""

    def __init__(self, device: int, handle: c_void_p, limit: int = 0) -> None:
        self.device, self.handle, self.limit = device, handle, limit

    @classmethod
    def create(cls, device: int, limit: int) -> "Pool":
        """Returns a new pool that holds at most `limit` bytes, or one chunk if that is more."""
        pool = cls(device, c_void_p(), max(CHUNK, limit // CHUNK * CHUNK))  # 0 would be no limit.
        # CUmemPoolProps: pinned memory, with no handle for export, on this device.
        properties = struct.pack("iiiiPN56x", 1, 0, 1, device, 0, pool.limit)
        _call("cuDevicePrimaryCtxRetain", byref(c_void_p()), device)  # The context stays for good.
        with on(device):
            _call("cuMemPoolCreate", byref(pool.handle), properties)
        return pool

    @classmethod
    def default(cls, device: int) -> "Pool":
        """Returns the pool that a GPU has from the start. It has no limit."""
        pool = cls(device, c_void_p())
        _call("cuDeviceGetDefaultMemPool", byref(pool.handle), device)
        return pool

    @property
    def held(self) -> int:
        """The bytes that it has taken from the GPU."""
        return self._read(_RESERVED)

    @property
    def live(self) -> int:
        """The bytes that are allocated from it."""
        return self._read(_USED)

    def _read(self, attribute: int) -> int:
        value = c_uint64()
        _call("cuMemPoolGetAttribute", self.handle, attribute, byref(value))
        return value.value

    def set_caching(self, caches: bool) -> None:
        """Has it keep freed memory until `trim`, or else only until the next synchronisation."""
        threshold = c_uint64(-1 if caches else 0)
        _call("cuMemPoolSetAttribute", self.handle, _RELEASE_THRESHOLD, byref(threshold))

    def trim(self) -> None:
        """Gives back each chunk in which nothing is allocated."""
        with on(self.device):
            _call("cuCtxSynchronize")  # Memory counts as allocated until its stream has caught up.
            _call("cuMemPoolTrimTo", self.handle, c_size_t(0))

    def destroy(self) -> None:
        """Ends the pool. Nothing may be allocated from it, now or later."""
        _call("cuMemPoolDestroy", self.handle)


def limits_hold(device: int) -> bool:
    """Tries whether this driver keeps a pool to its limit. Before CUDA 12.2 none does."""
    pool = Pool.create(device, CHUNK)
    try:
        return _can_allocate(pool, CHUNK // 2) and not _can_allocate(pool, 2 * CHUNK)
    finally:
        pool.trim()
        pool.destroy()


def _can_allocate(pool: Pool, size: int) -> bool:
    address = c_void_p()
    with on(pool.device):
        try:
            _call("cuMemAllocFromPoolAsync", byref(address), c_size_t(size), pool.handle, None)
        except PoolError as error:
            if error.code == _OUT_OF_MEMORY:
                return False
            raise
        _call("cuMemFreeAsync", address, None)
    return True
