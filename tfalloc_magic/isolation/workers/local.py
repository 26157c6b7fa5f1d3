"""Starts a worker on this machine, and follows it.

launch_here    reserves the share, takes a worker from the right template, and sends `Start`
Template       the owner's end of one template, which has at most one spare worker
LocalHandle    the owner's end of one worker: its channel, its pipes and its lifeline
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.machinery import PathFinder

from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import WorkerError
from tfalloc_magic.isolation.frameworks import preloading
from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
from tfalloc_magic.isolation.values import hashing
from tfalloc_magic.isolation.workers import borrowing, exit_reasons, protocol
from tfalloc_magic.isolation.workers.borrowing import Connect, WantTemplate
from tfalloc_magic.isolation.workers.channel import Channel, channel_pair, close_all, wait_for
from tfalloc_magic.isolation.workers.handle import IMPORTING, Handle, Listener, await_ready
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.process import supervisor as descendants
from tfalloc_magic.isolation.workers.protocol import Devices, TemplateOptions
from tfalloc_magic.settings import Scope, Settings
from tfalloc_magic.shares.environment import (
    MASK,
    find_python,
    find_site,
    import_environment,
    worker_environment,
)
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system import procfs
from tfalloc_magic.system.frontend import Frontend, current_frontend
from tfalloc_magic.system.syscalls import new_fd

_PIPE_SIZE = 1 << 16
_KILL_PATIENCE = 60
"""Seconds to wait for a killed worker. One that hangs in the driver cannot die."""


class LocalHandle(Handle):
    """A fork of a template. `template_exit` waits for the template to end, and says how it did."""

    def __init__(
        self,
        channel: Channel,
        lifeline: Channel,
        pipes: dict[int, str],
        template_exit: Callable[[], protocol.Exited],
    ) -> None:
        self._channel, self._lifeline, self._pipes = channel, lifeline, pipes
        self._template_exit = template_exit
        self._output: deque[protocol.Message] = deque()
        self._exit: protocol.Message | None = None
        self._last_read = 0.0
        self._is_first = self._closed = False
        self.release_share: Callable[[], None] = lambda: None
        self.prepare_next: Callable[[], None] = lambda: None
        """Has the template make a spare for the same GPUs."""
        self.on_imported: Callable[[list[str]], None] = lambda names: None

    def post(self, message: protocol.Message) -> None:
        self._channel.post(message)

    def mark_busy(self, is_first: bool) -> None:
        """Tells the template that this worker has work. A first worker may wait for the import."""
        self._is_first = is_first
        self._lifeline.post(protocol.MarkBusy())

    def waiting_for(self) -> str | None:
        return IMPORTING if self._is_first and not self.pid else None

    def signal(self, number: int) -> None:
        # The template sends the signal, since only a parent knows that the pid has not been reused.
        if not self._closed:
            self._lifeline.post(protocol.Signal(number))

    def next_event(self, timeout: float | None, wake: int | None = None) -> protocol.Message | None:
        # A worker sends a message only when its pipes are empty. What is in the pipes once a
        # message is here was printed later, so the channel comes first, and the exit last.
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._output:
                return self._output.popleft()
            if message := self._channel.take():
                match message:
                    case protocol.ReservesItself(plan):
                        self.plan = plan or self.plan
                        self.release_share()
                    case protocol.Imported(names):
                        self.on_imported(names)
                    case WantTemplate():
                        _lend(message)
                    case _:
                        return message
                continue
            watched = [c.fd for c in (self._channel, self._lifeline) if not c.ended]
            watched += [*self._pipes, *([] if wake is None else [wake])]
            left = None if deadline is None else deadline - time.monotonic()
            blocked = [self._channel.fd] if self._channel.outbox else []
            ready = wait_for(watched, blocked, 0 if self._exit else left)
            self._channel.push()
            if wake in ready:
                return None
            if self._channel.pull() or self._read_pipes(ready):
                continue
            if self._exit:
                return self._exit
            self._read_lifeline()
            if not ready and not self._exit:
                return None

    def _read_pipes(self, ready: set[int]) -> bool:
        """Queues what the ready pipes hold, and returns whether there were any."""
        readable = [pipe for pipe in self._pipes if pipe in ready]
        if readable and time.monotonic() - self._last_read < 0.0005:
            time.sleep(0.001)  # Lets a flood gather, or each line would wake us.
        for pipe in readable:
            if data := os.read(pipe, _PIPE_SIZE):
                self._output.append(protocol.Printed(self._pipes[pipe], data))
            else:
                del self._pipes[pipe]
                os.close(pipe)
            self._last_read = time.monotonic()
        return bool(readable)

    def _read_lifeline(self) -> None:
        self._lifeline.pull()
        self._exit = self._lifeline.take()
        if not self._exit and self._lifeline.ended:
            self._exit = self._template_exit()

    def memory(self) -> protocol.Memory:
        from tfalloc_magic.gpus.sampler import memory_of  # Only a worker on a GPU needs NVML.

        pages = procfs.read(self.pid, "statm").split()
        host = int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else None
        gpu = memory_of(descendants.family(self.pid)) if self.plan.on_gpu else None
        return protocol.Memory(gpu, host)

    def abandon(self) -> None:
        """Closes without waiting. The template ends a worker whose lifeline has closed."""
        if not self._closed:
            self._closed = True
            self._channel.close()
            self._lifeline.close()
            while self._pipes:
                os.close(self._pipes.popitem()[0])
            self.release_share()

    def close(self) -> None:
        try:
            if self.pid and not self._closed and not self._exit:
                self.signal(signal.SIGKILL)
                deadline = time.monotonic() + _KILL_PATIENCE
                while not self._exit and time.monotonic() < deadline:
                    wait_for([self._lifeline.fd], [], 1)
                    self._read_lifeline()
        finally:
            self.abandon()


# Templates

_MAX_TEMPLATES = 3
_IDLE_LIMIT = 600.0
_NEEDS = ["cloudpickle", "tblib", "numpy"]
_LOG_TAIL = 4096


@dataclass(frozen=True)
class TemplateKey:
    """All that a template cannot change once it has imported its frameworks."""

    python: str
    site: str | None
    frontend: Frontend
    variables: frozenset[tuple[str, str]]
    origin: str | None
    """Where this process would find TensorFlow, which a change to its path can move."""
    frameworks: tuple[str, ...]
    """The modules that the template imports."""
    environment: dict[str, str] = field(compare=False, repr=False)
    """What the template starts with. Of this, only `variables` tells two templates apart."""

    @classmethod
    def of(cls, settings: Settings, frontend: Frontend) -> TemplateKey:
        """Returns the key of the template that these settings need."""
        origin = None
        if not settings.python:
            with suppress(ValueError, ImportError):
                origin = getattr(PathFinder.find_spec("tensorflow"), "origin", None)
        variables = environment_for(settings)
        if borrowing.lender:
            variables = borrowing.lender.without_own(variables) | import_environment(settings)
        variables = variables | preloading.presets() | hashing.environment()
        return cls(
            find_python(settings.python) if settings.python else sys.executable,
            find_site(settings.path) if settings.path else None,
            frontend,
            frozenset(v for v in variables.items() if preloading.is_read_at_import(v[0])),
            origin,
            preloading.wanted(variables),
            variables,
        )

    def sys_path(self) -> list[str] | None:
        """Returns this process's path, or None for another interpreter, which has its own."""
        if self.python != sys.executable:
            return None
        return [str(entry) for entry in (self.site, *sys.path) if isinstance(entry, str)]


def environment_for(settings: Settings) -> dict[str, str]:
    """Returns a worker's environment. Another interpreter's is as if it had been activated."""
    variables = {**worker_environment(), **import_environment(settings)}
    if settings.python and (python := find_python(settings.python)) != sys.executable:
        variables.pop("PYTHONHOME", None)
        folders = os.path.dirname(python), variables.get("PATH", os.defpath)
        variables["PATH"] = os.pathsep.join(folders)
    return variables


def working_folder(if_deleted: str) -> str:
    """Returns this process's working folder, or else the substitute."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return if_deleted


class Template:
    """The owner's end of one template. Requests queue until it has imported TensorFlow."""

    def __init__(self, key: TemplateKey) -> None:
        self.environment: Mapping[str, str | None] = key.environment
        """What its workers inherit. None stands for a value that is not known here."""
        self.used = False
        self._spare: LocalHandle | None = None
        self._spare_devices: Devices | None = None
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._exit = protocol.Exited(None)
        self._start(key)

    def _start(self, key: TemplateKey) -> None:
        with ExitStack() as always, ExitStack() as on_failure:
            self._control, control = channel_pair()
            always.callback(os.close, control)
            on_failure.callback(self._control.close)
            log = new_fd()
            on_failure.callback(os.close, log)
            # Without the working folder, whose files could shadow a module of the template's.
            path = key.sys_path() and [entry for entry in key.sys_path() or () if entry]
            idle = float(os.environ.get("_TFALLOC_TEMPLATE_IDLE", _IDLE_LIMIT))
            options = TemplateOptions(
                os.getpid(), control, key.frontend, path, key.site, idle, list(key.frameworks)
            )
            needs = _NEEDS if key.frontend == "script" else [*_NEEDS, "ipykernel"]
            supervisor = subprocess.Popen(
                boot_command(
                    key.python, "isolation.workers.process.template", asdict(options), needs
                ),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[control],
                env=key.environment,
                cwd=working_folder(if_deleted="/"),
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )
            threading.Thread(
                target=self._await_end, args=(supervisor, log), name="tfalloc-template", daemon=True
            ).start()
            on_failure.pop_all()

    def _await_end(self, supervisor: subprocess.Popen[bytes], log: int) -> None:
        """Reaps the supervisor, on a thread of its own, and keeps the end of the log."""
        xla_cache.prune()  # Pruning may be slow, and nothing waits for this thread.
        status = supervisor.wait()
        text = os.pread(log, _LOG_TAIL, max(0, os.fstat(log).st_size - _LOG_TAIL))
        self._exit = protocol.Exited(None, text.decode(errors="replace"), status)
        os.close(log)
        self.retire()
        self._ended.set()

    def _exit_event(self) -> protocol.Exited:
        self._ended.wait(30)
        return self._exit

    @property
    def usable(self) -> bool:
        """Whether the template can still be asked for workers."""
        return not self._control.ended

    def retire(self) -> None:
        """Lets the template exit when its last busy worker has."""
        with self._lock:
            self._drop_spare()
            self._control.close()

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare.abandon()
            self._spare = None

    def _fork(self) -> LocalHandle:
        """Asks for a worker. If the template has ended, the handle's first event says so."""
        theirs: list[int] = []
        with ExitStack() as on_failure:
            on_failure.callback(close_all, theirs)
            channel, far = channel_pair()
            theirs.append(far)
            on_failure.callback(channel.close)
            pipes = {}
            for stream in ("stdout", "stderr"):
                near, far = os.pipe()
                theirs.append(far)
                on_failure.callback(os.close, near)
                pipes[near] = stream
            lifeline, far = channel_pair()
            theirs.append(far)
            on_failure.pop_all()
        if self.usable:
            self._control.post(protocol.Fork(theirs))
        else:
            close_all(theirs)
        return LocalHandle(channel, lifeline, pipes, self._exit_event)

    def take(self, devices: Devices) -> LocalHandle:
        """Returns the spare, if it can still use these devices, or else a new fork."""
        with self._lock:
            if self._spare_devices not in (None, devices):
                self._drop_spare()
            handle, self._spare = self._spare or self._fork(), None
            handle.mark_busy(is_first=not self.used)
            self.used = True
            return handle

    def connect(self, fds: list[int]) -> None:
        """Passes on the control channel of a worker that borrows this template."""
        with self._lock:
            self.used = True
            self._control.post(Connect(fds))

    def make_spare(self, devices: Devices | None = None) -> None:
        """Forks a worker for the next cell. Given the `devices`, the worker lists them now."""
        with self._lock, suppress(OSError):
            if not self._spare and self.usable:
                self._spare, self._spare_devices = self._fork(), devices
                self._spare.post(protocol.Prepare(devices))


class BorrowedTemplate(Template):
    """A worker's end of a template of its owner's."""

    def _start(self, key: TemplateKey) -> None:
        assert borrowing.lender is not None
        self._control, control = channel_pair()
        self.environment = dict.fromkeys([*borrowing.lender.at_start, *borrowing.lender.when_ready])
        self._ended.set()  # Only the owner learns how the template ends.
        borrowing.lender.send(WantTemplate([control], key))

    @property
    def usable(self) -> bool:
        with self._lock:
            self._control.pull()  # A template never writes, so this finds only the stream's end.
        return super().usable


_templates: dict[TemplateKey, Template] = {}
"""The least recently used comes first."""
_lock = threading.Lock()


def _forget_in_child() -> None:
    global _lock
    _templates.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


def _lend(wish: WantTemplate) -> None:
    """Connects a worker to a template. If that fails, the worker starts one of its own."""
    with suppress(OSError, RuntimeError), _template(wish.key) as template:
        template.connect([wish.fds.pop() for _ in list(wish.fds)])
    close_all(wish.fds)


@contextmanager
def _template(key: TemplateKey) -> Iterator[Template]:
    """Yields the template, which it starts if need be. No template is retired during the block."""
    with _lock:
        template = _templates.pop(key, None)
        for other in list(_templates):
            if not _templates[other].used or len(_templates) >= _MAX_TEMPLATES:
                _templates.pop(other).retire()
        if template is None or not template.usable:
            # Once a borrowed template has ended, only one of our own can say what fails.
            kind = BorrowedTemplate if borrowing.lender and template is None else Template
            template = kind(key)
        _templates[key] = template
        yield template


def warm(settings: Settings) -> None:
    """Starts the template that the next cell will need. Nothing here starts CUDA."""
    if settings.on != "slurm":
        with _template(TemplateKey.of(settings, current_frontend())) as template:
            template.make_spare()


def preload_next(names: list[str], settings: Settings, frontend: Frontend) -> None:
    """Starts a template that also has the frameworks which a worker had to import itself."""
    preloading.note_imports(names)
    # If this fails, the next cell will say why.
    with suppress(OSError, ValueError), _template(TemplateKey.of(settings, frontend)):
        pass


# Starting a worker

_TRIES = 3
_GAVE_UP = (1, 2)
"""The statuses with which a template ends by itself, as when a library is missing."""


def launch_here(
    settings: Settings, listener: Listener, interrupts: Interrupts, frontend: Frontend
) -> LocalHandle:
    """Returns a worker that is ready. Its share is reserved until it is closed."""
    key = TemplateKey.of(settings, frontend)
    with _template(key):
        pass  # The template can import TensorFlow while we queue for the GPU.
    claim = this_process.hold.claim_for_worker(
        settings, on_wait=listener.on_wait, cancelled=lambda: interrupts.requested
    )
    try:
        # A spare or a template may have ended while it waited, which costs only another try.
        for tries_left in reversed(range(_TRIES)):
            handle = _fork(key, settings, claim.plan)
            if not (ended := await_ready(handle, listener, interrupts)):
                break
            if ended.template_status in _GAVE_UP or not tries_left:
                raise WorkerError(exit_reasons.explain_start(ended))
    except BaseException:
        claim.release()
        raise
    handle.release_share = claim.release
    claim.assign(handle.pid)
    return handle


def _fork(key: TemplateKey, settings: Settings, plan: Plan) -> LocalHandle:
    """Takes a worker from the template, and sends it `Start`."""
    wanted = environment_for(settings)
    hardware = ",".join(sorted({grant.name for grant in plan.grants}))
    devices = Devices(wanted.get(MASK) if plan.mask is None else plan.mask, hardware)
    folder = working_folder(if_deleted=f"/proc/{os.getpid()}/cwd")  # This name still leads there.
    surroundings = folder, list(map(str, sys.argv)), procfs.umask(), key.sys_path()
    with _template(key) as template:
        handle = template.take(devices)
    handle.prepare_next = lambda: template.make_spare(devices if plan.on_gpu else None)
    handle.on_imported = lambda names: preload_next(names, settings, key.frontend)
    # A spare has set the mask by itself, so the mask is always sent.
    changed = {MASK, *(name for name, _ in wanted.items() ^ template.environment.items())}
    environment = {name: wanted.get(name) for name in changed}
    own = settings.pick([*Scope.WORKER.keys, "tail", "suspend", "keep"])
    handle.post(protocol.Start(environment, *surroundings, hardware, plan, own))
    return handle
