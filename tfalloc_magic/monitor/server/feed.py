"""Samples for all clients at once, off the event loop, and only when one of them asks."""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import threading
import time
from concurrent.futures import Future
from typing import Any

from tfalloc_magic.gpus.notebooks import Publisher
from tfalloc_magic.monitor.document import document
from tfalloc_magic.monitor.server.kernels import Kernel, list_kernels

_FRESH = 0.4
_KERNEL_FIELDS = ("id", "pid", "state", "last_activity", "path", "type")


class Feed:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._sample: asyncio.Task[str] | None = None
        self._expires = 0.0
        self._publisher = Publisher()
        atexit.register(self._publisher.publish, {})

    async def latest(self, patience: float) -> str:
        """The snapshot as JSON. After a timeout the sample goes on, and the next call joins it."""
        if self._sample is None or (self._sample.done() and time.monotonic() > self._expires):
            self._sample = asyncio.create_task(self._take())
        return await asyncio.wait_for(asyncio.shield(self._sample), patience)

    def expire(self) -> None:
        self._expires = 0.0

    async def _take(self) -> str:
        kernels = await list_kernels(self._server)
        result: Future[str] = Future()
        # Not an executor: those are joined at exit, and a driver can hang for good.
        threading.Thread(
            target=self._run, args=(kernels, result), name="tfalloc-sample", daemon=True
        ).start()
        started = time.monotonic()
        text = await asyncio.wrap_future(result)
        # A slow driver rests as long as it worked, and clients that gave up find its answer.
        now = time.monotonic()
        self._expires = now + max(_FRESH, now - started)
        return text

    def _run(self, kernels: list[Kernel], result: Future[str]) -> None:
        """The thread tfalloc-sample: it owns the publisher, and there is never more than one."""
        if not result.set_running_or_notify_cancel():
            return
        try:
            result.set_result(self._encode(kernels))
        except Exception as error:
            result.set_exception(error)

    def _encode(self, kernels: list[Kernel]) -> str:
        from tfalloc_magic.gpus.sampler import (
            snapshot_with,  # A server that nobody asks never loads NVML.
        )

        root = self._server.root_dir
        self._publisher.publish(
            {k.connection_file: os.path.join(root, k.notebook) for k in kernels if k.notebook}
        )
        data = document(snapshot_with({kernel.pid: kernel.notebook for kernel in kernels}))
        data["kernels"] = [{name: getattr(k, name) for name in _KERNEL_FIELDS} for k in kernels]
        return json.dumps(data)
