"""Connects suspension to a kernel: the magics, the sidebar's Suspend, a loss, and the exit."""

import asyncio
import atexit
import ctypes
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import GeneratorType
from typing import Any, Literal, NoReturn

from tfalloc_magic.errors import SuspendError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import entry_hook
from tfalloc_magic.suspension.policy import policy
from tfalloc_magic.suspension.suspender import State
from tfalloc_magic.system import shutdown
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.tracker import tracker

_EXIT_PATIENCE = 10
"""Seconds for the exit handlers of a suspended process. One may be waiting for the GPU."""

kept_worker: Callable[[Literal["suspend", "resume"]], Any] = lambda action: None  # noqa: E731
"""Suspends the kept worker and returns its line, or resumes it and returns whether it has."""


def _attach() -> None:
    if policy.suspender.carry_on is not _carry_on:
        policy.suspender.carry_on = _carry_on
        tracker.attach(running_shell())
        tracker.listen(end=lambda request: _prepare_exit())
        policy.attach()
        _prepare_exit()


def follow_settings(settings: Settings) -> None:
    """Applies `suspend` to this kernel."""
    _attach()
    policy.follow(settings.suspend)


def suspend_now() -> str:
    """Suspends the kernel and its kept worker, and returns the text to show.

    The sidebar calls this too, also in a kernel that has never loaded the extension.
    """
    _attach()
    line = kept_worker("suspend")
    if line and policy.suspender.is_on_gpu and not cuda.has_context():
        this_process.hold.replace_reservations([])  # The reservations were for the worker.
        return str(line)
    return "\n".join(filter(None, [line, policy.suspend()]))


def resume_now() -> str:
    """Resumes the kernel and its kept worker. Returns the line to show if they have shown none."""
    was_suspended = kept_worker("resume") or policy.suspender.state is not State.RUNNING
    policy.resume()
    return "" if was_suspended else "This process is not suspended."


# After a loss


def _carry_on(error: SuspendError) -> NoReturn:
    """Ends the cell with the error, and serves further cells on top of the call that is stuck."""
    shell = running_shell()
    shell.showtraceback((type(error), error, None))
    tracker.abandon()
    if hasattr(shell, "kernel"):
        _end_request(shell.kernel, error)
    if (loop := leave_event_loop()) and hasattr(shell, "kernel"):
        loop.run_forever()
    elif getattr(shell.parent, "interact", False):
        shell.mainloop()
    _exit_without_gpu()


def leave_event_loop() -> asyncio.AbstractEventLoop | None:
    """Has asyncio forget the task and the run of the loop that are stuck. Returns that loop."""
    if loop := asyncio._get_running_loop():
        if task := asyncio.current_task():
            asyncio.tasks._leave_task(loop, task)
        # ipykernel 7 runs all requests in one context, which cannot be entered twice.
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code is asyncio.Handle._run.__code__:
                with suppress(RuntimeError):
                    ctypes.pythonapi.PyContext_Exit(
                        ctypes.py_object(frame.f_locals["self"]._context)
                    )
                break
        asyncio._set_running_loop(None)
        vars(loop)["_thread_id"] = None
    return loop


def _end_request(kernel: Any, error: SuspendError) -> None:
    """Does what ipykernel would have done, had the request's handler returned."""
    sys.stdout.flush()
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "execute_request" and "stream" in (names := frame.f_locals):
            reply = {"status": "error", "ename": type(error).__name__, "evalue": str(error)}
            reply |= {"traceback": [], "execution_count": kernel.execution_count}  # type: ignore[dict-item]
            kernel.session.send(
                names["stream"], "execute_reply", reply, names["parent"], ident=names["ident"]
            )
            break  # Any further down were abandoned earlier.
    kernel.post_handler_hook()
    kernel._publish_status("idle", "shell")
    if lock := getattr(kernel, "_main_asyncio_lock", None):  # From ipykernel 7.
        if lock.locked():
            lock.release()
    else:
        kernel.io_loop.add_callback(kernel.dispatch_queue)


# The exit


def _prepare_exit() -> None:
    """Makes `_on_exit` the latest exit handler, and so the first to run."""
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)


def _on_exit() -> None:
    policy.prepare_exit()
    if not policy.suspender.is_on_gpu:
        _exit_without_gpu()


def _exit_without_gpu() -> NoReturn:
    """Ends as a worker ends. Python's own ending would call into the driver."""
    atexit.unregister(_on_exit)
    policy.prepare_exit()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_EXIT_PATIENCE)
    shell = running_shell()
    # Python does not tell a handler the status. IPython's is 1 if a file or `-c` has raised.
    has_failed = not getattr(shell.parent, "interact", True) and hasattr(sys, "last_value")
    # IPython's handler deletes the variables, and to free a tensor may take the driver.
    kept = [dict(shell.user_ns), dict(shell.user_ns.get("_oh", {})), dict(vars(sys))]  # noqa: F841
    shutdown.flush_writers()
    for one in gc.get_objects():  # As at Python's ending, their `finally` and `with` blocks end.
        if type(one) is GeneratorType and one.gi_frame and entry_hook.is_users(one.gi_frame):
            with suppress(Exception):
                one.close()
    shutdown.run_exit_handlers()
    os._exit(int(has_failed))
