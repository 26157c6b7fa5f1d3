"""Runs the tasks of one Executor: a queue, and a thread for each worker that is running."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tfalloc_magic.activity import TASK_THREAD
from tfalloc_magic.frontend import running_shell
from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.wire.buffers import SharedBuffers
from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.calls import Call, run_call
from tfalloc_magic.workers.handle import IMPORTING, Handle, Listener
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles
from tfalloc_magic.workers.output import Output
from tfalloc_magic.workers.progress import Progress

_KEPT_LINES = 1000
"""How much of each task's output is kept, unless `tail` says otherwise."""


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
        """The thread that runs it, once it has left the queue."""
        self._worker_gone = threading.Event()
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
        """Cancels the task, and returns when its worker is gone."""
        if not super().cancel():
            return False
        self._interrupts.cancel()
        self._sweep.withdraw(self)
        if self._thread not in (None, threading.current_thread()):
            self._worker_gone.wait()
        return True

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._sweep.cancelled_by_interrupt():
            return super().exception(timeout)

    def _run(self) -> None:
        call, value, error = self._call, None, None
        del self._call  # The arguments need not live as long as the future.
        try:
            self._capture = _Capture(call.settings, self.number, self._sweep.progress)
            value = run_call(call, self._capture, self._interrupts)
        except BaseException as raised:
            error = raised
        if self._capture:
            self._output = self._capture.close()
            self._capture = None
        self._worker_gone.set()
        if not self.set_running_or_notify_cancel():
            self._sweep.progress.finish("cancelled")
        elif error is None:
            self._sweep.progress.finish("done")
            self.set_result(value)
        else:
            self._sweep.progress.finish("failed")
            self.set_exception(error)


class _Capture(Listener):
    """Keeps a task's output, also in a log file of its own, and reports to the progress bar."""

    def __init__(self, settings: Settings, number: int, progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.RLock()
        stem, suffix = os.path.splitext(settings.logfile or "")
        logfile = settings.logfile and f"{stem}-{number}{suffix}"
        self._file = Output(lambda *_: None, self.notice, logfile, settings.tail)
        self._lines = Output(lambda *_: None, self.notice, None, settings.tail or _KEPT_LINES)
        self._began = False

    def on_wait(self, what: str) -> None:
        if what != IMPORTING:
            self._progress.wait(what)

    def on_ready(self, handle: Handle) -> None:
        self._began = True
        self._progress.count_running(+1)

    def notice(self, text: str) -> None:
        self._progress.notice(text)

    def on_event(self, event: protocol.Message, handle: Handle) -> None:
        super().on_event(event, handle)
        if isinstance(event, protocol.Printed):
            with self._lock:
                self._file.log(event.data)
                self._lines.write("stdout", event.data)

    def text(self) -> str:
        with self._lock:
            return self._lines.read_tail()

    def close(self) -> str:
        """Closes the log file, and returns the text."""
        self._file.close()
        self._progress.count_running(-self._began)
        return self.text()


class Sweep:
    """A queue of tasks. Threads start as they are needed, and end when the queue is empty."""

    def __init__(self, max_workers: int) -> None:
        self.progress = Progress()
        self.closed = False
        self._max_workers = max_workers
        self._lock = threading.RLock()
        self._queue: deque[Task] = deque()
        self._running: set[Task] = set()
        self._threads: set[threading.Thread] = set()
        self._submitted = 0
        self._buffers, self._files = SharedBuffers(), SharedFiles()
        _sweeps.add(self)

    def add(self, call: Call) -> Task:
        """Queues the call, and returns its future."""
        with self._lock:
            if self.closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self._threads) < self._max_workers:
                thread = threading.Thread(target=self._work, name=TASK_THREAD, daemon=True)
                try:
                    thread.start()
                    self._threads.add(thread)
                except RuntimeError:  # No more threads. Those that exist will get to it.
                    if not self._threads:
                        raise
            call = replace(call, role="task", buffers=self._buffers, files=self._files)
            self._queue.append(task := Task(self, self._submitted, call))
            self._submitted += 1
            self.progress.add()
        return task

    def _work(self) -> None:
        while task := self._next():
            task._run()
            with self._lock:
                self._running.discard(task)
            del task  # Or its result would live until the next task is taken.

    def _next(self) -> Task | None:
        """Takes a task for this thread. The last thread to find none frees the shared copies."""
        with self._lock:
            if self._queue:
                task = self._queue.popleft()
                task._thread = threading.current_thread()
                self._running.add(task)
                return task
            self._threads.discard(threading.current_thread())
            if not self._threads:
                self._buffers.close()
                self._files.close()
            return None

    def withdraw(self, task: Task) -> None:
        """Takes a cancelled task out of the queue, if it is still there."""
        with self._lock, suppress(ValueError):
            self._queue.remove(task)
            task.set_running_or_notify_cancel()
            self.progress.finish("cancelled")

    def cancel_all(self) -> None:
        """Cancels every task: the queued ones first, or each freed place would start another."""
        while True:
            with self._lock:
                tasks = [task for task in (*self._queue, *self._running) if not task.done()]
            if not tasks:
                return
            for task in tasks:
                task.cancel()

    @contextmanager
    def cancelled_by_interrupt(self) -> Iterator[None]:
        """Cancels every task if the user interrupts the block."""
        try:
            yield
        except KeyboardInterrupt:
            self.cancel_all()
            raise

    def join(self) -> None:
        """Waits for every task."""
        with self.cancelled_by_interrupt():
            for thread in self._threads - {threading.current_thread()}:
                thread.join()


_sweeps: weakref.WeakSet[Sweep] = weakref.WeakSet()


def cancel_sweeps() -> None:
    """Cancels the tasks of every Executor in this process."""
    for sweep in list(_sweeps):
        sweep.cancel_all()


def _finish_at_exit() -> None:
    """Lets a script wait for its tasks, as with any executor, unless it ends with an error."""
    if hasattr(sys, "last_value") or running_shell():
        cancel_sweeps()
    for sweep in list(_sweeps):
        sweep.join()


atexit.register(_finish_at_exit)
os.register_at_fork(after_in_child=_sweeps.clear)
