"""Keeps this process's templates, each with at most one spare worker."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.machinery import PathFinder

from tfalloc_magic.boot import boot_command
from tfalloc_magic.frameworks.import_variables import is_read_at_import
from tfalloc_magic.frameworks.tensorflow import xla_cache
from tfalloc_magic.frontend import Frontend, current_frontend
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.environment import (
    find_python,
    find_site,
    import_environment,
    worker_environment,
)
from tfalloc_magic.transfer.wire.payload import new_fd
from tfalloc_magic.workers import borrowing, protocol
from tfalloc_magic.workers.borrowing import Connect, WantTemplate
from tfalloc_magic.workers.channel import channel_pair, close_all
from tfalloc_magic.workers.launchers import preloads
from tfalloc_magic.workers.launchers.local_handle import LocalHandle
from tfalloc_magic.workers.message_parts import Devices, TemplateOptions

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
    """The modules that it imports."""

    @classmethod
    def of(cls, settings: Settings, frontend: Frontend) -> TemplateKey:
        """Returns the key of the template that these settings need."""
        origin = None
        if not settings.python:
            with suppress(ValueError, ImportError):
                origin = getattr(PathFinder.find_spec("tensorflow"), "origin", None)
        variables = _template_environment(settings)
        return cls(
            find_python(settings.python) if settings.python else sys.executable,
            find_site(settings.path) if settings.path else None,
            frontend,
            frozenset(v for v in variables.items() if is_read_at_import(v[0])),
            origin,
            preloads.wanted(variables),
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


def _template_environment(settings: Settings) -> dict[str, str]:
    variables = environment_for(settings)
    if borrowing.lender:
        variables = borrowing.lender.without_own(variables) | import_environment(settings)
    return variables | preloads.presets()


def starting_folder() -> str:
    """Returns where to start a helper process, which needs a working folder that still exists."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


class Template:
    """The owner's end of one template. Requests queue until it has imported TensorFlow."""

    def __init__(self, key: TemplateKey, environment: dict[str, str]) -> None:
        self.environment: Mapping[str, str | None] = environment
        """What its workers inherit. None stands for a value that is not known here."""
        self.used = False
        self._spare: LocalHandle | None = None
        self._spare_devices: Devices | None = None
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._exit = protocol.Exited(None)
        self._start(key, environment)

    def _start(self, key: TemplateKey, environment: dict[str, str]) -> None:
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
                boot_command(key.python, "workers.process.template", asdict(options), needs),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[control],
                env=environment,
                cwd=starting_folder(),
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
            )
            threading.Thread(
                target=self._await_end, args=(supervisor, log), name="tfalloc-template", daemon=True
            ).start()
            on_failure.pop_all()

    def _await_end(self, supervisor: subprocess.Popen[bytes], log: int) -> None:
        """Reaps the supervisor, on a thread of its own, and keeps the end of the log."""
        xla_cache.prune()  # Here, as it may be slow and nothing waits for it.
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
        """Whether it can still be asked for workers."""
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
        """Forks a worker for the next cell. Given the `devices`, it lists them now."""
        with self._lock, suppress(OSError):
            if not self._spare and self.usable:
                self._spare, self._spare_devices = self._fork(), devices
                self._spare.post(protocol.Prepare(devices))


class BorrowedTemplate(Template):
    """A worker's end of a template of its owner's."""

    def _start(self, key: TemplateKey, environment: dict[str, str]) -> None:
        assert borrowing.lender is not None
        self._control, control = channel_pair()
        self.environment = dict.fromkeys([*borrowing.lender.at_start, *borrowing.lender.when_ready])
        self._ended.set()  # Only the owner learns how it ends.
        borrowing.lender.send(WantTemplate([control], key, environment))

    @property
    def usable(self) -> bool:
        with self._lock:
            self._control.pull()  # It never writes, so this finds only the end of the stream.
        return super().usable


_templates: dict[TemplateKey, Template] = {}
"""The least recently used comes first."""
_lock = threading.Lock()


def _forget_in_child() -> None:
    global _lock
    _templates.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


def template_for(key: TemplateKey, settings: Settings) -> AbstractContextManager[Template]:
    """Yields the template, which it starts if need be. None is retired while the block runs."""
    return _template(key, lambda: _template_environment(settings))


def lend(wish: WantTemplate) -> None:
    """Connects a worker to a template. If that fails, the worker starts one of its own."""
    with suppress(OSError, RuntimeError), _template(wish.key, lambda: wish.environment) as template:
        template.connect([wish.fds.pop() for _ in list(wish.fds)])
    close_all(wish.fds)


@contextmanager
def _template(key: TemplateKey, environment: Callable[[], dict[str, str]]) -> Iterator[Template]:
    with _lock:
        template = _templates.pop(key, None)
        for other in list(_templates):
            if not _templates[other].used or len(_templates) >= _MAX_TEMPLATES:
                _templates.pop(other).retire()
        if template is None or not template.usable:
            # Once a borrowed one has ended, only one of our own can say why it fails.
            kind = BorrowedTemplate if borrowing.lender and template is None else Template
            template = kind(key, environment())
        _templates[key] = template
        yield template


def warm(settings: Settings) -> None:
    """Starts the template that the next cell will need. Nothing here starts CUDA."""
    if settings.on != "slurm":
        with template_for(TemplateKey.of(settings, current_frontend()), settings) as template:
            template.make_spare()


def preload_next(names: list[str], settings: Settings, frontend: Frontend) -> None:
    """Starts a template that also has the frameworks which a worker had to import itself."""
    preloads.note_imports(names)
    # If this fails, the next cell will say why.
    with suppress(OSError, ValueError), template_for(TemplateKey.of(settings, frontend), settings):
        pass
