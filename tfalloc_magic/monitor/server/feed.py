"""Takes the snapshots that the server's clients ask for."""

import asyncio
import atexit
import json
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

from tfalloc_magic.gpus.notebooks import Publisher
from tfalloc_magic.monitor.document import document
from tfalloc_magic.monitor.server import actions, sidebar
from tfalloc_magic.monitor.server.cell_watch import CellWatch
from tfalloc_magic.monitor.server.kernels import Kernel, list_kernels
from tfalloc_magic.monitor.view_model import View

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

    It is taken only when a client asks, and off the event loop, so that a slow driver holds up no
    other route.
    """

    def __init__(self, server: Any) -> None:
        self._server = server
        self._cells = CellWatch(server)
        self.shown: tuple[View, list[Kernel]] | None = None
        """What the latest sample was made from, and so what a click on a button refers to."""
        self._sample: asyncio.Task[str] | None = None
        self._expires = 0.0
        self._publisher = Publisher()
        atexit.register(self._publisher.publish, {})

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
        # A slow driver rests as long as it worked, and clients that gave up find its answer.
        now = time.monotonic()
        self._expires = now + max(_FRESH_SECONDS, now - started)
        return text

    def _sample_as_json(self, kernels: list[Kernel]) -> str:
        """Publishes the notebooks' paths for other processes, and returns the route's answer.

        Only one thread at a time runs this, and it owns the publisher.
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
