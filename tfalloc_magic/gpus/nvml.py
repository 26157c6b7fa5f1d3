"""The one gateway to NVML. It opens on first use, and again after an outage.

Errors are caught for each GPU and each field, and become ``None`` with a reason.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pynvml

from tfalloc_magic.gpus.model import Card, Process, Snapshot

# A library that is older than the bindings raises the second, which is not an NVMLError.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_NOT_AVAILABLE = 2**64 - 1

_DRIVER_FAULTS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "No NVIDIA driver is installed (libnvidia-ml.so.1 was not found)."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Load it with nvidia-modprobe, or start the container "
        "with access to the GPUs."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The NVIDIA driver and its library have mismatched versions, as after an update. "
        "Reboot, or reload the driver."
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "This user has no permission to use the NVIDIA driver. Check access to /dev/nvidia*."
    ),
}
_REASONS = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: "not supported by this GPU",
    pynvml.NVML_ERROR_NO_PERMISSION: "no permission to ask the driver",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "not supported by this driver",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU is lost (it fell off the bus) and needs a reset",
}
_NO_PROCESS_MEMORY = {"memory": "the driver gives no figure for each process (as under WSL)"}


def _code(error: Exception) -> int | None:
    return getattr(error, "value", None)


def _reason(error: Exception) -> str:
    return _REASONS.get(_code(error)) or f"NVML says: {error}"


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class _Questions:
    """Asks about one GPU, and keeps the reason for each missing answer."""

    def __init__(self) -> None:
        self.unknown: dict[str, str] = {}

    def ask(self, fields: str, query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return query(*arguments)
        except _ERRORS as error:
            if _code(error) == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            self.unknown.update(dict.fromkeys(fields.split(), _reason(error)))
            return None


def _memory(handle: Any) -> tuple[int, int, int]:
    """Total, used and free. Version 1, all that old drivers have, counts their reserve as used."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except _ERRORS:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    if not memory.total or _NOT_AVAILABLE in (memory.total, memory.used, memory.free):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return memory.total - getattr(memory, "reserved", 0), memory.used, memory.free


def _processes(handle: Any) -> tuple[Process, ...]:
    """A process can be in several lists, each with its whole figure, so they are not summed."""
    listed = list(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    for query in (
        pynvml.nvmlDeviceGetGraphicsRunningProcesses,
        pynvml.nvmlDeviceGetMPSComputeRunningProcesses,
    ):
        with contextlib.suppress(*_ERRORS):
            listed += query(handle)
    memory: dict[int, int | None] = {}
    for entry in listed:
        figures = (memory.get(entry.pid), entry.usedGpuMemory)
        memory[entry.pid] = max(
            (n for n in figures if n not in (None, _NOT_AVAILABLE)), default=None
        )
    return tuple(
        Process(pid, size, unknown=_NO_PROCESS_MEMORY if size is None else {})
        for pid, size in sorted(memory.items(), key=lambda item: (-(item[1] or 0), item[0]))
    )


def _slices(handle: Any) -> Iterator[tuple[int, Any]]:
    """Numbered as nvidia-smi numbers them: without the gaps between NVML's slots."""
    number = 0
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            found = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
        except _ERRORS:
            continue
        yield number, found
        number += 1


def _in_mig_mode(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except _ERRORS:
        return False


def _utilization(handle: Any) -> int:
    return int(pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)


def _temperature(handle: Any) -> int:
    return int(pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU))


def _watts(query: Callable[[Any], int], handle: Any) -> float:
    return query(handle) / 1000


def _identify(index: int, handle: Any, parent: Any) -> Card:
    ask = _Questions().ask
    capability = ask("", pynvml.nvmlDeviceGetCudaComputeCapability, parent)
    return Card(
        index,
        uuid=_text(pynvml.nvmlDeviceGetUUID(handle)),
        name=_text(ask("", pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"),
        compute_capability=tuple(capability) if capability else None,
    )


def _measure(card: Card, handle: Any, parent: Any, sensors: bool) -> Card:
    questions = _Questions()
    ask = questions.ask
    total, used, free = ask("total used free", _memory, handle) or (None, None, None)
    processes = ask("processes", _processes, handle) or ()
    readings: dict[str, Any] = {}
    if sensors:
        queries: dict[str, Callable[[Any], float]] = {
            "temperature": _temperature,
            "power": functools.partial(_watts, pynvml.nvmlDeviceGetPowerUsage),
            "power_limit": functools.partial(_watts, pynvml.nvmlDeviceGetEnforcedPowerLimit),
        }
        if card.mig_index is None:
            queries["utilization"] = _utilization
        else:
            questions.unknown["utilization"] = "the driver has no figure for a MIG slice"
        readings = {name: ask(name, query, parent) for name, query in queries.items()}
    return replace(
        card,
        total=total,
        used=used,
        free=free,
        processes=processes,
        unknown=questions.unknown,
        **readings,
    )


class _Gateway:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._driver: str | None = None
        self._open = False
        self._identities: dict[int, Card] = {}

    def read(self, sensors: bool) -> Snapshot:
        with self._lock:
            try:
                count = self._count()
            except _ERRORS as error:
                why = _DRIVER_FAULTS.get(_code(error))
                return Snapshot(error=why or f"The NVIDIA driver does not answer: {error}.")
            cards = tuple(card for index in range(count) for card in self._card(index, sensors))
            return Snapshot(cards, driver=self._driver)

    def _count(self) -> int:
        if self._open:
            try:
                return int(pynvml.nvmlDeviceGetCount())
            except _ERRORS:  # The driver went away, or other code shut NVML down once too often.
                self._open = False
                with contextlib.suppress(*_ERRORS):
                    pynvml.nvmlShutdown()
        pynvml.nvmlInit()
        self._open = True
        self._identities.clear()
        with contextlib.suppress(*_ERRORS):
            self._driver = _text(pynvml.nvmlSystemGetDriverVersion())
        return int(pynvml.nvmlDeviceGetCount())

    def _card(self, index: int, sensors: bool) -> list[Card]:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if index not in self._identities:
                self._identities[index] = _identify(index, handle, handle)
            whole = self._identities[index]
            if not _in_mig_mode(handle):
                return [_measure(whole, handle, handle, sensors)]
            # Slices come and go while the driver runs, so they are identified each time.
            return [
                _measure(
                    replace(_identify(index, part, handle), mig_index=n), part, handle, sensors
                )
                for n, part in _slices(handle)
            ] or [replace(whole, error="the GPU is in MIG mode and has no slice that we may use")]
        except _ERRORS as error:
            known = self._identities.get(index) or Card(index, "", "NVIDIA GPU")
            return [replace(known, error=_reason(error))]


_gateway = _Gateway()
# Another thread may hold the lock at a fork, and the child needs a connection of its own.
os.register_at_fork(after_in_child=functools.partial(_Gateway.__init__, _gateway))


def read(*, sensors: bool) -> Snapshot:
    """The GPUs, their memory and their pids; with ``sensors``, also load, heat and power."""
    return _gateway.read(sensors)
