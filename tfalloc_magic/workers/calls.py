"""Calls one function in a worker of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.gpus.registry import Role
from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.sync import calls
from tfalloc_magic.transfer.wire.buffers import SharedBuffers
from tfalloc_magic.workers import exit_reasons, protocol
from tfalloc_magic.workers.handle import Listener
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.launch import launch
from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles
from tfalloc_magic.workers.message_parts import CellContext, ErrorReport
from tfalloc_magic.workers.request import PendingRequest, Stopped


@dataclass
class Call:
    """A function with its arguments, and the worker that it needs."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings
    context: CellContext
    role: Role = "worker"
    buffers: SharedBuffers | None = None
    files: SharedFiles | None = None
    """With `buffers`, this lets the tasks of a sweep share one copy of a large argument."""


def run_call(call: Call, listener: Listener, interrupts: Interrupts) -> Any:
    """Returns the function's result or raises its error. The worker is gone either way."""
    with exit_reasons.explaining_os_errors():
        handle = launch(call.settings, listener, interrupts, call.files)
        request = PendingRequest(handle, listener, interrupts, call.settings.timeout)
        try:
            report, outcome, notices = _exchange(call, request)
        finally:
            handle.close()
    # Outside that block, since the function's own OSError must stay what it is.
    if request.timed_out:
        raise request.timeout_error("was interrupted") from (outcome if report else None)
    if report:
        if advice := exit_reasons.advice_for_error(report, handle.plan):
            listener.notice(advice)
            outcome.__dict__.setdefault("__notes__", []).append(advice)
        raise outcome
    if request.interrupt_missed:
        raise Stopped("The call had already finished.")
    for text in notices:
        listener.notice(text)
    return outcome


def _exchange(call: Call, request: PendingRequest) -> tuple[ErrorReport | None, Any, list[str]]:
    """Runs the call. Returns the report of its error if any, the result or error, and notices."""
    handle, listener = request.handle, request.listener
    listener.on_ready(handle)
    with request.interrupts.abortable():
        payload, notices = calls.pack_call(call.function, call.args, call.kwargs, call.buffers)
    for text in notices:
        listener.notice(text)
    handle.post(protocol.SetLabel(call.role, call.context.count))
    report = request.send(protocol.RunCall(payload, call.context), protocol.Finished).error
    listener.on_finished(handle)
    payload = request.wait(protocol.Values).payload
    handle.post(protocol.Exit())
    try:
        if report:
            return report, calls.unpack_error(payload, call.function), []
        return None, *calls.unpack_result(payload, call.function)
    finally:
        request.await_exit()
