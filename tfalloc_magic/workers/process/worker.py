"""Runs in a worker: answers its owner's requests, in order, until it is told to exit."""

from __future__ import annotations

import asyncio
import builtins
import faulthandler
import getpass
import importlib
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, NoReturn

from tfalloc_magic import errors
from tfalloc_magic.activity import unfinished_work
from tfalloc_magic.frameworks import preloading
from tfalloc_magic.frameworks.import_variables import set_too_late
from tfalloc_magic.frameworks.tensorflow import tracing_time, xla_cache
from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.notices import say
from tfalloc_magic.shares.budget import budget
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.transfer.codec.watchdog import Watchdog
from tfalloc_magic.transfer.reducers import temporary_folders
from tfalloc_magic.transfer.state import mlflow_runs, process_state
from tfalloc_magic.transfer.sync import calls
from tfalloc_magic.transfer.sync.worker_link import WorkerLink
from tfalloc_magic.workers import borrowing, protocol
from tfalloc_magic.workers.channel import Channel, wait_for
from tfalloc_magic.workers.interrupts import Interrupts, handling, uninterrupted
from tfalloc_magic.workers.message_parts import Devices
from tfalloc_magic.workers.process import (
    hangup,
    missing_names,
    running,
    shutdown,
    suspending,
    widgets,
)
from tfalloc_magic.workers.process.streams import Streams

if TYPE_CHECKING:  # A script's worker needs no IPython.
    from tfalloc_magic.workers.process.shell import Shell


class Worker:
    """Is made once in the template. Each fork then calls `serve`."""

    def __init__(self, owner: int, shell: Shell | None) -> None:
        self.shell = shell
        self._owner = owner
        self._environment = dict(os.environ)  # Before the template imports any framework.
        self._postponed: deque[protocol.Message] = deque()
        """Requests that arrived while a question waited for its reply."""
        self._sending = threading.RLock()
        self._label: Posting | None = None
        self._release_wanted = self._waiting = False
        self._interrupts = Interrupts()

    def serve(self, channel: int, stdout: int, stderr: int, crash_log: int) -> NoReturn:
        """Takes over these descriptors, and answers requests."""
        self._pid = os.getpid()
        self._frameworks = preloading.imported()
        self._channel = Channel(channel)
        self._streams = Streams(stdout, stderr)
        self._loop = asyncio.new_event_loop()
        shutdown.forget_inherited_handlers()
        faulthandler.enable(crash_log, all_threads=False)
        signal.signal(signal.SIGINT, self._interrupts.on_signal)
        signal.signal(signal.SIGURG, self._on_release_signal)
        builtins.input = lambda prompt="": self._input(prompt, password=False)
        getpass.getpass = lambda prompt="Password: ", *_, **__: self._input(prompt, password=True)
        if self.shell:
            self.shell.connect(self.send, self.ask, self._loop, self._interrupts)
            self._link = WorkerLink(self.shell.namespace)
        self._set_label(protocol.SetLabel("spare"))
        self.send(protocol.Hello(self._pid))
        while request := self._next_request():
            try:
                with suspending.serving(request):
                    self._dispatch(request)
            except Exception as error:
                if type(error).__module__ != errors.__name__:
                    text = str(error) if isinstance(error, errors.TfallocError) else None
                    error = errors.WorkerError(
                        f"The worker failed outside your code:\n{text or traceback.format_exc()}"
                    )
                assert isinstance(error, errors.TfallocError)
                self.send(protocol.Failed(error))
        hangup.hang_up()

    def _dispatch(self, request: protocol.Message) -> None:
        """Carries out one request. A `Reply` to a question that was interrupted is dropped."""
        match request:
            case protocol.Prepare(devices):
                self._prepare(devices)
            case protocol.Start():
                self._start(request)
            case protocol.SetLabel():
                self._set_label(request)
            case protocol.RunCell():
                self._run_cell(request)
            case protocol.MoreInputs(payload):  # The cell that asked has been interrupted.
                self._link.receive(payload)
            case protocol.RunCall():
                self._run_call(request)
            case protocol.Preview():
                with _watchdog():
                    self.send(protocol.Forecast(unfinished_work(), *self._link.preview()))
            case protocol.Collect():
                self._collect(request)
            case protocol.Committed(missed):
                self._link.confirm(missed)
            case protocol.Declined():
                self._link.take_back()
            case protocol.Inspect() | protocol.CommEvent() if self.shell:
                self._link.expect_changes()
                self._begin([])
                self.send(protocol.Answer(self.shell.answer(request)))
            case protocol.AskBusy():
                self.send(protocol.Answer(unfinished_work()))
            case protocol.SetSuspend():
                self._begin([])
                with self._interrupts.raising():
                    value = suspending.answer(request, self.send)
                self.send(protocol.Answer(value))
            case protocol.Exit(owner_ends):
                if not owner_ends:
                    mlflow_runs.leave_runs_open()
                    widgets.disable_dependent()
                shutdown.run_exit_handlers()
                if owner_ends:
                    temporary_folders.delete_own()
                self._streams.flush()
                os._exit(0)

    def send(self, message: protocol.Message) -> None:
        """Sends a message, from any thread. A process that a cell has forked sends nothing."""
        if os.getpid() == self._pid:
            self._streams.drain()
            with uninterrupted(), self._sending:
                self._channel.send(message)

    def ask(self, question: protocol.Question) -> str | None:
        """Asks the owner in the middle of a cell, and returns the reply."""
        self.send(question)
        while os.getpid() == self._pid and not self._channel.ended:
            wait_for([self._channel.fd], [], None)
            with uninterrupted():
                self._channel.pull()
                while message := self._channel.take():
                    if not isinstance(message, protocol.Reply):
                        self._postponed.append(message)
                    elif message.id == question.id:
                        return message.value
        raise EOFError

    def _input(self, prompt: object, password: bool) -> str:
        if (value := self.ask(protocol.Prompt(str(prompt), password))) is None:
            raise EOFError("input was called, but nobody is there to answer it")
        return value

    def _next_request(self) -> protocol.Message | None:
        """Waits for a request. The event loop runs meanwhile, for the tasks that cells started."""
        while not self._postponed:
            if (message := self._channel.take()) or self._channel.ended:
                return message
            if self._release_wanted:
                self._release_wanted = False
                self.send(protocol.ReleaseWanted())
            self._loop.add_reader(self._channel.fd, self._loop.stop)
            self._waiting = True
            self._loop.run_forever()
            self._waiting = False
            self._loop.remove_reader(self._channel.fd)
            self._channel.pull()
        return self._postponed.popleft()

    def _on_release_signal(self, *_: object) -> None:
        """Notes the sidebar's Release, and wakes `_next_request`, but never stops a cell's loop."""
        self._release_wanted = True
        self._loop.call_soon_threadsafe(lambda: self._waiting and self._loop.stop())

    def _set_label(self, label: protocol.SetLabel) -> None:
        previous = self._label
        entry = Label(
            self._pid, label.role, self._owner, label.cell, label.release_at, label.waiting_for
        )
        # With no descriptor left, the old label stays. `Failed` would pass for another's answer.
        with suppress(OSError):
            self._label = Posting(entry)
            if previous:  # Only now, so that the monitor never finds the worker without one.
                previous.withdraw()

    def _prepare(self, devices: Devices | None) -> None:
        importlib.invalidate_caches()
        process_state.capture_for_call()  # A fork copies each page that it first touches.
        if devices:
            _set_variables({MASK: devices.mask})
            xla_cache.use(devices.hardware)
            preloading.list_devices()

    def _start(self, start: protocol.Start) -> None:
        _set_variables(start.environment)
        with suppress(OSError):
            os.chdir(start.cwd)
        sys.argv[:] = start.argv
        os.umask(start.umask)
        if start.sys_path is not None:
            sys.path[:] = start.sys_path
        importlib.invalidate_caches()  # Modules may have been written since the template began.
        xla_cache.use(start.hardware)
        this_process.apply_plan(start.plan, start.settings)
        preloading.prepare_worker()
        self._streams.batches_floods = start.settings.tail is not None
        self._streams.start_flushing()
        borrowing.lender = borrowing.Lender(self.send, self._environment, dict(os.environ))
        self.send(protocol.Ready(start.plan))

    def _begin(self, notices: list[str]) -> None:
        """Announces the user's code. The owner passes on an interrupt only after this."""
        self._interrupts.clear()
        self.send(protocol.Started(notices))

    def _run_cell(self, cell: protocol.RunCell) -> None:
        assert self.shell is not None
        with _watchdog():
            notices = self._link.receive(cell.payload)
        self.shell.enter(cell.context)
        budget.refresh()
        variables = dict(os.environ)
        tracing_time.install()
        tracing_time.take()
        self._begin(notices)
        with missing_names.fetching(self._fetch):
            finished, value = self.shell.run(cell)
        self._exit_if_forked()
        self._link.remember_result(value)
        finished.tracing = tracing_time.take()
        finished.late_variables = set_too_late(variables)
        self._report_imports()
        self.send(finished)

    def _fetch(self, name: str) -> None:
        """Takes one more variable from the kernel, if that has it, in the middle of a cell."""
        if os.getpid() != self._pid:
            return
        self.ask(protocol.WantVariable(name))
        for message in [m for m in self._postponed if isinstance(m, protocol.MoreInputs)]:
            self._postponed.remove(message)
            with uninterrupted():
                for text in self._link.receive(message.payload):
                    say(text)

    def _collect(self, request: protocol.Collect) -> None:
        only, final = request.only, isinstance(request, protocol.CollectFinal)
        notices = [
            f"out={name}: the cell has not made that variable, so all the others came back."
            for name in self._link.unknown(only or ())
        ]
        unfinished = unfinished_work() if final else []
        refusal = self._link.take_back(request.refusal) if request.refusal else None
        send = self._link.send_final if final else self._link.send_changes
        with _watchdog():
            payload = send(None if notices else only, refusal)
        self.send(protocol.Values(payload, unfinished, notices))

    def _run_call(self, call: protocol.RunCall) -> None:
        with _watchdog():
            function, args, kwargs = calls.unpack_call(call.payload)
        if self.shell:
            self.shell.enter(call.context)
        running.function = function
        self._begin([])
        value, error = None, None
        try:
            with self._interrupts.abortable():
                value = function(*args, **kwargs)
                if asyncio.iscoroutine(value):
                    value = self._loop.run_until_complete(value)
        except BaseException as raised:
            assert raised.__traceback__ is not None
            error = raised.with_traceback(raised.__traceback__.tb_next)  # Without this frame.
        self._exit_if_forked()
        if self.shell:
            self.shell.show_figures()
        self._report_imports()
        self.send(protocol.Finished(None if error is None else running.report(error)))
        with _watchdog():
            payload = calls.pack_result(value) if error is None else calls.pack_error(error)
        self.send(protocol.Values(payload))

    def _report_imports(self) -> None:
        if new := preloading.imported() - self._frameworks:
            self._frameworks |= new
            self.send(protocol.Imported(sorted(new)))

    def _exit_if_forked(self) -> None:
        """Ends a child that the user's code forked and let run to the end."""
        if os.getpid() != self._pid:
            os._exit(0)


def _watchdog() -> AbstractContextManager[None]:
    """Lets the owner's nudges free a transfer that is stuck."""
    return handling(protocol.NUDGE, Watchdog().look)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
