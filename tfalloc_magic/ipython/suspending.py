"""Connects suspension to a kernel: its requests, its exit, and the sidebar's Suspend."""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, Literal
from weakref import WeakSet

from tfalloc_magic.frontend import in_hidden_request, running_shell
from tfalloc_magic.gpus import cuda
from tfalloc_magic.notices import say_once
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.suspension import support
from tfalloc_magic.suspension.policy import policy
from tfalloc_magic.workers.process import shutdown

_EXIT_PATIENCE = 10
"""Seconds for the exit handlers of a suspended process. One may be waiting for the GPU."""

kept_worker: Callable[[Literal["suspend", "resume"]], str | None] = lambda action: None  # noqa: E731
"""Does the same to the kept worker, and returns its line. The magics set it."""


class _Requests:
    """Reports the shell's requests to the policy, from the first use of suspension on."""

    def __init__(self) -> None:
        self._attached = False
        self._hidden: dict[threading.Thread, set[threading.Thread]] = {}
        """By the thread that serves a hidden request: the other threads at its start."""
        self._hidden_threads: WeakSet[threading.Thread] = WeakSet()
        """Those that hidden requests have started. VS Code reads variables in such a thread."""

    def attach(self) -> None:
        """Starts reporting. A request that is being served counts as begun."""
        if self._attached:
            return
        self._attached, shell = True, running_shell()
        for event in ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell"):
            shell.events.register(event, getattr(self, event))
        _prepare_exit()
        policy.suspender.may_resume = self._works_for_user
        if shell.displayhook.exec_result is not None:
            policy.begin_request()
            policy.suspender.in_cell = True

    def _works_for_user(self) -> bool:
        """Returns false if the calling thread only works for a hidden request."""
        thread = threading.current_thread()
        is_new = any(thread not in earlier for earlier in list(self._hidden.values()))
        started_by_one = is_new or thread in self._hidden_threads
        # A pool's thread may have been started by a hidden request, and now serve a cell.
        return thread not in self._hidden and (policy.suspender.in_cell or not started_by_one)

    def pre_execute(self) -> None:
        if in_hidden_request():
            self._hidden.setdefault(threading.current_thread(), set(threading.enumerate()))
        policy.begin_request()

    def pre_run_cell(self, *_: Any) -> None:
        if not in_hidden_request():
            policy.suspender.in_cell = True

    def post_execute(self) -> None:
        if earlier := self._hidden.pop(threading.current_thread(), None):
            self._hidden_threads.update(set(threading.enumerate()) - earlier)
        else:
            policy.suspender.in_cell = False
        policy.end_request()

    def post_run_cell(self, *_: Any) -> None:
        if not in_hidden_request():
            policy.end_activity()
        _prepare_exit()


_requests = _Requests()


def follow_settings(settings: Settings) -> None:
    """Applies `suspend` and `wait` to this kernel."""
    _requests.attach()
    policy.suspender.wait = settings.wait
    policy.follow(settings.suspend)


def warn_if_unsupported() -> None:
    """Says at once what can already be seen to rule out suspension on this machine."""
    from tfalloc_magic.gpus import sampler  # An administrator's default must not load NVML.

    snapshot, plan = sampler.cards(), this_process.plan
    uuids = [grant.uuid for grant in plan.grants[:1]] if plan else []
    if snapshot.cards and (
        reason := support.why_not(snapshot, uuids, os.getpid()) or support.why_not_here(plan)
    ):
        say_once(support.explain(reason))


def suspend_now() -> str:
    """Suspends the kernel and its kept worker, and returns the text to show.

    The sidebar calls this too, also in a kernel that has never loaded the extension.
    """
    _requests.attach()
    line = kept_worker("suspend")
    if line and not (policy.suspended or cuda.contexts()):
        this_process.hold.replace_reservations([])  # It was held for the worker.
        return line
    return "\n".join(filter(None, [line, policy.suspend()]))


def resume_now() -> str:
    """Resumes the kernel and its kept worker, and returns the text to show."""
    line = kept_worker("resume")
    return line if line and not policy.suspended else policy.resume()


def _prepare_exit() -> None:
    """Makes `_on_exit` the latest exit handler, and so the first to run."""
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)


def _on_exit() -> None:
    """Ends a suspended process as a worker ends. Python's own ending would call into the driver."""
    policy.follow("off")
    if policy.suspended:
        atexit.unregister(_on_exit)
        policy.suspender.stop_resuming()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_PATIENCE)
        shutdown.flush_writers()
        shutdown.run_exit_handlers()
        os._exit(0)
