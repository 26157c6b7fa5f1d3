"""Finds out since when each holder of GPU memory has been idle.

Two kinds of evidence count. A kernel, or its server, posts when its last cell ended. And every
process shows how much CPU it has used, so two looks at it tell whether it is at work in between.
A script gives only the second kind, so its idle time is a lower bound.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfalloc_magic.gpus.model import Card, Process
from tfalloc_magic.gpus.registry import Note
from tfalloc_magic.system import procfs

MIN_SPAN = 0.3
"""The seconds that must lie between two looks, since CPU time is counted in hundredths."""

_WINDOW = 5.0
"""Seconds over which use is averaged, so that a burst such as a page reload is not work."""
_MAX_WINDOW = 200.0
"""A longer pause between two looks says nothing about the present."""
_WORKING_RATE = 10
"""Ticks in a second: a tenth of a core. A live widget and a library's heartbeat use far less."""
_PAUSE_RATE = 1
"""The rate that counts as work over a long pause, whose average would hide a short job."""
_WORKING_LOAD = 10
"""The percentage of a GPU's load that someone on it must be causing."""


class _Look(NamedTuple):
    time: float
    ticks: int
    is_ready: bool
    """Whether the main thread wants to run. On a crowded machine a thread may get little time."""


class _History(NamedTuple):
    looks: tuple[_Look, ...]
    quiet_since: float
    """When the process was last seen at work or, failing that, when it was first seen."""
    has_worked: bool = False
    is_working: bool | None = None
    """`None` until two looks are far enough apart."""


def _key(process: Process) -> str:
    return f"{process.pid} {process.started}"


def _advance(history: _History, look: _Look, last_cell: float | None) -> _History:
    """Returns the history with one more look. `last_cell` is when a cell last ended."""
    # What a cell used does not count against the time after it.
    looks = [old for old in history.looks if (last_cell or 0) <= old.time <= look.time]
    while len(looks) > 1 and look.time - looks[1].time >= _WINDOW:
        del looks[0]
    if not looks or (span := look.time - looks[0].time) < MIN_SPAN:
        return history._replace(looks=(*looks[:1], look), is_working=None)
    rate = (look.ticks - looks[0].ticks) / span
    if span > _MAX_WINDOW:
        worked = rate >= (_PAUSE_RATE if last_cell is None else _WORKING_RATE)
        history = history._replace(looks=(look,), is_working=None)
    else:
        working = rate >= _WORKING_RATE or all(each.is_ready for each in (*looks, look))
        worked = working and span >= _WINDOW
        history = history._replace(looks=(*looks, look), is_working=working)
    return history._replace(quiet_since=look.time, has_worked=True) if worked else history


class Idleness:
    """What is known of the holders' activity at one moment. `before` is the last moment."""

    def __init__(self, before: Idleness | None = None) -> None:
        self._before: dict[str, _History] = before._histories if before else {}
        self._histories: dict[str, _History] = {}
        self._last_cells: dict[str, float | None] = {}

    @property
    def is_settled(self) -> bool:
        """Whether every holder has been looked at for long enough to be judged."""
        return all(history.is_working is not None for history in self._histories.values())

    def mark(self, cards: Sequence[Card], notes: Iterable[Note]) -> tuple[Card, ...]:
        """Returns the GPUs with `idle_since` set for each process that is known to be idle."""
        by_pid: dict[int | None, list[Note]] = {}
        for note in notes:
            by_pid.setdefault(note.pid, []).append(note)
        for card in cards:
            for process in (*card.processes, *card.reserved, *card.suspended):
                if process.started and _key(process) not in self._histories:
                    own = by_pid.get(process.pid, []) + by_pid.get(process.kernel, [])
                    self._look_at(process, own if process.role in ("kernel", "kept") else [])
        for card in cards:
            self._account_for_load(card)
        return tuple(
            replace(
                card,
                processes=tuple(map(self._marked, card.processes)),
                reserved=tuple(map(self._marked, card.reserved)),
                suspended=tuple(map(self._marked, card.suspended)),
            )
            for card in cards
        )

    def _look_at(self, process: Process, notes: list[Note]) -> None:
        """Adds to a process's history. `notes` are those about its kernel."""
        # psutil takes twice as long for this, which a crowded machine would feel.
        if not (stat := procfs.stat(process.pid)):
            return
        key, look = _key(process), _Look(time.time(), stat.cpu_time, stat.state in "RD")
        runs_cell = process.role == "kernel" and any(note.kind == "busy" for note in notes)
        # A kept worker has a timer only while it runs no cell and has no other work.
        has_job = process.role in ("worker", "task", "kept") and not process.release_at
        if runs_cell or has_job:
            self._histories[key] = _History((), look.time, has_worked=True, is_working=True)
            return
        ends = (min(note.time, look.time) for note in notes if note.kind == "idle")
        self._last_cells[key] = last_cell = max(ends, default=None)
        history = self._before.get(key) or _History((), look.time)
        self._histories[key] = _advance(history, look, last_cell)

    def _account_for_load(self, card: Card) -> None:
        """Counts a GPU's scripts as at work if nobody else explains its load.

        A script that waits for the GPU need not use the CPU.
        """
        keys = [key for key in map(_key, card.processes) if key in self._histories]
        explained = any(self._histories[key].is_working for key in keys)
        if (card.utilization or 0) >= _WORKING_LOAD and not explained:
            for key in keys:
                if self._last_cells[key] is None:
                    self._histories[key] = _History(
                        self._histories[key].looks, time.time(), has_worked=True, is_working=True
                    )

    def _marked(self, process: Process) -> Process:
        history = self._histories.get(_key(process))
        if history is None or history.is_working is not False:
            return process
        if (last_cell := self._last_cells[_key(process)]) is None:
            return replace(process, idle_since=history.quiet_since, idle_at_least=True)
        worked = history.quiet_since if history.has_worked else 0
        return replace(process, idle_since=max(last_cell, worked))

    def as_json(self) -> str:
        """Returns the histories, for a later process to go on from."""
        return json.dumps(self._histories)

    @classmethod
    def from_json(cls, text: str) -> Idleness:
        """Reads what `as_json` has written. Raises ValueError or TypeError for anything else."""
        found = cls()
        for key, (looks, since, has_worked, _) in dict(json.loads(text)).items():
            read = tuple(_Look(float(at), int(ticks), bool(ready)) for at, ticks, ready in looks)
            found._histories[key] = _History(read, float(since), bool(has_worked))
        return found
