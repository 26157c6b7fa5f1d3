"""The template: imports TensorFlow once, never starts CUDA, and forks the workers.

    kernel ── control ──> template      "fork", with the new worker's four descriptors
    kernel <─ lifeline ─> template      "signal", "busy"; answered by "exit" once all is reaped
    kernel <─ channel ──> worker        see worker.py
    kernel <─ pipes ───── worker        descriptors 1 and 2

A worker whose lifeline closes is killed.
"""

from __future__ import annotations

import gc
import os
import signal
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.workers.process import descendants, supervisor

if TYPE_CHECKING:
    from tfalloc_magic.workers.channel import Channel, Message
    from tfalloc_magic.workers.process.worker import Worker


def main(options: dict[str, Any]) -> NoReturn:
    descendants.adopt_orphans()
    warden_pid = os.getpid()
    if child := os.fork():
        os.close(options["control"])
        os._exit(supervisor.watch(options["owner"], child))
    descendants.signal_on_parent_death(warden_pid, signal.SIGTERM)
    descendants.adopt_orphans()
    Template(options).serve()
    descendants.end_children()
    os._exit(0)


@dataclass
class _Child:
    lifeline: Channel
    crash_log: int
    busy: bool = False
    """False for a spare, which does not keep the template alive."""


class Template:
    def __init__(self, options: dict[str, Any]) -> None:
        from tfalloc_magic.workers.channel import Channel
        from tfalloc_magic.workers.process.preload import preload

        self._label = Posting(Label(os.getpid(), "template", options["owner"]))
        self._control = Channel(options["control"])
        self._idle_limit: float = options["idle"]
        self._worker: Worker = preload(options)
        self._children: dict[int, _Child] = {}
        self._alarm = descendants.ChildAlarm()
        gc.freeze()  # A collection in a worker would otherwise copy every page of the template.

    def serve(self) -> None:
        from tfalloc_magic.workers.channel import wait_for

        last_used = time.monotonic()
        while not self._control.ended or self._busy():
            channels = [self._control, *(child.lifeline for child in self._children.values())]
            watched = [self._alarm.fd, *(channel.fd for channel in channels if not channel.ended)]
            busy = self._busy()
            left = None if busy else last_used + self._idle_limit - time.monotonic()
            ready = wait_for(watched, [], left)
            if not ready:
                return
            if busy:
                last_used = time.monotonic()
            for pid, child in self._children.items():
                if child.lifeline.fd in ready:
                    self._obey(pid, child)
            if self._alarm.fd in ready:
                if self._alarm.says_stop():
                    return
                self._reap()
            self._control.pull()
            while request := self._control.take():
                self._fork(request)
                last_used = time.monotonic()

    def _busy(self) -> bool:
        return any(child.busy for child in self._children.values())

    def _obey(self, pid: int, child: _Child) -> None:
        child.lifeline.pull()
        while message := child.lifeline.take():
            if message.kind == "busy":
                child.busy = True
            else:
                _signal(pid, message.data["number"])
        if child.lifeline.ended:
            _signal(pid, signal.SIGKILL)

    def _reap(self) -> None:
        from tfalloc_magic.workers.channel import Message

        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                child = self._children.pop(pid)
                # A live worker adopts its own orphans, so any other child of ours is a leftover.
                descendants.end_children(spare=self._children)
                crash = os.pread(child.crash_log, 1 << 14, 0).decode(errors="replace")
                code = os.waitstatus_to_exitcode(status)
                child.lifeline.post(Message("exit", {"code": code, "crash": crash}))
                child.lifeline.close()
                os.close(child.crash_log)

    def _fork(self, request: Message) -> None:
        from tfalloc_magic.transfer.wire.payload import new_fd
        from tfalloc_magic.workers.channel import Channel, Message

        child = _Child(Channel(request.fds.pop()), new_fd())
        template_pid = os.getpid()
        try:
            with warnings.catch_warnings():
                # Python counts the idle pools of BLAS, which prepare for a fork themselves.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
        except OSError as error:
            child.lifeline.post(Message("exit", {"code": None, "log": f"fork failed: {error}"}))
            child.lifeline.close()
            os.close(child.crash_log)
        else:
            if not pid:
                self._become_worker(template_pid, request.fds, child)
            with suppress(OSError):
                os.setpgid(pid, pid)
            self._children[pid] = child
        request.close()

    def _become_worker(self, template_pid: int, fds: list[int], own: _Child) -> NoReturn:
        try:
            os.setpgid(0, 0)
            descendants.signal_on_parent_death(template_pid, signal.SIGKILL)
            descendants.adopt_orphans()
            self._alarm.close()
            self._control.close()
            own.lifeline.close()
            for sibling in self._children.values():
                sibling.lifeline.close()
                os.close(sibling.crash_log)
            channel, stdout, stderr = fds
            self._worker.serve(channel, stdout, stderr, own.crash_log)
        except BaseException:
            os.write(own.crash_log, traceback.format_exc().encode(errors="replace"))
        os._exit(1)


def _signal(pid: int, number: int) -> None:
    """The whole group, as Jupyter interrupts a kernel; the worker alone if it left the group."""
    with suppress(OSError):
        if os.getpgid(pid) == pid:
            os.killpg(pid, number)
        else:
            os.kill(pid, number)
