"""Looks after the GPU memory of a kernel or kept worker between its cells.

It trims the caches once the process is idle, says what is held, and cleans up after a cell that
has run out of memory.
"""

import gc
import inspect
import os
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType, TracebackType
from typing import Any, cast

from tfalloc_magic.gpus import cuda
from tfalloc_magic.gpus.registry import Signs, Usage
from tfalloc_magic.shares import frameworks, variables
from tfalloc_magic.shares.plan import is_out_of_memory
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.tracker import Request, tracker
from tfalloc_magic.system.units import format_size

_LOOK = 0.5
"""Seconds between looks at an idle process."""
_QUIET_LOOKS = 3
"""A trim follows this many looks that find the same memory in use. So Run All never pays for one,
and neither does a thread that is training."""
_RESUMABLE = GeneratorType, CoroutineType, AsyncGeneratorType
_FREED = "<freed, since it held GPU memory>"


class Trimmer:
    """Trims this process whenever it is idle, from `after_request` to the next `before_request`.

    For that time it also posts what is live and cached, for the monitor.
    """

    def __init__(self) -> None:
        self._busy_again = threading.Event()

    def before_request(self, request: Request) -> None:
        if request.kind != "hidden":
            self.stop()

    def after_request(self, request: Request) -> None:
        # A frontend's requests must not put a trim off. Without trims, they may change the figures.
        if request.kind != "hidden" or not this_process.trims():
            self.start()

    def start(self, trimmed: tuple[int, int] | None = None) -> None:
        """Begins to look anew. `trimmed` are the figures that a trim has just left."""
        self.stop()
        self._busy_again = busy_again = threading.Event()
        if cuda.is_loaded():
            with suppress(RuntimeError):  # With no thread to be had, the caches stay.
                threading.Thread(
                    target=self._run, args=(busy_again, trimmed), name="tfalloc-trim", daemon=True
                ).start()

    def stop(self) -> None:
        self._busy_again.set()

    def _run(self, busy_again: threading.Event, trimmed: tuple[int, int] | None) -> None:
        budget, posted = this_process.budget, None
        looks: deque[tuple[int, int] | None] = deque(maxlen=_QUIET_LOOKS)
        # After a fault on the GPU, every call to a framework fails.
        with suppress(Exception), Signs() as usage:
            # Without trims the figures stay as they are, so one look is enough.
            while not busy_again.wait(_LOOK if this_process.trims() or not looks else None):
                looks.append(None if tracker.is_serving("cell", "widget") else budget.figures())
                if looks.count(looks[-1]) == _QUIET_LOOKS and looks[-1] not in (None, trimmed):
                    budget.trim()
                    looks[-1] = trimmed = budget.figures()
                if (seen := (looks[-1], trimmed)) != posted:
                    posted = seen
                    usage.replace([_usage(looks[-1] == trimmed)] if looks[-1] else [])


def _usage(is_trimmed: bool) -> Usage:
    """Returns what is live, and the cache to give back. What a trim has left is not such cache."""
    with (budget := this_process.budget).lock:
        live = 0 if budget.is_suspended() else sum(f.live() for f in frameworks.registered)
        cached = 0 if is_trimmed or this_process.applied.growth is False else budget.cached()
        return Usage(os.getpid(), live, cached)


trimmer = Trimmer()


def _footprint() -> int:
    """Returns what this process holds on all GPUs, as nvidia-smi shows it, or 0 if it does not."""
    with suppress(ImportError):  # A worker's environment may lack NVML's bindings.
        from tfalloc_magic.gpus import sampler

        return sampler.memory_of([os.getpid()]) or 0
    return 0


def holds_gpu() -> bool:
    """Returns whether this process has anything on a GPU, or would have if it were resumed."""
    return this_process.budget.is_suspended() or cuda.has_context()


def trim_now() -> str:
    """Serves `%tfalloc trim`, and returns the line to show."""
    if this_process.budget.is_suspended() or not holds_gpu():
        return "This process holds no GPU memory."
    if this_process.applied.growth is False:
        return "With growth=off, nothing is given back."
    freed = this_process.budget.trim()
    trimmer.start(this_process.budget.figures())  # So that the new figures are posted.
    live = sum(framework.live() for framework in frameworks.registered)
    held = f"{format_size(total)} is still held" if (total := _footprint()) else "Trimmed"
    fixed = f" {' and '.join(names)} cannot give memory back." if (names := _fixed_caches()) else ""
    return f"Gave back {format_size(freed)}. {held}, with {format_size(live)} of tensors.{fixed}"


def _fixed_caches() -> list[str]:
    return [
        f.name for f in frameworks.registered if not f.can_trim() and (f.is_on_gpu() or f.live())
    ]


def list_variables() -> str:
    """Serves `%tfalloc vars`: a table of all that this process holds."""
    if not holds_gpu():
        return "This process holds no GPU memory."
    with this_process.budget.lock:
        if (size := this_process.budget.suspended_size()) is not None:
            rest = {"CUDA's context, libraries and the rest": 0}
            heading = "in all, in host memory while this process is suspended"
            return variables.table(variables.holders(is_suspended=True), rest, size, heading)
        found = variables.holders()
        live = sum(framework.live() for framework in frameworks.registered)
        caches = "".join(f", and {name}'s cache" for name in _fixed_caches())
        cache = "cache, which %tfalloc trim gives back"
        if this_process.budget.is_trimmed():
            cache = "gaps between tensors, which a trim cannot give back"
        rest = {
            "tensors that no variable holds": live - sum(holder.size for holder in found),
            cache: this_process.budget.cached(),
            f"CUDA's context and libraries{caches}": 0,
        }
        total = _footprint()
    heading = "in all" if total else "in all that can be seen: the driver gives no figure here"
    return variables.table(found, rest, total, heading)


def variable_sizes() -> list[tuple[str, int]] | None:
    """Returns the variables of `list_variables` for the sidebar, or None while code is running."""
    with this_process.budget.lock:  # A cell that begins meanwhile waits for this lock.
        if tracker.is_serving("cell", "widget"):
            return None
        found = variables.holders(this_process.budget.is_suspended()) if holds_gpu() else []
    return [(holder.name, holder.size) for holder in found]


def after_error(error: BaseException, where: str) -> str | None:
    """If a cell has run out of GPU memory, frees what its traceback holds, and returns the advice.

    `where` is the magic that takes a larger share for that cell, such as "%tfalloc".
    """
    chain = _chain(error)
    plan, text = this_process.plan, ""
    with suppress(Exception):  # An error's `__str__` may fail.
        text = "\n".join(f"{type(one).__name__}: {one}" for one in chain)
    if not is_out_of_memory(text):
        return None
    if has_made_way := this_process.budget.make_way():
        _free_tracebacks(chain)
        return has_made_way
    if not (plan and plan.on_gpu):
        return None
    _free_tracebacks(chain)
    advice = plan.advice_for(text, where, this_process.largest_share(), variables.largest())
    if plan.share and where == "%tfalloc" and (fixed := frameworks.fixed_name()):
        return f"{fixed}'s limit is fixed, so a larger share needs a restart. {advice}"
    return advice


def _chain(error: BaseException) -> list[BaseException]:
    """Returns an error and all that it has come of."""
    found, pending = {}, [error]
    while pending:
        if id(one := pending.pop()) not in found:
            found[id(one)] = one
            pending += [e for e in (one.__cause__, one.__context__) if e is not None]
    return list(found.values())


def _free_tracebacks(errors: list[BaseException]) -> None:
    """Gives the errors tracebacks like their own, but whose frames hold no GPU memory of their own.

    The frames' other variables stay, for `%debug`.
    """
    frames = {frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__)}
    # TensorFlow and Keras take their own frames out of a traceback, but those live on as callers.
    callers = {caller for frame in frames for caller, _ in traceback.walk_stack(frame)}
    finished = _finished_calls(callers)
    kept = {frame: dict(frame.f_locals) for frame in frames & finished}
    holding = variables.sole_holders(v for names in kept.values() for v in names.values())
    for names in kept.values():
        names.update({name: _FREED for name, value in names.items() if id(value) in holding})
    for error in errors:
        old, new = error.__traceback__, None
        for frame, line in reversed(list(traceback.walk_tb(old))):
            stand_in = _frame_like(frame, line, kept[frame]) if frame in kept else frame
            new = TracebackType(new, stand_in, stand_in.f_lasti, line or 0)
        error.__traceback__ = new
        for keeper, name in ((sys, "last_traceback"), (running_shell().InteractiveTB, "tb")):
            if getattr(keeper, name, None) is old:
                setattr(keeper, name, new)
    for frame in finished:  # A cycle, or one of IPython's caches, may keep it alive.
        frame.clear()
        frame.f_locals  # noqa: B018  Before Python 3.13, this empties the frame's own copy.


def _finished_calls(frames: set[FrameType]) -> set[FrameType]:
    """Leaves out the frames of cells and modules, and those that may yet go on running."""
    tops = sys._current_frames().values()
    running = {frame for top in tops for frame, _ in traceback.walk_stack(top)}
    calls = {frame for frame in frames - running if frame.f_code.co_flags & inspect.CO_OPTIMIZED}
    # A generator or coroutine refers to its frame until it has finished.
    paused = [one for one in gc.get_referrers(*calls) if issubclass(type(one), _RESUMABLE)]
    return calls - {one for one in gc.get_referents(*paused) if type(one) is FrameType}


def _frame_like(frame: FrameType, line: int | None, names: dict[str, Any]) -> FrameType:
    """Returns a finished frame at the same place in the source, which has these variables."""
    source = "\n" * ((line or 1) - 1) + "__import__('sys')._getframe()"
    code = compile(source, frame.f_code.co_filename, "eval").replace(co_name=frame.f_code.co_name)
    # A frame keeps its callers, and ours hold the old frames. A paused generator has no caller,
    # so the new frame keeps one paused, in an attribute that a finished frame has no use for.
    maker = (eval(*arguments) for arguments in [(code, frame.f_globals, names)])
    made = next(maker)
    made.f_trace = maker
    return cast(FrameType, made)
