"""Calling one function in a worker of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.sync import calls
from tfalloc_magic.workers import exit_reasons, shell_state
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.launch import launch
from tfalloc_magic.workers.launchers.templates import this_front
from tfalloc_magic.workers.request import Attendance, Audience, Stopped

if TYPE_CHECKING:
    from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles


@dataclass
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings
    role: str = "worker"
    buffers: calls.SharedBuffers | None = None
    files: Callable[[], SharedFiles] | None = None
    context: dict[str, Any] = field(default_factory=dict)
    """What the worker's IPython needs to know, if it has one."""


def run_call(call: Call, audience: Audience, interrupts: Interrupts) -> Any:
    """Returns the result or raises the function's error. The worker is gone either way."""
    try:
        handle = launch(call.settings, audience, interrupts, call.files)
        try:
            return _run(call, handle, audience, interrupts)
        finally:
            handle.close()
    except _Raised as raised:
        error = raised.error
    except OSError as failure:
        if isinstance(failure, WorkerError):
            raise
        raise WorkerError(exit_reasons.explain_own(failure)) from failure
    raise error


class _Raised(Exception):
    """Keeps the function's own OSError apart from one of ours."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _run(call: Call, handle: Handle, audience: Audience, interrupts: Interrupts) -> Any:
    audience.begin(handle)
    with interrupts.raising():
        parcel, notices = calls.pack_call(
            call.function, call.args, call.kwargs, handle.python, call.buffers
        )
    for text in notices:
        audience.notice(text)
    attendance = Attendance(handle, audience, interrupts, call.settings.timeout)
    handle.post(Message("label", {"role": call.role, "cell": call.context.get("count", 0)}))
    request = Message.carrying("call", parcel, **call.context)
    summary = attendance.request(request, "finished").data["error"]
    audience.measure(handle)
    values = attendance.until("values")
    handle.post(Message("exit"))
    error = None
    try:
        if summary:
            error = calls.unpack_error(values.parcel(), call.function)
        else:
            value, notices = calls.unpack_result(values.parcel(), call.function)
    finally:
        attendance.dismiss()
    if attendance.timed_out:
        raise attendance.timeout_error("was interrupted") from error
    if error is not None:
        if advice := exit_reasons.advice_for_error(summary, handle.plan):
            audience.notice(advice)
            error.__dict__.setdefault("__notes__", []).append(advice)
        raise _Raised(error)
    if attendance.interrupt_missed:
        raise Stopped("The call had already finished.")
    for text in notices:
        audience.notice(text)
    return value


def shell_context(brief: bool = False) -> dict[str, Any]:
    """`Call.context`, for a call that is made now. A task that shows nothing needs it `brief`."""
    if this_front() == "script":
        return {}
    from tfalloc_magic.ipython.cells import parent_of

    shell = sys.modules["IPython"].get_ipython()
    if brief:
        return {"count": shell.displayhook.prompt_count}
    return {
        "count": shell.displayhook.prompt_count,
        "parent": parent_of(shell),
        "shell": shell_state.Leader(shell).describe("", kept=False),
    }
