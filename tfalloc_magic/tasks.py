"""Runs functions in workers: `@isolated` for one call, and `Executor` for many."""

import concurrent.futures
import functools
import os
import threading
import types
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.isolation.frameworks import lifecycle
from tfalloc_magic.isolation.launch import Call, run_call, run_in_foreground
from tfalloc_magic.isolation.slurm.request import workers_at_once
from tfalloc_magic.isolation.slurm.tunnel import SharedFiles
from tfalloc_magic.isolation.sweep import Progress, Sweep, Task, cancel_sweeps, read_keywords
from tfalloc_magic.isolation.transfer.calls import pack_call, scan_call
from tfalloc_magic.isolation.values.buffers import SharedBuffers
from tfalloc_magic.isolation.workers import process
from tfalloc_magic.isolation.workers.console import Console, text_of
from tfalloc_magic.isolation.workers.handle import IMPORTING, Handle, Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import CellContext, Message, Printed
from tfalloc_magic.isolation.workers.shell_state import KernelShellState
from tfalloc_magic.settings import Settings, parse
from tfalloc_magic.shares.defaults import refuse_unworkable
from tfalloc_magic.shares.limits import workers_that_fit
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.logs import LogFile, Tail
from tfalloc_magic.system.tracker import Request, tracker

P = ParamSpec("P")
R = TypeVar("R")

lifecycle.prepare_caller()


class _Isolated(Generic[P, R]):
    """What `@isolated` makes of a function. Users' pickles hold this name and its arguments."""

    def __init__(self, function: Callable[P, R], words: str) -> None:
        if not callable(function):
            raise SettingsError(
                f"@isolated takes keywords, as in @isolated(gpu=0, mem='8GB'), not {function!r}."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._words = function, words

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        if process.called_function is self._function:  # It calls itself, and is isolated already.
            return self._function(*args, **kwargs)
        settings = parse(self._words).over(this_process.in_force())
        context, kind = CellContext(), Console
        if shell := running_shell():
            from tfalloc_magic.isolation.cells.relay import Relay  # A script needs no IPython.

            context, kind = KernelShellState(shell).context("", autoreload=False), Relay
        pack = functools.partial(pack_call, self._function, args, kwargs)
        result: R = run_in_foreground(Call(self._function, pack, settings, context), kind)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Isolated, (self._function, self._words)

    def __repr__(self) -> str:
        return f"<isolated {self._function!r}>"


@overload
def isolated(function: Callable[P, R], /, **settings: object) -> Callable[P, R]: ...
@overload
def isolated(**settings: object) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def isolated(function: Any = None, /, **settings: object) -> Any:
    """Makes each call of the function run in a new worker, which then gives the GPU back.

    The arguments and the globals that the function reads go in, and its result comes back. An
    exception is raised again here, with the worker's traceback. The settings are those of
    ``%%tf_isolated``, as keywords::

        @isolated(gpu="auto", mem="8GB")
        def embed(texts): ...
    """
    words = read_keywords(settings, "@isolated").words()
    if function is None:
        return lambda function: _Isolated(function, words)
    return _Isolated(function, words)


_KEPT_LINES = 1000
"""How much of each task's output is kept, unless `tail` says otherwise."""


class _Capture(Listener):
    """Keeps a task's output, also in a log file of its own, and reports to the progress bar."""

    def __init__(self, task: Task, settings: Settings, progress: Progress) -> None:
        self._task, self._progress = task, progress
        self._lock = threading.RLock()
        self._tail = Tail(settings.tail or _KEPT_LINES)
        self._log: LogFile | None = None
        if settings.logfile:
            stem, suffix = os.path.splitext(settings.logfile)
            self._log = LogFile(f"{stem}-{task.number}{suffix}", settings.tail, self.notice)

    def on_wait(self, what: str) -> None:
        if what != IMPORTING:
            self._progress.wait(what)

    def on_ready(self, handle: Handle) -> None:
        self._task.note_worker()

    def notice(self, text: str) -> None:
        self._progress.notice(text)

    def on_event(self, event: Message, handle: Handle) -> None:
        super().on_event(event, handle)
        if isinstance(event, Printed):
            if self._log:
                self._log.write(event.data)
            with self._lock:
                self._tail.write(event.data)

    def text(self) -> str:
        """Returns the latest lines. Any thread may call it."""
        with self._lock:
            return text_of(self._tail)

    def close(self) -> None:
        if self._log:
            self._log.close()


class Executor(Sweep):
    """Runs each task in a new worker with its own share. The settings are `isolated`'s.

    Tasks queue until their share is free. A future's ``output`` holds what its task printed, and
    ``cancel()`` stops a task even while it runs.
    """

    def __init__(self, max_workers: int | None = None, **settings: object) -> None:
        given = read_keywords(settings, "Executor").over(this_process.in_force()).settled()
        refuse_unworkable(given)
        cores = len(os.sched_getaffinity(0))
        if max_workers is None:
            max_workers = (
                workers_at_once(given, os.environ) if given.on == "slurm" else min(cores, 32)
            )
        super().__init__(max_workers)
        self._buffers, self._files = SharedBuffers(), SharedFiles()
        # Tasks queue for their share, and divide the cores between them.
        usual = parse("wait=forever")
        if given.on != "slurm":
            usual = replace(usual, threads=max(1, cores // max_workers))
        self._settings = given.over(usual)
        if self._settings.threads and given.on != "slurm":
            fit = workers_that_fit(self._settings.threads, given.nproc)
            if fit < max_workers:
                self._max_workers = int(fit)
                self._progress.notice(
                    f"ulimit -u leaves room for {fit} at a time, not {max_workers} workers. "
                    "nproc=max raises it as far as you may."
                )
        _cancel_on_interrupted_cell()

    def submit(
        self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[R]:
        """Queues a call, with its arguments and globals as they are now.

        The settings of an `@isolated` function outrank the executor's.
        """
        settings = self._settings
        if isinstance(fn, _Isolated):
            settings, fn = parse(fn._words).over(settings), fn._function
        shell = running_shell()
        context = CellContext(shell.displayhook.prompt_count if shell else 0)
        scanner, message, notices = scan_call(fn, args, kwargs)
        pack = scanner.pack_later(message, self._buffers)
        call = Call(fn, lambda: (pack(), notices), settings, context, "task", self._files)
        return self._add(functools.partial(self._run, call))

    def _run(self, call: Call, task: Task) -> Any:
        __tracebackhide__ = True
        with closing(_Capture(task, call.settings, self._progress)) as capture:
            task.read_output = capture.text
            return run_call(call, capture, Interrupts(task.cancelled))

    def _free_copies(self) -> None:
        self._buffers.close()
        self._files.close()


def _after_request(request: Request) -> None:
    if isinstance(request.error, KeyboardInterrupt):
        cancel_sweeps()


@functools.cache
def _cancel_on_interrupted_cell() -> None:
    """Watches for an interrupt in `wait` or `as_completed`, which no code of ours would see."""
    if shell := running_shell():
        tracker.attach(shell)
        tracker.listen(end=_after_request)
