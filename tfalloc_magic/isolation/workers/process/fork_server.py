"""Runs in a template: forks workers, signals them, and reports when they are gone.

The template imports TensorFlow once and never starts CUDA, which would not survive a fork. Each
worker has a lifeline to its owner, and is hung up on if that closes.
"""

import errno
import gc
import os
import signal
import sys
import time
import traceback
import types
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import NoReturn

from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.isolation.frameworks import lifecycle, preloading
from tfalloc_magic.isolation.state import baseline, comparison, mentions, process_state
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.borrowing import Connect
from tfalloc_magic.isolation.workers.channel import Channel, close_all, wait_for
from tfalloc_magic.isolation.workers.process import supervisor
from tfalloc_magic.isolation.workers.process.streams import open_streams
from tfalloc_magic.isolation.workers.process.worker import Worker, exit_on_hangup
from tfalloc_magic.isolation.workers.protocol import TemplateOptions
from tfalloc_magic.system.syscalls import new_fd, signal_on_parent_death

# Imported lazily by their users, and so again in every worker unless they are loaded here.
_LAZY = ["numpy.random", "tblib.pickling_support"]
_LAZY_IN_CELLS = [
    *("matplotlib.pyplot", "matplotlib.backends.backend_agg", "stack_data"),
    *("IPython.core.pylabtools", "IPython.core.debugger", "IPython.utils._process_posix"),
    "IPython.core.logger",
]


def preload(options: TemplateOptions) -> Worker:
    """Imports the libraries and builds the shell. Returns the worker that each fork will run."""
    if options.sys_path is not None:
        sys.path[:] = options.sys_path
    if options.site:
        sys.path.insert(0, options.site)
    sys.argv[:] = [""]
    open_streams()
    if options.frontend == "script":
        sys.modules["__main__"] = types.ModuleType("__main__")
        worker = Worker(options.owner, None)
    else:
        from tfalloc_magic.isolation.workers.process.shell import (
            Shell,  # A script's needs no IPython.
        )

        sys.ps1 = "In : "  # By this TensorFlow knows a notebook, and logs as it does in one.
        worker = Worker(options.owner, Shell(options.frontend, options.owner))
    preloading.import_all(options.frameworks)
    lifecycle.prepare_template()
    for name in _LAZY + (_LAZY_IN_CELLS if worker.shell else []):
        with suppress(Exception):
            import_module(name)
    baseline.begin_as_imported()
    # The first of each of these lists thousands of modules, which so no fork has to.
    process_state.capture_for_call()
    comparison.changes()
    mentions.read_cells()
    sys.path_importer_cache.clear()  # Each worker would have to invalidate hundreds of finders.
    return worker


_MAX_CRASH_LOG = 1 << 14


@dataclass
class _Child:
    lifeline: Channel
    crash_log: int
    busy: bool = False
    """False for a spare, which does not keep the template alive."""
    is_guest: bool = False
    """Whether its owner is another worker, which nothing may outlive."""

    def close(self) -> None:
        self.lifeline.close()
        os.close(self.crash_log)


class ForkServer:
    """The template's loop. It has one thread, as a fork copies no others."""

    def __init__(self, options: TemplateOptions) -> None:
        self._label = Posting(Label(os.getpid(), "template", options.owner))
        self._control = Channel(options.control)
        self._guests: list[Channel] = []
        """The control channels of workers that start workers themselves."""
        self._idle_limit = options.idle_limit
        gc.disable()  # Collections would take a quarter of the import's time, and free little.
        self._worker = preload(options)
        self._children: dict[int, _Child] = {}
        self._alarm = supervisor.ChildAlarm()
        gc.freeze()  # A collection in a worker would otherwise copy every page of the template.
        gc.enable()

    def serve(self) -> None:
        """Returns on SIGTERM or, with no busy worker, when it is retired or has long been idle."""
        last_used = time.monotonic()
        while (busy := any(c.busy for c in self._children.values())) or not self._control.ended:
            channels = [
                self._control,
                *self._guests,
                *(child.lifeline for child in self._children.values()),
            ]
            watched = [self._alarm.fd, *(channel.fd for channel in channels if not channel.ended)]
            left = None if busy else last_used + self._idle_limit - time.monotonic()
            if not (ready := wait_for(watched, [], left)):
                return
            if busy:
                last_used = time.monotonic()
            for pid, child in self._children.items():
                if child.lifeline.fd in ready:
                    _read_lifeline(pid, child)
            if self._alarm.fd in ready:
                if self._alarm.says_stop():
                    return
                self._reap()
            for control in (self._control, *self._guests):
                if self._read_requests(control):
                    last_used = time.monotonic()

    def _read_requests(self, control: Channel) -> bool:
        """Serves the requests that have arrived, and returns whether there were any."""
        control.pull()
        is_guest, any_came = control is not self._control, False
        while request := control.take():
            any_came = True
            if isinstance(request, Connect):
                self._guests += map(Channel, request.fds)
            else:
                self._fork(request.fds, is_guest)
        if is_guest and control.ended:
            self._guests.remove(control)
            control.close()
        return any_came

    def hang_up(self) -> None:
        """Gives the busy workers a moment to save their files. The caller then kills them."""
        busy = [pid for pid, child in self._children.items() if child.busy]
        for pid in busy:
            _signal(pid, signal.SIGHUP)
        deadline = time.monotonic() + supervisor.HANGUP_GRACE
        for pid in busy:
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.01)

    def _reap(self) -> None:
        """Reports each worker that has ended, once its descendants are gone too."""
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                child = self._children.pop(pid)
                # A live worker is the subreaper of its own orphans, so any other child is a stray.
                supervisor.end_children(keep=self._children)
                log = os.pread(child.crash_log, _MAX_CRASH_LOG, 0).decode(errors="replace")
                child.lifeline.post(protocol.Exited(os.waitstatus_to_exitcode(status), log))
                child.close()

    def _fork(self, fds: list[int], is_guest: bool) -> None:
        if not fds:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        child, template_pid = _Child(Channel(fds.pop()), new_fd(), is_guest=is_guest), os.getpid()
        try:
            with warnings.catch_warnings():
                # Python counts the idle pools of BLAS, which prepare for a fork themselves.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
        except OSError as error:
            child.lifeline.post(protocol.Exited(None, f"fork failed: {error}"))
            child.close()
        else:
            if not pid:
                self._become_worker(template_pid, fds, child)
            with suppress(OSError):  # The child does too, so that no signal precedes the group.
                os.setpgid(pid, pid)
            self._children[pid] = child
        close_all(fds)

    def _become_worker(self, template_pid: int, fds: list[int], own: _Child) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal_on_parent_death(template_pid, signal.SIGKILL)
            supervisor.become_subreaper()
            self._alarm.close()
            exit_on_hangup()
            for control in (self._control, *self._guests):
                control.close()
            own.lifeline.close()
            for sibling in self._children.values():
                sibling.close()
            channel, stdout, stderr = fds
            self._worker.serve(channel, stdout, stderr, own.crash_log)
        except BaseException:
            os.write(own.crash_log, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


def _read_lifeline(pid: int, child: _Child) -> None:
    child.lifeline.pull()
    while message := child.lifeline.take():
        if isinstance(message, protocol.Signal):
            _signal(pid, message.number)
        else:
            child.busy = True
    if child.lifeline.ended:  # If the owner has died, the supervisor sets the deadline.
        _signal(pid, signal.SIGHUP if child.busy and not child.is_guest else signal.SIGKILL)


def _signal(pid: int, number: int) -> None:
    """Signals the worker's group, as Jupyter does a kernel's, or the worker if it has left that."""
    with suppress(OSError):
        (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, number)
