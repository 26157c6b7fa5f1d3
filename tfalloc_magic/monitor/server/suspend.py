"""Asks a kernel to suspend itself or its kept worker, whether or not it has loaded the extension.

    kernel_info_request   shows that the kernel is idle, and runs a Python that is new enough
    execute_request       is silent, and evaluates one expression, which runs `suspend_in_kernel`

An expression takes no execution count and leaves no history, output or variable.
"""

import asyncio
import contextlib
import re
import sys
import time
from pathlib import Path
from typing import Any

from jupyter_client.session import Session

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.monitor.server.suspend_in_kernel import BUSY, PAYLOAD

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


async def suspend(manager: Any) -> str:
    """Suspends the kernel that has this manager. Returns the line to show, or raises the reason."""
    if getattr(manager, "execution_state", None) == "busy":
        raise TfallocError(BUSY)
    with contextlib.closing(_Connection(manager)) as kernel:
        # The server calls a busy kernel idle once any other request, as to a subshell, has ended.
        info = await kernel.ask("kernel_info_request", {}, _IDLE_ANSWER_SECONDS)
        if info is None:
            raise TfallocError(BUSY)
        _check_language(info.get("language_info", {}))
        reply = await kernel.ask("execute_request", _request(), _MAX_SUSPEND_SECONDS)
    if reply is None:
        raise TfallocError("The kernel has not answered for 10 minutes. Try interrupting it.")
    return _outcome(reply)


def _check_language(language: dict[str, Any]) -> None:
    """Raises unless the kernel's language, as it describes that, can run this package."""
    name, version = str(language.get("name", "another language")), str(language.get("version", ""))
    if name.lower() != "python":
        raise TfallocError(f"Only a Python kernel can be suspended, and this one runs {name}.")
    if [int(number) for number in re.findall(r"\d+", version)] < _OLDEST_PYTHON:
        raise TfallocError(f"This kernel runs Python {version}. Suspending needs 3.10 or later.")


def _request() -> dict[str, Any]:
    """Returns the request that runs `suspend_in_kernel` in a namespace of its own."""
    here = Path(__file__).resolve().parent
    # The source is sent whole, so a kernel that cannot see the server's files can still say so.
    source = (here / "suspend_in_kernel.py").read_text("utf-8")
    package = str(here.parents[1] / "__init__.py")
    call = f"main({package!r}, {sys.executable!r}, {time.time() + _IDLE_ANSWER_SECONDS})"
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
