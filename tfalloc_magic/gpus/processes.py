"""What the operating system tells about a process. The slow facts are remembered for a while."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil

_T = TypeVar("_T")

_REMEMBER = 10.0
_MAX_COMMAND = 400
_KERNEL_MODULES = {"ipykernel", "ipykernel_launcher", "xpython_launcher"}
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # A constant of Linux.
_DRIVER_MAPPING = re.compile(rb"/libcuda\.so|/dev/nvidia|/dev/dxg")


@dataclass(frozen=True)
class Facts:
    process: psutil.Process
    started: float
    parent: int
    ours: bool
    """It runs as this user."""
    user: str | None
    command: str | None
    connection_file: str | None
    """Set if its command starts a Jupyter kernel, as the command of a kernel's fork also does."""
    session: str | None
    """The notebook that the server named at the kernel's start. A rename makes it stale."""
    expires: float

    def resident(self) -> int | None:
        """Bytes of host memory; ``None`` once it has ended."""
        return _permitted(lambda: self.process.memory_info().rss) or None


def _permitted(query: Callable[[], _T]) -> _T | None:
    with contextlib.suppress(psutil.Error, OSError):
        return query()
    return None


def _decodable(text: str) -> str:
    """Bytes that are not UTF-8 arrive as lone surrogates, which no view could encode."""
    return text.encode(errors="replace").decode()


def _connection_file(words: list[str]) -> str | None:
    if _KERNEL_MODULES.isdisjoint(os.path.basename(word).removesuffix(".py") for word in words):
        return None
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, _, value = word.partition("=")
        if flag in ("-f", "--f"):
            return value or following
    return None


def _command_words(pid: int) -> list[str]:
    return _permitted(lambda: psutil.Process(pid).cmdline()) or []


def _inspect(process: psutil.Process) -> Facts:
    with process.oneshot():
        words = _permitted(process.cmdline) or []
        ours = _permitted(lambda: process.uids().real) == os.getuid()
        # Arguments can hold secrets, and a process can write them into its first word.
        command = " ".join(words) if ours and words else _permitted(process.name)
        session = (_permitted(process.environ) or {}).get("JPY_SESSION_NAME")
        return Facts(
            process,
            started=process.create_time(),
            parent=process.ppid(),
            ours=ours,
            user=_permitted(process.username),
            command=command and _decodable(command[:_MAX_COMMAND]),
            connection_file=_connection_file(words),
            session=_decodable(session) if session else None,
            expires=time.monotonic() + _REMEMBER,
        )


@functools.cache
def in_host_namespace() -> bool:
    return _permitted(lambda: os.readlink("/proc/self/ns/pid")) == _HOST_PID_NAMESPACE


def _maps_driver(pid: int) -> bool:
    with open(f"/proc/{pid}/maps", "rb") as maps:
        return _DRIVER_MAPPING.search(maps.read()) is not None


class ProcessTable:
    """The processes at one moment. It reuses what the table before it found out."""

    def __init__(self, before: ProcessTable | None = None) -> None:
        self._seen: dict[int, Facts | None] = {}
        self._driver_users: set[psutil.Process] = set()
        self._dismissals: dict[int, int] = {}
        self._seen_before = before._seen if before else {}
        self._driver_users_before = before._driver_users if before else set()
        self._dismissals_before = before._dismissals if before else {}

    def get(self, pid: int) -> Facts | None:
        if pid not in self._seen:
            self._seen[pid] = _permitted(lambda: self._look_up(pid)) if 0 < pid < 2**31 else None
        return self._seen[pid]

    def _look_up(self, pid: int) -> Facts:
        process = psutil.Process(pid)  # Equal to an older one only if the pid was not reused.
        known = self._remembered(pid)
        return known if known and known.process == process else _inspect(process)

    def _remembered(self, pid: int) -> Facts | None:
        known = self._seen_before.get(pid)
        return known if known and known.expires > time.monotonic() else None

    def uses_driver(self, pid: int) -> bool | None:
        """Whether the process has the driver loaded; ``None`` if we may not look."""
        facts = self.get(pid)
        if facts is None:
            return False
        loaded = facts.process in self._driver_users_before or _permitted(lambda: _maps_driver(pid))
        if loaded:
            self._driver_users.add(facts.process)
        return loaded

    def lineage(self, pid: int) -> list[Facts]:
        """The process, its parent, and so on."""
        line: dict[int, Facts] = {}
        while pid not in line and (facts := self.get(pid)):
            line[pid] = facts
            inherited = facts is self._seen_before.get(pid)
            pid = facts.parent
            # If the process is the one that we knew, then so are its ancestors.
            if inherited and (parent := self._remembered(pid)):
                self._seen.setdefault(pid, parent)
        return list(line.values())

    def kernels(self) -> list[int]:
        """Every pid with a kernel's command.

        A login node has thousands of processes, so each is looked at only twice: the first look
        may fall between its fork and its exec.
        """
        found = []
        for pid in psutil.pids():
            dismissals = self._dismissals_before.get(pid, 0)
            if dismissals < 2 and _connection_file(_command_words(pid)):
                found.append(pid)
            else:
                self._dismissals[pid] = dismissals + 1
        return found
