"""Asks the CUDA driver about this process, if some other library has already loaded it.

Nothing here loads or initialises the driver, because that would fix CUDA_VISIBLE_DEVICES and make
the process unsafe to fork.
"""

import ctypes
import os
from uuid import UUID

_SUCCESS = 0
_NO_DEVICE = 100


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def device_count() -> int | None:
    """Returns how many GPUs CUDA sees, or `None` if no library has initialised CUDA yet."""
    driver, count = _loaded_driver(), ctypes.c_int(0)
    if driver and driver.cuDeviceGetCount(ctypes.byref(count)) in (_SUCCESS, _NO_DEVICE):
        return count.value
    return None


def device_uuids() -> list[str] | None:
    """Returns the GPUs' UUIDs in CUDA's order, or `None` if CUDA cannot say.

    They lack the GPU- or MIG- prefix that NVML gives them.
    """
    # Only version 2 tells a MIG slice from its GPU, and an old driver does not have it.
    get_uuid, count = getattr(_loaded_driver(), "cuDeviceGetUuid_v2", None), device_count()
    if get_uuid is None or count is None:
        return None
    uuids, raw = [], ctypes.create_string_buffer(16)
    for number in range(count):
        if get_uuid(raw, number) != _SUCCESS:
            return None
        uuids.append(str(UUID(bytes=raw.raw)))
    return uuids


def has_context() -> bool:
    """Returns whether this process has a primary context, and so holds memory, on any GPU."""
    driver, flags, active = _loaded_driver(), ctypes.c_uint(0), ctypes.c_int(0)
    if driver is None:
        return False
    for number in range(device_count() or 0):
        driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False
