"""Tracks the requests that this kernel or worker serves. No other module hooks the shell's events.

A *request* is one of three things:

    cell     code that the user runs, and waits for
    hidden   code that a frontend runs for itself, such as for a variable viewer
    widget   a message from a widget, with the callbacks that it sets off

A cell that runs within another request, as under `%%capture`, is part of that request. Subshells
serve requests on several threads at once.
"""

import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tfalloc_magic.system.frontend import hide_frames_from_interrupts, in_hidden_request

Kind = Literal["cell", "hidden", "widget"]


@dataclass(eq=False)
class Request:
    """One request, from its beginning to its end."""

    kind: Kind
    error: BaseException | None = None
    """What its code raised. It is set just before the listeners hear of the end."""
    message_id: str | None = None
    """The id of the Jupyter message that asked for it."""
    info: Any = None
    """IPython's `ExecutionInfo`. A silent request has none."""


Listener = Callable[[Request], object]


class Tracker:
    """The requests of this process. A kernel calls `attach`, and a worker uses `serving`."""

    def __init__(self) -> None:
        self.last_active = time.monotonic()
        """When the last cell or widget request ended. A hidden request is no sign of the user."""
        self._running: dict[threading.Thread, Request] = {}
        self._listeners: list[tuple[Listener | None, Listener | None]] = []
        self._shell: Any = None
        self._attachment = ExitStack()

    def listen(
        self, begin: Listener | None = None, end: Listener | None = None
    ) -> Callable[[], None]:
        """Has these called for each request, on the thread that serves it. Returns what stops that.

        A listener that is added during a request hears only of its end.
        """
        self._listeners.append((begin, end))
        return partial(self._listeners.remove, (begin, end))

    def current(self) -> Request | None:
        """Returns the request that the calling thread serves."""
        return self._running.get(threading.current_thread())

    def is_serving(self, *kinds: Kind) -> bool:
        """Returns whether any thread serves a request of one of these kinds, or else of any."""
        return any(not kinds or r.kind in kinds for r in list(self._running.values()))

    @contextmanager
    def serving(self, kind: Kind) -> Iterator[None]:
        """Counts the block as a request, unless it is part of one."""
        is_outermost = self.current() is None
        try:
            if is_outermost:
                self._begin(Request(kind))
            yield
        finally:
            if is_outermost:
                self._end()

    def abandon(self) -> None:
        """Ends the calling thread's request, whose code will never return."""
        self._end()

    def attach(self, shell: Any) -> None:
        """Starts to follow a shell, if it has not yet. A cell that is running counts as begun."""
        if self._shell:
            return
        self._shell = shell
        self._attachment.callback(hide_frames_from_interrupts(shell))
        for event in ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell"):
            shell.events.register(event, hook := getattr(self, f"_{event}"))
            self._attachment.callback(shell.events.unregister, event, hook)
        # ipykernel leaves out `post_execute` if a widget's handler raises, so events will not do.
        handlers = getattr(getattr(shell, "kernel", None), "shell_handlers", {})
        if handler := handlers.get("comm_msg"):
            handlers["comm_msg"] = partial(self._serve_widget, handler)
            self._attachment.callback(handlers.update, comm_msg=handler)
        if (running := shell.displayhook.exec_result) is not None:
            self._pre_execute()
            if not running.info.silent:
                self._pre_run_cell(running.info)

    def detach(self) -> None:
        """Leaves the shell as it was, unless some listener still needs to hear from it."""
        if not self._listeners:
            self._attachment.close()
            self._running, self._shell = {}, None

    def _begin(self, request: Request) -> None:
        self._running[threading.current_thread()] = request
        for begin, _ in list(self._listeners):
            if begin:
                begin(request)

    def _end(self) -> None:
        if request := self.current():
            if request.kind != "hidden":
                self.last_active = time.monotonic()
            del self._running[threading.current_thread()]
            with ExitStack() as each:  # Each is called, even if an earlier one is interrupted.
                for _, end in reversed(self._listeners):
                    if end:
                        each.callback(end, request)

    async def _serve_widget(self, handler: Callable[..., Any], *message: Any) -> None:
        with self.serving("widget"):
            if inspect.isawaitable(result := handler(*message)):
                await result

    def _pre_execute(self) -> None:
        message: dict[str, Any] = getattr(self._shell, "get_parent", dict)() or {}
        is_execution = message.get("msg_type") == "execute_request"
        message_id = message.get("msg_id") if is_execution else None
        if (stale := self.current()) and message_id not in (None, stale.message_id):
            self._end()  # An interrupt has kept IPython from reporting its end.
        if not self.current():
            self._begin(Request("hidden" if in_hidden_request() else "cell", None, message_id))

    def _pre_run_cell(self, info: Any) -> None:
        if (request := self.current()) and request.kind != "widget":
            request.info = request.info or info

    def _post_execute(self) -> None:
        if (request := self.current()) and request.kind != "widget" and not request.info:
            self._end()  # It is silent, so no `post_run_cell` follows.

    def _post_run_cell(self, result: Any) -> None:
        request = self.current()
        # A cell that was cancelled has no result.
        if request and request.info and (result is None or result.info is request.info):
            request.error = result and result.error_in_exec
            self._end()


tracker = Tracker()
