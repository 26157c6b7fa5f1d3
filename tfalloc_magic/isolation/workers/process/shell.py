"""Runs cells in a worker, with ipykernel's own kernel and shell on the channel in place of ZeroMQ.

So displays, widgets, magics and tracebacks need no second implementation. No thread or socket is
made, which lets the template build the shell once, before it forks.
"""

import asyncio
import builtins
import contextvars
import gc
import hashlib
import inspect
import json
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

from ipykernel.compiler import XCachingCompiler
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult
from IPython.core.profiledir import ProfileDir
from IPython.paths import get_ipython_dir
from jupyter_client.session import Session
from traitlets.config import Config

from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.protocol import CellContext, as_plain_data
from tfalloc_magic.isolation.workers.shell_state import (
    HISTORY_MAGICS,
    KERNEL_MAGICS,
    WorkerShellState,
)
from tfalloc_magic.shares import upkeep
from tfalloc_magic.system.frontend import Frontend

_SHARE_WORDS = r" -*(mem|memory|frac|fraction|percentage)[ =:]+[\d.]+ ?([kmgt]i?b?\b|%)?,?"


class QuietShell(ZMQInteractiveShell):
    """A shell that leaves it to the kernel to show a cell's error and to keep its history.

    It overrides private methods. If ipykernel stops calling one of them, an error is shown twice or
    a worker keeps a copy of its output. Nothing else depends on them.
    """

    withheld: list[tuple[Any, list[str] | None]] | None = None
    """While a cell runs: the errors that may be the one that ends it, each with its traceback."""

    free_deleted: Callable[[], None] | None = None
    """While a cell runs: what is called before each statement, and by its `gc.collect()`."""

    async def run_code(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one top-level statement."""
        if self.free_deleted:
            self.free_deleted()
        return await super().run_code(*args, **kwargs)  # type: ignore[no-untyped-call]

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        """Serves as a callback of `gc`. One that Python starts by itself may come at any point."""
        is_main = threading.current_thread() is threading.main_thread()
        if self.free_deleted and is_main and phase == "start" and info["generation"] == 2:
            caller = sys._getframe(1)
            if "collect" in caller.f_code.co_names and caller.f_globals is self.user_ns:
                self.free_deleted()

    def _withholds(self, error: Any, lines: list[str] | None) -> bool:
        """Keeps the error back, unless the cell goes on or the debugger is about to start."""
        result = self.displayhook.exec_result
        ends_cell = result is None or result.error_in_exec is error
        if self.withheld is None or self.call_pdb or not ends_cell:
            return False
        self.withheld.append((error, lines))
        return True

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        if not self._withholds(evalue, stb):
            super()._showtraceback(etype, evalue, stb)  # type: ignore[no-untyped-call]

    def show_usage_error(self, exc: Any) -> None:
        if not self._withholds(exc, None):
            super().show_usage_error(exc)  # type: ignore[no-untyped-call]

    def show_withheld(self, error: Any, lines: list[str] | None) -> None:
        """Shows an error that turned out not to end the cell."""
        if lines is None:
            self.show_usage_error(error)
        else:
            self._showtraceback(type(error), error, lines)

    def enable_gui(self, gui: Any = None) -> None:
        """Does nothing for `%matplotlib`, as a worker runs no GUI's loop between cells."""

    @contextmanager
    def _tee(self, channel: Any) -> Iterator[None]:
        """Keeps no copy of the output, as IPython 9 would. The kernel has one."""
        yield

    def _format_exception_for_storage(self, exception: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Keeps no copy of a traceback either, since formatting it twice is slow."""
        return {"ename": type(exception).__name__, "evalue": "", "traceback": []}


class _Compiler(XCachingCompiler):
    folder = "/tmp"

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        """Names a cell alike in every worker, so that reruns do not pile up in the line cache."""
        digest = hashlib.sha256(code.encode(errors="replace")).hexdigest()[:12]
        return os.path.join(self.folder, f"{digest}.py")


class _Socket:
    """Stands where ipykernel expects its IOPub socket."""

    def __init__(self) -> None:
        self.send: Callable[[protocol.Message], None] = lambda message: None

    def send_multipart(self, frames: list[Any], **_: Any) -> None:
        signed = map(bytes, frames[frames.index(b"<IDS|MSG>") + 1 :])
        _signature, header, _parent, metadata, content, *buffers = signed
        self.send(protocol.Published(json.loads(header)["msg_type"], content, metadata, buffers))


class Shell:
    """A worker's IPython. It looks to libraries like that of the owner's `frontend`."""

    def __init__(self, frontend: Frontend, owner: int) -> None:
        with suppress(OSError):  # No folder is usable. Only its name is needed.
            _Compiler.folder = tempfile.gettempdir()
        _Compiler.folder += f"/ipykernel_{owner}"
        self._socket = _Socket()
        # rich, pandas and others know a notebook by the name of the shell's class.
        QuietShell.__name__ = "ZMQInteractiveShell"
        if frontend == "jupyter":
            os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        # The debugger needs sockets of its own, and importing it takes a third of a second.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        self._kernel: Any = IPythonKernel.instance(
            config=Config({"HistoryManager": {"enabled": False, "hist_file": ":memory:"}}),
            session=Session(key=b"", check_pid=False),
            iopub_socket=self._socket,
            log=logging.getLogger("tfalloc_magic.worker"),
            profile_dir=ProfileDir.create_profile_dir_by_name(get_ipython_dir()),
            shell_class=QuietShell,
            compiler_class=_Compiler,
        )
        del sys.modules["debugpy"]
        self._shell = cast(Any, self._kernel.shell)
        self.namespace: dict[str, Any] = self._shell.user_ns
        if frontend == "jupyter":
            self._shell.config.IPKernelApp.name = "tfalloc"  # How tqdm knows that widgets work.
        else:
            self._shell.config.pop("IPKernelApp", None)
            QuietShell.__name__ = "TerminalInteractiveShell"
        builtins.get_ipython = self._shell.get_ipython  # type: ignore[attr-defined]
        self._heading = ""
        self._latest_results: dict[str, object] = {"_": "", "__": "", "___": ""}
        self._shell.input_transformers_post.append(self._add_heading)
        self._state = WorkerShellState(self._shell)
        register = self._shell.register_magic_function
        for name in (*KERNEL_MAGICS, *HISTORY_MAGICS):
            register(self._kernel_magic(name), "line", name)
        for name in ("load_ext", "reload_ext"):
            register(self._loading_magic(name), "line", name)
        register(_already_isolated, "cell", "tf_isolated")
        # Loading the extension here would replace the forwarded magic with its own.
        self._shell.extension_manager.loaded.add("tfalloc_magic")
        self._shell.run_cell("pass", silent=True)  # Loads what IPython imports on first use.

    def connect(
        self,
        send: Callable[[protocol.Message], None],
        ask: Callable[[protocol.Question], object],
        loop: asyncio.AbstractEventLoop,
        interrupts: Interrupts,
    ) -> None:
        """Attaches the shell to a new worker, after the fork."""
        self._socket.send, self._ask, self._loop, self._interrupts = send, ask, loop, interrupts
        asyncio.set_event_loop(loop)
        self._kernel.session.session = os.urandom(16).hex()  # Or workers' message ids would clash.

    def _kernel_magic(self, name: str) -> Callable[[str], None]:
        """Returns a magic that has the kernel run its own of that name."""

        def forward(line: str) -> None:
            self._ask(protocol.RunMagic(name, line))

        return forward

    def _loading_magic(self, name: str) -> Callable[[str], None]:
        """Returns a `%load_ext` that loads TensorBoard in the kernel, and all else here."""
        here, in_kernel = self._shell.find_line_magic(name), self._kernel_magic(name)

        def load(line: str) -> None:
            if line.partition("#")[0].strip() == "tensorboard":
                in_kernel("tensorboard")
            else:
                here(line)

        return load

    def _add_heading(self, lines: list[str]) -> list[str]:
        """Puts the heading before the next cell, but not before those that this one runs."""
        heading, self._heading = self._heading, ""
        return [heading, *lines] if heading else lines

    def enter(self, context: CellContext) -> None:
        """Makes what runs next a part of the kernel's current cell."""
        if context.shell is None:
            return
        self._kernel.set_parent([], context.parent, "shell")
        self._state.apply(context.shell)
        # IPython stops updating `_` once somebody else has set it, as the kernel may just have.
        for name, before in self._latest_results.items():
            if self.namespace.get(name, "") is not before:
                setattr(self._shell.displayhook, name, self.namespace.get(name, ""))

    def run(
        self, cell: protocol.RunCell, free_deleted: Callable[[], None]
    ) -> tuple[protocol.CellFinished, object]:
        """Runs a cell. Returns what the kernel needs to know of it, and its last expression."""
        shell = self._shell
        shell.execution_count, shell.withheld = cell.context.count, []
        result, shell.free_deleted = ExecutionResult(None), free_deleted
        gc.callbacks.append(shell.on_collection)
        try:
            result = self._on_loop(partial(self._execute, cell.code, cell.heading))
        except (KeyboardInterrupt, asyncio.CancelledError) as interrupt:
            result.error_in_exec = interrupt
        self._latest_results = {name: self.namespace.get(name, "") for name in self._latest_results}
        withheld, shell.withheld, shell.free_deleted = shell.withheld, None, None
        gc.callbacks.remove(shell.on_collection)
        report = None
        if not result.success:
            error = result.error_before_exec or result.error_in_exec
            assert error is not None
            lines = withheld.pop()[1] if withheld else [f"{type(error).__name__}: {error}"]
            report = protocol.report_of(error, as_plain_data(lines))
            # A share on the cell's own line would outrank that of `%tfalloc`.
            where = re.sub(_SHARE_WORDS, "", cell.heading.strip("# \n"), flags=re.IGNORECASE)
            report.advice = upkeep.after_error(error, where or "%tfalloc")
        for earlier in withheld:
            shell.show_withheld(*earlier)
        actions = as_plain_data(shell.payload_manager.read_payload())
        shell.payload_manager.clear_payload()
        return protocol.CellFinished(report, actions, self._state.changes()), result.result

    async def _execute(self, code: str, heading: str) -> Any:
        """Runs the cell as ipykernel would: as a task if it awaits, and otherwise directly."""
        shell, source = self._shell, None
        with suppress(Exception):  # `run_cell` will report the error.
            source = shell.transform_cell(code)
        if source is None or not shell.should_run_async(code, transformed_cell=source):
            self._heading = heading
            with self._interrupts.abortable():
                return shell.run_cell(code, store_history=True)
        task = _ContextTask(
            lambda: shell.run_cell_async(code, True, transformed_cell=heading + source), self._loop
        )
        while not task.done():
            await asyncio.wait([task], timeout=0.05)
            if self._interrupts.requested:
                self._interrupts.clear()
                task.cancel()
        task.export_context()
        shell.events.trigger("post_execute")  # Only `run_cell` does these itself.
        shell.events.trigger("post_run_cell", task.result())
        return task.result()

    def show_figures(self) -> None:
        """Shows the plots that a function has drawn, as the end of a cell does."""
        self._shell.events.trigger("post_execute")

    def answer(self, request: protocol.Inspect | protocol.CommEvent) -> Any:
        """Completes, inspects, or runs a widget's callbacks. Returns None if interrupted."""

        async def handle() -> Any:
            with self._interrupts.abortable():
                if isinstance(request, protocol.Inspect):
                    reply = getattr(self._kernel, request.method)(*request.arguments)
                    return await reply if inspect.isawaitable(reply) else reply
                comms = self._kernel.comm_manager
                if request.message["content"]["comm_id"] in comms.comms:  # Not an earlier worker's.
                    views = [memoryview(buffer) for buffer in request.buffers]
                    message = {**request.message, "buffers": views}
                    self._kernel.set_parent([], message, "shell")
                    getattr(comms, request.kind)(None, None, message)
                return None

        with suppress(KeyboardInterrupt):
            return as_plain_data(self._on_loop(handle))
        return None

    def _on_loop(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Runs the user's code inside the event loop, as a kernel does."""
        task = _ContextTask(work, self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.export_context()
            if task.done() and not task.cancelled():
                task.exception()  # Or asyncio would log that nobody has seen the error.


def _already_isolated(line: str, cell: str) -> None:
    raise UsageError(
        "This cell already runs in a worker. Put %%tf_isolated on its first line only."
    )


class _ContextTask(asyncio.Task[Any]):
    """A task whose context variables can outlive it. NumPy keeps its print options in one."""

    def __init__(self, work: Callable[[], Awaitable[Any]], loop: asyncio.AbstractEventLoop) -> None:
        self._last_context = contextvars.Context()
        super().__init__(self._keeping_context(work), loop=loop)

    async def _keeping_context(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await work()
        finally:
            self._last_context = contextvars.copy_context()

    def export_context(self) -> None:
        """Sets the caller's context variables as the task left its own."""
        for variable, value in self._last_context.items():
            variable.set(value)
