"""Finds the asyncio tasks and timers that are at work."""

import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tfalloc_magic.activity import authors, origins
from tfalloc_magic.activity.finding import Finding

_RUNS_CELLS = ("ipykernel.", "IPython.", "tfalloc_magic.")


def find() -> Iterator[Finding]:
    """Yields the user's tasks on every event loop, but never the one that runs a cell."""
    import asyncio  # Not at the top, so that a supervisor stays small.

    for loop in filter(_can_run, origins.event_loops()):
        for task in asyncio.all_tasks(loop):
            frames = list(_awaited_frames(task.get_coro()))
            if not frames or authors.module_of(frames[0]).startswith(_RUNS_CELLS):
                continue
            own = [frame for frame in frames if authors.is_users(frame.f_globals)]
            if own or task in origins.started_by_user:
                name = task.get_name()  # "Task-7" would tell the user nothing.
                function = (own or frames)[0].f_code.co_name
                yield Finding(f"task {function if name.startswith('Task-') else name}")
        for handle in list(getattr(loop, "_scheduled", ())):  # No public call lists them.
            callback = handle._callback  # None once it is cancelled.
            if callback and (
                handle in origins.started_by_user or authors.is_users_function(callback)
            ):
                yield Finding(f"timer {getattr(callback, '__name__', 'callback')}")


def _can_run(loop: Any) -> bool:
    """Returns whether the loop runs, or may have paused only so that the main thread can ask."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return bool(loop.is_running() or (on_main_thread and not loop.is_closed()))


def _awaited_frames(coroutine: object) -> Iterator[FrameType]:
    """Yields the frames of a coroutine and of those that it awaits, outermost first."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)
