"""Lists the GPUs through CUDA, for what NVML cannot tell: a Jetson has none, and a GB10's no sizes.

Starting CUDA would fix this process's mask and make it unsafe to fork. So this file runs itself as
a script, once, and must import only the standard library.
"""

import ctypes
import functools
import json
import os
import sys
from typing import NamedTuple

_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76  # Of CUdevice_attribute.
_TIMEOUT = 30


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
    from uuid import UUID

    def attribute(which: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), which, number)
        return value.value

    name, raw = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGetName(name, len(name), number)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total := ctypes.c_size_t()), number)
    # Only version 2 tells a MIG slice from its GPU, and an old driver does not have it.
    (getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid)(raw, number)
    return Device(
        f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{UUID(bytes=raw.raw)}",
        name.value.decode(errors="replace"),
        total.value,
        bool(attribute(_INTEGRATED)),
        attribute(_CAPABILITY_MAJOR),
        attribute(_CAPABILITY_MINOR),
    )


def _main() -> None:
    driver, count = ctypes.CDLL(_LIBRARY), ctypes.c_int()
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    print(json.dumps([_describe(driver, number) for number in range(count.value)]))


if __name__ == "__main__":
    _main()
