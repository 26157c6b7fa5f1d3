"""Gives each pid a name: its user, its notebook, its role and its share.

Of a *neighbour*, a process in another container, only what its reservations say is known.
"""

import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import psutil

from tfalloc_magic.gpus import notebooks, registry, sockets, turns
from tfalloc_magic.gpus.model import Card, Host, Process, SlurmWorker
from tfalloc_magic.gpus.processes import ProcessInfo, ProcessTable
from tfalloc_magic.gpus.reservations import Reservation
from tfalloc_magic.gpus.room import Who
from tfalloc_magic.system import procfs

# Why nothing is known about the owner of a pid, by the fields of `Process` that stay empty.
_HIDDEN = dict.fromkeys(
    ("user", "command", "notebook", "started"),
    "the process is in another container, or hidden from this user",
)
_NEXT_DOOR = dict.fromkeys(("command", "notebook", "started"), "it is in another container")


def _hidden(process: Process) -> Process:
    return replace(process, unknown={**process.unknown, **_HIDDEN})


def _awaited_work(label: registry.Label | None, info: ProcessInfo) -> str | None:
    """Returns what a release waits for. Another user's is not named, even to root."""
    if not (label and label.waiting_for):
        return None
    return label.waiting_for if info.is_ours else registry.UNNAMED_WORK


class Owners:
    """Who owns each process at one moment.

    It joins the process table, the registry, and `kernels`: the notebook of each of a server's
    kernels, by pid. Outside a server `kernels` is empty.
    """

    def __init__(
        self,
        table: ProcessTable,
        kernels: Mapping[int, str | None],
        cards: Sequence[Card] = (),
        reserved: Sequence[Reservation] = (),
    ) -> None:
        self._table = table
        self._kernels = kernels
        self._names = sockets.names()
        self.notes = registry.read(registry.Note, self._names)
        self._noted = {(note.pid, note.kind): note.time for note in self.notes}
        self._usage = {usage.pid: usage for usage in registry.read(registry.Usage, self._names)}
        self.bounds = registry.read(registry.Bound, self._names)
        self._labels = {label.pid: label for label in registry.read(registry.Label, self._names)}
        self._queue = turns.Queue(cards, reserved)
        self._entries = {(r.process, r.ticket, r.uuid): r for r in reserved if r.state == "waiting"}
        self._keys = {r.process: _process_of(r).key for r in reserved}
        self._next_door = [entry for entry in reserved if entry.container]
        self._here = sorted((r for r in reserved if not r.container), key=lambda r: r.ticket)
        self._suspended = {entry.pid for entry in self._here if entry.state == "suspended"}
        self._yielding = {entry.pid for entry in self._here if entry.state == "yielding"}

    def name_card(self, card: Card) -> Card:
        """Returns the GPU with its processes named, and with those that will come to it."""
        here = [entry for entry in self._here if entry.uuid == card.uuid]
        granted = [entry for entry in here if entry.state == "granted"]
        # Until its worker has started, a worker's reservation has the kernel's pid.
        starting = [entry for entry in granted if entry.pid == entry.owner]
        shares: Counter[int] = Counter()
        lent: Counter[int] = Counter()
        for entry in granted:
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
        # A process on its way out or back has two entries for a moment: it is listed only once.
        listed = present | dict(reserved).keys() | {r.pid for r in here if r.state == "waiting"}
        resting = {r.pid: r.size for r in here if r.state == "suspended" and r.pid not in listed}
        card = replace(
            card,
            processes=processes,
            reserved=self._name_absent(reserved),
            waiting=tuple(self._waiters(card)),
            suspended=self._name_absent(resting.items()),
            room=max(0, self._queue.rooms[card.uuid]) if card.uuid in self._queue.rooms else None,
        )
        return _add_neighbours(card, self._next_door)

    def _waiters(self, card: Card) -> Iterator[Process]:
        """Yields those that wait for a GPU, in the order in which they will be served."""
        requests = [request for request in self._queue.requests if card.uuid in request.needs]
        for place, request in enumerate(requests, 1):
            entry = self._entries[request.entry.process, request.entry.ticket, card.uuid]
            (process,) = (
                [_process_of(entry)]
                if entry.container
                else self._name_absent([(entry.pid, entry.size)])
            )
            in_the_way = (self._keys[who] for who in self._queue.in_the_way(request, card.uuid))
            yield replace(
                process,
                place=place,
                waiting_since=entry.ticket / 1e6,
                waits_for=tuple(dict.fromkeys(in_the_way)),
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
        jobs = registry.read(registry.SlurmJob, self._names)
        return tuple(
            self._name_slurm_worker(entry, info)
            for entry in sorted(jobs, key=lambda job: job.pid)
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
            has_posted = pid in self._labels or any(entry.pid == pid for entry in self._here)
            return has_posted or procfs.in_host_namespace()
        return uses_driver

    def _is_kernel(self, info: ProcessInfo) -> bool:
        """Returns whether the process is a kernel itself, and not a process that one started."""
        if label := self._labels.get(info.pid):
            return label.role == "kernel"
        if info.pid in self._kernels:
            return True
        # This finds a server's kernels of any language. But pid 1 also inherits their orphans.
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
        # The orphan has a session of its own, but still its kernel's environment. Two kernels
        # that began as Untitled.ipynb have the same environment, and then there is no telling.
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
        label, usage = self._labels.get(process.pid), self._usage.get(process.pid)
        nearest_kernel = next((each.pid for each in lineage if self._is_kernel(each)), None)
        # A server's kernel may be a wrapper, such as `conda run`, around the real one.
        server_kernel = next((pid for pid in pids if pid in self._kernels), None)
        # Anyone can post a label, so its owner counts only if that is really an ancestor.
        claimed = label.owner if label and label.owner in pids else None
        is_lost = (process.pid, "lost") in self._noted
        role: str | None = None
        if label:
            role = label.role
        elif nearest_kernel:
            role = "kernel" if nearest_kernel == process.pid else "child"
        elif info.server:  # The process has outlived the kernel that started it.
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
            share=None if is_lost else share,  # A lost process will never resume.
            release_at=(label.release_at or None) if label else None,
            waiting_for=_awaited_work(label, info),
            host_memory=info.resident_memory(),
            gives_way=process.pid in self._yielding,
            live=usage.live if usage else None,
            cached=usage.cached if usage else None,
            suspends_at=self._noted.get((process.pid, "suspends")) or None,
            only_trims=(process.pid, "trims") in self._noted,
            trimmed=(process.pid, "trimmed") in self._noted,
            stuck=(process.pid, "stuck") in self._noted,
            lost=is_lost,
        )


# Neighbours


def _process_of(entry: Reservation) -> Process:
    """Returns all that a reservation says about its process."""
    return Process(
        entry.pid,
        None,
        entry.user,
        share=entry.size if entry.state in ("granted", "waiting", "suspended") else None,
        unknown=_NEXT_DOOR,
        container=f"{entry.container:05x}" if entry.container else None,
    )


def _add_neighbours(card: Card, entries: Sequence[Reservation]) -> Card:
    """Returns the GPU with what these entries of other containers hold, reserve or will need.

    The driver may list such a process under another pid, or not at all. The queue is left alone.
    """
    here = [r for r in entries if r.uuid == card.uuid and r.state != "waiting"]
    idle = {r.process: r.ticket / 1e6 for r in here if r.state == "yielding"}
    # One entry speaks for each process: its reservation, if it has one.
    ranked = sorted(here, key=lambda r: (r.state == "granted", r.state == "suspended", r.size))
    speakers = {r.process: r for r in ranked}
    lent, lent_in_use = Counter[Who](), Counter[Who]()
    for r in speakers.values():
        if r.owner and r.state == "granted":
            lent[r.lender] += r.size
            lent_in_use[r.lender] += r.used
    queued = {process.key for process in card.waiting}
    listed, unattributed = list(card.processes), card.unattributed or 0
    holding, reserved, suspended = [], [], []
    for who, entry in sorted(speakers.items(), key=lambda item: -item[1].used):
        process = replace(_process_of(entry), gives_way=who in idle, idle_since=idle.get(who))
        used = max(0, entry.used - lent_in_use[who])
        if twin := _twin(listed, entry.pid, used, unattributed):
            listed.remove(twin)
            is_seen = twin.started is not None  # From the host, which then knows more.
            seen = replace(twin, user=entry.user, share=process.share, gives_way=who in idle)
            holding.append(seen if is_seen else replace(process, memory=twin.memory))
        elif memory := min(used, unattributed):
            unattributed -= memory
            holding.append(replace(process, memory=memory))
        elif entry.state == "granted" and entry.size > lent[who]:
            reserved.append(replace(process, share=entry.size - lent[who]))
        elif entry.state == "suspended" and process.key not in queued:
            suspended.append(replace(process, suspended=True))
    return replace(
        card,
        processes=tuple(sorted([*listed, *holding], key=lambda process: -(process.memory or 0))),
        reserved=(*card.reserved, *reserved),
        suspended=(*card.suspended, *suspended),
    )


def _twin(listed: list[Process], pid: int, used: int, unattributed: int) -> Process | None:
    """Returns the listed process that is most likely the one with the neighbour's pid and use."""
    alike = [
        process
        for process in listed
        if used
        and (procfs.inner_pid(process.pid) == pid if process.started else used > unattributed)
    ]
    return min(alike, key=lambda process: abs((process.memory or 0) - used), default=None)
