"""Starts a worker wherever the settings say, and runs one call in a worker of its own."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.gpus.registry import Role
from tfalloc_magic.isolation.slurm.job import launch_on_slurm
from tfalloc_magic.isolation.slurm.tunnel import SharedFiles
from tfalloc_magic.isolation.transfer import calls
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.workers import exit_reasons, protocol
from tfalloc_magic.isolation.workers.console import Console
from tfalloc_magic.isolation.workers.handle import Handle, Listener, PendingRequest, Stopped
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.local import launch_here
from tfalloc_magic.isolation.workers.protocol import CellContext, ErrorReport
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.frontend import current_frontend


def launch(
    settings: Settings, listener: Listener, interrupts: Interrupts, files: SharedFiles | None = None
) -> Handle:
    """Returns a worker that has its share and is ready for a request."""
    if settings.on == "slurm":
        return launch_on_slurm(settings, listener, interrupts, files)
    handle = launch_here(settings, listener, interrupts, current_frontend())
    handle.prepare_next()
    return handle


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


def run_in_foreground(call: Call, kind: type[Console] = Console) -> Any:
    """Does `run_call` with this process's interrupts, and shows the output as it comes."""
    __tracebackhide__ = True
    with (
        Interrupts().counting() as interrupts,
        closing(kind(call.settings, interrupts)) as listener,
    ):
        return run_call(call, listener, interrupts)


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
    request.tell(notices)
    return outcome


def _exchange(call: Call, request: PendingRequest) -> tuple[ErrorReport | None, Any, list[str]]:
    """Runs the call. Returns the report of its error if any, the result or error, and notices."""
    handle, listener = request.handle, request.listener
    listener.on_ready(handle)
    with request.interrupts.abortable():
        payload, notices = call.pack()
    request.tell(notices)
    handle.post(protocol.SetLabel(call.role, call.context.count))
    report = request.send(protocol.RunCall(payload, call.context), protocol.Finished).error
    listener.on_finished(handle)
    _, unpacked = request.collect(None)
    handle.post(protocol.Exit())
    try:
        if report:
            return report, calls.unpack_error(unpacked, call.function), []
        return None, *calls.unpack_result(unpacked, call.function)
    finally:
        request.await_exit()
