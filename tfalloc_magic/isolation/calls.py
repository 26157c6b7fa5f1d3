"""Calls one function in a worker of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.gpus.registry import Role
from tfalloc_magic.isolation.launch import launch
from tfalloc_magic.isolation.slurm.folder import SharedFiles
from tfalloc_magic.isolation.transfer import calls
from tfalloc_magic.isolation.values.buffers import unpack
from tfalloc_magic.isolation.values.payload import Payload, shortage
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.handle import Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import CellContext, ErrorReport
from tfalloc_magic.isolation.workers.request import PendingRequest, Stopped
from tfalloc_magic.settings import Settings


@dataclass
class Call:
    """A function with its arguments, and the worker that it needs."""

    function: Callable[..., Any]
    pack: Callable[[], tuple[Payload, list[str]]]
    """Returns the call's payload, and the notices about it."""
    settings: Settings
    context: CellContext
    role: Role = "worker"
    files: SharedFiles | None = None
    """Lets the jobs of a sweep share one copy of a large argument."""


def run_call(call: Call, listener: Listener, interrupts: Interrupts) -> Any:
    """Returns the function's result or raises its error. The worker is gone either way."""
    __tracebackhide__ = True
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
        payload, notices = call.pack()
    for text in notices:
        listener.notice(text)
    handle.post(protocol.SetLabel(call.role, call.context.count))
    report = request.send(protocol.RunCall(payload, call.context), protocol.Finished).error
    listener.on_finished(handle)
    values, unpacked = request.wait(protocol.Values), None
    while unpacked is None:
        try:
            unpacked = unpack(values.payload)
        except TravelError as error:
            if not (cause := shortage(error)):
                raise
            values = request.send(protocol.Collect(None, f"the caller {cause}"), protocol.Values)
    handle.post(protocol.Exit())
    try:
        if report:
            return report, calls.unpack_error(unpacked, call.function), []
        return None, *calls.unpack_result(unpacked, call.function)
    finally:
        request.await_exit()
