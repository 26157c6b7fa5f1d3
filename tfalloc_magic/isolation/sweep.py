"""Runs the tasks of one Executor: a queue, a thread for each running worker, and a progress bar.

How a task reaches its worker is left to a subclass of `Sweep`: the Executor in `tasks.py`, or the
one in `portable.py`. So this module imports nothing that needs Linux.

The standard library's pools cannot stop one running task, keep a task's output, or survive a crash.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.isolation.activity import TASK_THREAD
from tfalloc_magic.settings import Scope, Settings, from_keywords
from tfalloc_magic.system.frontend import LiveDisplay, current_frontend, running_shell, status_line
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.units import format_duration


def read_keywords(keywords: dict[str, object], where: str) -> Settings:
    """Returns the settings that were given to `@isolated` or `Executor`, as `where` names it."""
    settings = from_keywords(keywords)
    settings.only(Scope.FUNCTION.keys, where)
    return settings


_PERIOD = 0.2
_WIDTH = 20
_MAX_NOTICES = 100


class Progress:
    """Counts the tasks of a sweep. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._waiting_for = ""
        self._said: set[str] = set()
        self._began = self._next_draw = 0.0
        self._timer: threading.Timer | None = None
        self._display = LiveDisplay() if current_frontend() == "jupyter" else None

    def wait(self, what: str) -> None:
        """Shows the first line of what a task is waiting for."""
        self._waiting_for = what.partition("\n")[0]
        self.count()

    def notice(self, text: str) -> None:
        """Prints a notice once, however many tasks have the same thing to say."""
        with self._lock:
            if text not in self._said and len(self._said) < _MAX_NOTICES:
                self._said.add(text)
                say(text)

    def count(self, **changes: int) -> None:
        """Adds to the counts, and draws them now or, if they were just drawn, shortly.

        The counts are of `all` tasks, and of those `running`, `ended`, `failed` and `cancelled`.
        """
        with self._lock:
            self._began = self._began or time.monotonic()
            self._counts.update(changes)
            if "running" in changes:
                self._waiting_for = ""
            if self._counts["ended"] == self._counts["all"] or time.monotonic() >= self._next_draw:
                self._draw()
            elif self._timer is None:
                self._timer = threading.Timer(_PERIOD, self._draw)
                self._timer.daemon = True
                try:
                    self._timer.start()
                except RuntimeError:  # Out of threads, or Python is exiting.
                    self._timer = None

    def _draw(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer, self._next_draw = None, time.monotonic() + _PERIOD
            counts = self._counts
            complete = counts["ended"] == counts["all"]
            parts = [f"{counts['ended']} of {counts['all']} tasks"]
            parts += [f"{counts[k]} {k}" for k in ("running", "failed", "cancelled") if counts[k]]
            parts.append(format_duration(round(time.monotonic() - self._began, 1)))
            parts.append("" if complete else self._waiting_for)
            filled = counts["ended"] / counts["all"]
            bundle = status_line(parts, filled)
            if self._display:
                self._display.show(bundle)
            elif sys.stderr and sys.stderr.isatty():
                bar = ("#" * round(filled * _WIDTH)).ljust(_WIDTH, ".")
                text = f"[{bar}] {bundle['text/plain']}"[:79]
                print(f"\r{text}\x1b[K", end="\n" * complete, file=sys.stderr, flush=True)


Job = Callable[["Task"], Any]
"""Runs a task's call in a worker, and returns its result or raises its error.

A job ends early if its task is cancelled, and never leaves its worker behind.
"""


class Task(Future[Any]):
    """A future that can be cancelled while it runs, which kills its worker.

    The base class refuses to cancel what it knows to be running, so it is told only at the end.
    """

    def __init__(self, sweep: Sweep, number: int, job: Job) -> None:
        super().__init__()
        self.number = number
        self.read_output: Callable[[], str] = lambda: ""
        """Returns the output so far. The job keeps the output, and so sets this."""
        self._sweep, self._job = sweep, job
        self._thread: threading.Thread | None = None
        """The thread that runs the task, once the task has left the queue."""
        self._has_worker = False
        self._worker_gone = threading.Event()

    @property
    def output(self) -> str:
        """The latest lines that the task has printed."""
        return self.read_output()

    def note_worker(self) -> None:
        """Is called by the job when the task has a worker, and no longer waits for its share."""
        self._has_worker = True
        self._sweep._progress.count(running=1)

    def running(self) -> bool:
        return self._thread is not None and not self.done()

    def cancel(self) -> bool:
        """Cancels the task, and returns when its worker is gone."""
        if not super().cancel():
            return False
        self._sweep._withdraw(self)
        if self._thread not in (None, threading.current_thread()):
            self._worker_gone.wait()
        return True

    def result(self, timeout: float | None = None) -> Any:
        __tracebackhide__ = True
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._sweep._cancelled_by_interrupt():
            return super().exception(timeout)

    def _run(self) -> None:
        __tracebackhide__ = True
        value, error, progress = None, None, self._sweep._progress
        try:
            value = self._job(self)
        except BaseException as raised:
            error = raised
        del self._job  # The arguments need not live as long as the future.
        text = self.output
        self.read_output = lambda: text  # Nor need the job's own record of the output.
        progress.count(running=-self._has_worker)
        self._worker_gone.set()
        if not self.set_running_or_notify_cancel():
            progress.count(ended=1, cancelled=1)
        elif error is None:
            progress.count(ended=1)
            self.set_result(value)
        else:
            progress.count(ended=1, failed=1)
            self.set_exception(error)


class Sweep(Executor):
    """A queue of tasks. Threads start as they are needed, and end when the queue is empty."""

    def __init__(self, max_workers: int) -> None:
        if isinstance(max_workers, bool) or not isinstance(max_workers, int) or max_workers < 1:
            raise SettingsError(f"max_workers={max_workers!r}: give a whole number, 1 or more.")
        self._max_workers = max_workers
        self._progress = Progress()
        self._closed = False
        self._lock = threading.RLock()
        self._queue: deque[Task] = deque()
        self._running: set[Task] = set()
        self._threads: set[threading.Thread] = set()
        self._submitted = 0
        _sweeps.add(self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks. `cancel_futures` also stops those that are running."""
        self._closed = True
        if cancel_futures:
            self._cancel_all()
        if wait:
            self._join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None and issubclass(kind, KeyboardInterrupt))

    def _add(self, job: Job) -> Task:
        """Queues a job, and returns its future."""
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self._threads) < self._max_workers:
                thread = threading.Thread(target=self._work, name=TASK_THREAD, daemon=True)
                try:
                    thread.start()
                    self._threads.add(thread)
                except RuntimeError:  # No more threads. Those that exist will get to the job.
                    if not self._threads:
                        raise
            self._queue.append(task := Task(self, self._submitted, job))
            self._submitted += 1
            self._progress.count(all=1)
        return task

    def _free_copies(self) -> None:
        """Frees what a subclass keeps for its tasks to share. Is called when no task is left."""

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
                self._free_copies()
            return None

    def _withdraw(self, task: Task) -> None:
        """Takes a cancelled task out of the queue, if it is still there."""
        with self._lock, suppress(ValueError):
            self._queue.remove(task)
            del task._job  # Its copies need not live as long as the future.
            task.set_running_or_notify_cancel()
            self._progress.count(ended=1, cancelled=1)

    def _cancel_all(self) -> None:
        """Cancels every task: the queued ones first, or each freed place would start another."""
        while True:
            with self._lock:
                tasks = [task for task in (*self._queue, *self._running) if not task.done()]
            if not tasks:
                return
            for task in tasks:
                task.cancel()

    @contextmanager
    def _cancelled_by_interrupt(self) -> Iterator[None]:
        """Cancels every task if the user interrupts the block."""
        try:
            yield
        except KeyboardInterrupt:
            self._cancel_all()
            raise

    def _join(self) -> None:
        """Waits for every task."""
        with self._cancelled_by_interrupt():
            for thread in self._threads - {threading.current_thread()}:
                thread.join()


_sweeps: weakref.WeakSet[Sweep] = weakref.WeakSet()


def cancel_sweeps() -> None:
    """Cancels the tasks of every Executor in this process."""
    for sweep in list(_sweeps):
        sweep._cancel_all()


def _finish_at_exit() -> None:
    """Lets a script wait for its tasks, as with any executor, unless it ends with an error."""
    if hasattr(sys, "last_value") or running_shell():
        cancel_sweeps()
    for sweep in list(_sweeps):
        sweep._join()


atexit.register(_finish_at_exit)
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_sweeps.clear)
