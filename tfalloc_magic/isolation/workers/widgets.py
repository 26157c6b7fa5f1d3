"""Mirrors a worker's comms and widgets in the kernel, and disables those that end with the worker.

The kernel answers the browser's question "which widgets are there?" after a page reload, so the
kernel must know the worker's widgets, even when the worker has gone.

This module imports ipywidgets, which is slow, so its users import it late.
"""

import json
from collections.abc import Callable
from copy import deepcopy
from functools import partial, reduce
from operator import getitem
from typing import Any

import ipywidgets
from ipywidgets import Widget
from traitlets import EventHandler

from tfalloc_magic.isolation.workers.protocol import CommEvent, Published, as_plain_data
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.private_names import Attribute, Member, optional

_INSTANCES = Member("ipywidgets.widgets.widget", "_instances")
_OBSERVERS = Attribute("traitlets.HasTraits", "_trait_notifiers")
_CLICK_HANDLERS = Attribute("ipywidgets.Button", "_click_handlers")


def instances() -> list[Any]:
    """Returns the open widgets of this process."""
    is_7 = ipywidgets.__version__.startswith("7.")
    return list((Widget.widgets if is_7 else _INSTANCES()).values())


def has_callbacks(widget: Any) -> bool:
    """Tells whether any code but a widget's own reacts to it."""
    if isinstance(widget, ipywidgets.Button) and _CLICK_HANDLERS(widget).callbacks:
        return True
    return any(
        not isinstance(observer, EventHandler) and getattr(observer, "__self__", None) is not widget
        for by_event in _OBSERVERS(widget).values()
        for observers in by_event.values()
        for observer in observers
    )


def create_comm(**options: Any) -> Any:
    """Opens a comm of the class that this release of ipywidgets takes for a widget's."""
    if hasattr(ipywidgets, "comm"):
        return ipywidgets.comm.create_comm(**options)
    from ipykernel.comm import Comm  # Before 7.8 and 8.1, it takes only this deprecated one.

    return Comm(**options)


class Mirror(Widget):  # type: ignore[misc]
    """Holds the last state of a widget that lives elsewhere, and passes its messages on."""

    def __init__(
        self, comm: Any, state: dict[str, Any], forward: Callable[[dict[str, Any]], None]
    ) -> None:
        self._mirrored, self._forward = dict(state), forward
        super().__init__(comm=comm)
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, state.get(name, ""))

    def get_state(self, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(self._mirrored)

    def record(self, data: dict[str, Any], buffers: list[Any]) -> None:
        """Notes the change of state in a message, with its binary parts put back in place."""
        state = deepcopy(data.get("state", {}))
        for (*parents, key), buffer in zip(data.get("buffer_paths", []), buffers, strict=False):
            reduce(getitem, parents, state)[key] = buffer
        self._mirrored.update(state)

    def _should_send_property(self, *_: Any) -> bool:
        return False  # The real widget sends its own changes.

    def _handle_msg(self, message: dict[str, Any]) -> None:
        data = message["content"]["data"]
        if data.get("method") == "request_state":
            self.send_state()
        else:
            self.record(data, message.get("buffers", []))
            self._forward(message)


# In the kernel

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


# In a worker that is about to end

_TOOLTIP = "The worker that answered this control has ended. Run its cell again."


def disable_dependent() -> None:
    """Disables each control that needs this process. The kernel follows the others' values."""
    with optional("widgets whose callbacks have ended are not disabled"):
        controls = [widget for widget in instances() if widget.has_trait("disabled")]
        # Only the widget's own class can decode a date or an upload.
        dependent = [
            control
            for control in controls
            if has_callbacks(control)
            or (control.has_trait("value") and control.trait_metadata("value", "from_json"))
        ]
        for control in dependent:
            control.unobserve_all()
            control.disabled, control.tooltip = True, _TOOLTIP
        if dependent:
            say(
                "Widgets that need this worker have been disabled, as it has ended. Run their cell "
                "again. They last under `keep` with a long `idle`, or under `suspend`."
            )
