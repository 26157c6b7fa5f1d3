"""Watches the shares of a notebook while a cell runs, and says when one is exceeded.

It also adds the share's advice to an out-of-memory error of an ordinary cell.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from tfalloc_magic.gpus import cuda, registry
from tfalloc_magic.shares import upkeep
from tfalloc_magic.shares.plan import Plan, label
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system import procfs
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.tracker import Request
from tfalloc_magic.system.units import GIB, format_size, printable

if TYPE_CHECKING:
    from tfalloc_magic.gpus.families import Family
    from tfalloc_magic.gpus.model import Card

_INTERVAL = 0.5
"""Seconds between looks. A program may take the GPU and be gone again before its cell ends."""


class ShareWatch:
    """Tells of each overrun once: when it has stopped growing, or else at the end of its cell."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cell_ended = threading.Event()
        self._told: set[tuple[str, int]] = set()
        """The GPU and pid of each process that a notice has covered."""
        self._untold: dict[tuple[str, int], tuple[Family, str]] = {}
        """The peak of each overrun and its notice, by GPU and holder."""

    def before_request(self, request: Request) -> None:
        """Brings the frameworks' limits up to date, and starts to watch, if it is a cell."""
        if request.kind != "cell":
            return
        this_process.budget.refresh()
        if this_process.hold.is_bounded():
            self._start_looking()

    @contextmanager
    def over_worker(self, plan: Plan) -> Iterator[None]:
        """Watches while a worker with this plan runs a cell, and looks before the worker goes."""
        if plan.share:
            self._start_looking()
        yield
        if plan.share:
            self._look()

    def _start_looking(self) -> None:
        """Looks from time to time, until the cell ends."""
        self._cell_ended.set()
        self._cell_ended = ended = threading.Event()
        with suppress(RuntimeError):  # With no thread to be had, the look at the end must do.
            threading.Thread(
                target=self._follow, args=(ended,), name="tfalloc-share-watch", daemon=True
            ).start()

    def _follow(self, ended: threading.Event) -> None:
        programs, worked = set[int](), time.process_time()
        while not ended.wait(_INTERVAL):
            self._tell(still_growing=self._look())
            # A program that the cell waits for, as in `!python train.py`, gets the kernel's cache.
            starting = {p.pid for p in registry.read(registry.Part) if p.holder == os.getpid()}
            if starting - programs and time.process_time() - worked < _INTERVAL / 5:
                programs |= starting
                with suppress(Exception):  # After a fault on the GPU, every call fails.
                    this_process.budget.trim(collect=False)
            worked = time.process_time()

    def after_request(self, request: Request) -> None:
        """Says what a cell has exceeded, and adds advice if it ran out of memory."""
        if request.kind != "cell":
            return
        self._cell_ended.set()
        plan = this_process.plan
        # Until a framework needs the GPU, a share from the defaults must not cost a look.
        if this_process.hold.is_bounded() and (plan or cuda.is_loaded()):
            self._look()
        self._tell(still_growing=set())
        # An error that renders itself is a worker's, and has the advice for that worker's share.
        is_own = request.error and not hasattr(request.error, "_render_traceback_")
        if request.error and is_own and (advice := upkeep.after_error(request.error, "%tfalloc")):
            say(advice)

    def _look(self) -> set[tuple[str, int]]:
        """Notes the overruns of this notebook. Returns those that have reached a new peak."""
        from tfalloc_magic.gpus import families, sampler

        grown = set()
        with self._lock, suppress(OSError):
            bounds = registry.read(registry.Bound)
            for card in sampler.cards().cards:
                for family in families.overruns(card, bounds):
                    key, pids = (card.uuid, family.holder), [p.pid for p in family.processes]
                    peak = self._untold[key][0].used if key in self._untold else 0
                    is_new = any((card.uuid, pid) not in self._told for pid in pids)
                    is_ours = os.getpid() in procfs.lineage(family.holder)
                    if is_ours and is_new and family.used > peak:
                        self._untold[key] = family, _describe(family, card)
                        grown.add(key)
        return grown

    def _tell(self, still_growing: set[tuple[str, int]]) -> None:
        with self._lock:
            for key in self._untold.keys() - still_growing:
                family, notice = self._untold.pop(key)
                self._told.update((key[0], process.pid) for process in family.processes)
                say(notice)


watch = ShareWatch()


# A part of the name of a library that each framework loads in order to use a GPU.
_LIBRARIES = {"PyTorch": "libtorch_cuda", "JAX": "xla_cuda_plugin", "CuPy": "/cupy_backends/"}
_MOST_NAMED = 3


def _describe(family: Family, card: Card) -> str:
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
            "The share binds only TensorFlow, PyTorch, JAX and CuPy, and is divided as each "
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
    program, *arguments = os.fsdecode(procfs.read(pid, "cmdline")).split("\0")
    command = " ".join([os.path.basename(program), *arguments]).strip()
    return f"`{printable(command[:60])}` (pid {pid})" if command else f"pid {pid}"


def _frameworks_in(pid: int) -> str:
    """Returns the frameworks other than TensorFlow that a process has loaded, as a clause."""
    mapped = os.fsdecode(procfs.read(pid, "maps"))
    names = [name for name, library in _LIBRARIES.items() if library in mapped]
    return f", with {' and '.join(names)}," if names else ""
