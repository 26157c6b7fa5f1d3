"""Tells why a process cannot be suspended. The driver may hang or corrupt one that it cannot."""

import os
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.gpus.model import Snapshot
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.units import MIB

_OLDEST_DRIVER = 570
_OWN_UNIFIED_MEMORY = 32 * MIB
"""Every CUDA process maps a little of the unified-memory device, for the driver's own use."""
_UNIFIED = "the driver cannot move unified memory."
_NCCL = "the driver can hang on a process that uses NCCL."


def explain(reason: str) -> str:
    """Returns the whole message for one of the reasons below."""
    return (
        f"This process cannot be suspended: {reason} "
        "%tfalloc isolate=all idle=2m frees the GPU in another way."
    )


def why_not(snapshot: Snapshot, uuids: Collection[str], pid: int) -> str | None:
    """Returns what rules out suspending a process that is on these GPUs, as seen from outside."""
    version = re.match(r"\d+", snapshot.driver or "")
    if version and int(version[0]) < _OLDEST_DRIVER:
        return f"it needs driver {_OLDEST_DRIVER} or later, and this is {snapshot.driver}."
    if not {*uuids} <= {card.uuid for card in snapshot.cards if card.mig_index is None}:
        return snapshot.error or "the driver cannot suspend a process on a MIG slice."
    if any(card.integrated for card in snapshot.cards if card.uuid in uuids):
        return "this GPU's memory is the host's, so moving it there would free nothing."
    maps = ""
    with suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
    unified = re.findall(r"^(\w+)-(\w+) .* /dev/nvidia-uvm$", maps, re.MULTILINE)
    if sum(int(end, 16) - int(start, 16) for start, end in unified) > _OWN_UNIFIED_MEMORY:
        return _UNIFIED
    if "/dev/shm/nccl-" in maps or _has_nccl_socket(pid):
        return _NCCL
    if "/dev/shm/cuda.shm." in maps:
        return "the driver cannot move memory that is shared with another process (CUDA IPC)."
    return None


def _has_nccl_socket(pid: int) -> bool:
    """Returns whether the process has the socket that each of NCCL's communicators binds.

    The library itself is no sign, since PyTorch and JAX load it whether or not it is used.
    """
    with suppress(OSError):
        table = Path(f"/proc/{pid}/net/unix").read_text(errors="replace")
        if inodes := re.findall(r" (\d+) \S*nccl-socket-", table):
            files = {Path(os.path.realpath(fd)).name for fd in Path(f"/proc/{pid}/fd").iterdir()}
            return any(f"socket:[{inode}]" in files for inode in inodes)
    return False


def why_not_here(plan: Plan | None) -> str | None:
    """Returns what rules out suspending this process, as only it can see."""
    if plan and plan.unified:
        return _UNIFIED
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return None if distributed.get_backend() == "gloo" else _NCCL
    return None
