"""What a process and its guardian say to each other, and the process's end of that.

There is one message each way, and it says everything: the process's latest `Order`, and the
guardian's latest `Report`. Either may be sent again at any time, so a new guardian, or a new
connection, needs only the latest of each.
"""

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tfalloc_magic.boot import boot_command
from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.checkpoint import State
from tfalloc_magic.gpus.registry import Reservation
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.system.syscalls import new_fd, prctl

_MAX_SIZE = 1 << 17
_PR_SET_PTRACER = 0x59616D61
_STARTS = 3
"""An order to suspend is given up after this many guardians have ended without reading it."""


@dataclass
class Order:
    """What the process wants. It is *open* until a report has its number."""

    number: int = 0
    goal: Literal["run", "suspend", "restore"] = "run"
    """With ``restore``, the process has reserved the room. With ``run``, it knows that it runs."""
    gpus: list[str] = field(default_factory=list)
    """The UUIDs of the GPUs that it is on."""
    shares: dict[str, int] = field(default_factory=dict)
    """The bytes of its share on each GPU that has one."""
    owner: int = 0
    """For a worker, its kernel."""
    is_busy: bool = False
    """Whether somebody waits for a request, so that a stuck thread is urgent."""
    unbounded: list[str] = field(default_factory=list)
    """The GPUs on which it has no share, and so must hold still while another is restored."""
    native: set[int] = field(default_factory=set)
    """The threads that run no Python."""


@dataclass
class Report:
    """How the process stands."""

    number: int = 0
    """That of the last order which has been carried out or refused."""
    status: Literal["running", "suspended", "restoring", "lost"] = "running"
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes that have left each GPU."""
    reason: str = ""
    """Why the order was refused, or the state was lost."""
    is_lasting: bool = False
    """Whether another try would fail too."""
    seconds: float = 0.0
    """How long the restore took."""
    reservations: list[Reservation] = field(default_factory=list)
    """What the guardian has reserved for a restore that the process did not order."""


@dataclass
class Notes:
    """All that a guardian knows, in a file from which the next one carries on."""

    order: Order = field(default_factory=Order)
    report: Report = field(default_factory=Report)
    draft: Report = field(default_factory=Report)
    """The next report, as far as it is known."""
    cleared: int = 0
    """The number of the order to suspend that has passed the checks, and not been refused since."""
    state: State = State.RUNNING
    """The driver's state when it was last seen. It stands in if GetState fails."""

    @staticmethod
    def read(file: int) -> "Notes":
        data = os.pread(file, _MAX_SIZE, 0)
        return pickle.loads(data) if data else Notes()

    def write(self, file: int) -> None:
        os.pwrite(file, pickle.dumps(self), 0)


class Connection:
    """One end of a socket of whole packets."""

    def __init__(self, fd: int) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)  # Whatever `socket.setdefaulttimeout` has said.

    def send(self, message: Order | Report) -> None:
        """Sends a message. If the peer is gone, `receive` will say so."""
        with suppress(OSError):
            self.socket.send(pickle.dumps(message), socket.MSG_NOSIGNAL)

    def wait(self, timeout: float | None) -> bool:
        """Returns whether there is something to receive, within `timeout` seconds."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(None if timeout is None else timeout * 1000))

    def receive(self, flags: int = 0) -> Any:
        """Returns the next message, or None if there is none yet. Raises EOFError at the end."""
        try:
            data = self.socket.recv(_MAX_SIZE, flags | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        return pickle.loads(data)  # No data raises EOFError.


class GuardianLink:
    """Keeps a guardian running from the first order on. Its methods need `lock` to be held.

    Its thread gives each new report to `handle`, after the one before it, and then wakes those who
    wait on the lock. No other thread reads the socket, so no interrupt can drop a report.
    """

    python = sys.executable
    """The helpers' interpreter: the server's or kernel's, if this one may lack NVML's bindings."""

    def __init__(self, lock: threading.Condition, handle: Callable[[Report, Report], None]) -> None:
        self.order, self.report = Order(), Report()
        self.is_started = False
        self._lock, self._handle = lock, handle
        self._connection: Connection | None = None
        self._failures = 0
        """How many guardians have ended since the last news from one."""

    @property
    def is_open(self) -> bool:
        """Whether the last order is yet to be carried out or refused."""
        return self.report.number < self.order.number

    def start(self) -> None:
        """Starts the guardian, unless it runs. Raises OSError or RuntimeError at a limit."""
        if not self.is_started:
            self._file = new_fd()
            # The code may have changed the mask since CUDA read it.
            self._mask = ",".join(f"GPU-{uuid}" for uuid in cuda.device_uuids() or ())
            threading.Thread(target=self._run, name="tfalloc-link", daemon=True).start()
            self.is_started = True

    def give(self, goal: Literal["suspend", "restore"], **details: Any) -> None:
        """Gives a new order."""
        self.amend(number=self.order.number + 1, goal=goal, **details)

    def amend(self, **details: Any) -> None:
        """Changes the details of the order."""
        before, self.order = self.order, replace(self.order, **details)
        if self.order != before:
            self.repeat()

    def repeat(self) -> None:
        """Sends the order. A connection that is yet to be made will begin with it."""
        if self._connection:
            self._connection.send(self.order)

    def catch_up(self) -> None:
        """Waits a while for a guardian that is being replaced, or a report that is on its way."""

        def is_settled() -> bool:
            is_quiet = self._connection and not self._connection.wait(0)
            return bool(is_quiet) and self.report.status != "restoring"

        if self.report.status != "running":
            self._lock.wait_for(is_settled, timeout=5)

    def _read_reports(self, connection: Connection) -> None:
        try:
            while report := connection.receive():
                if report != self.report and report.number >= self.report.number:
                    self._failures = 0
                    self._accept(report)
        except EOFError:
            self.close()
        self._lock.notify_all()

    def _accept(self, report: Report) -> None:
        before, self.report = self.report, report
        self._lock.notify_all()
        self._handle(before, report)

    def _run(self) -> None:
        while True:
            with suppress(OSError):
                self._follow_one()
            with self._lock:
                self._failures += 1
                is_unread = Notes.read(self._file).order.number < self.order.number
                if self._failures >= _STARTS and is_unread and self.order.goal == "suspend":
                    reason = "its helper process cannot start."
                    self._accept(Report(self.order.number, reason=reason, is_lasting=True))
            time.sleep(min(60, 0.1 * 2 ** min(self._failures, 10)))

    def _follow_one(self) -> None:
        """Starts a guardian, and handles its reports until it and its script have both ended."""
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        options = {"pid": os.getpid(), "socket": far.fileno(), "file": self._file}
        with near, far:
            script = subprocess.Popen(
                boot_command(self.python, "suspension.guardian", options),
                stdin=subprocess.DEVNULL,
                env={**os.environ, MASK: self._mask},
                pass_fds=[far.fileno(), self._file],
                start_new_session=True,  # Jupyter interrupts the kernel's process group.
            )
            connection = Connection(near.detach())
        # Where Yama is on, only an ancestor may otherwise see where our threads wait.
        prctl(_PR_SET_PTRACER, script.pid)
        with self._lock:
            self._connection = connection
            self.repeat()
            self._lock.notify_all()
        while self._connection:
            connection.wait(None)
            with self._lock:
                self._read_reports(connection)
        script.wait()

    def close(self) -> None:
        """Closes the connection. A forked child must, or the guardian would outlive the parent."""
        if connection := self._connection:
            self._connection = None
            connection.socket.close()
