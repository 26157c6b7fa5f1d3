"""Makes again the objects that pickle refuses, or would cut off from their source."""

import gc
import os
import re
import sys
from collections import OrderedDict
from contextlib import suppress
from importlib import import_module
from typing import Any

from tfalloc_magic.transfer.records import FROZEN, Reduction

_VIEWS = {
    type(getattr(mapping, name)()): name
    for mapping in (dict[str, None](), OrderedDict[str, None]())
    for name in ("keys", "values", "items")
}
# What each of these classes takes besides a name. cloudpickle has a reducer for TypeVar.
_TYPE_NAMES = {
    "NewType": ("__supertype__",), "TypeAliasType": ("__value__",), "ParamSpec": (),
    "TypeVarTuple": (),
}  # fmt: skip
_MATCHERS = ("match", "fullmatch", "search")


def reduce(obj: Any) -> Reduction | None:
    """Reduces a dict's view, a memoryview, a match or a name for a type. Otherwise returns None."""
    cls = type(obj)
    if cls in _VIEWS:  # Its `mapping` attribute is only a read-only proxy.
        return Reduction(_view, (gc.get_referents(obj)[0], _VIEWS[cls]), flags=FROZEN)
    if cls is memoryview:
        return _reduce_memory(obj)
    if cls is re.Match:
        return _reduce_match(obj)
    return _reduce_type_name(obj) if cls.__module__ == "typing" else None


def _reduce_type_name(obj: Any) -> Reduction | None:
    """Reduces the notebook's names for types, which pickle would look up in `__main__`."""
    kind = type(obj).__name__
    if kind not in _TYPE_NAMES or obj.__module__ != "__main__":
        return None
    arguments = [getattr(obj, name) for name in ("__name__", *_TYPE_NAMES[kind])]
    parameters = getattr(obj, "__type_params__", ())
    return Reduction(_make_type_name, (type(obj), tuple(arguments), parameters), flags=FROZEN)


def _make_type_name(cls: Any, arguments: tuple[Any, ...], parameters: tuple[Any, ...]) -> Any:
    # Each of them takes its module from the globals of its caller.
    scope = {"__name__": "__main__", "make": cls, "arguments": arguments}
    scope["options"] = {"type_params": parameters} if parameters else {}
    return eval("make(*arguments, **options)", scope)


def _view(mapping: Any, name: str) -> Any:
    """Returns a view of a mapping, past any override in a subclass."""
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return getattr(base, name)(mapping)


def _reduce_memory(view: memoryview) -> Reduction | None:
    """Reduces a plain view of a whole bytearray."""
    with suppress(ValueError):  # It has been released.
        whole = type(view.obj) is bytearray and view.shape == (len(view.obj),)
        if whole and view.contiguous and view.format == "B" and not view.readonly:
            return Reduction(memoryview, (view.obj,), flags=FROZEN)
    return None


def _reduce_match(match: re.Match[Any]) -> Reduction | None:
    """Reduces a match to a call that finds the same again.

    A match does not say which method found it, and `finditer` hides where it went on from.
    """
    for start in (match.pos, match.start()):
        for name in _MATCHERS:
            arguments = match.re, name, match.string, start, match.endpos
            if getattr(_match(*arguments), "regs", None) == match.regs:
                return Reduction(_match, arguments, flags=FROZEN)
    return None


def _match(pattern: re.Pattern[Any], name: str, *where: Any) -> Any:
    return getattr(pattern, name)(*where)


def is_figure(cls: type) -> bool:
    """Tells whether a class is matplotlib's figure, without importing matplotlib."""
    home = sys.modules.get("matplotlib.figure")
    return home is not None and issubclass(cls, home.Figure)


def make_figure(make: Any, *arguments: Any) -> Any:
    """Calls `make`, after loading the inline backend, by which IPython draws figures.

    Only making a figure with pyplot would otherwise load it.
    """
    if "inline" in os.environ.get("MPLBACKEND", ""):
        with suppress(ImportError):
            import_module("matplotlib_inline.backend_inline")
    return make(*arguments)
