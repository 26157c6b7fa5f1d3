"""Mirrors a worker's comms and widgets in the kernel.

The kernel answers the browser's question "which widgets are there?" after a page reload, so it
must know the worker's, even when the worker has gone.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from tfalloc_magic.frontend import running_shell
from tfalloc_magic.ipython_compat.widgets import Mirror, create_comm
from tfalloc_magic.workers.message_parts import as_plain_data
from tfalloc_magic.workers.protocol import CommEvent, Published

_mirrors: dict[str, Mirror] = {}


def relay(event: Published, to_worker: Callable[[CommEvent], None]) -> None:
    """Sends a worker's `comm_open`, `comm_msg` or `comm_close` on to the browser."""
    content, metadata = json.loads(event.content), json.loads(event.metadata)
    comm_id, data = content["comm_id"], content.get("data") or {}
    if event.kind == "comm_open":
        _open(content, metadata, event.buffers, to_worker)
    elif known := running_shell().kernel.comm_manager.comms.get(comm_id):
        if event.kind == "comm_close":
            known.close(data, metadata, event.buffers)
            _drop(comm_id)
        else:
            known.send(data, metadata, event.buffers)
    if comm_id in _mirrors:
        _mirrors[comm_id].record(data, event.buffers)


def _open(
    content: dict[str, Any],
    metadata: dict[str, Any],
    buffers: list[bytes],
    to_worker: Callable[[CommEvent], None],
) -> None:
    """Opens the kernel's twin of a comm, which passes the browser's messages to the worker."""

    def forward(kind: str, message: dict[str, Any]) -> None:
        parts = {key: message.get(key, {}) for key in ("header", "parent_header", "content")}
        to_worker(CommEvent(kind, as_plain_data(parts), [*map(bytes, message.get("buffers", []))]))

    def on_close(message: dict[str, Any]) -> None:
        _drop(twin.comm_id)
        forward("comm_close", message)

    twin = create_comm(
        comm_id=content["comm_id"],
        target_name=content["target_name"],
        target_module=content.get("target_module"),
        data=content.get("data") or {},
        metadata=metadata,
        buffers=buffers,
    )
    twin.on_close(on_close)
    if content["target_name"] == "jupyter.widget":
        state = content["data"]["state"]
        _mirrors[twin.comm_id] = Mirror(twin, state, partial(forward, "comm_msg"))
    else:
        twin.on_msg(partial(forward, "comm_msg"))


def _drop(comm_id: str) -> None:
    if mirror := _mirrors.pop(comm_id, None):
        mirror.close()
