"""Gives each pid a name: its user, its notebook, its role and its share."""

import socket
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import psutil

from tfalloc_magic.gpus import notebooks, registry
from tfalloc_magic.gpus.model import Card, Host, Process, SlurmWorker
from tfalloc_magic.gpus.processes import ProcessInfo, ProcessTable, in_host_namespace

# Why nothing is known about the owner of a pid, by the fields of `Process` that stay empty.
_HIDDEN = dict.fromkeys(
    ("user", "command", "notebook", "started"),
    "the process is in another container, or hidden from this user",
)


def _hidden(process: Process) -> Process:
    return replace(process, unknown={**process.unknown, **_HIDDEN})


def _awaited_work(label: registry.Label | None, info: ProcessInfo) -> str | None:
    """Returns what a release waits for. Another user's is not named: it may quote a command."""
    if not (label and label.waiting_for):
        return None
    return label.waiting_for if info.is_ours else "unfinished work"


class Owners:
    """Who owns each process at one moment.

    It joins the process table, the registry, and `kernels`: the notebook of each of a server's
    kernels, by pid. Outside a server that is empty.
    """

    def __init__(self, table: ProcessTable, kernels: Mapping[int, str | None]) -> None:
        self._table = table
        self._kernels = kernels
        self._sockets = registry.socket_table()
        labels, reservations = registry.read(self._sockets)
        self.notes = registry.read_notes(self._sockets)
        self.bounds = registry.read_bounds(self._sockets)
        # While a process changes its role, both labels are up; the one with more to say wins.
        labels.sort(key=lambda label: (label.role != "spare", label.role != "kernel", label.cell))
        self._labels = {label.pid: label for label in labels}
        self._reservations: dict[tuple[str, str], list[registry.Reservation]] = {}
        for entry in sorted(reservations, key=lambda entry: entry.ticket):
            self._reservations.setdefault((entry.uuid, entry.state), []).append(entry)
        self._posted = {entry.pid for entry in reservations} | set(self._labels)
        self._suspended = {entry.pid for entry in reservations if entry.state == "suspended"}

    def name_card(self, card: Card) -> Card:
        """Returns the GPU with its processes named, and with those that will come to it."""
        held = self._reservations.get((card.uuid, "held"), [])
        queued = self._reservations.get((card.uuid, "waiting"), [])
        suspended = self._reservations.get((card.uuid, "suspended"), [])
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
            else _hidden(process)
            for process in card.processes
        )
        present = {process.pid for process in processes if process.started}
        # A kernel that is not on the GPU lends its share to its workers: it is listed only once.
        unused = [(pid, size - lent[pid]) for pid, size in shares.items() if pid not in present]
        unused += [(entry.pid, entry.size) for entry in starting]
        reserved = [(pid, size) for pid, size in unused if size > 0]
        waiting = [(entry.pid, entry.size) for entry in queued]
        # A process on its way out or back has two entries for a moment: it is listed only once.
        listed = present | {pid for pid, _ in reserved + waiting}
        resting = {entry.pid: entry.size for entry in suspended if entry.pid not in listed}
        return replace(
            card,
            processes=processes,
            reserved=self._name_absent(reserved),
            waiting=self._name_absent(waiting),
            suspended=self._name_absent(resting.items()),
        )

    def host(self, other_kernels: Iterable[int]) -> Host:
        """Returns the host's memory, with every known kernel and worker and `other_kernels`."""
        pids = {*self._labels, *self._kernels, *self._suspended, *other_kernels}
        named = self._name_absent((pid, None) for pid in sorted(pids))
        memory = psutil.virtual_memory()
        return Host(
            socket.gethostname(),
            memory.total,
            memory.total - memory.available,
            tuple(process for process in named if process.host_memory),
        )

    def slurm_workers(self) -> tuple[SlurmWorker, ...]:
        """Returns the workers that processes here have on Slurm's nodes, or in its queue."""
        return tuple(
            self._name_slurm_worker(entry, info)
            for entry in registry.read_slurm_jobs(self._sockets)
            if (info := self._table.get(entry.pid))
        )

    def _name_slurm_worker(self, entry: registry.SlurmJob, info: ProcessInfo) -> SlurmWorker:
        named = self._name(Process(entry.pid, entry.memory or None), None)
        process = replace(
            named,
            role=entry.role,
            kernel=named.kernel or info.parent,
            cell=entry.cell or None,
            release_at=entry.release_at or None,
            host_memory=None,  # That of the local process says nothing about the worker.
        )
        job, detail = str(entry.job) if entry.job else None, entry.detail or None
        if entry.state == "queued":
            return SlurmWorker(process, job, entry.state, reason=detail)
        return SlurmWorker(process, job, entry.state, node=detail)

    def _is_local(self, pid: int) -> bool:
        """Returns whether a pid from NVML means the process that has this pid here.

        In a container NVML may give the host's pids, which here belong to other processes.
        """
        uses_driver = self._table.uses_driver(pid)
        if uses_driver is None:  # We may not look into another user's process.
            return in_host_namespace() or pid in self._posted
        return uses_driver

    def _is_kernel(self, info: ProcessInfo) -> bool:
        """Returns whether the process is a kernel itself, and not a process that one started."""
        if label := self._labels.get(info.pid):
            return label.role == "kernel"
        if info.pid in self._kernels:
            return True
        # A server starts a kernel of any language so. As pid 1 it also inherits their orphans.
        if info.parent == info.server != 1 and info.session == info.pid:
            return True
        if info.connection_file is None:
            return False
        # A kernel's fork has the very same command line. A wrapper, such as `uv run`, has more.
        elders = (self._table.get(pid) for pid in (info.parent, info.session) if pid)
        return not any(
            elder and elder.pid != info.pid and elder.command_hash == info.command_hash
            for elder in elders
        )

    def lineage(self, pid: int) -> list[ProcessInfo]:
        """Returns a process and its ancestors, and then the kernel from which it has detached."""
        lineage = self._table.lineage(pid)
        if not lineage or any(map(self._is_kernel, lineage)):
            return lineage
        origin = self._origin(lineage[0])
        return lineage + self._table.lineage(origin.pid) if origin else lineage

    def _origin(self, orphan: ProcessInfo) -> ProcessInfo | None:
        """Returns the kernel that started a process whose parent has since ended."""
        if (leader := self._table.get(orphan.session or 0)) and self._is_kernel(leader):
            return leader
        if orphan.server is None:
            return None
        # It has a session of its own, but still the kernel's environment. Two kernels may have
        # that, if both began as Untitled.ipynb, and then there is no telling.
        alike = [
            kernel
            for kernel in self._table.children(orphan.server)
            if (kernel.initial_notebook, kernel.user) == (orphan.initial_notebook, orphan.user)
            and kernel.started <= orphan.started
            and self._is_kernel(kernel)
        ]
        return alike[0] if len(alike) == 1 else None

    def _notebook(self, lineage: list[ProcessInfo], server_kernel: int | None) -> str | None:
        """Returns the notebook's path: from this server, another server, or the environment."""
        if server_kernel and self._kernels[server_kernel]:
            return self._kernels[server_kernel]
        # Another user's command must not choose which of our files is read.
        files = (info.connection_file for info in lineage if info.connection_file and info.is_ours)
        return next(filter(None, map(notebooks.path_of, files)), lineage[0].initial_notebook)

    def _name_absent(self, shares: Iterable[tuple[int, int | None]]) -> tuple[Process, ...]:
        """Names processes that do not come from the driver's list, given each pid and its share."""
        return tuple(
            self._name(Process(pid, None, suspended=pid in self._suspended), share)
            for pid, share in shares
        )

    def _name(self, process: Process, share: int | None) -> Process:
        """Returns the process with its share, and all that is known about its owner."""
        lineage = self.lineage(process.pid)
        if not lineage:
            return _hidden(replace(process, share=share))
        info, pids = lineage[0], [ancestor.pid for ancestor in lineage]
        label = self._labels.get(process.pid)
        nearest_kernel = next((each.pid for each in lineage if self._is_kernel(each)), None)
        # A server's kernel may be a wrapper, such as `conda run`, around the real one.
        server_kernel = next((pid for pid in pids if pid in self._kernels), None)
        # Anyone can post a label, so its owner counts only if that is really an ancestor.
        claimed = label.owner if label and label.owner in pids else None
        role: str | None = None
        if label:
            role = label.role
        elif nearest_kernel:
            role = "kernel" if nearest_kernel == process.pid else "child"
        elif info.server:  # It has outlived the kernel that started it.
            role = "child"
        return replace(
            process,
            user=info.user,
            command=info.command,
            notebook=self._notebook(lineage, server_kernel),
            started=info.started,
            role=role,
            kernel=server_kernel or nearest_kernel or claimed,
            cell=(label.cell or None) if label else None,
            share=share,
            release_at=(label.release_at or None) if label else None,
            waiting_for=_awaited_work(label, info),
            host_memory=info.resident_memory(),
        )
