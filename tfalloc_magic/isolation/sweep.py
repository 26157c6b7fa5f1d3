"""Runs the tasks of one Executor: a queue, a thread for each running worker, and a progress bar."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Literal

from tfalloc_magic.isolation.activity import TASK_THREAD
from tfalloc_magic.isolation.calls import Call, run_call
from tfalloc_magic.isolation.slurm.folder import SharedFiles
from tfalloc_magic.isolation.transfer import calls
from tfalloc_magic.isolation.values.buffers import SharedBuffers
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.console import Output
from tfalloc_magic.isolation.workers.handle import IMPORTING, Handle, Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.frontend import LiveDisplay, current_frontend, running_shell, status_line
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.units import format_duration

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

    def add(self) -> None:
        """Counts a new task."""
        self._began = self._began or time.monotonic()
        self._count(all=1)

    def count_running(self, change: int) -> None:
        """Counts a worker that has started (+1) or gone (-1)."""
        self._waiting_for = ""
        self._count(running=change)

    def wait(self, what: str) -> None:
        """Shows the first line of what a task is waiting for."""
        self._waiting_for = what.partition("\n")[0]
        self._count()

    def finish(self, how: Literal["done", "failed", "cancelled"]) -> None:
        """Counts a task that has ended."""
        self._count(ended=1, **{str(how): 1})

    def notice(self, text: str) -> None:
        """Prints a notice once, however many tasks have the same thing to say."""
        with self._lock:
            if text not in self._said and len(self._said) < _MAX_NOTICES:
                self._said.add(text)
                say(text)

    def _count(self, **changes: int) -> None:
        """Adds to the counts, and draws them now or, if they were just drawn, shortly."""
        with self._lock:
            self._counts.update(changes)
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
        __tracebackhide__ = True
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        with self._sweep.cancelled_by_interrupt():
            return super().exception(timeout)

    def _run(self) -> None:
        __tracebackhide__ = True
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

    def add(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        settings: Settings,
        context: protocol.CellContext,
    ) -> Task:
        """Queues a call with its values as they are now, and returns its future."""
        scanner, message, notices = calls.scan_call(function, args, kwargs)
        pack = scanner.pack_later(message, self._buffers)
        call = Call(function, lambda: (pack(), notices), settings, context, "task", self._files)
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
            del task._call  # Its copies need not live as long as the future.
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
