"""Handles the routes under {base_url}tfalloc/."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.monitor.server import actions, confirmations
from tfalloc_magic.monitor.server.feed import Feed, in_daemon_thread
from tfalloc_magic.monitor.server.kernels import follow_renames, list_kernels
from tfalloc_magic.monitor.server.suspend import suspend

_SAMPLE_TIMEOUT = 8.0
_MAX_BODY_BYTES = 1024

_Action = Callable[[int, float, Collection[int]], None]


class SnapshotHandler(APIHandler):
    """The handler of GET snapshot."""

    auth_resource = "tfalloc"
    _track_activity = False  # Otherwise an open tab would keep an idle server from being culled.

    def initialize(self, feed: Feed) -> None:
        self._feed = feed

    @web.authenticated
    @authorized
    async def get(self) -> None:
        try:
            text = await self._feed.latest(_SAMPLE_TIMEOUT)
        except asyncio.TimeoutError:
            self.set_status(503)
            text = json.dumps({"message": "The NVIDIA driver is not answering."})
        self.set_header("Cache-Control", "no-store")
        self.finish(text)


class ActionHandler(APIHandler):
    """The handler of a POST that acts on a process. It needs the right to interrupt a kernel."""

    auth_resource = "tfalloc"

    def initialize(self, feed: Feed, action: _Action) -> None:
        self._feed = feed
        self._action = action

    @web.authenticated
    @authorized
    @authorized(action="write", resource="kernels")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        pid, started = _parse_body(self.request.body)
        kernels = {kernel.pid for kernel in await list_kernels(self.serverapp)}
        await asyncio.to_thread(self._action, pid, started, kernels)
        self.log.info("tfalloc: %s of process %d", self._action.__name__, pid)
        self._feed.expire()
        if self._action is actions.release and json.loads(self.request.body).get("wait") is True:
            await _answer(self, self._feed, actions.await_release(pid))
        else:
            self.set_status(204)
            self.finish()


class PreviewHandler(APIHandler):
    """The handler of POST preview, which says what an action would end, and does nothing."""

    auth_resource = "tfalloc"

    def initialize(self, feed: Feed) -> None:
        self._feed = feed

    @web.authenticated
    @authorized
    @authorized(action="write", resource="kernels")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        pid, started = _parse_body(self.request.body)
        if (action := json.loads(self.request.body).get("action")) not in confirmations.ACTIONS:
            raise web.HTTPError(400, f"The action is one of {', '.join(confirmations.ACTIONS)}.")
        kernels = {kernel.pid for kernel in await list_kernels(self.serverapp)}
        await asyncio.to_thread(actions.find, pid, started, kernels)
        # The click may be on a sample that is a minute old. If the driver hangs, that must do.
        self._feed.expire()
        with suppress(asyncio.TimeoutError):
            await self._feed.latest(_SAMPLE_TIMEOUT)
        shown = self._feed.shown
        if not (shown and (subject := confirmations.Subject.find(pid, *shown))):
            raise web.HTTPError(410, "That process is no longer listed.")
        dialog = await in_daemon_thread(confirmations.dialog, action, subject)
        self.finish(json.dumps({"dialog": dialog}))


class SuspendHandler(APIHandler):
    """The handler of POST suspend, which runs code in a kernel and so needs that right too."""

    auth_resource = "tfalloc"

    def initialize(self, feed: Feed) -> None:
        self._feed = feed

    @web.authenticated
    @authorized
    @authorized(action="write", resource="kernels")  # type: ignore[untyped-decorator]
    @authorized(action="execute", resource="kernels")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        pid, started = _parse_body(self.request.body)
        kernels = {kernel.pid: kernel.id for kernel in await list_kernels(self.serverapp)}
        _, kernel = await asyncio.to_thread(actions.find, pid, started, kernels)
        if kernel is None:
            raise web.HTTPError(409, "That process has outlived its kernel.")
        message = await _answer(
            self, self._feed, suspend(self.kernel_manager.get_kernel(kernels[kernel]))
        )
        self.log.info("tfalloc: suspend of kernel %d: %s", kernel, message)


async def _answer(handler: APIHandler, feed: Feed, outcome: Awaitable[str]) -> str:
    """Answers with the outcome as `message`, or with 409 and the reason. Returns the message."""
    try:
        message = await outcome
    except TfallocError as refusal:
        # Not an HTTPError, in whose message some versions of Tornado double each "%".
        handler.set_status(409)
        message = str(refusal)
    feed.expire()
    handler.finish(json.dumps({"message": message}))
    return message


def _parse_body(raw: bytes) -> tuple[int, float]:
    """Returns the pid and the start time of the process that a request names."""
    try:
        body = json.loads(raw) if len(raw) <= _MAX_BODY_BYTES else None
    except (ValueError, RecursionError):
        body = None
    match body:
        case {"pid": int(pid), "started": int(started) | float(started)} if 1 < pid < 2**31:
            return pid, started
    raise web.HTTPError(400, "Send JSON with a process's pid and started, from the snapshot.")


def add_routes(server: Any) -> None:
    """Adds the routes to a Jupyter server, which calls this when it loads the extension."""
    feed = Feed(server)
    follow_renames(server)
    base = url_path_join(server.web_app.settings["base_url"], "tfalloc")
    routes = [
        (f"{base}/snapshot", SnapshotHandler, {"feed": feed}),
        (f"{base}/preview", PreviewHandler, {"feed": feed}),
        (f"{base}/interrupt", ActionHandler, {"feed": feed, "action": actions.interrupt}),
        (f"{base}/give-up", ActionHandler, {"feed": feed, "action": actions.give_up_share}),
        (f"{base}/stop", ActionHandler, {"feed": feed, "action": actions.stop}),
        (f"{base}/release", ActionHandler, {"feed": feed, "action": actions.release}),
        (f"{base}/suspend", SuspendHandler, {"feed": feed}),
    ]
    server.web_app.add_handlers(".*$", routes)
