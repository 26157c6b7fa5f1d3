"""Carries out the sidebar's buttons.

Interrupt, Stop and Release are signals to one process, and so work while its kernel is busy. Give
up and Trim are questions to the kernel. Suspend and Resume work whether or not the kernel has
loaded the extension:

    kernel_info_request   shows that the kernel is idle, and runs a Python that is new enough
    execute_request       is silent, and evaluates one expression, which runs `suspend_in_kernel`

An expression takes no execution count and leaves no history, output or variable.
"""

import asyncio
import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.session import Session
from tornado.web import HTTPError

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.owners import Owners
from tfalloc_magic.gpus.processes import ProcessInfo, ProcessTable
from tfalloc_magic.monitor import questions
from tfalloc_magic.monitor.server.suspend_in_kernel import BUSY, PAYLOAD

SLOW_ANSWER_SECONDS = 120.0
"""For a question that has the kernel look at every value."""

_GRACE_SECONDS = 2.0
_NOTE_SECONDS = 60.0
"""How long the note of a stop stays up, for the kernel to find when it learns of the death."""
_MAX_RELEASE_SECONDS = 600.0
_SETTLE_SECONDS = 1.0
"""The time in which a release begins. A worker that is idle after that has not been released."""


def _signal(process: psutil.Process, number: int) -> None:
    """Sends a signal, unless the process has ended. psutil checks that the pid is not reused."""
    try:
        process.send_signal(number)
    except psutil.NoSuchProcess:
        pass
    except psutil.AccessDenied:
        raise HTTPError(403, "That process runs as another user.") from None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_stray(pid: int) -> bool:
    """Returns whether a kernel of this server once started the process, as its environment says."""
    info = ProcessTable().get(pid)
    return bool(info and info.is_ours and info.server == os.getpid())


def find(pid: int, started: float, kernels: Collection[int]) -> tuple[psutil.Process, int | None]:
    """Returns the process that the client saw, and which of `kernels` that is or comes from.

    The kernel is None for a program that has outlived its kernel.
    """
    lineage = Owners(ProcessTable(), dict.fromkeys(kernels)).lineage(pid)
    if not lineage or lineage[0].started != started:
        raise HTTPError(410, "That process has already ended.")
    kernel = next((ancestor.pid for ancestor in lineage if ancestor.pid in kernels), None)
    if kernel is None and not is_stray(pid):
        raise HTTPError(403, "That process does not belong to a kernel of this server.")
    return lineage[0].process, kernel


def descendants(pid: int) -> list[ProcessInfo]:
    table = ProcessTable()
    found = table.children(pid)
    for info in found:
        found += table.children(info.pid)
    return found


def ask(kernel: int, question: str, **options: float) -> Any:
    """Asks one of the server's kernels, which may run below a wrapper such as `conda run`."""
    family = [kernel, *(info.pid for info in descendants(kernel))]
    loaded = {label.pid for label in registry.read(registry.Label) if label.role == "kernel"}
    pid = next((pid for pid in family if pid in loaded), None)
    return questions.ask(pid, question, **options) if pid else None


async def trim(kernel: int) -> str:
    """Has a kernel and its kept worker give their caches back. Returns the line to show."""
    if line := await asyncio.to_thread(ask, kernel, "trim", timeout=SLOW_ANSWER_SECONDS):
        return str(line)
    raise TfallocError("The kernel is busy, or has not loaded the extension.")


def _find_other_than_kernel(pid: int, started: float, kernels: Collection[int]) -> psutil.Process:
    process, _ = find(pid, started, kernels)
    if pid in kernels:
        raise HTTPError(403, "That process is a kernel. Shut it down instead.")
    return process


def interrupt(pid: int, started: float, kernels: Collection[int]) -> None:
    """Interrupts the one process.

    Jupyter's own interrupt also reaches the programs that cells have started, and a second one
    kills a worker.
    """
    _signal(find(pid, started, kernels)[0], signal.SIGINT)


def stop(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks the process to end, and kills it if it has not after two seconds."""
    process = _find_other_than_kernel(pid, started, kernels)
    note = registry.Posting(registry.Note(pid, "stopped", time.time()))
    timer = threading.Timer(_NOTE_SECONDS, note.withdraw)
    timer.daemon = True
    timer.start()
    _signal(process, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while not _has_ended(process):
        if time.monotonic() > deadline:
            _signal(process, getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL.
            return
        time.sleep(0.02)


def release(pid: int, started: float, kernels: Collection[int]) -> None:
    """Asks a kept worker to hand its values back and end."""
    process = _find_other_than_kernel(pid, started, kernels)
    if not _kept_label(pid):
        raise HTTPError(409, "That process is not a kept worker, so it cannot be released.")
    _signal(process, signal.SIGURG)


def _kept_label(pid: int) -> registry.Label | None:
    labels = registry.read(registry.Label)
    return next((label for label in labels if label.pid == pid and label.role == "kept"), None)


async def await_release(pid: int) -> str:
    """Returns what to say once a worker has been released, or raises with why it stays."""
    began = time.monotonic()
    while (label := _kept_label(pid)) and time.monotonic() < began + _MAX_RELEASE_SECONDS:
        if label.cell:
            return "The worker has begun a cell, and will be released when that ends."
        if time.monotonic() > began + _SETTLE_SECONDS and (
            held := await asyncio.to_thread(questions.ask, label.owner, "held")
        ):
            raise TfallocError(
                f"The worker stays, since {', '.join(held)} could not be brought back. "
                "The notebook's next cell will say what to do."
            )
        await asyncio.sleep(0.2)
    if label:
        raise TfallocError("The worker has not been released after 10 minutes.")
    return "The worker has ended, and its values are back in the notebook."


def give_up_share(pid: int, started: float, kernels: Collection[int]) -> None:
    """Has a kernel withdraw the reservation for a share that it has not begun to use."""
    find(pid, started, kernels)
    if not questions.ask(pid, "give up"):
        raise HTTPError(
            409,
            "This reservation cannot be given up from here: a worker or a framework is about to "
            "use it, or the kernel does not answer. Interrupt the cell, or shut the kernel down.",
        )


_OLDEST_PYTHON = [3, 10]
_IDLE_ANSWER_SECONDS = 3.0
"""A kernel that takes longer than this to turn to a request is busy."""
_MAX_SUSPEND_SECONDS = 600.0
_POLL_SECONDS = 0.5


class _Connection:
    """A connection to a kernel's shell channel, apart from those of the browser's tabs."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._pid = manager.provisioner.pid
        self._session = Session(config=manager.session.config, key=manager.session.key)
        self._replies: asyncio.Queue[list[bytes]] = asyncio.Queue()
        self._stream = manager.connect_shell()
        self._stream.on_recv(self._replies.put_nowait)

    async def ask(self, kind: str, content: dict[str, Any], timeout: float) -> Any:
        """Returns the content of the reply to a request, or None if there is none in time."""
        self._session.send(self._stream, kind, content)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with contextlib.suppress(asyncio.TimeoutError):
                frames = await asyncio.wait_for(self._replies.get(), _POLL_SECONDS)
                return self._session.deserialize(self._session.feed_identities(frames)[1])[
                    "content"
                ]
            if not self._manager.has_kernel or self._manager.provisioner.pid != self._pid:
                raise TfallocError("The kernel has ended or restarted.")
        return None

    def close(self) -> None:
        self._stream.close(linger=0)


async def suspend_or_resume(action: str, manager: Any) -> str:
    """Acts on the kernel that has this manager. Returns the line to show, or raises the reason."""
    if getattr(manager, "execution_state", None) == "busy":
        raise TfallocError(BUSY)
    with contextlib.closing(_Connection(manager)) as kernel:
        # The server calls a busy kernel idle once any other request, as to a subshell, has ended.
        info = await kernel.ask("kernel_info_request", {}, _IDLE_ANSWER_SECONDS)
        if info is None:
            raise TfallocError(BUSY)
        _check_language(info.get("language_info", {}))
        reply = await kernel.ask("execute_request", _request(action), _MAX_SUSPEND_SECONDS)
    if reply is None:
        raise TfallocError("The kernel has not answered for 10 minutes. Try interrupting it.")
    return _outcome(reply)


def _check_language(language: dict[str, Any]) -> None:
    """Raises unless the kernel's language, as kernel_info describes it, can run this package."""
    name, version = str(language.get("name", "another language")), str(language.get("version", ""))
    if name.lower() != "python":
        raise TfallocError(f"Only a Python kernel can be suspended, and this one runs {name}.")
    if [int(number) for number in re.findall(r"\d+", version)] < _OLDEST_PYTHON:
        raise TfallocError(f"This kernel runs Python {version}. Suspending needs 3.10 or later.")


def _request(action: str) -> dict[str, Any]:
    """Returns the request that runs `suspend_in_kernel` in a namespace of its own."""
    here = Path(__file__).resolve().parent
    # The source is sent whole, so a kernel that cannot see the server's files can still say so.
    source = (here / "suspend_in_kernel.py").read_text("utf-8")
    package = str(here.parents[1] / "__init__.py")
    call = f"main{action, package, sys.executable, time.time() + _IDLE_ANSWER_SECONDS}"
    # The expression is evaluated among the user's variables, one of which may be called `exec`.
    expression = f"__import__('builtins').exec({source + call!r}, {{}})"
    return {
        "code": "",
        "silent": True,
        "store_history": False,
        "user_expressions": {"suspend": expression},
        "allow_stdin": False,
        "stop_on_error": False,
    }


def _outcome(reply: dict[str, Any]) -> str:
    """Returns the line in the kernel's reply, or raises the reason that it gives."""
    for payload in reply.get("payload", ()):
        if payload.get("source") == PAYLOAD:
            if payload["refused"]:
                raise TfallocError(payload["text"])
            return str(payload["text"])
    if reply.get("status") == "aborted":  # A cell ahead of the request has failed.
        raise TfallocError(BUSY)
    raise TfallocError("This kernel cannot be suspended from here: it does not run on ipykernel.")
