"""Notes who starts each thread, asyncio task and process.

Nothing else tells a user's `Thread(target=time.sleep)` from a library's heartbeat, or a user's
`Popen` from a library's service. The functions that start them are therefore wrapped, and the
wrappers only look at their caller.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tfalloc_magic.activity import authors, procfs

started_by_user: WeakSet[Any] = WeakSet()
"""Threads, asyncio tasks, and the handles of `call_later`."""
_loops: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
_processes: dict[tuple[int, int], bool] = {}
"""Whether the user started it, by a process's id and start time, since ids are used again."""

# These modules start things for their caller, so it is the caller that counts.
_STARTS_TASKS = re.compile(r"asyncio\.")
_STARTS_TIMERS = re.compile(r"asyncio\.base_events")
_STARTS_PROCESSES = re.compile(
    r"(os|subprocess|threading|asyncio|IPython|tfalloc_magic\.activity)\b"
    r"|multiprocess(ing)?\.(process|context|popen_)"
)
_MAX_PROCESSES = 1024
_watching = False


def watch() -> None:
    """Begins to note origins. Of what already runs, the user's is what a variable holds."""
    global _watching
    if _watching:
        return
    _watching = True
    # Imported here, so that a supervisor, which needs only `procfs`, stays small.
    import asyncio
    from multiprocessing.process import BaseProcess
    from subprocess import Popen

    _after(threading.Thread, "start", _note_thread)
    _after(asyncio.BaseEventLoop, "create_task", functools.partial(_note_on_loop, _STARTS_TASKS))
    _after(asyncio.BaseEventLoop, "call_at", functools.partial(_note_on_loop, _STARTS_TIMERS))
    _after(Popen, "__init__", _note_process)
    _after(BaseProcess, "start", _note_process)
    _after(os, "fork", _note_process)
    with suppress(RuntimeError):
        _loops[asyncio.get_running_loop()] = None
    for pid in procfs.child_finder()(os.getpid()) if procfs.has_children() else ():
        _record(pid, by_user=False)
    for value in list(vars(sys.modules["__main__"]).values()):
        with suppress(TypeError, ValueError):  # It cannot be hashed, or has been closed.
            if issubclass(type(value), threading.Thread | asyncio.Task | asyncio.TimerHandle):
                started_by_user.add(value)
            elif issubclass(type(value), Popen | BaseProcess):
                _record(value.pid, by_user=True)


def event_loops() -> list[Any]:
    """Returns the event loops that have had a task or a timer."""
    # Unlike iteration, `keyrefs` cannot be upset by another thread's additions.
    return [loop for reference in _loops.keyrefs() if (loop := reference())]


def is_users_process(pid: int, stat: procfs.Stat) -> bool | None:
    """Returns whether the user started the process and not a library, or None if neither did."""
    return _processes.get((pid, stat.start_time))


def _after(owner: object, name: str, note: Callable[..., None]) -> None:
    """Has each call of a function followed by `note(caller's frame, result, self)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = original(*args, **kwargs)
        with suppress(Exception):
            note(sys._getframe(1), result, *args[:1])
        return result

    if owner is os:  # Pickle would look for it in `posix`, and find the original there.
        wrapper.__module__ = "os"
    setattr(owner, name, wrapper)


def _is_for_user(caller: FrameType, go_betweens: re.Pattern[str]) -> bool:
    """Returns whether the first frame outside these modules is the user's.

    With no such frame, as for `%%bash --bg`, no library is involved either.
    """
    for frame in authors.stack(caller):
        module = authors.module_of(frame)
        # ipykernel 6 has a frame at the root of every thread.
        is_root = frame.f_code.co_name == "run_closure"
        # IPython 7 calls each magic through the package `decorator`, or code that it generates.
        wraps = module == "decorator" or frame.f_code.co_filename.startswith("<decorator-gen")
        if not (go_betweens.match(module) or is_root or wraps):
            return authors.is_users(frame.f_globals)
    return True


def _note_thread(caller: FrameType, _: None, thread: threading.Thread) -> None:
    if authors.is_users(caller.f_globals):
        started_by_user.add(thread)


def _note_on_loop(go_betweens: re.Pattern[str], caller: FrameType, made: Any, loop: Any) -> None:
    _loops[loop] = None
    if _is_for_user(caller, go_betweens):
        started_by_user.add(made)


def _note_process(caller: FrameType, forked: int | None, process: Any = None) -> None:
    if pid := forked if process is None else process.pid:  # A fork returns 0 in the child.
        _record(pid, _is_for_user(caller, _STARTS_PROCESSES))


def _record(pid: int, by_user: bool) -> None:
    if len(_processes) >= _MAX_PROCESSES:
        for ended in [key for key in list(_processes) if not procfs.stat(key[0])]:
            _processes.pop(ended, None)
    if stat := procfs.stat(pid):
        _processes[pid, stat.start_time] = by_user
