"""Asks the CUDA driver about this process, if some other library has loaded it, and lists GPUs.

Only `initialize` loads and initialises the driver, which fixes CUDA_VISIBLE_DEVICES and makes the
process unsafe to fork. So `devices` runs this file as a script, which must therefore import only
the standard library.
"""

import ctypes
import functools
import json
import os
import sys
from contextlib import suppress
from typing import NamedTuple
from uuid import UUID

_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_SUCCESS = 0
_NO_DEVICE = 100
# Of CUdevice_attribute.
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MPS_ENABLED = 18, 75, 76, 133
_TIMEOUT = 30


def _loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def is_loaded() -> bool:
    """Returns whether some library has loaded the driver. It makes no call, so it cannot block."""
    return _loaded_driver() is not None


def initialize() -> None:
    """Has CUDA list the GPUs, which takes none of their memory. A fault is left to a framework."""
    with suppress(OSError):
        ctypes.CDLL(_LIBRARY).cuInit(0)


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
    return bool((driver := _loaded_driver()) and _attribute(driver, _MPS_ENABLED, number))


def _attribute(driver: ctypes.CDLL, which: int, number: int) -> int:
    driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int(0)), which, number)
    return value.value


# All GPUs, for what NVML cannot tell: a Jetson has no NVML, and a GB10's gives no sizes.


class Device(NamedTuple):
    """One GPU, as CUDA describes it without taking any of its memory."""

    uuid: str
    name: str
    total: int
    integrated: bool
    """Whether its memory is the host's."""
    major: int
    minor: int


@functools.cache
def devices() -> tuple[Device, ...]:
    """Returns every GPU in nvidia-smi's order, whatever the mask; none if CUDA does not start."""
    import subprocess  # Late, since the script does not need it.

    variables = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    try:
        ctypes.CDLL(_LIBRARY)  # Loading starts nothing, and fails quickly with no driver.
        listing = subprocess.check_output(
            [sys.executable, "-I", "-S", __file__],
            env=variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT,
        )
        return tuple(Device(*fields) for fields in json.loads(listing))
    except (OSError, ValueError, subprocess.SubprocessError):
        return ()


def _describe(driver: ctypes.CDLL, number: int) -> Device:
    name, raw = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGetName(name, len(name), number)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total := ctypes.c_size_t()), number)
    # Only version 2 tells a MIG slice from its GPU, and an old driver does not have it.
    (getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid)(raw, number)
    return Device(
        f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{UUID(bytes=raw.raw)}",
        name.value.decode(errors="replace"),
        total.value,
        bool(_attribute(driver, _INTEGRATED, number)),
        _attribute(driver, _CAPABILITY_MAJOR, number),
        _attribute(driver, _CAPABILITY_MINOR, number),
    )


def _main() -> None:
    driver, count = ctypes.CDLL(_LIBRARY), ctypes.c_int()
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    print(json.dumps([_describe(driver, number) for number in range(count.value)]))


if __name__ == "__main__":
    _main()
