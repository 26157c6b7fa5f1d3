"""Transfers a widget as a handle, through which any process can read and set its traits.

The widget itself stays in the process that made it, with its callbacks. The browser knows it by an
id, and so the handle does. If that process has ended, the kernel's `Mirror` has the widget's state.
"""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values import modules
from tfalloc_magic.isolation.values.records import AlreadyClosed, Reduction, StandInAttributeError
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.imports import package_of

_ATOMS = (type(None), bool, int, float, str)


def _is_plain(value: Any) -> bool:
    return all(isinstance(part, _ATOMS) for part in (value if type(value) is tuple else [value]))


def _frozen(value: Any) -> Any:
    """Returns a tuple for a list, as the traits hold tuples and JSON has only lists."""
    return tuple(value) if type(value) is list else value


def _here(model_id: str) -> Any:
    """Returns this process's widget or mirror with that id, or None."""
    if "ipywidgets" not in sys.modules:
        return None
    find = sys.modules["ipywidgets"].widget_serialization["from_json"]
    found = find(f"IPY_MODEL_{model_id}", None)
    return None if isinstance(found, str) else found


def _is_mirror(widget: Any) -> bool:
    return type(widget).__module__ == "tfalloc_magic.isolation.workers.widgets"


class Widget:
    """A widget of another process. Its traits can be read and set, and it can be displayed."""

    def __init__(self, model_id: str, kind: str) -> None:
        vars(self).update(model_id=model_id, _kind=kind, _traits={}, _choices=None)

    def _current(self) -> dict[str, Any]:
        """Returns the traits, after taking in what the browser has changed."""
        traits: dict[str, Any] = self._traits
        if _is_mirror(mirror := _here(self.model_id)):
            for name, value in mirror.get_state().items():
                value = _frozen(value)
                if name in traits and _is_plain(traits[name]) and _is_plain(value):
                    # JSON does not tell 8.0 from 8.
                    is_float = type(traits[name]) is float and type(value) is int
                    traits[name] = value * 1.0 if is_float else value
        return traits

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        traits = self._current()
        if name == "value" and self._choices is not None:  # The browser knows only positions.
            if type(index := traits["index"]) is tuple:
                return tuple(self._choices[position] for position in index)
            return None if index is None else self._choices[index]
        if name in traits:
            return traits[name]
        raise StandInAttributeError(self._explanation(f"has no {name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        traits = self._current()
        if name == "value" and self._choices is not None:
            find, is_multiple = self._choices.index, type(traits["index"]) is tuple
            name, value = "index", tuple(map(find, value)) if is_multiple else find(value)
        value = _frozen(value.tolist() if hasattr(value, "tolist") else value)
        if not (name in traits and _is_plain(traits[name]) and _is_plain(value)):
            raise StandInAttributeError(self._explanation(f"cannot set {name}"))
        if name == "value" and {"min", "max"} <= traits.keys() and type(traits[name]) is not tuple:
            value = type(traits[name])(value)
            value = value if "base" in traits else min(max(value, traits["min"]), traits["max"])
        traits[name] = value
        update = {"method": "update", "state": {name: value}, "buffer_paths": []}
        if _is_mirror(mirror := _here(self.model_id)):
            mirror.record(update, [])
        if kernel := getattr(running_shell(), "kernel", None):
            content = {"comm_id": self.model_id, "data": update}
            kernel.session.send(kernel.iopub_socket, "comm_msg", content, kernel.get_parent())

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Explains itself to `HBox` or `interact`, which ask with `isinstance` for a real one."""
        if package_of(sys._getframe(1).f_globals.get("__name__")) in ("ipywidgets", "traitlets"):
            raise TravelError(self._explanation("cannot be part of another widget"))
        return Widget

    def _explanation(self, problem: str) -> str:
        variables = list(modules.main_namespace().items())
        name = next((key for key, value in variables if value is self and key[:1] != "_"), "it")
        return (
            f"This {self._kind} was made in another process, so here it {problem}. Run the cell "
            f"that makes {name} again, and then this one. If either has `%%tf_isolated`, give both "
            "`%%tf_isolated keep`."
        )

    def __enter__(self) -> None:
        """Captures the cell's output, as an Output widget does."""
        self.msg_id = running_shell().get_parent()["header"]["msg_id"]

    def __exit__(self, *_: object) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.msg_id = ""

    def clear_output(self, wait: bool = False) -> None:
        """Clears an Output widget."""
        with self:
            running_shell().display_pub.clear_output(wait)

    def __repr__(self) -> str:
        with suppress(AttributeError):
            return f"{self._kind}(value={self.value!r})"
        return f"{self._kind}()"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        view = {"model_id": self.model_id, "version_major": 2, "version_minor": 0}
        return {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}


def reduce(widget: Any) -> Reduction:
    """Reduces a widget, or a handle on one, to its id and the traits that the browser shares."""
    if type(widget) is Widget:
        state = dict(widget._current()), widget._choices and list(widget._choices)
        return Reduction(_find, (widget.model_id, widget._kind), _fill, state)
    if widget.comm is None:
        value = getattr(widget, "value", None)
        raise AlreadyClosed(
            "it was a closed widget", **({"value": value} if _is_plain(value) else {})
        )
    traits = {name: getattr(widget, name, None) for name in widget.keys if name[0] != "_"}
    traits = {
        name: value
        for name, value in traits.items()
        if _is_plain(value) or name in ("value", "children", "layout", "style")
    }
    args = widget.model_id, type(widget).__name__
    return Reduction(_find, args, _fill, (traits, _choices(widget) if "index" in traits else None))


def _choices(widget: Any) -> list[Any] | None:
    """Returns the values that a selection offers. Its options may pair each with a label."""
    options = getattr(widget, "options", None)
    if options is None or isinstance(options, Mapping):
        return None if options is None else list(options.values())
    are_pairs = all(isinstance(option, list | tuple) and len(option) == 2 for option in options)
    return [option[1] if are_pairs else option for option in options]


def _find(model_id: str, kind: str) -> Any:
    widget = _here(model_id)
    return Widget(model_id, kind) if widget is None or _is_mirror(widget) else widget


def _fill(widget: Any, state: tuple[dict[str, Any], list[Any] | None]) -> None:
    traits, choices = state
    if type(widget) is Widget:
        vars(widget).update(_traits=traits, _choices=choices)
        return
    with widget.hold_trait_notifications():  # A value may fit only the new bounds.
        for name, value in traits.items():
            if _is_plain(value) and getattr(widget, name) != value:
                setattr(widget, name, value)
