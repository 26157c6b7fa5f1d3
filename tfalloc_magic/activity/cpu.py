"""Tells a helper that computes from one that only has a heartbeat."""

import time

from tfalloc_magic.activity import procfs

_WINDOW = 5.0
"""Seconds over which use is averaged, so that a poller is not misled by one burst."""
_MIN_RATE = 10
"""Ticks in a second: a tenth of a core."""
_SAMPLE = 0.1
"""Seconds for which a suspect is watched, to see whether it is still at it."""
_MIN_TICKS = 2
"""One tick proves nothing, since the shortest heartbeat can complete one."""
_WANTS_TO_RUN = "RD"
"""On a crowded machine, one that is ready (R) or waits for a disk (D) may get no time."""

_looks: list[tuple[float, dict[str, procfs.Stat]]] = []


def busy(entries: list[str]) -> set[str]:
    """Returns those of these entries of /proc that use the CPU. It waits only if some may."""
    global _looks
    now, first = time.monotonic(), _stats(entries)
    _looks = [look for look in _looks if now - look[0] < _WINDOW] + [(now, first)]
    then, oldest = _looks[0]
    needed = max(_MIN_TICKS, _MIN_RATE * (now - then))
    if len(_looks) == 1:  # With no earlier look, all of its life's use may be recent.
        oldest = {}
    hot = {
        entry
        for entry, stat in first.items()
        if stat.cpu_time - (oldest[entry].cpu_time if entry in oldest else 0) >= needed
    }
    ready = {entry for entry, stat in first.items() if stat.state in _WANTS_TO_RUN}
    if hot or ready:
        time.sleep(_SAMPLE)
    return {
        entry
        for entry, stat in _stats([*hot, *ready]).items()
        if (entry in hot and stat.cpu_time - first[entry].cpu_time >= _MIN_TICKS)
        or (entry in ready and stat.state in _WANTS_TO_RUN)
    }


def _stats(entries: list[str]) -> dict[str, procfs.Stat]:
    return {entry: stat for entry in entries if (stat := procfs.stat(entry))}
