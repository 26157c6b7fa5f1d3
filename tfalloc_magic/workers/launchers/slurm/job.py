"""The kernel's end of a worker that runs under srun."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.environment import worker_environment
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.workers.channel import Message, wait_for
from tfalloc_magic.workers.handle import WORKER_SETTINGS, Handle, Memory
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.slurm import folder
from tfalloc_magic.workers.launchers.slurm.request import request_for
from tfalloc_magic.workers.launchers.slurm.tunnel import Tunnel
from tfalloc_magic.workers.launchers.templates import boot_command, this_front
from tfalloc_magic.workers.request import Audience, failure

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
    r"CANCELLED AT|Job allocation \d+ has been revoked|Force Terminated|Job step aborted": (
        "CANCELLED",
        "someone cancelled it, as with scancel",
    ),
}


class Job(Handle):
    def __init__(self, settings: Settings, shared: folder.SharedFiles | None) -> None:
        self._request = request_for(settings, worker_environment())
        self.id = ""
        self._log = ""
        self._memory = Memory(None, None)
        self._exit: Message | None = None
        self._log_ended = self._closed = False
        with ExitStack() as on_failure:
            self._folder = folder.new_folder()
            on_failure.callback(folder.remove, self._folder)
            agent = boot_command(
                sys.executable,
                "launchers.slurm.node",
                folder=str(self._folder),
                settings=self._request.on_node.pick([*WORKER_SETTINGS, "wait", "tail"]).words(),
                front=this_front(),
            )
            guard = boot_command(
                sys.executable,
                "launchers.slurm.supervisor",
                owner=os.getpid(),
                command=[*self._request.arguments, *agent],
                folders=[str(self._folder), *([str(shared.folder)] if shared else [])],
            )
            pipe = subprocess.PIPE
            self._guard = guard_process = subprocess.Popen(
                guard,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=self._request.environment,
                start_new_session=True,  # srun takes two SIGINTs as the order to cancel.
            )
            on_failure.pop_all()
        assert guard_process.stdin and guard_process.stdout and guard_process.stderr
        self._pipes = guard_process.stdin, guard_process.stdout, guard_process.stderr
        write, read, self._log_fd = (pipe.fileno() for pipe in self._pipes)
        os.set_blocking(self._log_fd, False)
        self._tunnel = Tunnel(read, write, self._folder, shared.store if shared else folder.store)

    def post(self, message: Message) -> None:
        self._tunnel.post(message)

    def signal(self, number: int) -> None:
        self.post(Message("signal", {"number": number}))

    def memory(self) -> Memory:
        return self._memory

    def next_event(self, timeout: float | None, wake: int | None = None) -> Message | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        tunnel = self._tunnel
        while not self._exit:
            if event := tunnel.take():
                if event.kind == "memory":
                    self._memory = Memory(**event.data)
                elif event.kind == "exit":
                    self._exit = self._ending(event)
                else:
                    return event
            elif tunnel.ended:
                self._exit = self._ending(None)
            else:
                watched = [tunnel.read_fd, *([] if self._log_ended else [self._log_fd])]
                left = None if deadline is None else deadline - time.monotonic()
                blocked = [tunnel.write_fd] if tunnel.backlog else []
                ready = wait_for(watched + ([] if wake is None else [wake]), blocked, left)
                if not ready or wake in ready:
                    return None
                self._read_log()
                tunnel.push()
                tunnel.pull()
        return self._exit

    def _read_log(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._log_fd, 1 << 16):
                self._log = (self._log + data.decode(errors="replace"))[-8000:]
            self._log_ended = True
        if not self.id and (queued := re.search(r"job (\d+) queued", self._log)):
            self.id = queued[1]

    def _ending(self, reported: Message | None) -> Message:
        """Slurm ends a job with signals, so its own word comes before the worker's."""
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(10)
        self._read_log()
        if reported and reported.data["code"] == 0:
            return reported
        name = f"job {self.id}" if self.id else "the job"
        log = "\n".join([*self._tunnel.stray, self._log.strip()]).strip()
        for pattern, (state, meaning) in _ENDINGS.items():
            if re.search(pattern, log, re.IGNORECASE):
                reason = f"Slurm ended {name} as {state}: {meaning}."
                break
        else:
            if reported:
                return reported
            reason = f"Slurm {'ended' if self.pid else 'could not run'} {name}:\n{log}"
            if "execve()" in log or "can't open file" in log:
                reason += "\nThe node must see this Python and tfalloc_magic at the same paths."
            elif re.search(r"gres|generic resource|node configuration", log, re.IGNORECASE):
                reason += "\nA worker asks for one GPU unless gpu= says otherwise, as in gpu=none."
        return Message("exit", {"code": 1, "reason": reason})

    def why_queued(self) -> str:
        if self._request.is_step and "step creation" in self._log.lower():
            return "Waiting for free resources in this Slurm allocation"
        if not self.id:
            return "Asking Slurm for a node"
        reason = self._ask_slurm("squeue", "--noheader", "--format=%r", f"--jobs={self.id}")
        return f"Slurm job {self.id} is queued" + (
            f": {reason}" if reason not in ("", "None") else ""
        )

    def _ask_slurm(self, command: str, *arguments: str) -> str:
        environment = self._request.environment
        if program := shutil.which(command, path=environment.get("PATH")):
            with suppress(OSError, subprocess.TimeoutExpired):
                return subprocess.run(
                    [program, *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=5,
                    start_new_session=True,
                ).stdout.strip()
        return ""

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._guard.poll() is None:
                self._guard.terminate()
                self._pipes[0].close()
                # Whatever srun still has to pass on must be read, or it cannot end.
                while self._guard.poll() is None:
                    time.sleep(0.02)
                    self._tunnel.pull()
                    self._read_log()
        finally:
            for pipe in self._pipes:
                pipe.close()
            folder.remove(self._folder)


def launch_on_slurm(
    settings: Settings,
    audience: Audience,
    interrupts: Interrupts,
    shared: folder.SharedFiles | None,
) -> Job:
    job = Job(settings, shared)
    try:
        _await_ready(job, audience, interrupts)
    except BaseException:
        job.close()
        raise
    return job


def _await_ready(job: Job, audience: Audience, interrupts: Interrupts) -> None:
    began = time.monotonic()
    next_question = began + 0.5
    while True:
        interrupts.check()
        event = job.next_event(0.1)
        if event is None:
            if not job.place and time.monotonic() > next_question:
                audience.waiting(job.why_queued())
                # The longer the wait, the less often we trouble the controller.
                now = time.monotonic()
                next_question = now + min(30, 1 + (now - began) / 5)
        elif event.kind == "node":
            job.id = event.data["job"]
            job.place = f"on {event.data['host']} (Slurm job {job.id})"
        elif event.kind == "waiting":
            audience.waiting(event.data["what"])
        elif event.kind == "ready":
            job.pid, job.python = event.data["pid"], tuple(event.data["python"])
            job.plan = Plan.from_json(event.data["plan"])
            return
        elif event.kind == "failed":
            raise failure(event)
        elif event.kind == "exit":
            raise WorkerError(event.data.get("reason", "The worker ended before it was ready."))
        else:
            audience.hear(event, job)
