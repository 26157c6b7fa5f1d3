"""This process's templates, each with at most one spare worker."""

from __future__ import annotations

import importlib.machinery
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tfalloc_magic.frameworks.tensorflow import xla_cache
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.environment import (
    find_python,
    find_site,
    import_environment,
    worker_environment,
)
from tfalloc_magic.transfer.wire.payload import new_fd
from tfalloc_magic.workers.channel import Message, channel_pair
from tfalloc_magic.workers.handle import LocalHandle
from tfalloc_magic.workers.running import read_at_import

MAX_TEMPLATES = 3
IDLE_SECONDS = 600.0
_NEEDS = ["cloudpickle", "tblib", "numpy"]


def boot_command(python: str, role: str, **options: Any) -> list[str]:
    return [python, str(Path(__file__).parents[1] / "boot.py"), role, json.dumps(options)]


def this_front() -> str:
    """What shows this process's output: "jupyter", "terminal" (IPython's) or "script"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return "script"
    return "jupyter" if "IPKernelApp" in shell.config and hasattr(shell, "kernel") else "terminal"


@dataclass(frozen=True)
class Recipe:
    """All that a template cannot change once it has imported TensorFlow."""

    python: str
    path: str | None
    front: str
    variables: tuple[tuple[str, str], ...]
    origin: str | None
    """Where this process would find TensorFlow, which a change to its path can move."""

    @classmethod
    def of(cls, settings: Settings, front: str) -> Recipe:
        variables = environment_for(settings)
        origin = None
        if not settings.python:
            with suppress(ValueError, ImportError):
                origin = getattr(
                    importlib.machinery.PathFinder.find_spec("tensorflow"), "origin", None
                )
        return cls(
            find_python(settings.python) if settings.python else sys.executable,
            find_site(settings.path) if settings.path else None,
            front,
            tuple(sorted(item for item in variables.items() if read_at_import(item[0]))),
            origin,
        )

    def sys_path(self) -> list[str] | None:
        """A worker in this interpreter imports what this process would import."""
        if self.python != sys.executable:
            return None
        return [entry for entry in (self.path, *sys.path) if isinstance(entry, str)]


def environment_for(settings: Settings) -> dict[str, str]:
    variables = {**worker_environment(), **import_environment(settings)}
    if settings.python and find_python(settings.python) != sys.executable:
        variables.pop("PYTHONHOME", None)
        folder = os.path.dirname(find_python(settings.python))
        variables["PATH"] = os.pathsep.join([folder, variables.get("PATH", os.defpath)])
    return variables


class Cards(NamedTuple):
    """All that a worker cannot change once it has listed devices."""

    mask: str | None
    hardware: str


class Template:
    """The owner's end of one template. Requests queue until it has imported TensorFlow."""

    def __init__(self, recipe: Recipe, environment: dict[str, str]) -> None:
        self.environment = environment
        self.used = False
        self._spare: tuple[LocalHandle, Cards | None] | None = None
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._last_words = ""
        with ExitStack() as always, ExitStack() as on_failure:
            self._control, control = channel_pair()
            always.callback(os.close, control)
            on_failure.callback(self._control.close)
            log = new_fd()
            on_failure.callback(os.close, log)
            sys_path = recipe.sys_path()
            command = boot_command(
                recipe.python,
                "process.fork_server",
                needs=_NEEDS + (["ipykernel"] if recipe.front != "script" else []),
                owner=os.getpid(),
                control=control,
                front=recipe.front,
                path=recipe.path,
                sys_path=sys_path and [entry for entry in sys_path if entry],
                idle=float(os.environ.get("_TFALLOC_TEMPLATE_IDLE", IDLE_SECONDS)),
            )
            # A session of its own, since Jupyter interrupts the kernel's whole process group.
            warden = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[control],
                env=environment,
                start_new_session=True,
            )
            threading.Thread(
                target=self._await_end, args=(warden, log), name="tfalloc-template", daemon=True
            ).start()
            on_failure.pop_all()

    def _await_end(self, warden: subprocess.Popen[bytes], log: int) -> None:
        """Owns the warden's process and the log."""
        xla_cache.prune()
        code = warden.wait()
        size = os.fstat(log).st_size
        text = os.pread(log, 4096, max(0, size - 4096)).decode(errors="replace")
        self._last_words = json.dumps([code, text])
        os.close(log)
        self.retire()
        self._ended.set()

    def _lost(self) -> str:
        self._ended.wait(30)
        return self._last_words

    @property
    def usable(self) -> bool:
        return not self._control.ended

    def retire(self) -> None:
        """The template exits when its last busy worker has."""
        with self._lock:
            self._drop_spare()
            self._control.close()

    def _drop_spare(self) -> None:
        if self._spare:
            self._spare[0].abandon()
            self._spare = None

    def _fork(self) -> LocalHandle:
        with ExitStack() as on_failure:
            request = Message("fork")
            on_failure.callback(request.close)
            channel, far = channel_pair()
            request.fds.append(far)
            on_failure.callback(channel.close)
            pipes = {}
            for stream in ("stdout", "stderr"):
                near, far = os.pipe()
                request.fds.append(far)
                on_failure.callback(os.close, near)
                pipes[near] = stream
            lifeline, far = channel_pair()
            request.fds.append(far)
            on_failure.pop_all()
        if self.usable:
            self._control.post(request)
        request.close()
        return LocalHandle(channel, lifeline, pipes, self._lost)

    def take(self, cards: Cards) -> LocalHandle:
        """The spare, if it can still use these GPUs, or else a new fork."""
        with self._lock:
            self.used = True
            if self._spare and self._spare[1] not in (None, cards):
                self._drop_spare()
            handle = self._spare[0] if self._spare else self._fork()
            self._spare = None
            handle.mark_busy()
            return handle

    def make_spare(self, cards: Cards | None = None) -> None:
        """Given the GPUs that the next cell will likely want, the spare lists them now."""
        with self._lock, suppress(OSError):
            if not self._spare and self.usable:
                self._spare = (self._fork(), cards)
                self._spare[0].post(Message("prepare", cards._asdict() if cards else {}))


_templates: dict[Recipe, Template] = {}
_lock = threading.Lock()


def _forget_in_child() -> None:
    global _lock
    _templates.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)


@contextmanager
def template_for(recipe: Recipe, settings: Settings) -> Iterator[Template]:
    """The template is not retired while the block runs."""
    with _lock:
        template = _templates.pop(recipe, None)
        for other in list(_templates):  # The least recently used comes first.
            if not _templates[other].used or len(_templates) >= MAX_TEMPLATES:
                _templates.pop(other).retire()
        if template is None or not template.usable:
            template = Template(recipe, environment_for(settings))
        _templates[recipe] = template
        yield template


def warm(settings: Settings) -> None:
    """Gets the import out of the way. Nothing here starts CUDA."""
    if settings.on != "slurm":
        with template_for(Recipe.of(settings, this_front()), settings) as template:
            template.make_spare()
