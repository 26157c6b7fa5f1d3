"""Handles the routes under {base_url}tfalloc/."""

import asyncio
import json
from collections.abc import Callable, Collection
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.monitor.server import actions
from tfalloc_magic.monitor.server.feed import Feed
from tfalloc_magic.monitor.server.kernels import list_kernels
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
    """The handler of POST stop and release, which also need the right to interrupt a kernel."""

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
        self.set_status(204)
        self.finish()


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
        try:
            message = await suspend(self.kernel_manager.get_kernel(kernels[kernel]))
        except TfallocError as refusal:
            # Not an HTTPError, in whose message some versions of Tornado double each "%".
            self.set_status(409)
            message = str(refusal)
        self.log.info("tfalloc: suspend of kernel %d: %s", kernel, message)
        self._feed.expire()
        self.finish(json.dumps({"message": message}))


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
    base = url_path_join(server.web_app.settings["base_url"], "tfalloc")
    routes = [
        (f"{base}/snapshot", SnapshotHandler, {"feed": feed}),
        (f"{base}/stop", ActionHandler, {"feed": feed, "action": actions.stop}),
        (f"{base}/release", ActionHandler, {"feed": feed, "action": actions.release}),
        (f"{base}/suspend", SuspendHandler, {"feed": feed}),
    ]
    server.web_app.add_handlers(".*$", routes)
