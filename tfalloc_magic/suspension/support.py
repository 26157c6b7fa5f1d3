"""Tells why this process should not be checkpointed. The driver may hang or corrupt such a one."""

import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.system import procfs
from tfalloc_magic.system.units import GIB, MIB, format_size

_OLDEST_DRIVER = 570
_HOST_MARGIN = GIB // 2
_OWN_UNIFIED_MEMORY = 32 * MIB
"""Every CUDA process maps a little of the unified-memory device, for the driver's own use."""
_NCCL = "the driver can hang on a process that uses NCCL."
_BY_MAPPING = {
    "/dev/shm/nccl-": _NCCL,
    "/dev/shm/cuda.shm.": "the driver cannot move memory that other processes share (CUDA IPC).",
    "/libjvm.so": "it has a JVM, which needs for itself the signal that guards a suspension.",
    "/libjulia.so": "it has Julia, which needs for itself the signal that guards a suspension.",
}


def version(snapshot: Snapshot) -> int:
    """Returns the driver's major version, or 0 if that is not known."""
    return int(found[0]) if (found := re.match(r"\d+", snapshot.driver or "")) else 0


def why_not_on(snapshot: Snapshot, uuids: Collection[str]) -> str | None:
    """Returns what rules out a checkpoint of any process on these GPUs."""
    if 0 < version(snapshot) < _OLDEST_DRIVER:
        return f"that needs driver {_OLDEST_DRIVER} or later, and this is {snapshot.driver}."
    if not {*uuids} <= {card.uuid for card in snapshot.cards if card.mig_index is None}:
        return snapshot.error or "the driver cannot do that on a MIG slice."
    if any(card.integrated for card in snapshot.cards if card.uuid in uuids):
        return "this GPU's memory is the host's, so that would free nothing."
    return None


def why_not(snapshot: Snapshot, plan: Plan | None) -> str | None:
    """Returns what rules out a checkpoint of this process, for as long as it lives."""
    gpus = cuda.contexts()
    if reason := why_not_on(snapshot, gpus.values()):
        return reason
    if any(map(cuda.uses_mps, gpus)):
        return "the driver cannot do that under MPS."
    maps = procfs.read("self", "maps").decode(errors="replace")
    ranges = re.findall(r"^(\w+)-(\w+) .* /dev/nvidia-uvm$", maps, re.MULTILINE)
    unified = sum(int(end, 16) - int(start, 16) for start, end in ranges)
    if (plan and plan.unified) or unified > _OWN_UNIFIED_MEMORY:
        return "the driver cannot move unified memory."
    if _uses_nccl():
        return _NCCL
    return next((reason for sign, reason in _BY_MAPPING.items() if sign in maps), None)


def why_not_now(size: int) -> str | None:
    """Returns what rules out moving this many bytes to host memory at the moment."""
    if size + _HOST_MARGIN > (free := host_memory_free()):
        return f"only {format_size(free)} of host memory is free, and that needs a margin."
    return None


def _uses_nccl() -> bool:
    """Returns whether NCCL is in use. Its library is no sign: PyTorch and JAX always load it."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_backend() != "gloo")
    # Each of NCCL's communicators binds a socket.
    if inodes := re.findall(rb" (\d+) \S*nccl-socket-", procfs.read("self", "net/unix")):
        with suppress(OSError):
            files = {Path(os.path.realpath(fd)).name for fd in Path("/proc/self/fd").iterdir()}
            return any(f"socket:[{int(inode)}]" in files for inode in inodes)
    return False
