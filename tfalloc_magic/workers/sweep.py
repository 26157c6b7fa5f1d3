"""The tasks of one Executor: a queue, and a thread for each worker that is running."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.sync.calls import SharedBuffers
from tfalloc_magic.workers.calls import Call, run_call
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.console import IMPORTING
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.output import Output
from tfalloc_magic.workers.progress import Progress
from tfalloc_magic.workers.request import Audience
from tfalloc_magic.workers.running import TASK_THREAD

if TYPE_CHECKING:
    from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles

KEPT_LINES = 1000
"""Of each task's output, unless `tail` says otherwise."""


class Task(Future[Any]):
    """A future that can be cancelled while it runs, which kills its worker.

    The base class refuses to cancel what it knows to be running, so it is told only at the end.
    """

    def __init__(self, sweep: Sweep, number: int, call: Call) -> None:
        super().__init__()
        self.number = number
        self._sweep, self._call = sweep, call
        self._interrupts = Interrupts()
        self._thread: threading.Thread | None = None
        self._over: threading.Event | None = None
        self._capture: _Capture | None = None
        self._output = ""

    @property
    def output(self) -> str:
        """The latest lines that the task has printed."""
        capture = self._capture
        return capture.text() if capture else self._output

    def running(self) -> bool:
        return self._thread is not None and not self.done()

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        self._interrupts.count = 2
        self._sweep.withdraw(self)
        if (over := self._over) and self._thread is not threading.current_thread():
            over.wait()
        return True

    def result(self, timeout: float | None = None) -> Any:
        self._await(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception(0)

    def _await(self, timeout: float | None) -> None:
        try:
            super().exception(timeout)
        except KeyboardInterrupt:
            self._sweep.cancel_all()
            raise

    def _take(self) -> None:
        self._thread, self._over = threading.current_thread(), threading.Event()

    def _run(self) -> None:
        call, value, error = self._call, None, None
        del self._call  # The arguments need not live as long as the future.
        try:
            self._capture = _Capture(self._settings(call.settings), self._sweep.progress)
            value = run_call(call, self._capture, self._interrupts)
        except BaseException as raised:
            error = raised
        if self._capture:
            self._output = self._capture.close()
            self._capture = None
        over, self._over = self._over, None
        assert over is not None
        over.set()
        if not self.set_running_or_notify_cancel():
            self._sweep.progress.finish("cancelled")
        elif error is None:
            self._sweep.progress.finish("done")
            self.set_result(value)
        else:
            self._sweep.progress.finish("failed")
            self.set_exception(error)

    def _settings(self, settings: Settings) -> Settings:
        """Each task has a log file of its own."""
        if not settings.logfile:
            return settings
        stem, suffix = os.path.splitext(settings.logfile)
        return replace(settings, logfile=f"{stem}-{self.number}{suffix}")


class _Capture(Audience):
    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.RLock()
        self._file = Output(lambda *_: None, self.notice, settings.logfile, settings.tail)
        self._lines = Output(lambda *_: None, self.notice, None, settings.tail or KEPT_LINES)
        self._began = False

    def waiting(self, what: str) -> None:
        if what != IMPORTING:
            self._progress.wait(what)

    def begin(self, handle: Handle) -> None:
        self._began = True
        self._progress.count_running(+1)

    def notice(self, text: str) -> None:
        self._progress.notice(text)

    def hear(self, event: Message, handle: Handle) -> None:
        if event.kind == "output":
            with self._lock:
                self._file.write("stdout", event.blobs[0])
                self._lines.write("stdout", event.blobs[0])
        else:
            super().hear(event, handle)

    def text(self) -> str:
        with self._lock:
            return self._lines.latest()

    def close(self) -> str:
        self._file.close()
        self._progress.count_running(-self._began)
        return self.text()


class Sweep:
    def __init__(self, max_workers: int) -> None:
        self.progress = Progress()
        self._max_workers = max_workers
        self._lock = threading.RLock()
        self._queue: deque[Task] = deque()
        self._running: set[Task] = set()
        self._threads: set[threading.Thread] = set()
        self._submitted = 0
        self._buffers: SharedBuffers | None = None
        self._files: SharedFiles | None = None
        self.closed = False
        _sweeps.add(self)

    def add(self, call: Call) -> Task:
        with self._lock:
            if self.closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._buffers = self._buffers or SharedBuffers()
            call = replace(call, role="task", buffers=self._buffers, files=self._shared_files)
            task = Task(self, self._submitted, call)
            self._submitted += 1
            self._queue.append(task)
            self.progress.add()
            if len(self._threads) < self._max_workers:
                thread = threading.Thread(target=self._work, name=TASK_THREAD, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # No more threads. Those that exist will get to it.
                    if not self._threads:
                        self._queue.pop()
                        raise
                else:
                    self._threads.add(thread)
        return task

    def _shared_files(self) -> SharedFiles:
        from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles

        with self._lock:
            self._files = self._files or SharedFiles()
            return self._files

    def _work(self) -> None:
        while task := self._next():
            task._run()
            with self._lock:
                self._running.discard(task)
            del task

    def _next(self) -> Task | None:
        with self._lock:
            if self._queue:
                task = self._queue.popleft()
                task._take()
                self._running.add(task)
                return task
            self._threads.discard(threading.current_thread())
            if not self._threads:
                for shared in (self._buffers, self._files):
                    if shared:
                        shared.close()
                self._buffers = self._files = None
            return None

    def withdraw(self, task: Task) -> None:
        with self._lock, suppress(ValueError):
            self._queue.remove(task)
            task.set_running_or_notify_cancel()
            self.progress.finish("cancelled")

    def cancel_all(self) -> None:
        while True:
            with self._lock:
                tasks = [task for task in (*self._queue, *self._running) if not task.done()]
            if not tasks:
                return
            for task in tasks:  # The queue first, or each freed place would start another.
                task.cancel()

    def join(self) -> None:
        try:
            for thread in list(self._threads):
                if thread is not threading.current_thread():
                    thread.join()
        except KeyboardInterrupt:
            self.cancel_all()
            raise


_sweeps: weakref.WeakSet[Sweep] = weakref.WeakSet()


def cancel_sweeps() -> None:
    for sweep in list(_sweeps):
        sweep.cancel_all()


def _finish_at_exit() -> None:
    """A script waits for its tasks, as with any executor, unless it is ending with an error."""
    if hasattr(sys, "last_value") or (
        "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    ):
        cancel_sweeps()
    for sweep in list(_sweeps):
        sweep.join()


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_sweeps.clear)
