"""Asks a CUDA driver that this process has already loaded. It never loads or starts one."""

from __future__ import annotations

import ctypes
import os
from uuid import UUID

_NO_DEVICE = 100


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def device_count() -> int | None:
    """``None`` until some library has started CUDA, which fixes CUDA_VISIBLE_DEVICES."""
    driver, count = _driver(), ctypes.c_int(0)
    if driver and driver.cuDeviceGetCount(ctypes.byref(count)) in (0, _NO_DEVICE):
        return count.value
    return None


def device_uuids() -> list[str] | None:
    """The GPUs in CUDA's order, without the GPU- or MIG- prefix; ``None`` if it cannot say."""
    ask, count = getattr(_driver(), "cuDeviceGetUuid_v2", None), device_count()
    if ask is None or count is None:
        return None
    found, raw = [], ctypes.create_string_buffer(16)
    for number in range(count):
        if ask(raw, number):
            return None
        found.append(str(UUID(bytes=raw.raw)))
    return found


def has_context() -> bool:
    driver, flags, active = _driver(), ctypes.c_uint(0), ctypes.c_int(0)
    for number in range(device_count() or 0):
        if driver:
            driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False
