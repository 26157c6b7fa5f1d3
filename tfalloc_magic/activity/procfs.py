"""Reads what Linux says of processes and threads."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple


class Stat(NamedTuple):
    """The useful fields of a `stat` file. Times are in ticks, a hundred to the second."""

    state: str
    parent: int
    cpu_time: int
    start_time: int


def read(entry: int | str, name: str) -> bytes:
    """Returns a file of `/proc/ENTRY`, or nothing if the process or thread has gone."""
    with suppress(OSError), open(f"/proc/{entry}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""


def stat(entry: int | str) -> Stat | None:
    """Returns the state of a process, or of a thread given as `self/task/ID`."""
    # The program's name comes first, and may itself hold spaces and brackets.
    if not (fields := read(entry, "stat").rpartition(b")")[2].split()):
        return None
    cpu_time = int(fields[11]) + int(fields[12])
    return Stat(fields[0].decode(), int(fields[1]), cpu_time, int(fields[19]))


def has_children() -> bool:
    """Returns whether this process has a child, without reaping one or reading /proc."""
    with suppress(ChildProcessError, AttributeError):  # macOS has no `waitid`.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def child_finder() -> Callable[[int], list[int]]:
    """Returns a function from a process to its children, for one walk down the tree."""
    if os.path.exists("/proc/thread-self/children"):
        return _listed_children
    # Linux may be built without that file. Every process is then read, but only once.
    by_parent: dict[int, list[int]] = defaultdict(list)
    for pid in _numbered("/proc"):
        if found := stat(pid):
            by_parent[found.parent].append(pid)
    return by_parent.__getitem__


def _listed_children(pid: int) -> list[int]:
    lists = (read(pid, f"task/{thread}/children") for thread in _numbered(f"/proc/{pid}/task"))
    return [int(child) for listed in lists for child in listed.split()]


def _numbered(folder: str) -> list[int]:
    with suppress(OSError):
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    return []
