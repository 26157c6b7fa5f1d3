"""Finds the threads that are at work."""

import queue
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from tfalloc_magic.activity import authors, origins
from tfalloc_magic.activity.finding import Finding

TASK_THREAD = "tfalloc-task"
"""The name of an Executor's threads, which live only while it has tasks."""

_WAITING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.", "multiprocessing.")


def find() -> Iterator[Finding]:
    """Yields the threads that are work or may be, but never the caller."""
    frames, caller = sys._current_frames(), threading.get_ident()
    del frames[caller]
    for thread in threading.enumerate():
        stack = list(authors.stack(frames.pop(thread.ident or 0, None)))
        if thread.ident != caller and (finding := _judge(thread, stack)):
            yield finding
    for ident, frame in frames.items():  # Native code or `_thread` started these.
        if _runs_users_code(list(authors.stack(frame))):
            yield Finding(f"thread {ident}")


def _judge(thread: threading.Thread, stack: list[FrameType]) -> Finding | None:
    if thread.name.startswith("tfalloc-"):
        return Finding("a sweep") if thread.name == TASK_THREAD else None
    if thread is threading.main_thread():
        # Between cells it runs the event loop's callbacks. A script that starts IPython is no work.
        in_notebook = _runs_users_code([f for f in stack if "__file__" not in f.f_globals])
        return Finding("the main thread") if in_notebook else None
    name = f"thread {thread.name}"
    if thread in origins.started_by_user or _runs_users_code(stack) or _will_call_user(thread):
        return Finding(name)
    if _has_pool_tasks(thread, stack):
        return Finding("a pool's tasks")
    # ipykernel and the debugger mark their own threads so.
    if not stack or getattr(thread, "pydev_do_not_trace", False):
        return None
    # Python itself would wait for this one at exit, as for a library that saves in the background.
    if not thread.daemon and not _is_waiting(stack[0]):
        return Finding(name)
    return Finding(name, if_busy=f"self/task/{thread.native_id}")


def _runs_users_code(stack: list[FrameType]) -> bool:
    return any(authors.is_users(frame.f_globals) for frame in stack)


def _will_call_user(thread: threading.Thread) -> bool:
    """Returns whether a library has set this Timer for a function of the user's."""
    return isinstance(thread, threading.Timer) and authors.is_users_function(thread.function)


def _is_waiting(frame: FrameType) -> bool:
    """Returns whether the innermost frame waits on a lock, a queue or a clock, and not on I/O."""
    in_python = authors.module_of(frame).startswith(_WAITING_MODULES)
    # These are written in C, so they have no frame of their own.
    return in_python or not {"sleep", "get", "acquire"}.isdisjoint(frame.f_code.co_names)


def _has_pool_tasks(thread: threading.Thread, stack: list[FrameType]) -> bool:
    """Returns whether the thread serves a pool that has a task running or queued.

    No pool says so in public. Without one of these names, a task counts only if it uses the CPU.
    """
    if getattr(thread, "pending_work_items", None):  # ProcessPoolExecutor, and joblib's loky.
        return True
    arguments = getattr(thread, "_args", ())
    for frame in stack:
        match authors.module_of(frame), frame.f_code.co_name:
            case "concurrent.futures.thread", "run":
                return True
            case "concurrent.futures.thread", "_worker":  # It is idle, or between two tasks.
                return any(type(jobs) is queue.SimpleQueue and jobs.qsize() for jobs in arguments)
            case _, "_handle_results":  # multiprocessing's Pool and ThreadPool.
                return any(isinstance(jobs, dict) and jobs for jobs in arguments)
    return False
