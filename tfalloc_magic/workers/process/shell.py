"""The worker's IPython: ipykernel's own kernel and shell, with the channel in place of sockets.

So displays, widgets, magics and tracebacks need no second implementation. No thread or socket is
made, which lets the template build the shell once, before it forks.
"""

from __future__ import annotations

import asyncio
import builtins
import contextvars
import hashlib
import inspect
import json
import logging
import os
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ipykernel.compiler import XCachingCompiler
from ipykernel.ipkernel import IPythonKernel
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult
from IPython.core.profiledir import ProfileDir
from IPython.paths import get_ipython_dir
from jupyter_client.session import Session
from traitlets.config import Config

from tfalloc_magic.workers import running, shell_state
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.interrupts import Interrupts

if TYPE_CHECKING:
    from tfalloc_magic.workers.process.worker import Worker


_Variables = dict[contextvars.ContextVar[Any], Any]


class _Compiler(XCachingCompiler):
    folder = ""

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        """The same name in every worker, so that reruns do not pile up in the line cache."""
        digest = hashlib.sha256(code.encode(errors="replace")).hexdigest()[:12]
        return os.path.join(self.folder, f"{digest}.py")


class _InteractiveShell(ZMQInteractiveShell):
    held: list[tuple[Any, Any, list[str] | None]] | None = None
    """Errors that may be the one that ends the cell. The kernel shows that one, by raising it."""

    def _ends_the_cell(self, error: BaseException) -> bool:
        result = self.displayhook.exec_result
        return not self.call_pdb and (result is None or result.error_in_exec is error)

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        if self.held is not None and self._ends_the_cell(evalue):
            self.held.append((etype, evalue, stb))
        else:
            super()._showtraceback(etype, evalue, stb)  # type: ignore[no-untyped-call]

    def show_usage_error(self, exc: Any) -> None:
        if self.held is not None and self._ends_the_cell(exc):
            self.held.append((type(exc), exc, None))
        else:
            super().show_usage_error(exc)  # type: ignore[no-untyped-call]

    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib` calls this. A worker runs no GUI's loop between cells."""

    @contextmanager
    def _tee(self, channel: Any) -> Iterator[None]:
        """IPython 9 keeps a copy of all output. The kernel has one; a second would only grow."""
        yield

    def _format_exception_for_storage(self, exception: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Likewise, and formatting a traceback twice is slow."""
        return {**running.summary(exception), "traceback": []}


# rich, pandas and others know a notebook by this name.
_InteractiveShell.__name__ = ZMQInteractiveShell.__name__


class _Socket:
    """Stands where ipykernel expects its IOPub socket."""

    def __init__(self) -> None:
        self.send: Callable[[Message], None] = lambda message: None

    def send_multipart(self, frames: list[Any], **_: Any) -> None:
        header, _parent, metadata, content, *buffers = frames[frames.index(b"<IDS|MSG>") + 2 :]
        blobs = [bytes(blob) for blob in (content, metadata, *buffers)]
        self.send(Message("jupyter", {"type": json.loads(header)["msg_type"]}, blobs))


class Shell:
    def __init__(self, front: str, owner: int) -> None:
        _Compiler.folder = os.path.join(_temporary_folder(), f"ipykernel_{owner}")
        if front == "jupyter":
            os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        self._socket = _Socket()
        # The debugger needs sockets of its own, and importing it takes a third of a second.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        self._kernel: Any = IPythonKernel.instance(
            config=Config({"HistoryManager": {"enabled": False, "hist_file": ":memory:"}}),
            session=Session(key=b"", check_pid=False),
            iopub_socket=self._socket,
            log=logging.getLogger("tfalloc_magic.worker"),
            profile_dir=ProfileDir.create_profile_dir_by_name(get_ipython_dir()),
            shell_class=_InteractiveShell,
            compiler_class=_Compiler,
        )
        del sys.modules["debugpy"]
        self._shell = cast(Any, self._kernel.shell)
        if front == "jupyter":
            self._shell.config.IPKernelApp.name = "tfalloc"  # How tqdm knows that widgets work.
        else:
            self._shell.config.pop("IPKernelApp", None)
            _InteractiveShell.__name__ = "TerminalInteractiveShell"
        builtins.get_ipython = self._shell.get_ipython  # type: ignore[attr-defined]
        self._heading = ""
        self._latest_results: dict[str, object] = {"_": "", "__": "", "___": ""}
        self._shell.input_transformers_post.append(self._add_heading)
        self._state = shell_state.Follower(self._shell)
        self._shell.run_cell("pass", silent=True)

    @property
    def namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self._shell.user_ns
        return namespace

    def connect(self, worker: Worker) -> None:
        self._worker = worker
        self._socket.send = worker.send
        self._kernel.session.session = os.urandom(16).hex()
        for name in shell_state.KERNEL_MAGICS:
            self._forward_magic(name)
        # Loading it here would replace the forwarded magic with its own.
        self._shell.extension_manager.loaded.add("tfalloc_magic")
        for name in ("load_ext", "reload_ext"):
            self._forward_magic(name, only="tensorboard")
        self._shell.register_magic_function(_already_isolated, "cell", "tf_isolated")

    def _forward_magic(self, name: str, only: str | None = None) -> None:
        """Has the kernel run the magic: always, or `only` with that line."""
        own = self._shell.find_line_magic(name) if only else None

        def forward(line: str) -> None:
            if own and line.partition("#")[0].strip() != only:
                own(line)
            else:
                self._worker.ask(Message("magic", {"name": name, "line": only or line}))

        self._shell.register_magic_function(forward, "line", name)

    def _add_heading(self, lines: list[str]) -> list[str]:
        """Stands in for the magic's own line, so that line numbers match what the user sees."""
        heading, self._heading = self._heading, ""
        return [heading, *lines] if heading else lines

    def prepare(self, request: dict[str, Any]) -> None:
        self._kernel.set_parent([], request["parent"], "shell")
        self._state.follow(request["shell"])
        # IPython stops updating `_` once somebody else has set it, as the kernel may just have.
        for name, before in self._latest_results.items():
            if self.namespace.get(name, "") is not before:
                setattr(self._shell.displayhook, name, self.namespace.get(name, ""))

    def run(
        self, request: dict[str, Any], loop: asyncio.AbstractEventLoop, interrupts: Interrupts
    ) -> tuple[dict[str, Any], object]:
        """Runs a cell. Returns what the kernel needs to know of it, and its last expression."""
        shell, pid = self._shell, os.getpid()
        shell.execution_count = request["count"]
        shell.held = []
        result = ExecutionResult(None)
        try:
            result = _on_loop(lambda: self._run_cell(request, interrupts), loop)
        except (KeyboardInterrupt, asyncio.CancelledError) as error:
            result.error_in_exec = error
        if os.getpid() != pid:
            os._exit(0)
        self._latest_results = {name: self.namespace.get(name, "") for name in self._latest_results}
        held, shell.held = shell.held, None
        raised = result.error_before_exec or result.error_in_exec
        failure = None
        if not result.success:
            assert raised is not None
            last = held.pop()[2] if held else [f"{type(raised).__name__}: {raised}"]
            failure = {**running.summary(raised), "traceback": last}
        for etype, evalue, lines in held:
            if lines is None:
                shell.show_usage_error(evalue)
            else:
                shell._showtraceback(etype, evalue, lines)
        payloads = list(shell.payload_manager.read_payload())
        shell.payload_manager.clear_payload()
        outcome = {"error": failure, "payloads": payloads, "shell": self._state.changes()}
        return outcome, result.result

    async def _run_cell(self, request: dict[str, Any], interrupts: Interrupts) -> Any:
        shell, code = self._shell, request["code"]
        python = None
        with suppress(Exception):
            python = shell.transform_cell(code)
        if python is None or not shell.should_run_async(code, transformed_cell=python):
            self._heading = request["heading"]
            with interrupts.raising():
                return shell.run_cell(code, store_history=True)
        variables: _Variables = {}
        python = request["heading"] + python
        start = partial(shell.run_cell_async, code, store_history=True, transformed_cell=python)
        task = asyncio.ensure_future(_lasting(start, variables))
        while not task.done():
            await asyncio.wait([task], timeout=0.05)
            if interrupts.count:
                interrupts.count = 0
                task.cancel()
        _adopt(variables)
        shell.events.trigger("post_execute")
        shell.events.trigger("post_run_cell", task.result())
        return task.result()

    def show_figures(self) -> None:
        self._shell.events.trigger("post_execute")

    def answer(
        self, request: Message, loop: asyncio.AbstractEventLoop, interrupts: Interrupts
    ) -> Any:
        about, details = request.data["about"], request.data["details"]

        async def handle() -> Any:
            with interrupts.raising():
                if about in ("do_complete", "do_inspect"):
                    reply = getattr(self._kernel, about)(*details)
                    return await reply if inspect.isawaitable(reply) else reply
                if details["content"]["comm_id"] not in self._kernel.comm_manager.comms:
                    return None  # It belonged to an earlier worker.
                message = {**details, "buffers": [memoryview(blob) for blob in request.blobs]}
                self._kernel.set_parent([], message, "shell")
                getattr(self._kernel.comm_manager, about)(None, None, message)
                return None

        with suppress(KeyboardInterrupt):
            return _on_loop(handle, loop)
        return None


def _already_isolated(line: str, cell: str) -> None:
    raise UsageError(
        "This cell already runs in a worker. Put %%tf_isolated on its first line only."
    )


def _on_loop(work: Callable[[], Awaitable[Any]], loop: asyncio.AbstractEventLoop) -> Any:
    """Users' code runs inside the event loop, as it does in a kernel."""
    variables: _Variables = {}
    task = asyncio.ensure_future(_lasting(work, variables), loop=loop)
    running.cell_tasks.add(task)
    try:
        return loop.run_until_complete(task)
    finally:
        running.cell_tasks.discard(task)
        _adopt(variables)
        if task.done() and not task.cancelled():
            task.exception()  # Marks it as seen.


async def _lasting(work: Callable[[], Awaitable[Any]], variables: _Variables) -> Any:
    """A task has a copy of the context variables, where NumPy keeps its print options."""
    try:
        return await work()
    finally:
        variables.update(contextvars.copy_context())


def _adopt(variables: _Variables) -> None:
    for variable, value in variables.items():
        variable.set(value)


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # Only the name is used.
        return "/tmp"
