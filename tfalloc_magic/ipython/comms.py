"""A worker's comms and widgets, mirrored in the kernel.

The kernel answers the browser's question "which widgets are there?" after a page reload, so it
must know the worker's, even when the worker has gone.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import comm
from ipywidgets import Widget
from ipywidgets.widgets.widget import _put_buffers

from tfalloc_magic.workers.channel import Message

Sender = Callable[[Message], None]


class _Mirror(Widget):  # type: ignore[misc]
    """Holds the last state of a widget, and passes the browser's messages to the real one."""

    def __init__(self, channel: Any, state: dict[str, Any]) -> None:
        self.mirrored = state
        self.to_worker: Sender | None = None
        super().__init__(comm=channel)
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, state.get(name, ""))

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(self.mirrored)

    def _should_send_property(self, *_: Any) -> bool:
        return False

    def note(self, data: dict[str, Any], buffers: list[Any]) -> None:
        if "state" in data:
            state = json.loads(json.dumps(data["state"]))
            _put_buffers(state, data.get("buffer_paths", []), buffers)
            self.mirrored.update(state)

    def _handle_msg(self, message: dict[str, Any]) -> None:
        data = message["content"]["data"]
        if data.get("method") == "request_state":
            self.send_state()
        else:
            self.note(data, message.get("buffers", []))
            _forward("comm_msg", message, self.to_worker)


_mirrors: dict[str, _Mirror] = {}


def _forward(kind: str, message: dict[str, Any], to_worker: Sender | None) -> None:
    if to_worker:
        details = {key: message.get(key, {}) for key in ("header", "parent_header", "content")}
        details = json.loads(json.dumps(details, default=str))
        buffers = [bytes(buffer) for buffer in message.get("buffers", [])]
        to_worker(Message("ask", {"about": kind, "details": details}, buffers))


def relay(
    kind: str,
    content: dict[str, Any],
    metadata: dict[str, Any],
    buffers: list[bytes],
    to_worker: Sender | None,
) -> None:
    manager, comm_id, data = comm.get_comm_manager(), content["comm_id"], content.get("data") or {}
    if kind == "comm_open":
        channel = comm.create_comm(
            comm_id=comm_id,
            target_name=content["target_name"],
            target_module=content.get("target_module"),
            data=data,
            metadata=metadata,
            buffers=buffers,
        )

        def closed_by_browser(message: dict[str, Any]) -> None:
            _drop(comm_id)
            _forward("comm_close", message, to_worker)

        channel.on_close(closed_by_browser)
        if content["target_name"] == "jupyter.widget":
            mirror = _mirrors[comm_id] = _Mirror(channel, dict(data["state"]))
            mirror.to_worker = to_worker
            mirror.note(data, buffers)
        else:
            channel.on_msg(lambda message: _forward("comm_msg", message, to_worker))
    elif known := manager.comms.get(comm_id):
        if kind == "comm_close":
            known.close(data, metadata, buffers)
            _drop(comm_id)
        else:
            if comm_id in _mirrors:
                _mirrors[comm_id].note(data, buffers)
            known.send(data, metadata, buffers)


def _drop(comm_id: str) -> None:
    if mirror := _mirrors.pop(comm_id, None):
        mirror.close()
