"""Follows a worker that runs under srun, and explains why Slurm ended its job or refused it."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import WorkerError
from tfalloc_magic.gpus.registry import Note, Posting, SlurmJob, read
from tfalloc_magic.isolation.slurm.request import request_for
from tfalloc_magic.isolation.slurm.tunnel import SharedFiles, Tunnel, new_folder, remove_folder
from tfalloc_magic.isolation.values import hashing
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.channel import wait_for
from tfalloc_magic.isolation.workers.handle import Handle, Listener, await_ready
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.local import working_folder
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.shares.environment import worker_environment
from tfalloc_magic.system.frontend import current_frontend

# What srun prints when Slurm ends a job, with the job's state and what that means.
_ENDINGS = {
    r"DUE TO TIME LIMIT|exceeded its time limit": (
        "TIMEOUT",
        'it reached its time limit. Ask for more with srun="--time=MINUTES"',
    ),
    r"oom[-_]kill|Out Of Memory|exceeded (job |step |virtual )?memory limit": (
        "OUT_OF_MEMORY",
        'it used more memory than it had asked for. Ask for more with srun="--mem=SIZE"',
    ),
    r"DUE TO PREEMPTION": ("PREEMPTED", "a job of higher priority took its place"),
    r"DUE TO NODE FAILURE|Node failure": ("NODE_FAIL", "its node failed"),
    # srun says that it has aborted or terminated a step after any failure, so that is no sign.
    r"CANCELLED AT|Job allocation \d+ has been revoked": (
        "CANCELLED",
        "someone cancelled it, as with scancel",
    ),
}
_LAUNCH_FAILURE = re.compile(r"launch .*failed|Unable to (create step|allocate resources)")
_ROUTINE = re.compile(r"Job step aborted|queued and waiting|has been allocated resources")


def _state_and_cause(job: str, log: str) -> str | None:
    """Returns how Slurm ended the job, if the log shows that it did."""
    if _LAUNCH_FAILURE.search(log):  # Slurm words its clean-up as a cancellation.
        return None
    for pattern, (state, meaning) in _ENDINGS.items():
        if re.search(pattern, log, re.IGNORECASE):
            return f"Slurm ended {job} as {state}: {meaning}.\n{_own_words(log)}"
    return None


def _failure(job: str, log: str, has_started: bool) -> str:
    """Returns Slurm's own words for any other end, with advice where they are hard to act on."""
    reason = f"Slurm {'ended' if has_started else 'could not run'} {job}:\n{_own_words(log)}"
    if "execve()" in log or "can't open file" in log:
        reason += "\nThe node must see this Python and tfalloc_magic at the same paths."
    elif re.search(r"gres|generic resource|node configuration", log, re.IGNORECASE):
        reason += "\nA worker asks for one GPU unless gpu= says otherwise, as in gpu=none."
    return reason


def _own_words(log: str) -> str:
    lines = dict.fromkeys(line for line in log.splitlines() if not _ROUTINE.search(line))
    return "\n".join(lines) or log


_workers_by_node: Counter[int] = Counter()
_lock = threading.Lock()


@contextmanager
def _emptiest_node(nodes: int) -> Iterator[int]:
    """Yields the number of the node that has the fewest of this process's workers."""
    with _lock:
        node = min(range(nodes), key=_workers_by_node.__getitem__)
        _workers_by_node[node] += 1
    try:
        yield node
    finally:
        with _lock:
            _workers_by_node[node] -= 1


class Job(Handle):
    """One run of srun, whose one task is the agent in node.py."""

    def __init__(self, settings: Settings, shared: SharedFiles | None) -> None:
        self._request = request_for(settings, {**worker_environment(), **hashing.environment()})
        self.id = self._log = ""
        self._memory = protocol.Memory()
        self._exit: protocol.Exited | None = None
        self._log_ended = self._closed = False
        self._began = time.monotonic()
        self._next_question = self._began + 0.5
        with ExitStack() as resources:
            self._folder = new_folder()
            resources.callback(remove_folder, self._folder)
            node = resources.enter_context(_emptiest_node(self._request.nodes))
            self._supervisor = process = subprocess.Popen(
                self._command(shared, node),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._request.environment,
                cwd=working_folder(if_deleted="/"),
                start_new_session=True,  # srun takes two SIGINTs as the order to cancel.
            )
            self._resources = resources.pop_all()
        self._entry = SlurmJob(process.pid)
        self._posting: Posting | None = None
        self._show()
        assert process.stdin and process.stdout and process.stderr
        self._pipes = process.stdin, process.stdout, process.stderr
        write, read, self._log_fd = (pipe.fileno() for pipe in self._pipes)
        os.set_blocking(self._log_fd, False)
        self._tunnel = Tunnel(read, write, self._folder, shared)

    def _command(self, shared: SharedFiles | None, node: int) -> list[str]:
        """Returns the command of the supervisor, which runs srun, which runs the agent."""
        own = str(self._folder)
        words = self._request.on_node.pick([*Scope.WORKER.keys, "wait", "tail"]).words()
        on_node = {
            "folder": own,
            "settings": words,
            "frontend": current_frontend(),
            "gpus_to_pick": self._request.gpus_to_pick,
        }
        place = [f"--relative={node}"] if self._request.nodes > 1 else []
        agent = boot_command(sys.executable, "isolation.slurm.node", on_node)
        options = {
            "owner": os.getpid(),
            "command": [*self._request.arguments, *place, *agent],
            "folders": [own, str(shared.folder())] if shared else [own],
        }
        return boot_command(sys.executable, "isolation.slurm.supervisor", options)

    def _show(self, **changes: Any) -> None:
        """Updates what this machine's monitor shows of the worker."""
        entry = replace(self._entry, job=int(self.id) if self.id.isdecimal() else 0, **changes)
        if self._closed or (self._posting and entry == self._entry):
            return
        with suppress(OSError):  # With no descriptor left, the old entry stays.
            previous, self._posting, self._entry = self._posting, Posting(entry), entry
            if previous:
                previous.withdraw()

    def post(self, message: protocol.Message) -> None:
        if isinstance(message, protocol.SetLabel):  # Each request to a ready worker has one.
            label = message
            self._show(
                state="running", role=label.role, cell=label.cell, release_at=label.release_at
            )
        self._tunnel.post(message)

    def signal(self, number: int) -> None:
        self.post(protocol.Signal(number))

    def memory(self) -> protocol.Memory:
        return self._memory

    def next_event(self, timeout: float | None, wake: int | None = None) -> protocol.Message | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        tunnel = self._tunnel
        while not self._exit:
            match event := tunnel.take():
                case protocol.Memory():
                    self._memory = event
                    self._show(memory=event.gpu or 0)
                case protocol.NodeAssigned(host, job):
                    self.id, self.place = job, f"on {host} (Slurm job {job})"
                    self._show(state="starting", detail=host)
                case protocol.Exited():
                    self._exit = self._ending(event)
                case protocol.Message():
                    return event
                case None if tunnel.ended:
                    self._exit = self._ending(None)
                case None:
                    watched = [tunnel.read_fd, *([] if self._log_ended else [self._log_fd])]
                    left = None if deadline is None else deadline - time.monotonic()
                    blocked = [tunnel.write_fd] if tunnel.outbox else []
                    ready = wait_for(watched + ([] if wake is None else [wake]), blocked, left)
                    if not ready or wake in ready:
                        return None
                    self._read_log()
                    tunnel.push()
                    tunnel.pull()
        return self._exit

    def _read_log(self) -> None:
        """Keeps the end of srun's own output, where a queued job's number first appears."""
        with suppress(BlockingIOError):
            while data := os.read(self._log_fd, 1 << 16):
                self._log = (self._log + data.decode(errors="replace"))[-8000:]
            self._log_ended = True
        if not self.id and (queued := re.search(r"job (\d+) queued", self._log)):
            self.id = queued[1]
            self._show()

    def _ending(self, reported: protocol.Exited | None) -> protocol.Exited:
        """Explains the end. Slurm ends a job by signals, so its log outranks the worker's."""
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(10)
        self._read_log()
        if reported and reported.code == 0:
            return reported
        name = f"job {self.id}" if self.id else "the job"
        log = "\n".join([*self._tunnel.stray, self._log.strip()]).strip()
        if any(note.kind == "stopped" and note.pid == self._entry.pid for note in read(Note)):
            return protocol.Exited(1, reason=f"Slurm {name} was stopped from the GPU sidebar.")
        if reason := _state_and_cause(name, log):
            return protocol.Exited(1, reason=reason)
        return reported or protocol.Exited(1, reason=_failure(name, log, bool(self.pid)))

    def waiting_for(self) -> str | None:
        now = time.monotonic()
        if self.place or now < self._next_question:
            return None
        # The longer the wait, the less often we trouble the controller.
        self._next_question = now + min(30, 1 + (now - self._began) / 5)
        if self._request.is_step and "step creation" in self._log.lower():
            return "Waiting for free resources in this Slurm allocation"
        if not self.id:
            return "Asking Slurm for a node"
        reason = self._why_queued()
        self._show(detail=reason)
        return f"Slurm job {self.id} is queued" + (f": {reason}" if reason else "")

    def _why_queued(self) -> str:
        """Returns squeue's reason, or "" if squeue has none, is missing or is slow."""
        with suppress(OSError, subprocess.TimeoutExpired):
            reason = subprocess.run(
                ["squeue", "--noheader", "--format=%r", f"--jobs={self.id}"],
                env=self._request.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=5,
                start_new_session=True,
            ).stdout.strip()
            return "" if reason == "None" else reason
        return ""

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._supervisor.poll() is None:
                self._supervisor.terminate()
                self._pipes[0].close()
                # Whatever srun still has to pass on must be read, or it cannot end.
                while self._supervisor.poll() is None:
                    time.sleep(0.02)
                    self._tunnel.pull()
                    self._read_log()
        finally:
            for pipe in self._pipes:
                pipe.close()
            if self._posting:
                self._posting.withdraw()
            self._resources.close()


def launch_on_slurm(
    settings: Settings, listener: Listener, interrupts: Interrupts, shared: SharedFiles | None
) -> Job:
    """Returns a worker on a Slurm node that is ready, after any time in the queue."""
    job = Job(settings, shared)
    if ended := await_ready(job, listener, interrupts):
        raise WorkerError(ended.reason or "The worker ended before it was ready.")
    return job
