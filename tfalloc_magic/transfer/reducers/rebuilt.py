"""Objects that pickle refuses, or would cut off from their source, but that can be made again."""

from __future__ import annotations

import gc
import operator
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
_MATCHERS = ("match", "fullmatch", "search")


def reduce(obj: Any) -> Reduction | None:
    """None for any other object."""
    cls = type(obj)
    if cls in _VIEWS:
        return Reduction(_view, (gc.get_referents(obj)[0], _VIEWS[cls]), flags=FROZEN)
    if cls is memoryview:
        return _reduce_memory(obj)
    if cls is re.Match:
        return _reduce_match(obj)
    return None


def _view(mapping: Any, name: str) -> Any:
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return getattr(base, name)(mapping)


def _reduce_memory(view: memoryview) -> Reduction | None:
    with suppress(ValueError):  # It has been released.
        whole = type(view.obj) is bytearray and view.shape == (len(view.obj),)
        if whole and view.contiguous and view.format == "B" and not view.readonly:
            return Reduction(memoryview, (view.obj,), flags=FROZEN)
    return None


def _reduce_match(match: re.Match[Any]) -> Reduction | None:
    """A match does not say which method found it, and `finditer` hides where it went on from."""
    for start in (match.pos, match.start()):
        for name in _MATCHERS:
            arguments = match.re, name, match.string, start, match.endpos
            if getattr(_match(*arguments), "regs", None) == match.regs:
                return Reduction(_match, arguments, flags=FROZEN)
    return None


def _match(pattern: re.Pattern[Any], name: str, *where: Any) -> Any:
    return operator.methodcaller(name, *where)(pattern)


def is_figure(cls: type) -> bool:
    home = sys.modules.get("matplotlib.figure")
    return home is not None and issubclass(cls, home.Figure)


def make_figure(make: Any, *arguments: Any) -> Any:
    """IPython learns to draw figures when the backend loads, which only making one would cause."""
    if "inline" in os.environ.get("MPLBACKEND", ""):
        with suppress(ImportError):
            import_module("matplotlib_inline.backend_inline")
    return make(*arguments)
