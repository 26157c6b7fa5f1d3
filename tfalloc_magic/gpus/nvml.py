"""Reads the GPUs' figures from NVML, the library behind nvidia-smi.

With `process_lists`, it is the only caller of NVML. It connects on first use, and again after an
outage. Errors are caught for each GPU and each field, and become ``None`` with a reason.
"""

import contextlib
import ctypes
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeGuard

from tfalloc_magic.gpus import process_lists
from tfalloc_magic.gpus.bindings import ERRORS, WrongBindings, library, pynvml
from tfalloc_magic.gpus.model import Card, ComputeMode, Process, Snapshot

NOT_INSTALLED = "No NVIDIA driver is installed (libnvidia-ml.so.1 was not found)."

# NVML's error codes. They are not taken from the bindings, which may be unusable.
_NOT_SUPPORTED, _NO_PERMISSION, _DRIVER_NOT_LOADED, _LIBRARY_NOT_FOUND = 3, 4, 9, 12
_FUNCTION_NOT_FOUND, _GPU_IS_LOST, _LIB_RM_VERSION_MISMATCH = 13, 15, 18
_COMPUTE_MODES: dict[int, ComputeMode] = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_NOT_AVAILABLE = 2**64 - 1  # What NVML puts in a size that it does not know.

# Why NVML as a whole does not answer, by its error code.
_DRIVER_FAULTS = {
    _LIBRARY_NOT_FOUND: NOT_INSTALLED,
    _DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Load it with nvidia-modprobe, or start the container "
        "with access to the GPUs."
    ),
    _LIB_RM_VERSION_MISMATCH: (
        "The NVIDIA driver and its library have mismatched versions, as after an update. "
        "Reboot, or reload the driver."
    ),
    _NO_PERMISSION: (
        "This user has no permission to use the NVIDIA driver. Check access to /dev/nvidia*."
    ),
}
# Why one GPU, or one of its fields, has no figure.
_REASONS = {
    _NOT_SUPPORTED: "not supported by this GPU",
    _NO_PERMISSION: "no permission to ask the driver",
    _FUNCTION_NOT_FOUND: "not supported by this driver",
    _GPU_IS_LOST: "the GPU is lost (it fell off the bus) and needs a reset",
}
_NO_PROCESS_MEMORY = {"memory": "the driver gives no figure for each process (as under WSL)"}


def _code(error: Exception) -> int:
    """Returns NVML's error code, or 0 for an error of the bindings."""
    return getattr(error, "value", 0)


def _reason(error: Exception) -> str:
    if isinstance(error, WrongBindings):
        return str(error)
    return _REASONS.get(_code(error)) or f"NVML says: {error}"


def _text(value: str | bytes) -> str:
    """Returns a name as text. Older bindings give bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _ask(query: Callable[[Any], Any], handle: Any, unknown: dict[str, str], *fields: str) -> Any:
    """Returns the answer to a query, or `None` with the reason in `unknown` for each of `fields`.

    A lost GPU raises instead, since that concerns the whole GPU and not one field.
    """
    try:
        return query(handle)
    except ERRORS as error:
        if _code(error) == _GPU_IS_LOST:
            raise
        unknown.update(dict.fromkeys(fields, _reason(error)))
        return None


def _memory(handle: Any) -> tuple[int, int, int]:
    """Returns the total, used and free bytes, without the driver's own reserve if it can."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except ERRORS:  # An old driver has only version 1, which counts the reserve as used.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    if not memory.total or _NOT_AVAILABLE in (memory.total, memory.used, memory.free):
        raise pynvml.NVMLError(_NOT_SUPPORTED)
    return memory.total - getattr(memory, "reserved", 0), memory.used, memory.free


def _users(handle: Any) -> dict[str, Any]:
    """Returns the fields of a `Card` that say who is on it: `processes` and `compute_pids`.

    NVML has three lists. A process can be in several, each with its whole figure, so the figures
    are not summed.
    """
    computing = process_lists.running(handle, "Compute")
    listed = list(computing)
    for kind in ("Graphics", "MPSCompute"):
        with contextlib.suppress(*ERRORS):
            listed += process_lists.running(handle, kind)
    memory: dict[int, int | None] = {}
    for pid, size in listed:
        figures = (memory.get(pid), size)
        memory[pid] = max(filter(_is_figure, figures), default=None)
    processes = tuple(
        Process(pid, size, unknown=_NO_PROCESS_MEMORY if size is None else {})
        for pid, size in sorted(memory.items(), key=lambda item: (-(item[1] or 0), item[0]))
    )
    return {"processes": processes, "compute_pids": tuple(pid for pid, _ in computing)}


def _is_figure(size: int | None) -> TypeGuard[int]:
    return size not in (None, _NOT_AVAILABLE)


def _compute_mode(handle: Any, compute_pids: tuple[int, ...]) -> ComputeMode:
    """Returns who may compute on a GPU. An MPS server that has it lets every client in."""
    mode = _COMPUTE_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle, {}), "default")
    if mode == "exclusive":
        names = (_ask(pynvml.nvmlSystemGetProcessName, pid, {}) or "" for pid in compute_pids)
        if any("nvidia-cuda-mps" in _text(name) for name in names):
            return "default"
    return mode


def _slices(handle: Any) -> Iterator[tuple[int, Any]]:
    """Yields each MIG slice's number and handle. Like nvidia-smi, it skips NVML's empty slots."""
    number = 0
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            found = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
        except ERRORS:
            continue
        yield number, found
        number += 1


def _in_mig_mode(handle: Any) -> bool:
    """Asks the library itself, since bindings from before MIG would take a split GPU as whole."""
    query = getattr(library(), "nvmlDeviceGetMigMode", None)
    now, pending = ctypes.c_uint(), ctypes.c_uint()
    return bool(query and not query(handle, ctypes.byref(now), ctypes.byref(pending)) and now.value)


# The query for each of a `Card`'s sensor fields. NVML counts power in milliwatts.
_SENSORS: dict[str, Callable[[Any], float]] = {
    "temperature": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "power_limit": lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    "utilization": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
}


def _identify(index: int, handle: Any, parent: Any) -> Card:
    """Returns what never changes about a GPU or slice. A whole GPU is its own `parent`."""
    capability = _ask(lambda gpu: pynvml.nvmlDeviceGetCudaComputeCapability(gpu), parent, {})
    return Card(
        index,
        uuid=_text(pynvml.nvmlDeviceGetUUID(handle)),
        name=_text(_ask(pynvml.nvmlDeviceGetName, handle, {}) or "NVIDIA GPU"),
        compute_capability=tuple(capability) if capability else None,
    )


def _measure(card: Card, handle: Any, parent: Any, sensors: bool) -> Card:
    """Returns `card` with its present figures. A slice's sensors are those of its `parent`."""
    unknown: dict[str, str] = {}
    sizes = ("total", "used", "free")
    figures = dict(zip(sizes, _ask(_memory, handle, unknown, *sizes) or (), strict=False))
    figures |= _ask(_users, handle, unknown, "processes") or {}
    if card.mig_index is None:
        figures["compute_mode"] = _compute_mode(handle, figures.get("compute_pids", ()))
    for name, query in _SENSORS.items() if sensors else ():
        if name == "utilization" and card.mig_index is not None:
            unknown[name] = "the driver has no figure for a MIG slice"
        else:
            figures[name] = _ask(query, parent, unknown, name)
    return replace(card, unknown=unknown, **figures)


class _Gateway:
    """This process's connection to NVML, which one thread at a time may use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._driver: str | None = None
        self._open = False
        self._identities: dict[int, Card] = {}

    def read(self, sensors: bool) -> Snapshot:
        """Returns a snapshot without owners. With no driver it has no GPUs, and says why."""
        with self._lock:
            try:
                count = self._count()
            except WrongBindings as error:
                return Snapshot(error=str(error))
            except ERRORS as error:
                why = _DRIVER_FAULTS.get(_code(error))
                return Snapshot(error=why or f"The NVIDIA driver does not answer: {error}.")
            cards = tuple(card for index in range(count) for card in self._cards(index, sensors))
            return Snapshot(cards, driver=self._driver)

    def _count(self) -> int:
        """Returns the number of GPUs, and first connects to NVML if that is needed."""
        if self._open:
            try:
                return int(pynvml.nvmlDeviceGetCount())
            except ERRORS:  # The driver went away, or other code shut NVML down once too often.
                self._open = False
                with contextlib.suppress(*ERRORS):
                    pynvml.nvmlShutdown()
        pynvml.nvmlInit()
        self._open = True
        self._identities.clear()
        with contextlib.suppress(*ERRORS):
            self._driver = _text(pynvml.nvmlSystemGetDriverVersion())
        return int(pynvml.nvmlDeviceGetCount())

    def _cards(self, index: int, sensors: bool) -> list[Card]:
        """Returns one GPU, or its MIG slices. A GPU that fails keeps the name that it had."""
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if index not in self._identities:
                self._identities[index] = _identify(index, handle, handle)
            whole = self._identities[index]
            if not _in_mig_mode(handle):
                return [_measure(whole, handle, handle, sensors)]
            # Slices come and go while the driver runs, so they are identified each time.
            return [
                _measure(replace(_identify(index, mig, handle), mig_index=n), mig, handle, sensors)
                for n, mig in _slices(handle)
            ] or [replace(whole, error="the GPU is in MIG mode and has no slice that we may use")]
        except ERRORS as error:
            known = self._identities.get(index) or Card(index, "", "NVIDIA GPU")
            return [replace(known, error=_reason(error))]


_gateway = _Gateway()
# Another thread may hold the lock at a fork, and the child needs a connection of its own.
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=lambda: _Gateway.__init__(_gateway))


def read(*, sensors: bool) -> Snapshot:
    """Returns the GPUs with their memory and pids; with `sensors`, also load, heat and power."""
    return _gateway.read(sensors)


def main() -> None:
    """Runs as the helper of `nvml_proxy`: answers each byte of input with a pickled reading."""
    while request := os.read(0, 1):
        pickle.dump(read(sensors=bool(request[0])), sys.stdout.buffer)
        sys.stdout.flush()
