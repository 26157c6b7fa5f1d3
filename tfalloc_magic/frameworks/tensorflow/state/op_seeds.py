"""Notices an eager random op whose own seed was already used in another process.

`tf.random.uniform([], seed=1)` gives a new number on each call, from a counter inside the op's
kernel. That counter cannot be read, so a new worker starts it again.
"""

import functools
import sys
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.frameworks.patches import Feature, Patch
from tfalloc_magic.frameworks.tensorflow._compat import state as compat
from tfalloc_magic.notices import notify

_LIMIT = 1000  # A loop that passes a new seed at each step must not fill the memory.
Use = tuple[str, int]
"""The name of a random op's function, and the seed that it was given."""


@dataclass
class _Uses:
    """The op seeds that were used since the global seed was last set."""

    stream: Any = None
    here: set[Use] = field(default_factory=set)
    elsewhere: set[Use] = field(default_factory=set)


_uses = _Uses()


def _current() -> _Uses:
    """Returns the uses that still count.

    `tf.random.set_seed` makes a new stream, and drops the kernels with their counters.
    """
    global _uses
    stream = getattr(compat.context(), compat.SEED_STREAM.name, None)
    if stream is not _uses.stream:
        _uses = _Uses(stream)
    return _uses


def used() -> list[Use]:
    """Returns the op seeds that this process and the earlier ones have used."""
    uses = _current()
    return sorted(uses.here | uses.elsewhere)


def set_used(seeds: list[Use]) -> None:
    """Takes over what `used` returned in another process."""
    uses = _current()
    uses.elsewhere = set(seeds) - uses.here


def _watching(get_seed: Any) -> Any:
    """Wraps the function from which each random op gets its seeds."""
    eagerly = compat.tf().executing_eagerly

    @functools.wraps(get_seed)
    def watched(op_seed: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if type(op_seed) is int and eagerly():
            caller = sys._getframe(1)
            # Datasets ask for seeds too, and theirs are transferred exactly.
            if caller.f_globals.get("__name__", "").startswith(compat.OPS_PACKAGE):
                _note((caller.f_code.co_name, op_seed))
        return get_seed(op_seed, *args, **kwargs)

    return watched


def _note(use: Use) -> None:
    """Remembers a use, and gives a notice if it repeats one from another process."""
    uses = _current()
    if use in uses.elsewhere:
        uses.elsewhere.remove(use)
        notify(
            f"{use[0]} with seed={use[1]} starts its sequence again in each worker. Draw from a "
            "tf.random.Generator, or use `keep`."
        )
    if len(uses.here) < _LIMIT:
        uses.here.add(use)


FEATURE = Feature(
    "a random op with its own `seed=` may repeat its numbers in each worker without a notice",
    [Patch(compat.GET_OP_SEED, _watching, ["op_seed"])],
    check=compat.context,
)
