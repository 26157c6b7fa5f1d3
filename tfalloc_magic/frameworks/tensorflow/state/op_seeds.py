"""Notices an eager random op whose own seed was already used in another process.

`tf.random.uniform([], seed=1)` gives a new number on each call, from a counter inside the op's
kernel. That counter cannot be read, so a new worker starts it again.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.notices import notify

_LIMIT = 1000
Use = tuple[str, int]


@dataclass
class _Uses:
    stream: Any = None
    here: set[Use] = field(default_factory=set)
    elsewhere: set[Use] = field(default_factory=set)


_uses = _Uses()


def _current() -> _Uses:
    """`tf.random.set_seed` makes a new stream, and drops the kernels with their counters."""
    global _uses
    context = sys.modules["tensorflow.python.eager.context"].context()
    stream = getattr(context, "_rng", None)
    if stream is not _uses.stream:
        _uses = _Uses(stream)
    return _uses


def used() -> list[Use]:
    uses = _current()
    return sorted(uses.here | uses.elsewhere)


def adopt(seeds: list[Use]) -> None:
    uses = _current()
    uses.elsewhere = set(seeds) - uses.here


def watch() -> None:
    module: Any = sys.modules["tensorflow.python.framework.random_seed"]
    eagerly, get_seed = sys.modules["tensorflow"].executing_eagerly, module.get_seed

    @functools.wraps(get_seed)
    def watched(op_seed: Any) -> Any:
        __tracebackhide__ = True
        if type(op_seed) is int and eagerly():
            caller = sys._getframe(1)
            if caller.f_globals.get("__name__", "").startswith("tensorflow.python.ops."):
                _note((caller.f_code.co_name, op_seed))
        return get_seed(op_seed)

    module.get_seed = watched


def _note(use: Use) -> None:
    uses = _current()
    if use in uses.elsewhere:
        uses.elsewhere.remove(use)
        notify(
            f"{use[0]} with seed={use[1]} starts its sequence again in each worker. Draw from a "
            "tf.random.Generator, or use `keep`."
        )
    if len(uses.here) < _LIMIT:
        uses.here.add(use)
