"""Reads the GPUs' figures from NVML, the library behind nvidia-smi.

No other module calls NVML. This one connects on first use, and again after an outage. A figure that
NVML does not give becomes ``None`` with a reason, and a GPU that fails does not hide the others.
"""

import ctypes
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, TypeVar

from tfalloc_magic.gpus.model import Card, ComputeMode, Process, Snapshot
from tfalloc_magic.system.units import MIB

NOT_INSTALLED = "No NVIDIA driver is installed (libnvidia-ml.so.1 was not found)."

# NVML's error codes. They are not taken from the bindings, which may be unusable.
_INSUFFICIENT_SIZE = 7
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


_T = TypeVar("_T")

# The bindings. We depend on nvidia-ml-py. Two older packages, pynvml (before 12) and nvidia-ml-py3,
# install a module of the same name, with fewer functions, and the last one to be installed wins.

_OTHER_PROVIDERS = ("pynvml", "nvidia-ml-py3")

try:
    import pynvml as _module
except Exception:  # Removing one of the packages deletes the module of all; one is for Python 2.
    _module = None


class _WrongBindings(Exception):
    """The module `pynvml` lacks a name that nvidia-ml-py has."""

    def __str__(self) -> str:
        return _advice()


@cache
def _advice() -> str:
    """Returns which package is in the way, and the command that mends it."""
    from importlib import metadata  # Late, since it is slow to import.

    pip = f"{sys.executable} -m pip"
    install = f"{pip} install --force-reinstall nvidia-ml-py"
    for name in _OTHER_PROVIDERS:
        with suppress(metadata.PackageNotFoundError):
            return (
                f"The package {name} {metadata.version(name)} has replaced the module pynvml of "
                f"nvidia-ml-py. To mend that, run: {pip} uninstall -y {name} && {install}"
            )
    if path := getattr(_module, "__file__", None):
        return f"{path} is not the module pynvml of nvidia-ml-py. Rename it, or run: {install}"
    return f"The module pynvml is missing or does not import. To mend that, run: {install}"


class _Bindings:
    """The module `pynvml`, in which a missing name raises `_WrongBindings`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or hasattr(_module, name):
            return getattr(_module, name)
        raise _WrongBindings(name)


pynvml = _Bindings()

# A library that is older than the bindings raises the mismatch, which is no NVMLError.
_ERROR_NAMES = ("NVMLError", "NVMLLibraryMismatchError")
_ERRORS: tuple[type[Exception], ...] = (
    _WrongBindings,
    *(getattr(_module, name) for name in _ERROR_NAMES if hasattr(_module, name)),
)
"""All that a call through `pynvml` can raise."""


@cache
def _library() -> ctypes.CDLL:
    """Returns NVML itself, which `pynvml` must have loaded, for calls that it gets wrong."""
    return ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")


def _code(error: Exception) -> int:
    """Returns NVML's error code, or 0 for an error of the bindings."""
    return getattr(error, "value", 0)


def _reason(error: Exception) -> str:
    if isinstance(error, _WrongBindings):
        return str(error)
    return _REASONS.get(_code(error)) or f"NVML says: {error}"


def _text(query: Callable[..., str | bytes], *arguments: object) -> str:
    """Returns a name as text. Older bindings give bytes, and newer ones insist on UTF-8."""
    try:
        value = query(*arguments)
    except UnicodeDecodeError as error:  # As for a GPU's name, from driver 555 under WSL.
        value = error.object
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _ask(query: Callable[[], _T], unknown: dict[str, str] | None = None, *fields: str) -> _T | None:
    """Makes a call that may fail. This is the policy for every such call.

    A failure gives `None`, and puts the reason in `unknown` for each of `fields`. Only a lost GPU
    raises, since that concerns the whole GPU. The few calls that go past this function are those
    without which a GPU, or the driver, has nothing to show: `_Gateway` reports their failure.
    """
    try:
        return query()
    except _ERRORS as error:
        if _code(error) == _GPU_IS_LOST:
            raise
        if unknown is not None:
            unknown.update(dict.fromkeys(fields, _reason(error)))
        return None


# The lists of processes. The bindings call only the version of each function that was newest when
# they were written, and assume one size of entry. Drivers before 510 lack that version, and early
# releases of 535 fill in larger entries, which then read as wrong pids. So we call the library.

_VERSIONS = ("_v3", "_v2", "")
_ENTRY = struct.Struct("I4xQ")
"""The pid and the bytes in use, with which an entry begins in every version."""
_ENTRY_SIZES = (24, 32, 16)
"""The usual size; that of early 535; that of drivers from before MIG."""
_PID_LIMIT = 2**23


def _running(
    handle: Any, kind: Literal["Compute", "Graphics", "MPSCompute"]
) -> list[tuple[int, int]]:
    """Returns each process in one of the lists, as its pid and its bytes. Raises NVMLError."""
    code = _FUNCTION_NOT_FOUND
    for version in _VERSIONS:
        if function := getattr(_library(), f"nvmlDeviceGet{kind}RunningProcesses{version}", None):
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


def _memory(handle: Any) -> tuple[int, int, int]:
    """Returns the total, used and free bytes, without the driver's own reserve if it can."""
    memory = _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2))
    # An old driver has only version 1, which counts the reserve as used.
    memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    if not memory.total or _NOT_AVAILABLE in (memory.total, memory.used, memory.free):
        raise pynvml.NVMLError(_NOT_SUPPORTED)
    return memory.total - getattr(memory, "reserved", 0), memory.used, memory.free


def _users(handle: Any) -> dict[str, Any]:
    """Returns the fields of a `Card` that say who is on it: `processes` and `compute_pids`.

    NVML has three lists. A process can be in several, each with its whole figure, so the figures
    are not summed.
    """
    computing = _running(handle, "Compute")
    drawing = _ask(lambda: _running(handle, "Graphics")) or []
    clients = _ask(lambda: _running(handle, "MPSCompute")) or []
    memory: dict[int, int | None] = {}
    for pid, size in (*computing, *drawing, *clients):
        figures = [each for each in (memory.get(pid), size) if each is not None]
        memory[pid] = max((each for each in figures if each != _NOT_AVAILABLE), default=None)
    processes = tuple(
        Process(pid, size, unknown=_NO_PROCESS_MEMORY if size is None else {})
        for pid, size in sorted(memory.items(), key=lambda item: (-(item[1] or 0), item[0]))
    )
    return {"processes": processes, "compute_pids": tuple(pid for pid, _ in computing)}


def _compute_mode(handle: Any, compute_pids: tuple[int, ...]) -> ComputeMode:
    """Returns who may compute on a GPU. An MPS server that has it lets every client in."""
    mode = _COMPUTE_MODES.get(_ask(lambda: pynvml.nvmlDeviceGetComputeMode(handle)) or 0, "default")
    return "default" if mode == "exclusive" and any(map(_is_mps_server, compute_pids)) else mode


def _is_mps_server(pid: int) -> bool:
    return "nvidia-cuda-mps" in (_ask(lambda: _text(pynvml.nvmlSystemGetProcessName, pid)) or "")


def _slices(handle: Any) -> list[Any]:
    """Returns the handle of each MIG slice. Like nvidia-smi, it skips NVML's empty slots."""
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    in_slot = partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle)
    return [found for slot in slots if (found := _ask(partial(in_slot, slot))) is not None]


def _in_mig_mode(handle: Any) -> bool:
    """Asks the library itself, since bindings from before MIG would take a split GPU as whole."""
    query = getattr(_library(), "nvmlDeviceGetMigMode", None)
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
    capability = _ask(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(parent))
    return Card(
        index,
        uuid=_text(pynvml.nvmlDeviceGetUUID, handle),
        name=_ask(lambda: _text(pynvml.nvmlDeviceGetName, handle)) or "NVIDIA GPU",
        compute_capability=tuple(capability) if capability else None,
    )


def _measure(card: Card, handle: Any, parent: Any, sensors: bool) -> Card:
    """Returns `card` with its present figures. A slice's sensors are those of its `parent`."""
    unknown: dict[str, str] = {}
    sizes = ("total", "used", "free")
    memory = _ask(lambda: _memory(handle), unknown, *sizes) or ()
    figures: dict[str, Any] = dict(zip(sizes, memory, strict=False))
    figures |= _ask(lambda: _users(handle), unknown, "processes") or {}
    if card.mig_index is None:
        figures["compute_mode"] = _compute_mode(handle, figures.get("compute_pids", ()))
    for name, query in _SENSORS.items() if sensors else ():
        if name == "utilization" and card.mig_index is not None:
            unknown[name] = "the driver has no figure for a MIG slice"
        else:
            figures[name] = _ask(partial(query, parent), unknown, name)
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
            except _WrongBindings as error:
                return Snapshot(error=str(error))
            except _ERRORS as error:
                why = _DRIVER_FAULTS.get(_code(error))
                return Snapshot(error=why or f"The NVIDIA driver does not answer: {error}.")
            cards = tuple(card for index in range(count) for card in self._cards(index, sensors))
            return Snapshot(cards, driver=self._driver)

    def _count(self) -> int:
        """Returns the number of GPUs, and first connects to NVML if that is needed."""
        if self._open:
            if (count := _ask(pynvml.nvmlDeviceGetCount)) is not None:
                return int(count)
            self._open = False  # The driver went away, or other code shut NVML down too often.
            _ask(pynvml.nvmlShutdown)
        pynvml.nvmlInit()
        self._open = True
        self._identities.clear()
        self._driver = _ask(lambda: _text(pynvml.nvmlSystemGetDriverVersion)) or None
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
                for n, mig in enumerate(_slices(handle))
            ] or [replace(whole, error="the GPU is in MIG mode and has no slice that we may use")]
        except _ERRORS as error:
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
