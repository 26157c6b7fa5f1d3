"""A worker's life: it answers requests in order until it is told to exit.

    request     answer
    prepare                 a spare does what it can ahead of its cell, such as listing devices
    start       ready       take the environment, the GPU and the share
    cell, call  started, [jupyter | input | magic]..., finished
    collect     values      what the cells changed
    ask         answer      completion, inspection or a widget's message, between cells
    label                   what the monitor shows
    exit

It also sends `hello` first, `release` when the monitor asks for that, and `failed` for a request
that it could not carry out.
"""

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
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.frameworks.tensorflow import xla_cache
from tfalloc_magic.frameworks.transfer_support import prepare_spare
from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.settings import Settings, parse
from tfalloc_magic.shares.enforce import enforce
from tfalloc_magic.shares.environment import MASK, log_level
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.quiet import filtered_native_log
from tfalloc_magic.transfer.sync import calls
from tfalloc_magic.transfer.sync.link import WorkerLink
from tfalloc_magic.workers import running
from tfalloc_magic.workers.channel import Channel, Message, wait_for
from tfalloc_magic.workers.interrupts import Interrupts, deferred
from tfalloc_magic.workers.process import shutdown
from tfalloc_magic.workers.process.streams import Streams

if TYPE_CHECKING:
    from tfalloc_magic.workers.process.shell import Shell


class Worker:
    def __init__(self, owner: int, shell: Shell | None) -> None:
        self.shell = shell
        self._owner = owner
        self._postponed: deque[Message] = deque()
        self._sending = threading.RLock()
        self._label: Posting | None = None
        self._release_asked = False
        self._interrupts = Interrupts()

    def serve(self, channel: int, stdout: int, stderr: int, crash_log: int) -> NoReturn:
        self._pid = os.getpid()
        self._channel = Channel(channel)
        self._streams = Streams(stdout, stderr)
        shutdown.forget_inherited_handlers()
        faulthandler.enable(crash_log, all_threads=False)
        signal.signal(signal.SIGINT, self._interrupts.handle)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()  # Or every fork would draw the same numbers.
        self._loop = asyncio.new_event_loop()
        if self.shell:
            asyncio.set_event_loop(self._loop)
            self.shell.connect(self)
            self._link = WorkerLink(self.shell.namespace)
        builtins.input = lambda prompt="": self._input(prompt, password=False)
        getpass.getpass = lambda prompt="Password: ", *_, **__: self._input(prompt, password=True)
        signal.signal(signal.SIGURG, self._ask_release)
        self._post_label("spare")
        self.send(Message("hello", {"pid": self._pid, "python": sys.version_info[:2]}))
        while request := self._next_request():
            try:
                getattr(self, f"_on_{request.kind}")(request)
            except Exception as error:
                ours = isinstance(error, TfallocError)
                text = str(error) if ours else traceback.format_exc()
                self.send(Message("failed", {"type": type(error).__name__, "text": text}))
        os._exit(0)

    def send(self, message: Message) -> None:
        """From any thread. A process that a cell forked has no voice on the channel."""
        if os.getpid() == self._pid:
            self._streams.drain()
            with deferred(), self._sending:
                self._channel.send(message)

    def ask(self, question: Message) -> Message:
        """Asks the kernel in the middle of a cell, and waits for its `reply`."""
        if os.getpid() != self._pid:
            raise EOFError
        question.data["id"] = token = os.urandom(8).hex()
        self.send(question)
        while not self._channel.ended:
            wait_for([self._channel.fd], [], None)
            with deferred():
                self._channel.pull()
                while message := self._channel.take():
                    if message.kind != "reply":
                        self._postponed.append(message)
                    elif message.data["id"] == token:
                        return message
        raise EOFError

    def _input(self, prompt: object, password: bool) -> str:
        reply = self.ask(Message("input", {"prompt": str(prompt), "password": password}))
        if "error" in reply.data:
            raise EOFError("input was called, but nobody is there to answer it")
        return str(reply.data["value"])

    def _next_request(self) -> Message | None:
        """Runs the event loop meanwhile, so that tasks which a kept cell started go on."""
        while not self._postponed:
            if message := self._channel.take():
                return message
            if self._channel.ended:
                return None
            if self._release_asked:
                self._release_asked = False
                self.send(Message("release"))
            self._loop.add_reader(self._channel.fd, self._loop.stop)
            self._loop.run_forever()
            self._loop.remove_reader(self._channel.fd)
            self._channel.pull()
        return self._postponed.popleft()

    def _ask_release(self, *_: object) -> None:
        self._release_asked = True
        self._loop.call_soon_threadsafe(self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if not asyncio.all_tasks(self._loop) & running.cell_tasks:
            self._loop.stop()

    def _post_label(self, role: Any, cell: int = 0, release_at: int = 0) -> None:
        previous = self._label
        self._label = Posting(Label(self._pid, role, self._owner, cell, release_at))
        if previous:
            previous.withdraw()

    def _on_reply(self, request: Message) -> None:
        """An answer that came after its question was interrupted."""

    def _on_label(self, request: Message) -> None:
        self._post_label(**request.data)

    def _on_prepare(self, request: Message) -> None:
        importlib.invalidate_caches()
        prepare_spare()
        if not request.data:
            return
        if request.data["mask"] is None:
            os.environ.pop(MASK, None)
        else:
            os.environ[MASK] = request.data["mask"]
        xla_cache.use(request.data["hardware"])
        if tensorflow := sys.modules.get("tensorflow"):
            with filtered_native_log(log_level(Settings()), on_cpu=False):
                tensorflow.config.list_physical_devices()

    def _on_start(self, request: Message) -> None:
        data = request.data
        for name, value in data["environment"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        with suppress(OSError):
            os.chdir(data["cwd"])
        sys.argv[:] = data["argv"]
        os.umask(data["umask"])
        if data["sys_path"] is not None:
            sys.path[:] = data["sys_path"]
        importlib.invalidate_caches()
        plan = Plan.from_json(data["plan"])
        xla_cache.use(data["cache"])
        enforce(plan, parse(data["settings"]))
        self._streams.show_unfinished_lines(data["batch_floods"])
        self.send(Message("ready"))

    def _begin(self, notices: list[str]) -> None:
        """The kernel forwards an interrupt only after this, so that none is lost."""
        self._interrupts.count = 0
        self.send(Message("started", {"notices": notices}))

    def _on_cell(self, request: Message) -> None:
        assert self.shell is not None
        notices = self._link.receive(request.parcel()) if request.blobs else []
        self.shell.prepare(request.data)
        fixed = running.FixedVariables()
        self._begin(notices)
        outcome, value = self.shell.run(request.data, self._loop, self._interrupts)
        self._link.remember(value)
        self.send(Message("finished", {**outcome, **fixed.report()}))

    def _on_call(self, request: Message) -> None:
        function, args, kwargs = calls.unpack_call(request.parcel())
        if self.shell and "shell" in request.data:
            self.shell.prepare(request.data)
        running.function = function
        self._begin([])
        value, error = None, None
        try:
            with self._interrupts.raising():
                value = function(*args, **kwargs)
                if asyncio.iscoroutine(value):
                    value = self._loop.run_until_complete(value)
        except BaseException as raised:
            assert raised.__traceback__ is not None
            error = raised.with_traceback(raised.__traceback__.tb_next)
        if os.getpid() != self._pid:
            os._exit(0)
        if self.shell:
            self.shell.show_figures()
        self.send(Message("finished", {"error": error and running.summary(error)}))
        parcel = calls.pack_result(value) if error is None else calls.pack_error(error)
        self.send(Message.carrying("values", parcel))

    def _on_collect(self, request: Message) -> None:
        final = request.data["final"]
        parcel = self._link.send(only=request.data["only"], final=final)
        threads = shutdown.unfinished_threads() if final else []
        self.send(Message.carrying("values", parcel, threads=threads))

    def _on_ask(self, request: Message) -> None:
        assert self.shell is not None
        if request.data["about"] == "tasks":
            answer: Any = running.tasks_in_progress()
        else:
            self._begin([])
            answer = self.shell.answer(request, self._loop, self._interrupts)
        self.send(Message("answer", {"answer": answer}))

    def _on_exit(self, request: Message) -> None:
        shutdown.run_exit_handlers()
        self._streams.flush()
        os._exit(0)
