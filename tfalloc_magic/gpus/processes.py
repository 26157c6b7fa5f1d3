"""Asks the operating system about processes, and caches the answers that are slow to get."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil

from tfalloc_magic.system import procfs

_T = TypeVar("_T")

_CACHE_SECONDS = 10.0
_MAX_COMMAND_LENGTH = 400
_KERNEL_MODULES = {"colab_kernel_launcher", "ipykernel", "ipykernel_launcher", "xpython_launcher"}


@dataclass(frozen=True)
class ProcessInfo:
    """What is known about one process, apart from figures that keep changing."""

    process: psutil.Process
    pid: int
    started: float
    parent: int
    session: int | None
    """The leader of its session. A kernel leads its own, and `nohup` stays in that session."""
    is_ours: bool
    """Whether it runs as this user."""
    user: str | None
    """The hub's user, if there is one and we may read it."""
    command: str | None
    command_hash: int
    """The hash of its whole command line, of which `command` may be only a part."""
    connection_file: str | None
    """Set if its command starts a Jupyter kernel, as the command of a kernel's fork also does."""
    initial_notebook: str | None
    """The notebook that the server named at the kernel's start. A rename makes it stale."""
    server: int | None
    """The pid of the Jupyter server that its environment comes from, by way of a kernel."""
    expires: float
    """The monotonic time at which the process is to be looked up again."""

    def resident_memory(self) -> int | None:
        """Returns the bytes of host memory that it uses now, or `None` once it has ended."""
        return _ask(lambda: self.process.memory_info().rss) or None


def _ask(query: Callable[[], _T]) -> _T | None:
    """Returns the query's answer, or `None` if the process has ended or we may not ask."""
    try:
        return query()
    except (psutil.Error, OSError):
        return None


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which stand for bytes that are not UTF-8 and break encoders."""
    return text.encode(errors="replace").decode()


def _connection_file(words: list[str]) -> str | None:
    """Returns the connection file in a command line, if the command starts a Jupyter kernel."""
    if _KERNEL_MODULES.isdisjoint(os.path.basename(word).removesuffix(".py") for word in words):
        return None
    for word, following in zip(words, [*words[1:], ""], strict=True):
        flag, _, value = word.partition("=")
        if flag in ("-f", "--f"):
            return (value or following).strip("\"'")  # VS Code may leave quotes around it.
    return None


def _command_words(pid: int) -> list[str]:
    """Returns a process's command line; nothing if it has ended or is hidden."""
    return _ask(lambda: psutil.Process(pid).cmdline()) or []


def _is_ours(process: psutil.Process) -> bool:
    """Returns whether a process runs as this user."""
    if hasattr(os, "getuid"):
        return process.uids().real == os.getuid()
    return process.username() == psutil.Process().username()  # Windows has no uids.


def _inspect(process: psutil.Process) -> ProcessInfo:
    """Reads what there is to know about a process, which is the slow part of a snapshot."""
    with process.oneshot():
        words = _ask(process.cmdline) or []
        is_ours = _ask(lambda: _is_ours(process)) or False
        # Another user's process is shown by its program's name alone. Arguments can hold secrets,
        # and a process can write them even into the first word of its command.
        command = " ".join(words) if is_ours and words else _ask(process.name)
        variables = _ask(process.environ) or {}
        notebook, server = variables.get("JPY_SESSION_NAME"), variables.get("JPY_PARENT_PID", "")
        return ProcessInfo(
            process,
            process.pid,
            started=process.create_time(),
            parent=process.ppid(),
            session=_ask(lambda: os.getsid(process.pid)) if hasattr(os, "getsid") else None,
            is_ours=is_ours,
            user=_encodable(variables.get("JUPYTERHUB_USER", "")) or _ask(process.username),
            command=command and _encodable(command[:_MAX_COMMAND_LENGTH]),
            command_hash=hash(tuple(words)),
            connection_file=_connection_file(words),
            initial_notebook=_encodable(notebook) if notebook else None,
            server=int(server) if notebook and re.fullmatch("[0-9]{1,9}", server) else None,
            expires=time.monotonic() + _CACHE_SECONDS,
        )


class ProcessTable:
    """The processes at one moment. What the table `before` has found out is reused."""

    def __init__(self, before: ProcessTable | None = None) -> None:
        self._seen: dict[int, ProcessInfo | None] = {}
        self._driver_users: set[psutil.Process] = set()
        self._non_kernel_checks: dict[int, int] = {}
        self._child_finder: Callable[[int], list[int]] | None = None
        self._seen_before = before._seen if before else {}
        self._driver_users_before = before._driver_users if before else set()
        self._non_kernel_checks_before = before._non_kernel_checks if before else {}

    def get(self, pid: int) -> ProcessInfo | None:
        """Returns the process with this pid, if there is one. Any number may be asked for."""
        if pid not in self._seen:
            self._seen[pid] = _ask(lambda: self._look_up(pid)) if 0 < pid < 2**31 else None
        return self._seen[pid]

    def _look_up(self, pid: int) -> ProcessInfo:
        process = psutil.Process(pid)  # Equal to an older one only if the pid was not reused.
        known = self._cached(pid)
        return known if known and known.process == process else _inspect(process)

    def _cached(self, pid: int) -> ProcessInfo | None:
        known = self._seen_before.get(pid)
        return known if known and known.expires > time.monotonic() else None

    def uses_driver(self, pid: int) -> bool | None:
        """Returns whether the process has the driver loaded, or `None` if we may not look."""
        info = self.get(pid)
        if info is None:
            return False
        loaded = info.process in self._driver_users_before or _ask(lambda: procfs.maps_driver(pid))
        if loaded:
            self._driver_users.add(info.process)
        return loaded

    def lineage(self, pid: int) -> list[ProcessInfo]:
        """Returns the process, its parent, and so on up; nothing if it has ended."""
        lineage: dict[int, ProcessInfo] = {}
        while pid not in lineage and (info := self.get(pid)):
            lineage[pid] = info
            was_cached = info is self._seen_before.get(pid)
            pid = info.parent
            # If the process is the one that we knew, then so are its ancestors.
            if was_cached and (parent := self._cached(pid)):
                self._seen.setdefault(pid, parent)
        return list(lineage.values())

    def children(self, pid: int) -> list[ProcessInfo]:
        """Returns a process's children. psutil would read every process on the machine."""
        self._child_finder = self._child_finder or procfs.child_finder()
        return [info for child in self._child_finder(pid) if (info := self.get(child))]

    def find_kernels(self) -> list[int]:
        """Returns every pid with a kernel's command, whether it has loaded tfalloc or not.

        A login node has thousands of processes, so each is looked at only twice: the first look
        may fall between its fork and its exec.
        """
        found = []
        for pid in psutil.pids():
            checks = self._non_kernel_checks_before.get(pid, 0)
            if checks < 2 and _connection_file(_command_words(pid)):
                found.append(pid)
            else:
                self._non_kernel_checks[pid] = checks + 1
        return found
