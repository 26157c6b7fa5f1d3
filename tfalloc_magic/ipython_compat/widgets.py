"""Overrides the private methods of ipywidgets' Widget, for a copy of a worker's widget."""

from collections.abc import Callable
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

import ipywidgets
from ipywidgets import Widget
from traitlets import EventHandler

from tfalloc_magic.private_names import Attribute, Member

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
