"""Asks the CUDA driver about this process, if some other library has already loaded it.

Only `initialize` loads and initialises the driver, which fixes CUDA_VISIBLE_DEVICES and makes the
process unsafe to fork.
"""

import ctypes
import os
from contextlib import suppress
from uuid import UUID

_SUCCESS = 0
_NO_DEVICE = 100
_MPS_ENABLED = 133  # Of CUdevice_attribute.


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def is_loaded() -> bool:
    """Returns whether some library has loaded the driver. It makes no call, so it cannot block."""
    return _loaded_driver() is not None


def initialize() -> None:
    """Has CUDA list the GPUs, which takes none of their memory. A fault is left to a framework."""
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)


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


def numbers_in_use() -> list[int]:
    """Returns CUDA's number for each GPU on which this process has a primary context."""
    driver, flags, active = _loaded_driver(), ctypes.c_uint(0), ctypes.c_int(0)
    return [
        number
        for number in range(device_count() or 0)
        if driver
        and not driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active))
        and active.value
    ]


def has_context() -> bool:
    """Returns whether this process has a primary context, and so holds memory, on any GPU."""
    return bool(numbers_in_use())


def contexts() -> dict[int, str]:
    """Returns the UUID of each GPU on which this process holds memory, by CUDA's number for it."""
    numbers = numbers_in_use()
    uuids = (numbers and device_uuids()) or []
    return {number: f"GPU-{uuids[number]}" for number in numbers if uuids}


def uses_mps(number: int) -> bool:
    """Returns whether this process's work on a GPU goes through the Multi-Process Service."""
    driver, value = _loaded_driver(), ctypes.c_int(0)
    if driver:
        driver.cuDeviceGetAttribute(ctypes.byref(value), _MPS_ENABLED, number)
    return bool(value.value)
