"""Runs functions in spawned processes: `@isolated` for one call, and `Executor` for many.

Of the settings, only `timeout` has an effect.
"""

import codecs
import concurrent.futures
import functools
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfalloc_magic import platforms
from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import SettingsError, WorkerError, WorkerTimeoutError
from tfalloc_magic.portable import task_process
from tfalloc_magic.settings import Scope, Settings, from_keywords
from tfalloc_magic.units import format_duration

_POLL = 0.05
"""Seconds between two looks at a process. On Windows, Ctrl-C does not end a longer wait."""
_KEPT_PIECES = 1000

_Write = Callable[[str], object]


def _read(keywords: dict[str, object], where: str) -> Settings:
    settings = from_keywords(keywords)
    settings.only(Scope.FUNCTION.keys, where)
    if set(settings.given()) - {"timeout"}:
        platforms.say_limits()
    return settings


def _pass_on(pipe: io.BufferedReader, write: _Write) -> None:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), False)
    with pipe:
        while data := pipe.read1():
            write(decoder.decode(data).replace("\r\n", "\n"))


def _run(
    call: task_process.Call,
    timeout: float | None,
    outputs: tuple[_Write, _Write],
    cancelled: Callable[[], bool] = bool,
) -> Any:
    """Returns the function's result or raises its error. Its process is gone either way."""
    with tempfile.TemporaryDirectory(prefix="tfalloc-", ignore_cleanup_errors=True) as folder:
        classes = task_process.write_call(Path(folder), call)
        options = {"folder": folder, "sys_path": list(map(str, sys.path)), "owner": os.getpid()}
        process = subprocess.Popen(
            boot_command(sys.executable, "portable.task_process", options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
        )
        readers = [
            threading.Thread(target=_pass_on, args=pair, name="tfalloc-output", daemon=True)
            for pair in zip((process.stdout, process.stderr), outputs, strict=True)
        ]
        try:
            for reader in readers:
                reader.start()
            _wait(process, timeout, cancelled)
        finally:
            process.kill()
            process.wait()
            for reader in filter(threading.Thread.is_alive, readers):
                reader.join(5)  # A program that the call has started may still hold the pipe.
        if not Path(folder, "outcome").exists():
            raise WorkerError(f"The worker ended with code {process.returncode}, and no result.")
        succeeded, value = task_process.read_outcome(Path(folder), classes)
    if succeeded:
        return value
    raise value


def _wait(
    process: subprocess.Popen[bytes], timeout: float | None, cancelled: Callable[[], bool]
) -> None:
    began = time.monotonic()
    while process.poll() is None and not cancelled():
        if timeout and time.monotonic() > began + timeout:
            limit = format_duration(timeout)
            raise WorkerTimeoutError(f"The worker ran past its timeout of {limit} and was killed.")
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL)


def isolated(function: Any = None, /, **settings: object) -> Any:
    """Makes each call of the function run in a new process. Only `timeout` has an effect here."""
    timeout = _read(settings, "@isolated").timeout
    if function is None:
        return lambda function: isolated(function, **settings)
    if not callable(function):
        raise SettingsError(f"@isolated takes keywords, as in @isolated(gpu=0), not {function!r}.")

    @functools.wraps(function)
    def in_a_process(*args: Any, **kwargs: Any) -> Any:
        return _call(function, args, kwargs, timeout)

    vars(in_a_process)["_isolated"] = function, timeout
    return in_a_process


def _call(function: Any, args: Any, kwargs: dict[str, Any], timeout: float | None) -> Any:
    calls_itself = function is task_process.running
    if calls_itself:  # It is isolated already.
        return function(*args, **kwargs)
    return _run((function, args, kwargs), timeout, (sys.stdout.write, sys.stderr.write))


class _Task(concurrent.futures.Future[Any]):
    """A future that can be cancelled while it runs, since its base is told only at the end."""

    def __init__(self, call: task_process.Call, timeout: float | None) -> None:
        super().__init__()
        self._call, self._timeout, self._began = call, timeout, False
        self._pieces: deque[str] = deque(maxlen=_KEPT_PIECES)

    @property
    def output(self) -> str:
        """The latest of what the task has printed."""
        return "".join(self._pieces.copy())

    def running(self) -> bool:
        return self._began and not self.done()

    def _run(self) -> None:
        self._began, keep = True, self._pieces.append
        value, error = None, None
        try:
            if not self.cancelled():
                value = _run(self._call, self._timeout, (keep, keep), self.cancelled)
        except BaseException as raised:
            error = raised
        del self._call  # The arguments need not live as long as the future.
        if self.set_running_or_notify_cancel():
            self.set_result(value) if error is None else self.set_exception(error)


class Executor(concurrent.futures.Executor):
    """Runs each task in a new process. Of the settings, only `timeout` has an effect here.

    A future's ``output`` holds what its task printed, and ``cancel()`` stops it even while it runs.
    """

    def __init__(self, max_workers: int | None = None, **settings: object) -> None:
        self._timeout = _read(settings, "Executor").timeout
        count = min(os.cpu_count() or 1, 32) if max_workers is None else max_workers
        if type(count) is not int or count < 1:
            raise SettingsError(f"max_workers={count!r}: give a whole number, 1 or more.")
        self._threads = concurrent.futures.ThreadPoolExecutor(count, "tfalloc-task")
        self._unfinished: set[concurrent.futures.Future[Any]] = set()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        """Queues a call. The timeout of an `@isolated` function outranks the executor's."""
        function, timeout = getattr(fn, "_isolated", (fn, None))
        if function is not getattr(fn, "__wrapped__", None):  # A wrapper has copied the attribute.
            function, timeout = fn, None
        task = _Task((function, args, kwargs), timeout or self._timeout)
        self._threads.submit(task._run)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        return task

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks. `cancel_futures` also stops those that are running."""
        for task in self._unfinished.copy() if cancel_futures else ():
            task.cancel()
        try:
            self._threads.shutdown(wait)
        except KeyboardInterrupt:
            self.shutdown(cancel_futures=True)
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is KeyboardInterrupt)
