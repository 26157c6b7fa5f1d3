"""Runs in a worker: answers its owner's requests, in order, until it is told to exit."""

from __future__ import annotations

import asyncio
import builtins
import faulthandler
import getpass
import importlib
import os
import select
import signal
import sys
import threading
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from tfalloc_magic import errors
from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.isolation import activity
from tfalloc_magic.isolation.frameworks import preloading
from tfalloc_magic.isolation.frameworks.preloading import set_too_late
from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
from tfalloc_magic.isolation.state import comparison, libraries, process_state
from tfalloc_magic.isolation.transfer import calls
from tfalloc_magic.isolation.transfer.worker_link import WorkerLink
from tfalloc_magic.isolation.values import handles
from tfalloc_magic.isolation.values.watchdog import Watchdog
from tfalloc_magic.isolation.workers import borrowing, process, protocol
from tfalloc_magic.isolation.workers.channel import Channel, wait_for
from tfalloc_magic.isolation.workers.interrupts import Interrupts, handling, uninterrupted
from tfalloc_magic.isolation.workers.process.streams import Streams
from tfalloc_magic.isolation.workers.protocol import Devices
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import upkeep
from tfalloc_magic.shares.environment import MASK
from tfalloc_magic.shares.process import Layer, this_process
from tfalloc_magic.suspension.guardian_link import GuardianLink
from tfalloc_magic.suspension.kernel import leave_event_loop
from tfalloc_magic.suspension.policy import policy
from tfalloc_magic.suspension.suspender import State
from tfalloc_magic.system import shutdown
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.tracker import tracker

if TYPE_CHECKING:  # A script's worker needs no IPython.
    from tfalloc_magic.isolation.workers.process.shell import Shell

_HAS_NVML = bool(find_spec("pynvml"))  # Asked now, since a cell may use up the descriptors.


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
        self._outcome: calls.Outcome | None = None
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
        self._answer_requests()

    def _answer_requests(self) -> NoReturn:
        while request := self._next_request():
            try:
                with _serving(request):
                    self._dispatch(request)
            except Exception as error:
                if type(error).__module__ != errors.__name__:
                    text = str(error) if isinstance(error, errors.TfallocError) else None
                    error = errors.WorkerError(
                        f"The worker failed outside your code:\n{text or traceback.format_exc()}"
                    )
                assert isinstance(error, errors.TfallocError)
                self.send(protocol.Failed(error))
        hang_up()

    def _dispatch(self, request: protocol.Message) -> None:
        """Carries out one request. A `Reply` to a question that was interrupted is dropped."""
        match request:
            case protocol.Prepare(devices):
                self._prepare(devices)
            case protocol.Start():
                self._start(request)
            case protocol.SetLabel():
                policy.is_paused = bool(request.cell) or request.role != "kept"
                self._set_label(request)
            case protocol.RunCell():
                self._run_cell(request)
            case protocol.MoreInputs(payload):  # The cell that asked has been interrupted.
                self._link.receive(payload)
            case protocol.RunCall():
                self._run_call(request)
            case protocol.Preview():
                with _watchdog():
                    self.send(protocol.Forecast(activity.unfinished_work(), *self._link.preview()))
            case protocol.Collect(refusal=refusal) if self._outcome:
                self.send(protocol.Values(self._outcome.pack(refusal)))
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
            case protocol.Drop(names):
                if is_awake := policy.suspender.state in (State.RUNNING, State.TRIMMED):
                    self._link.drop(names)
                self.send(protocol.Answer(is_awake))
            case protocol.AskBusy():
                self.send(protocol.Answer(activity.unfinished_work()))
            case protocol.SetSuspend():
                self.send(protocol.Answer(self._answer_suspend(request)))
            case protocol.Upkeep():
                self._begin([])
                with self._interrupts.raising():
                    value = self._look_after_memory(request)
                self.send(protocol.Answer(value))
            case protocol.Exit(owner_ends):
                policy.prepare_exit()
                if not owner_ends:
                    libraries.leave_runs_open()
                    if "ipywidgets" in sys.modules:
                        from tfalloc_magic.isolation.workers.widgets import disable_dependent

                        disable_dependent()
                shutdown.run_exit_handlers()
                if owner_ends:
                    handles.delete_own_folders()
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
        # A fork copies each page that it first touches, so both of these are rehearsed.
        process_state.capture_for_call()
        comparison.changes()  # No cell has made these changes.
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
        if start.plan.mask != "":  # Only programs for a GPU are cached.
            xla_cache.use(start.hardware)
        this_process.apply(Layer("kernel", start.settings, start.plan, owner=self._owner))
        tracker.listen(upkeep.trimmer.before_request, upkeep.trimmer.after_request)
        policy.suspender.on_give_up = lambda: self.send(protocol.ReservesItself(None))
        policy.suspender.carry_on = self._carry_on
        policy.is_paused = True
        policy.follow(start.settings.suspend)  # With no share, its first cell takes its turn.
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
        policy.owners_settings = Settings(wait=cell.wait)
        activity.watch()  # Any worker of cells may come to be kept or held.
        with _watchdog():
            notices = self._link.receive(cell.payload)
        self.shell.enter(cell.context)
        this_process.budget.refresh()
        variables = dict(os.environ)
        self._begin(notices)
        with fetching(self._fetch):
            finished, value = self.shell.run(cell, self._link.deletions.free)
        self._exit_if_forked()
        self._link.remember_result(value)
        finished.late_variables = set_too_late(variables)
        self._report_imports()
        self.send(finished)

    def _answer_suspend(self, request: protocol.SetSuspend) -> object:
        """Returns the line to show for "suspend", and for "resume" whether it was suspended."""
        policy.owners_settings, state = request.settings, policy.suspender.state
        if not _HAS_NVML:
            GuardianLink.python = request.python
        if request.action == "follow":
            policy.follow(request.settings.suspend, request.takes_turns)
            policy.is_paused = False
            policy.after_cell()
            return None
        policy.is_paused = True
        needless = {"resume": [State.RUNNING], "fetch": [State.RUNNING, State.TRIMMED, State.LOST]}
        if state in needless.get(request.action, []):
            return False
        policy.attach()
        self._begin([])
        try:
            with self._interrupts.raising(), tracker.serving("cell"):
                if request.action == "suspend":
                    return policy.suspend()
                policy.resume()
                return True
        except KeyboardInterrupt:
            raise errors.SuspendError("Interrupted. The worker and its values are whole.") from None

    def _carry_on(self, error: errors.SuspendError) -> NoReturn:
        """Fails the request that is stuck in the driver for good, and answers the next ones."""
        tracker.abandon()
        leave_event_loop()
        with self._interrupts.raising():  # This ends the stuck request's block of that kind.
            self.send(protocol.Failed(error))
        self._answer_requests()

    def _look_after_memory(self, request: protocol.Upkeep) -> object:
        """Returns the text to show, the sizes, or for a resize whether the worker has followed."""
        if request.action == "sizes":
            return upkeep.variable_sizes()
        if request.action != "resize":
            return upkeep.trim_now() if request.action == "trim" else upkeep.list_variables()
        if can_resize := this_process.can_resize():
            this_process.apply(Layer("user", request.settings))
            self.send(protocol.ReservesItself(this_process.plan))
        return can_resize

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
        unfinished = activity.unfinished_work() if final else []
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
        process.called_function = function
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
        self.send(protocol.Finished(None if error is None else protocol.report_of(error)))
        with _watchdog():
            self._outcome = calls.Outcome(value if error is None else calls.describe_error(error))
            payload = self._outcome.pack()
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


def _serving(request: protocol.Message) -> AbstractContextManager[None]:
    """Counts the block as a request of the user's, if it is one."""
    if isinstance(request, protocol.RunCell | protocol.Collect):
        policy.is_paused = True
        return tracker.serving("cell")
    is_widget = isinstance(request, protocol.Inspect | protocol.CommEvent)
    return tracker.serving("widget") if is_widget else nullcontext()


# Variables that a cell's code did not name


@contextmanager
def fetching(fetch: Callable[[str], None]) -> Iterator[None]:
    """Calls `fetch` once for each attribute of `__main__` that the block misses.

    `pickle.load` finds a notebook's classes in that way. Python has no such hook for a plain name.
    """
    main, asked = sys.modules["__main__"], set[str]()

    def find(_: object, name: str) -> Any:
        # Only the main thread may read the worker's channel.
        can_ask = threading.current_thread() is threading.main_thread()
        if can_ask and not name.startswith("__") and name not in asked:
            asked.add(name)
            fetch(name)
        if name in vars(main):
            return vars(main)[name]
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    # A function `__getattr__` in the module would be one of the notebook's variables. IPython 9
    # has a class of its own for the module, whose `__setattr__` would make `__class__` one too.
    before = type(main)
    hooked = type(before.__name__, (before,), {"__getattr__": find, "__slots__": ()})
    types.ModuleType.__setattr__(main, "__class__", hooked)
    try:
        yield
    finally:
        types.ModuleType.__setattr__(main, "__class__", before)


# The end of an owner that could not send `Exit`
#
# Jupyter terminates a kernel 2.5 s after asking it to stop, which may be in the middle of a cell or
# a transfer, and a kernel may crash. The template then sends the worker SIGHUP, and kills a worker
# that takes longer than `supervisor.HANGUP_GRACE` to save its files.


def exit_on_hangup() -> None:
    """Has SIGHUP end this worker as `Exit` would, whatever Python code it is running."""
    worker = os.getpid()

    def on_signal(*_: object) -> None:
        if os.getpid() != worker:  # A fork has copies of the worker's buffers.
            _die()
        if shutdown.has_begun():  # An exit handler is running, and may not finish in time.
            _discard_unread_output()
            shutdown.flush_writers()
        else:
            hang_up()

    signal.signal(signal.SIGHUP, on_signal)


def hang_up() -> NoReturn:
    """Flushes the files, runs the exit handlers, and ends."""
    signal.signal(signal.SIGHUP, lambda *_: _discard_unread_output())
    try:
        _discard_unread_output()
        policy.prepare_exit()
        shutdown.run_exit_handlers()
    finally:
        _die()


def _discard_unread_output() -> None:
    """Keeps a handler's `print` from failing on a pipe whose reader has gone."""
    poll = select.poll()
    for fd in (1, 2):
        poll.register(fd, 0)  # Errors are always reported.
    for fd, _ in poll.poll(0):
        with suppress(OSError):  # Out of descriptors.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _die() -> NoReturn:
    """Ends by SIGHUP, so that an owner that is still there reports the right cause."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.raise_signal(signal.SIGHUP)
    os._exit(1)
