"""Finds the work that cells have left running in this process, and tells it from housekeeping.

A thread, asyncio task or process that the user's code started is work for as long as it lives,
whatever it waits for. One that a library started is a *helper*. A helper is work only while it runs
the user's code, has a pool's task to do, or uses the CPU.

Only its origin tells a user's `Thread(target=time.sleep)` from a library's heartbeat, or a user's
`Popen` from a library's service. So in a worker of cells, whose release waits for work, `watch`
wraps the functions that start them. A kernel's standard library stays as it is, so a kernel
guesses: the user's is what a variable holds, and any program or non-daemon that serves no pool.

The module needs only the standard library, since a worker may run in any environment.
"""

import asyncio
import functools
import os
import queue
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.process import BaseProcess
from subprocess import Popen
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from tfalloc_magic.system import procfs
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.units import printable


class Finding(NamedTuple):
    """Something that is work, or a helper that may be."""

    phrase: str
    if_busy: str | None = None
    """The entry in /proc of a helper, which is work only if it uses the CPU."""
    may_be_users: bool = False
    """Whether the helper may be the user's after all, since its origin was only guessed."""


def unfinished_work() -> list[str]:
    """Names each thread, task and child process that is at work or waiting to do more.

    Any thread may call it, and does not count itself. It never raises.
    """
    findings: list[Finding] = []
    _guess_origins()
    for find in (_find_threads, _find_tasks, _find_processes):
        with suppress(Exception):  # Work changes as we look, and holds objects of any class.
            findings.extend(find())
    busy = _using_cpu([finding.if_busy for finding in findings if finding.if_busy])
    phrases = [phrase for phrase, if_busy, _ in findings if not if_busy or if_busy in busy]
    return list(dict.fromkeys(map(printable, phrases)))


def any_side_work() -> bool:
    """Tells, without waiting, whether a thread or task is at work. In doubt, one is."""
    _guess_origins()
    with suppress(Exception):
        findings = (*_find_threads(), *_find_tasks())
        return any(not finding.if_busy or finding.may_be_users for finding in findings)
    return True


# The user's code, as against that of Python, of installed libraries and of this package

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def is_users(module_globals: Mapping[str, Any]) -> bool:
    """Returns whether these are the globals of a notebook, or of a module that is not installed."""
    return _is_users(str(module_globals.get("__name__")), str(module_globals.get("__file__") or ""))


def _is_users_function(function: object) -> bool:
    """Returns whether this function or method, or the one in this partial, is the user's."""
    if isinstance(function, functools.partial):
        function = function.func
    return is_users(getattr(function, "__globals__", {}))


@functools.lru_cache(maxsize=4096)
def _is_users(module: str, file: str) -> bool:
    if not file:  # Code that a library has generated has no file either.
        return module == "__main__"
    if module.partition(".")[0] == "tfalloc_magic" or file.startswith(_STANDARD_LIBRARY):
        return False
    if re.search(r"/(site|dist)-packages/", file):
        return False
    # `pip install --target` fills a folder of any name, and leaves its records there.
    depth = module.count(".") + 1 + file.endswith("__init__.py")
    with suppress(OSError):
        return not any(
            name.endswith(".dist-info") for name in os.listdir(file.rsplit("/", depth)[0])
        )
    return True


def _module_of(frame: FrameType) -> str:
    """Returns the name of the module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame and its callers, innermost first."""
    while frame:
        yield frame
        frame = frame.f_back


# Who started each thread, task and process

_started_by_user: WeakSet[Any] = WeakSet()
"""Threads, asyncio tasks, and the handles of `call_later`."""
_loops: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
_processes: dict[tuple[int, int], bool] = {}
"""Whether the user started each process, by its id and start time, since ids are used again."""

# These modules start things for their caller, so it is the caller that counts.
_STARTS_TASKS = re.compile(r"asyncio\.")
_STARTS_TIMERS = re.compile(r"asyncio\.base_events")
_STARTS_PROCESSES = re.compile(
    r"(os|subprocess|threading|asyncio|IPython|tfalloc_magic\.isolation\.activity)\b"
    r"|multiprocess(ing)?\.(process|context|popen_)"
)
_MAX_PROCESSES = 1024
_watching = False


def watch() -> None:
    """Begins to note origins, for the rest of this process's life."""
    global _watching
    if _watching:
        return
    _watching = True
    _after(threading.Thread, "start", _note_thread)
    _after(asyncio.BaseEventLoop, "create_task", functools.partial(_note_on_loop, _STARTS_TASKS))
    _after(asyncio.BaseEventLoop, "call_at", functools.partial(_note_on_loop, _STARTS_TIMERS))
    _after(Popen, "__init__", _note_process)
    _after(BaseProcess, "start", _note_process)
    _after(os, "fork", _note_process)


def _guess_origins() -> None:
    """Notes what the notebook's variables hold as the user's, unless `watch` knows better."""
    if _watching:
        return
    with suppress(AttributeError):  # Only ipykernel runs an event loop between cells.
        _loops[running_shell().kernel.io_loop.asyncio_loop] = None
    for value in list(vars(sys.modules["__main__"]).values()):
        with suppress(TypeError, ValueError):  # The value cannot be hashed, or has been closed.
            if issubclass(type(value), threading.Thread | asyncio.Task | asyncio.TimerHandle):
                _started_by_user.add(value)
            elif issubclass(type(value), Popen | BaseProcess):
                _record(value.pid, by_user=True)


def _event_loops() -> list[Any]:
    """Returns the event loops that have had a task or a timer."""
    # Unlike iteration, `keyrefs` cannot be upset by another thread's additions.
    return [loop for reference in _loops.keyrefs() if (loop := reference())]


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
    for frame in _stack(caller):
        module = _module_of(frame)
        # ipykernel 6 has a frame at the root of every thread.
        is_root = frame.f_code.co_name == "run_closure"
        # IPython 7 calls each magic through the package `decorator`, or code that it generates.
        wraps = module == "decorator" or frame.f_code.co_filename.startswith("<decorator-gen")
        if not (go_betweens.match(module) or is_root or wraps):
            return is_users(frame.f_globals)
    return True


def _note_thread(caller: FrameType, _: None, thread: threading.Thread) -> None:
    if is_users(caller.f_globals):
        _started_by_user.add(thread)


def _note_on_loop(go_betweens: re.Pattern[str], caller: FrameType, made: Any, loop: Any) -> None:
    _loops[loop] = None
    if _is_for_user(caller, go_betweens):
        _started_by_user.add(made)


def _note_process(caller: FrameType, forked: int | None, process: Any = None) -> None:
    if pid := forked if process is None else process.pid:  # A fork returns 0 in the child.
        _record(pid, _is_for_user(caller, _STARTS_PROCESSES))


def _record(pid: int, by_user: bool) -> None:
    if len(_processes) >= _MAX_PROCESSES:
        for ended in [key for key in list(_processes) if not procfs.stat(key[0])]:
            _processes.pop(ended, None)
    if stat := procfs.stat(pid):
        _processes[pid, stat.start_time] = by_user


# Threads

TASK_THREAD = "tfalloc-task"
"""The name of an Executor's threads, which live only while it has tasks."""

_POOL_MODULES = ("concurrent.futures.", "multiprocessing.", "joblib.", "loky.")
_WAITING_MODULES = ("threading", "queue", "selectors", *_POOL_MODULES)


def _find_threads() -> Iterator[Finding]:
    """Yields the threads that are work or may be, but never the caller."""
    frames, caller = sys._current_frames(), threading.get_ident()
    del frames[caller]
    for thread in threading.enumerate():
        stack = list(_stack(frames.pop(thread.ident or 0, None)))
        if thread.ident != caller and (finding := _judge(thread, stack)):
            yield finding
    for ident, frame in frames.items():  # Native code or `_thread` started these.
        if _runs_users_code(list(_stack(frame))):
            yield Finding(f"thread {ident}")


def _judge(thread: threading.Thread, stack: list[FrameType]) -> Finding | None:
    if thread.name.startswith("tfalloc-"):
        return Finding("a sweep") if thread.name == TASK_THREAD else None
    if thread is threading.main_thread():
        # Between cells it runs the event loop's callbacks. A script that starts IPython is no work.
        in_notebook = _runs_users_code([f for f in stack if "__file__" not in f.f_globals])
        return Finding("the main thread") if in_notebook else None
    name = f"thread {thread.name}"
    if thread in _started_by_user or _runs_users_code(stack) or _will_call_user(thread):
        return Finding(name)
    if _has_pool_tasks(thread, stack):
        return Finding("a pool's tasks")
    # ipykernel and the debugger mark their own threads so.
    if not stack or getattr(thread, "pydev_do_not_trace", False):
        return None
    # Python would wait for this thread at exit, as for a library that saves in the background.
    serves_pool = any(_module_of(frame).startswith(_POOL_MODULES) for frame in stack)
    if not thread.daemon and not (_is_waiting(stack[0]) and (_watching or serves_pool)):
        return Finding(name)
    if not _watching and stack[0].f_code is threading.Thread.run.__code__:
        return Finding(name)  # Its target is written in C, so no library's code is in it.
    # A thread that waits on a lock or an event, as most helpers do, is doing nothing for the user.
    is_housekeeping = _module_of(stack[0]).startswith((*_WAITING_MODULES, *_RUNS_CELLS))
    return Finding(name, f"self/task/{thread.native_id}", not (_watching or is_housekeeping))


def _runs_users_code(stack: list[FrameType]) -> bool:
    return any(is_users(frame.f_globals) for frame in stack)


def _will_call_user(thread: threading.Thread) -> bool:
    """Returns whether a library has set this Timer for a function of the user's."""
    return isinstance(thread, threading.Timer) and _is_users_function(thread.function)


def _is_waiting(frame: FrameType) -> bool:
    """Returns whether the innermost frame waits on a lock, a queue or a clock, and not on I/O."""
    in_python = _module_of(frame).startswith(_WAITING_MODULES)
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
        match _module_of(frame), frame.f_code.co_name:
            case "concurrent.futures.thread", "run":
                return True
            case "concurrent.futures.thread", "_worker":  # Idle, or between two tasks.
                return any(type(jobs) is queue.SimpleQueue and jobs.qsize() for jobs in arguments)
            case _, "_handle_results":  # multiprocessing's Pool and ThreadPool.
                return any(isinstance(jobs, dict) and jobs for jobs in arguments)
    return False


# Tasks and timers of asyncio

_RUNS_CELLS = ("ipykernel.", "IPython.", "tfalloc_magic.")


def _find_tasks() -> Iterator[Finding]:
    """Yields the user's tasks on every event loop, but never the one that runs a cell."""
    for loop in filter(_can_run, _event_loops()):
        for task in asyncio.all_tasks(loop):
            frames = list(_awaited_frames(task.get_coro()))
            if not frames or _module_of(frames[0]).startswith(_RUNS_CELLS):
                continue
            own = [frame for frame in frames if is_users(frame.f_globals)]
            if own or task in _started_by_user:
                name = task.get_name()  # "Task-7" would tell the user nothing.
                function = (own or frames)[0].f_code.co_name
                yield Finding(f"task {function if name.startswith('Task-') else name}")
        for handle in list(getattr(loop, "_scheduled", ())):  # No public call lists them.
            callback = handle._callback  # None once it is cancelled.
            if callback and (handle in _started_by_user or _is_users_function(callback)):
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


# Descendant processes

_OURS = re.compile(rb"/tfalloc_magic/boot\.py\0")
# multiprocessing and loky start these by a private call, so their origin is not noted.
_PYTHONS_HELPERS = re.compile(rb"\.(resource_tracker|forkserver) import main")
_SPAWNED = re.compile(rb"multiprocessing\.spawn|\.popen_loky_")


def _find_processes() -> Iterator[Finding]:
    """Yields the descendants that are work or may be, but none below a process that is work.

    A child of unknown origin is work: a shell's `nohup … &` leaves such orphans to a worker.
    """
    if not procfs.has_children():
        return
    children, own_command = procfs.child_finder(), procfs.read("self", "cmdline")
    pending = [(pid, False) for pid in children(os.getpid())]
    for pid, below_helper in pending:
        stat, command = procfs.stat(pid), procfs.read(pid, "cmdline")
        is_fork = command == own_command  # So a worker's fork has a command of ours.
        if not stat or stat.state == "Z" or (_OURS.search(command) and not is_fork):
            continue
        phrase = f"process {pid} ({'forked' if is_fork else _program(pid)})"
        if (is_work := _processes.get((pid, stat.start_time))) is None:  # Its origin is unknown.
            may_serve_pool = not _watching and (is_fork or _SPAWNED.search(command))
            is_work = not (below_helper or may_serve_pool or _PYTHONS_HELPERS.search(command))
        if not is_work:  # The user's may be below it, as below multiprocessing's fork server.
            pending += [(child, True) for child in children(pid)]
        yield Finding(phrase, if_busy=None if is_work else str(pid))


def _program(pid: int) -> str:
    """Returns only the name: arguments may be secret, and all users can read the registry."""
    return procfs.read(pid, "comm").decode(errors="replace").strip()


# Helpers that compute, as against those that only have a heartbeat

_WINDOW = 5.0
"""Seconds over which use is averaged, so that a poller is not misled by one burst."""
_MIN_RATE = 10
"""Ticks in a second: a tenth of a core."""
_SAMPLES, _SAMPLE_GAP = 9, 0.011
"""A suspect is looked at this often, these seconds apart: a heartbeat is ready now and then too."""
_MIN_TICKS = 2
"""One tick proves nothing, since the shortest heartbeat can complete one."""
_WANTS_TO_RUN = "RD"
"""On a crowded machine, one that is ready (R) or waits for a disk (D) may get no time."""

_looks: list[tuple[float, dict[str, procfs.Stat]]] = []


def _using_cpu(entries: list[str]) -> set[str]:
    """Returns those of these entries of /proc that use the CPU. It waits only if some may."""
    global _looks
    now, first = time.monotonic(), _stats(entries)
    _looks = [look for look in _looks if now - look[0] < _WINDOW] + [(now, first)]
    then, oldest = _looks[0]
    needed = max(_MIN_TICKS, _MIN_RATE * (now - then))
    if len(_looks) == 1:  # With no earlier look, all of its life's use may be recent.
        oldest = {}
    hot = {
        entry
        for entry, stat in first.items()
        if stat.cpu_time - (oldest[entry].cpu_time if entry in oldest else 0) >= needed
    }
    ready = {entry for entry, stat in first.items() if stat.state in _WANTS_TO_RUN}
    if not (hot or ready):
        return set()
    samples: list[tuple[str, procfs.Stat]] = []
    for _ in range(_SAMPLES):
        time.sleep(_SAMPLE_GAP)
        samples += _stats([*hot | ready]).items()
    times_ready = Counter(entry for entry, stat in samples if stat.state in _WANTS_TO_RUN)
    return {
        entry
        for entry, stat in dict(samples).items()
        if (entry in hot and stat.cpu_time - first[entry].cpu_time >= _MIN_TICKS)
        or times_ready[entry] > _SAMPLES // 2
    }


def _stats(entries: list[str]) -> dict[str, procfs.Stat]:
    return {entry: stat for entry in entries if (stat := procfs.stat(entry))}
