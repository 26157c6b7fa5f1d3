"""Words the notice that a notebook's processes hold more than their share."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from tfalloc_magic.gpus.families import Family
from tfalloc_magic.gpus.model import Card
from tfalloc_magic.shares.gpu_choice import label
from tfalloc_magic.units import GIB, format_size

# A part of the name of a library that each framework loads in order to use a GPU.
_LIBRARIES = {"PyTorch": "libtorch_cuda", "JAX": "xla_cuda_plugin", "CuPy": "/cupy_backends/"}
_MOST_NAMED = 3


def describe(family: Family, card: Card) -> str:
    """Returns the figure, who holds it, and what to do. Call it while the processes are alive."""
    largest = sorted(family.processes, key=lambda process: -(process.memory or 0))[:_MOST_NAMED]
    frameworks = {process.pid: _frameworks_in(process.pid) for process in largest}
    holders = [
        f"{_name(p.pid, family)}{frameworks[p.pid]} holds {format_size(p.memory or 0)}"
        for p in largest
    ]
    if (more := len(family.processes) - len(largest)) > 0:
        holders.append(f"{more} more hold the rest")
    enough = f"mem={-(-family.used // GIB)}GB"
    if family.binds_all:
        remedy = (
            "cap=all binds only TensorFlow, PyTorch, JAX and CuPy, and divides the share as each "
            f"starts. Use less at a time, or raise the share, as in {enough}."
        )
    elif any(frameworks.values()) or any(p.pid != family.holder for p in largest):
        remedy = (
            "The share binds only TensorFlow, in the kernel or worker itself. Add cap=all to bind "
            f"PyTorch, JAX, CuPy and Python programs too, or raise the share, as in {enough}."
        )
    else:
        remedy = (
            "That is beyond TensorFlow's allocator. If CUDA's libraries take it, raise headroom=. "
            f"If other code does, add cap=all, or raise the share, as in {enough}."
        )
    return (
        f"This notebook has used {format_size(family.used)} of {label(card)}, over its share of "
        f"{format_size(family.share)}: {'; '.join(holders)}. {remedy}"
    )


def _name(pid: int, family: Family) -> str:
    if pid == family.holder:
        return "the kernel" if pid == os.getpid() else "the worker"
    with suppress(psutil.Error):
        program, *arguments = psutil.Process(pid).cmdline() or ["?"]
        command = " ".join([os.path.basename(program), *arguments])[:60]
        return f"`{''.join(c if c.isprintable() else ' ' for c in command)}` (pid {pid})"
    return f"pid {pid}"


def _frameworks_in(pid: int) -> str:
    """Returns the frameworks other than TensorFlow that a process has loaded, as a clause."""
    with suppress(OSError):
        mapped = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        if names := [name for name, library in _LIBRARIES.items() if library in mapped]:
            return f", with {' and '.join(names)},"
    return ""
