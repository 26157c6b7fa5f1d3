"""Gives each pid a name: its user, its notebook, its role and its share."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import psutil

from tfalloc_magic.gpus import notebooks, registry
from tfalloc_magic.gpus.model import Card, Host, Process
from tfalloc_magic.gpus.processes import Facts, ProcessTable, in_host_namespace

_HIDDEN = dict.fromkeys(
    ("user", "command", "notebook", "started"),
    "the process is in another container, or hidden from this user",
)


class Owners:
    """Joins the process table, the board and a server's kernels (notebook by pid), for a moment."""

    def __init__(self, table: ProcessTable, kernels: Mapping[int, str | None]) -> None:
        self._table = table
        self._kernels = kernels
        labels, reservations = registry.read()
        # While a process changes its role, both labels are up; the one with more to say wins.
        labels.sort(key=lambda label: (label.role != "spare", label.role != "kernel", label.cell))
        self._labels = {label.pid: label for label in labels}
        self._reservations: dict[tuple[str, str], list[registry.Reservation]] = {}
        for entry in sorted(reservations, key=lambda entry: entry.ticket):
            self._reservations.setdefault((entry.uuid, entry.state), []).append(entry)
        self._posted = {entry.pid for entry in reservations} | set(self._labels)

    def card(self, card: Card) -> Card:
        held = self._reservations.get((card.uuid, "held"), [])
        queued = self._reservations.get((card.uuid, "waiting"), [])
        # Until its worker has started, a worker's reservation has the kernel's pid.
        starting = [entry for entry in held if entry.pid == entry.owner]
        shares: Counter[int] = Counter()
        lent: Counter[int] = Counter()
        for entry in held:
            shares[entry.pid] += entry.size if entry.pid != entry.owner else 0
            lent[entry.owner] += entry.size
        processes = tuple(
            self._name(process, shares[process.pid] or None)
            if self._is_local(process.pid)
            else replace(process, unknown={**process.unknown, **_HIDDEN})
            for process in card.processes
        )
        present = {process.pid for process in processes if process.started}
        # A kernel that is not on the GPU lends its share to its workers: that is one promise.
        unused = [(pid, size - lent[pid]) for pid, size in shares.items() if pid not in present]
        unused += [(entry.pid, entry.size) for entry in starting]
        return replace(
            card,
            processes=processes,
            reserved=tuple(self._name(Process(pid, None), n) for pid, n in unused if n > 0),
            waiting=tuple(self._name(Process(entry.pid, None), entry.size) for entry in queued),
        )

    def host(self, *, search: bool) -> Host:
        """``search`` also finds the kernels that have not loaded tfalloc, at a higher cost."""
        pids = {*self._labels, *self._kernels}
        if search:
            pids.update(self._table.kernels())
        named = (self._name(Process(pid, None), None) for pid in sorted(pids))
        memory = psutil.virtual_memory()
        return Host(
            socket.gethostname(),
            memory.total,
            memory.total - memory.available,
            tuple(process for process in named if process.host_memory),
        )

    def _is_local(self, pid: int) -> bool:
        """In a container NVML may give the host's pids, which here belong to other processes."""
        uses_driver = self._table.uses_driver(pid)
        if uses_driver is None:
            return in_host_namespace() or pid in self._posted
        return uses_driver

    def _is_kernel(self, facts: Facts) -> bool:
        pid = facts.process.pid
        if label := self._labels.get(pid):
            return label.role == "kernel"
        if pid in self._kernels:
            return True
        parent = self._table.get(facts.parent)
        return facts.connection_file not in (None, parent and parent.connection_file)

    def _notebook(self, line: list[Facts], served: int | None) -> str | None:
        if served and self._kernels[served]:
            return self._kernels[served]
        # Another user's command must not choose which of our files is read.
        files = (facts.connection_file for facts in line if facts.connection_file and facts.ours)
        return next(filter(None, map(notebooks.path_of, files)), line[0].session)

    def _name(self, process: Process, share: int | None) -> Process:
        line = self._table.lineage(process.pid)
        if not line:
            return replace(process, share=share, unknown={**process.unknown, **_HIDDEN})
        facts, pids = line[0], [ancestor.process.pid for ancestor in line]
        label = self._labels.get(process.pid)
        nearest = next((f.process.pid for f in line if self._is_kernel(f)), None)
        # A server's kernel may be a wrapper, such as `conda run`, around the real one.
        served = next((pid for pid in pids if pid in self._kernels), None)
        # Anyone can post a label, so its owner counts only if that is really an ancestor.
        claimed = label.owner if label and label.owner in pids else None
        role: str | None = None
        if label:
            role = label.role
        elif nearest:
            role = "kernel" if nearest == process.pid else "child"
        return replace(
            process,
            user=facts.user,
            command=facts.command,
            notebook=self._notebook(line, served),
            started=facts.started,
            role=role,
            kernel=served or nearest or claimed,
            cell=(label.cell or None) if label else None,
            share=share,
            release_at=(label.release_at or None) if label else None,
            host_memory=facts.resident(),
        )
