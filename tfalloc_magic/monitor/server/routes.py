"""Handles the routes under {base_url}tfalloc/, and takes the snapshots that clients ask for."""

import asyncio
import json
import os
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler, PrometheusMetricsHandler
from jupyter_server.utils import url_path_join
from prometheus_client import REGISTRY
from tornado import web

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.gpus.idleness import MIN_SPAN
from tfalloc_magic.gpus.notebooks import Publisher
from tfalloc_magic.monitor.metrics import Metrics
from tfalloc_magic.monitor.server import actions, confirmations, sidebar
from tfalloc_magic.monitor.server.kernels import (
    CellWatch,
    Kernel,
    follow_renames,
    list_kernels,
    local_kernels,
    seed_kernels,
)
from tfalloc_magic.monitor.view_model import View, document

_T = TypeVar("_T")

_FRESH_SECONDS = 0.4


async def in_daemon_thread(function: Callable[..., _T], *arguments: Any) -> _T:
    """Calls a function that may hang, as on a driver. An executor would be joined at exit."""
    result: Future[_T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except Exception as error:
                result.set_exception(error)

    Thread(target=run, name="tfalloc-server", daemon=True).start()
    return await asyncio.wrap_future(result)


class Feed:
    """The latest sample, which all clients share.

    A sample is taken only when a client asks, and off the event loop, so that a slow driver
    holds up no other route.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self._cells = CellWatch(server)
        self.shown: tuple[View, list[Kernel]] | None = None
        """What the latest sample was made from, and so what a click on a button refers to."""
        self._sample: asyncio.Task[str] | None = None
        self._expires = 0.0
        self._publisher = Publisher()

    async def latest(self, timeout: float) -> str:
        """Returns a fresh sample as JSON. After a timeout, the next call joins the same one."""
        if self._sample is None or (self._sample.done() and time.monotonic() > self._expires):
            self._sample = asyncio.create_task(self._take())
        return await asyncio.wait_for(asyncio.shield(self._sample), timeout)

    def expire(self) -> None:
        """Makes the next request take a new sample."""
        self._expires = 0.0

    async def _take(self) -> str:
        """Takes a sample in a thread, and sets how long it stays fresh."""
        kernels = await list_kernels(self._server, self._cells.running())
        started = time.monotonic()
        text = await in_daemon_thread(self._sample_as_json, kernels)
        # A slow driver rests as long as it worked, and clients that gave up find the answer.
        now = time.monotonic()
        self._expires = now + max(_FRESH_SECONDS, now - started)
        return text

    def _sample_as_json(self, kernels: list[Kernel]) -> str:
        """Publishes the notebooks' paths for other processes, and returns the route's answer.

        Only one thread at a time runs this method, so the publisher needs no lock.
        """
        # Imported late, so that a server that nobody asks never imports NVML's bindings.
        from tfalloc_magic.gpus.sampler import snapshot_with

        root = self._server.root_dir
        self._publisher.publish(
            {k.connection_file: os.path.join(root, k.notebook) for k in kernels if k.notebook}
        )
        snapshot = snapshot_with({kernel.pid: kernel.notebook for kernel in kernels})
        data = document(snapshot)
        data["kernels"] = [kernel.as_json() for kernel in kernels]
        view = View(snapshot, (s.title for k in kernels for s in k.sessions if s.title))
        orphans = (h.process for h in view.holdings if h.process.role == "child")
        strays = {p.pid for p in orphans if not p.kernel and actions.is_stray(p.pid)}
        data["view"] = sidebar.render(view, kernels, strays)
        self.shown = view, kernels
        return json.dumps(data)


_SAMPLE_TIMEOUT = 8.0
_MAX_BODY_BYTES = 1024

_ACTIONS = {
    "interrupt": actions.interrupt,
    "give-up": actions.give_up_share,
    "stop": actions.stop,
    "release": actions.release,
}


def _acts_on_kernels(post: Callable[..., Any]) -> Callable[..., Any]:
    """Asks for the rights that every POST needs: ours, and that to interrupt a kernel."""
    may_write: Any = authorized(action="write", resource="kernels")
    return web.authenticated(authorized(may_write(post)))


class _Handler(APIHandler):
    """What the handlers share."""

    auth_resource = "tfalloc"

    def initialize(self, feed: Feed) -> None:
        self._feed = feed

    def _kernels(self) -> dict[int, Any]:
        """Returns the manager of each of this server's kernels, by the kernel's pid."""
        return {pid: manager for _, pid, manager in local_kernels(self.serverapp)}

    async def _named_kernel(self) -> tuple[int, Any]:
        """Returns the pid and the manager of the kernel of the process that the request names."""
        kernels = self._kernels()
        _, kernel = await asyncio.to_thread(actions.find, *_parse_body(self.request.body), kernels)
        if kernel is None:
            raise web.HTTPError(409, "That process has outlived its kernel.")
        return kernel, kernels[kernel]

    async def _answer(self, outcome: Awaitable[str]) -> str:
        """Answers with the outcome as `message`, or with 409 and the reason. Returns that text."""
        try:
            message = await outcome
        except TfallocError as refusal:
            # Not an HTTPError, in whose message some versions of Tornado double each "%".
            self.set_status(409)
            message = str(refusal)
        self._feed.expire()
        self.finish(json.dumps({"message": message}))
        return message


class SnapshotHandler(_Handler):
    """The handler of GET snapshot."""

    _track_activity = False  # Otherwise an open tab would keep an idle server from being culled.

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


class MetricsHandler(PrometheusMetricsHandler):
    """The server's own /metrics. It samples first, since a collector must not block the loop."""

    def initialize(self, feed: Feed, metrics: Metrics) -> None:
        self._feed, self._metrics = feed, metrics

    async def prepare(self, **options: Any) -> None:
        await super().prepare(**options)
        if self.logged_in or not self.settings["authenticate_prometheus"]:
            try:
                if self._metrics.snapshot is None:  # It takes two looks to tell who is idle.
                    await self._feed.latest(_SAMPLE_TIMEOUT)
                    await asyncio.sleep(MIN_SPAN)
                    self._feed.expire()
                await self._feed.latest(_SAMPLE_TIMEOUT)
                self._metrics.snapshot = self._feed.shown and self._feed.shown[0].snapshot
            except asyncio.TimeoutError:  # The server's own series must still be served.
                self._metrics.snapshot = None


class ActionHandler(_Handler):
    """The handler of a POST that acts on a process."""

    @_acts_on_kernels
    async def post(self, name: str) -> None:
        pid, started = _parse_body(self.request.body)
        await asyncio.to_thread(_ACTIONS[name], pid, started, self._kernels())
        self.log.info("tfalloc: %s of process %d", name, pid)
        self._feed.expire()
        if name == "release" and json.loads(self.request.body).get("wait") is True:
            await self._answer(actions.await_release(pid))
        else:
            self.set_status(204)
            self.finish()


class PreviewHandler(_Handler):
    """The handler of POST preview, which says what an action would end, and does nothing."""

    @_acts_on_kernels
    async def post(self) -> None:
        pid, started = _parse_body(self.request.body)
        if (action := json.loads(self.request.body).get("action")) not in confirmations.ACTIONS:
            raise web.HTTPError(400, f"The action is one of {', '.join(confirmations.ACTIONS)}.")
        await asyncio.to_thread(actions.find, pid, started, self._kernels())
        # The click may be on a sample that is a minute old, which must do if the driver hangs.
        self._feed.expire()
        with suppress(asyncio.TimeoutError):
            await self._feed.latest(_SAMPLE_TIMEOUT)
        shown = self._feed.shown
        if not (shown and (subject := confirmations.Subject.find(pid, *shown))):
            raise web.HTTPError(410, "That process is no longer listed.")
        dialog = await in_daemon_thread(confirmations.dialog, action, subject)
        self.finish(json.dumps({"dialog": dialog}))


class VariablesHandler(_Handler):
    """The handler of POST variables. A preview names variables too, and needs the same rights."""

    _track_activity = False

    @_acts_on_kernels
    async def post(self) -> None:
        kernel, _ = await self._named_kernel()
        ask = partial(actions.ask, kernel, "variables", timeout=actions.SLOW_ANSWER_SECONDS)
        found = await in_daemon_thread(ask)
        self.finish(json.dumps({"variables": found, **sidebar.variables(found)}))


class MemoryHandler(_Handler):
    """The handler of trim, suspend and resume, which run code in a kernel and need that right."""

    @_acts_on_kernels
    @authorized(action="execute", resource="kernels")  # type: ignore[untyped-decorator]
    async def post(self, name: str) -> None:
        kernel, manager = await self._named_kernel()
        act = actions.trim(kernel) if name == "trim" else actions.suspend_or_resume(name, manager)
        self.log.info("tfalloc: %s of kernel %d: %s", name, kernel, await self._answer(act))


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
    seed_kernels(server)
    base = url_path_join(server.web_app.settings["base_url"], "tfalloc")
    handlers = {
        "snapshot": SnapshotHandler,
        "preview": PreviewHandler,
        f"({'|'.join(_ACTIONS)})": ActionHandler,
        "variables": VariablesHandler,
        "(trim|suspend|resume)": MemoryHandler,
    }
    routes = [(f"{base}/{path}", handler, {"feed": feed}) for path, handler in handlers.items()]
    REGISTRY.register(metrics := Metrics())
    scrape = url_path_join(server.web_app.settings["base_url"], "metrics")
    server.web_app.add_handlers(
        ".*$", [*routes, (scrape, MetricsHandler, {"feed": feed, "metrics": metrics})]
    )
