"""Finds out whether a value must stay in its process, and remembers what has stayed.

`obstacle` tries a value ahead of a transfer. That matters where the receiver has a working value of
its own, such as one that a module's import has made, which a damaged copy must not replace.

`reported` and `suspects` are process state, so a notice is given once in a notebook, and not once
in each worker.
"""

import gc
import types
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import numpy as np

from tfalloc_magic.isolation.values import plugins
from tfalloc_magic.isolation.values.records import AlreadyClosed, Reduction, StandIn
from tfalloc_magic.system import notices
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.notices import say

SETUP_ADVICE = "Put the code in a `%%tfalloc setup` cell, which every worker runs."

reported: dict[str, bool] = {}
"""The notices that have been given."""
suspects: dict[str, str] = {}
"""The places in libraries whose change has stayed in its process, each with its package.

Most are harmless, so they are named only when that library raises an error in a worker.
"""


def report(text: str) -> None:
    """Gives a notice, unless some process of this notebook has."""
    if text not in reported:
        reported[text] = True
        say(text)


Reduce = Callable[[Any], Reduction]
_NESTING = (list, tuple, dict, set, frozenset)
_HARMLESS = (
    type(None), int, float, str, bytes, type, types.ModuleType, types.FunctionType, np.ndarray,
    np.generic, np.dtype, PickleBuffer, StandIn,
)  # fmt: skip
# Data is much of a kind, so its first items stand for the rest.
_MAX_ITEMS, _MAX_OBJECTS = 200, 2000


def obstacle(value: Any, reduce: Reduce) -> str | None:
    """Returns the kind of the part that cannot be transferred, or None if there seems to be none.

    It is "" for a value that is spent, such as a closed file, whose loss needs no notice.
    """
    stack: list[Any] = [value]
    seen: dict[int, Any] = {}
    while stack and len(seen) < _MAX_OBJECTS:
        obj = stack.pop()
        cls = type(obj)
        if issubclass(cls, _HARMLESS) or id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if cls in _NESTING:
            stack += gc.get_referents(obj)[:_MAX_ITEMS]
            continue
        try:
            with notices.collecting():
                reduction = reduce(obj)
        except AlreadyClosed:
            if obj is value:
                return ""
        except Exception:
            return cls.__name__
        else:
            if not plugins.is_heavy(cls) and package_of(cls.__module__) != "pandas":
                stack += [reduction.args, reduction.state]
    return None
