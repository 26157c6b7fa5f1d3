"""Defines a snapshot of the machine, which every view and every plan starts from.

Sizes are bytes, and times are seconds since the epoch. A figure that is not known is ``None``.
Users get these classes from `tfalloc_magic.snapshot()`, so their fields are public.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

ComputeMode = Literal["default", "exclusive", "prohibited"]


@dataclass(frozen=True)
class Process:
    """One process's use of one GPU."""

    pid: int
    memory: int | None
    """What it holds on this GPU."""
    user: str | None = None
    command: str | None = None
    """For another user's process, only the program's name."""
    notebook: str | None = None
    """The path of the notebook that it works for."""
    started: float | None = None
    """When it started; ``None`` if it is in another container, or hidden from this user."""
    role: str | None = None
    """kernel, worker, kept, task, template, spare, or child (any other process of a notebook)."""
    kernel: int | None = None
    """The pid of the kernel or script that it works for. A kernel has its own."""
    cell: int | None = None
    """The execution count of the cell that a worker runs."""
    share: int | None = None
    """What it has reserved on this GPU, waits for, or will need to resume."""
    release_at: float | None = None
    """When an idle kept worker will be released."""
    host_memory: int | None = None
    """Its resident memory on the host."""
    unknown: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Why a field is ``None``, by its name."""
    waiting_for: str | None = None
    """The work that keeps an idle kept worker from its release, such as a thread."""
    suspended: bool = False
    """Whether its GPU state is in host memory, where it counts in ``host_memory``."""
    idle_since: float | None = None
    """When it last ran a cell or did other work. ``None`` while it is at work, and in the first
    snapshot that has it, since telling takes two looks."""
    idle_at_least: bool = False
    """Whether it may have been idle for longer: nothing but watching it tells, as for a script."""
    over_share: int | None = None
    """By how much the processes under this one's share together exceed the share on this GPU."""
    family_share: int | None = None
    """The share that is exceeded, which may belong to a process that started this one."""

    container: str | None = None
    """Set for a process of another container, to a name that only those of that container have.
    Its ``pid`` and ``kernel`` are then the pids there, and must not be used here."""
    gives_way: bool = False
    """Whether it is idle, and would suspend for another that needs the room."""
    place: int | None = None
    """A waiter's place in this GPU's queue, from 1."""
    waiting_since: float | None = None
    waits_for: tuple[str, ...] = ()
    """The `key` of each holder that is in a waiter's way, or else of each waiter ahead of it."""
    live: int | None = None
    """What its tensors take on all its GPUs. An idle kernel or kept worker tells, as it does
    ``cached``: what a trim would give back."""
    cached: int | None = None
    suspends_at: float | None = None
    """When its timer will suspend it."""
    only_trims: bool = False
    """Whether it has found that suspending would free only its cache and its reservation."""
    trimmed: bool = False
    """Whether it is suspended in that way now, and so still on the GPU."""
    stuck: bool = False
    """Whether it waits for room inside a call to the driver, which cannot be interrupted."""
    lost: bool = False
    """Whether it was suspended, and can never be resumed."""

    @property
    def key(self) -> str:
        """Tells it from the other processes of a snapshot, among which pids can repeat."""
        return f"{self.container}:{self.pid}" if self.container else str(self.pid)

    @property
    def age(self) -> float | None:
        """The seconds since it started."""
        return None if self.started is None else max(0.0, time.time() - self.started)


@dataclass(frozen=True)
class Card:
    """A whole GPU, or one MIG slice. A GPU in MIG mode appears only as its slices."""

    index: int
    """The GPU's number, as nvidia-smi counts. A slice has its parent's index."""
    uuid: str
    """Empty if the GPU has never answered."""
    name: str
    total: int | None = None
    """What processes can use: the driver's own reserve is left out."""
    used: int | None = None
    free: int | None = None
    processes: tuple[Process, ...] = ()
    """The processes that hold memory on it, largest first."""
    mig_index: int | None = None
    """The slice's number on its GPU; ``None`` for a whole GPU."""
    compute_capability: tuple[int, int] | None = None
    error: str | None = None
    """Why the GPU does not answer."""
    utilization: int | None = None
    """The load, in percent."""
    temperature: int | None = None
    """In degrees Celsius. A slice has its parent's temperature and power."""
    power: float | None = None
    """In watts, as is the limit."""
    power_limit: float | None = None
    reserved: tuple[Process, ...] = ()
    """Processes that have reserved a ``share`` and are not on the GPU yet."""
    waiting: tuple[Process, ...] = ()
    """Processes that queue for a ``share``, in the order in which they will be served."""
    unknown: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Why a field is ``None``, or ``processes`` is empty, by its name."""
    suspended: tuple[Process, ...] = ()
    """Suspended processes, which will need their ``share`` to resume. One that has begun to resume
    is in ``waiting`` or ``reserved`` instead."""
    integrated: bool = False
    """Whether its memory is the host's, as on a GB10. Then ``used`` includes the host's own use."""
    compute_mode: ComputeMode = "default"
    """How many processes may compute on it: any number, one, or none."""
    compute_pids: tuple[int, ...] = ()
    """The processes that compute on it, as opposed to those that only draw."""
    room: int | None = None
    """The memory that is neither used nor reserved, and so could go to a new share."""

    @property
    def unattributed(self) -> int | None:
        """The memory in use that the driver attributes to no process."""
        if self.used is None:
            return None
        return max(0, self.used - sum(process.memory or 0 for process in self.processes))


@dataclass(frozen=True)
class Host:
    """The machine's own memory."""

    name: str
    total: int
    used: int
    processes: tuple[Process, ...] = ()
    """Kernels and their workers, whether they use a GPU or not. See their ``host_memory``."""


@dataclass(frozen=True)
class SlurmWorker:
    """A worker that a process on this machine has asked Slurm for."""

    process: Process
    """The local process that runs its srun, with the worker's role and ``memory`` on the node."""
    job: str | None
    state: str
    """queued, starting or running."""
    node: str | None = None
    reason: str | None = None
    """Slurm's reason why it is queued."""


@dataclass(frozen=True)
class Snapshot:
    """The machine's GPUs and host memory at one moment."""

    cards: tuple[Card, ...] = ()
    error: str | None = None
    """Why there is no driver to ask."""
    driver: str | None = None
    """The driver's version."""
    host: Host | None = None
    time: float = field(default_factory=time.time, compare=False)
    slurm_workers: tuple[SlurmWorker, ...] = ()
