"""Watches the shares of a notebook while a cell runs, and says when one is exceeded.

It also adds the share's advice to an out-of-memory error of an ordinary cell.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from tfalloc_magic.gpus import cuda, registry
from tfalloc_magic.notices import say
from tfalloc_magic.shares.budget import budget
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process

if TYPE_CHECKING:
    from tfalloc_magic.gpus.families import Family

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
        self._hooks = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}

    def attach(self, shell: Any) -> None:
        """Starts to watch this shell's cells."""
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def detach(self, shell: Any) -> None:
        """Stops watching."""
        self._cell_ended.set()
        for event, hook in self._hooks.items():
            shell.events.unregister(event, hook)

    def _before_cell(self, *_: object) -> None:
        budget.refresh()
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
        while not ended.wait(_INTERVAL):
            self._tell(still_growing=self._look())

    def _after_cell(self, result: Any) -> None:
        self._cell_ended.set()
        plan = this_process.plan
        # Until a framework needs the GPU, a share from TFALLOC_DEFAULTS must not cost a look.
        if this_process.hold.is_bounded() and (plan or cuda.is_loaded()):
            self._look()
        self._tell(still_growing=set())
        error = result and result.error_in_exec
        # An error that renders itself is a worker's, and has the advice for that worker's share.
        if plan and error and not hasattr(error, "_render_traceback_"):
            with suppress(Exception):  # Its `__str__` may fail.
                if advice := plan.advice_for(f"{type(error).__name__}: {error}"):
                    say(advice)

    def _look(self) -> set[tuple[str, int]]:
        """Notes the overruns of this notebook. Returns those that have reached a new peak."""
        from tfalloc_magic.gpus import families, sampler
        from tfalloc_magic.ipython.overrun_notice import describe

        grown = set()
        with self._lock, suppress(OSError):
            bounds = registry.read_bounds()
            for card in sampler.cards().cards:
                for family in families.overruns(card, bounds):
                    key, pids = (card.uuid, family.holder), [p.pid for p in family.processes]
                    peak = self._untold[key][0].used if key in self._untold else 0
                    is_new = any((card.uuid, pid) not in self._told for pid in pids)
                    is_ours = os.getpid() in families.lineage(family.holder)
                    if is_ours and is_new and family.used > peak:
                        self._untold[key] = family, describe(family, card)
                        grown.add(key)
        return grown

    def _tell(self, still_growing: set[tuple[str, int]]) -> None:
        with self._lock:
            for key in self._untold.keys() - still_growing:
                family, notice = self._untold.pop(key)
                self._told.update((key[0], process.pid) for process in family.processes)
                say(notice)


watch = ShareWatch()
