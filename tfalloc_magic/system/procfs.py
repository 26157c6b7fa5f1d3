"""Reads what Linux says of processes and threads."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_HOST_PID_NAMESPACE = 4026531836  # A constant of Linux.
# /dev/dxg is the GPU's device under WSL.
_DRIVER_MAPPING = re.compile(rb"/libcuda\.so|/dev/nvidia|/dev/dxg")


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


def umask() -> int:
    """Returns this process's umask. `os.umask` reads only by writing, which races with threads."""
    if found := re.search(rb"Umask:\s*(\d+)", read("self", "status")):
        return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def environment_at_start() -> dict[str, str]:
    """Returns the variables with which this process began, or without /proc its present ones."""
    entries = os.fsdecode(read("self", "environ")).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry) or dict(os.environ)


def lineage(pid: int) -> list[int]:
    """Returns the pid, its ancestors, and last its session's leader, which an orphan keeps."""
    pids = [pid]
    while (found := stat(pids[-1])) and found.parent and found.parent not in pids:
        pids.append(found.parent)
    with suppress(OSError, OverflowError):
        pids.append(os.getsid(pid) if pid > 0 else 0)
    return pids


def pid_namespace() -> int:
    """Returns the number of this process's pid namespace, which tells its container from others."""
    with suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return _HOST_PID_NAMESPACE


def inner_pid(pid: int) -> int | None:
    """Returns the pid that a process has in a container below this one; None if it is in none."""
    found = re.search(rb"^NSpid:\t\d+.*\t(\d+)$", read(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else None


def in_host_namespace() -> bool:
    """Returns whether this process sees the host's pids, as it does outside a container."""
    return pid_namespace() == _HOST_PID_NAMESPACE


def maps_driver(pid: int) -> bool:
    """Returns whether a process has CUDA's library or device mapped. Raises if we may not look."""
    # psutil's `memory_maps` also counts each mapping's pages, and takes fifteen times as long.
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return _DRIVER_MAPPING.search(maps.read()) is not None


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
    for pid in sorted(_numbered("/proc")):
        if found := stat(pid):
            by_parent[found.parent].append(pid)
    return by_parent.__getitem__


def threads(pid: int) -> set[int]:
    """Returns the ids of a process's threads, or none if it has ended."""
    return _numbered(f"/proc/{pid}/task")


def _listed_children(pid: int) -> list[int]:
    lists = (read(pid, f"task/{thread}/children") for thread in sorted(threads(pid)))
    return [int(child) for listed in lists for child in listed.split()]


def _numbered(folder: str) -> set[int]:
    with suppress(OSError):
        return {int(name) for name in os.listdir(folder) if name.isdigit()}
    return set()
