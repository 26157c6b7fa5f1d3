"""Carries TensorFlow's random sequences from one process to the next, or says that one restarts.

A `tf.random.Generator` is transferred as a variable's value, and as the global generator. A
variable may hold the global one, so each generator gets a token, by which the next process finds
that the two are one object.
"""

import functools
import sys
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow import lazy
from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat.runtime import GLOBAL_GENERATOR, tf
from tfalloc_magic.isolation.values.records import Reduction
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.patches import Feature, Patch
from tfalloc_magic.system.private_names import optional

_TOKEN = "_tfalloc_token"
Description = tuple[str, int, list[int]]
"""A generator's token, algorithm and state, as plain values."""


def _token(generator: Any) -> Any:
    return vars(generator).setdefault(_TOKEN, uuid.uuid4().hex)


def _global_with(token: str) -> Any:
    """Returns the global generator if it has this token, and otherwise None."""
    with optional("a variable that held the global random generator now holds a copy of it"):
        generator = GLOBAL_GENERATOR()
        return generator if generator is not None and vars(generator).get(_TOKEN) == token else None
    return None


def reduce_generator(value: Any) -> Reduction | None:
    """Returns the reduction of a generator."""
    if not isinstance(value, tf().random.Generator):
        return None
    args = lazy.real_class(value), _token(value), int(value.algorithm), value.state
    return Reduction(_make, args, _add_attributes, lazy.public_attributes(value))


def _add_attributes(generator: Any, attributes: dict[str, Any]) -> None:
    vars(generator).update(attributes)


def _make(cls: Any, token: str, algorithm: int, state: Any) -> Any:
    """Returns the global generator if it is the same one, or else a new generator."""
    generator = _global_with(token)
    if generator is None:
        generator = object.__new__(cls)
        vars(generator)[_TOKEN] = token
        _build(generator, algorithm, state)
    elif pending := lazy.pending_arguments(generator):
        # The global one has moved on in cells that did not name this variable. It takes the
        # variable's `state` all the same, since traced functions refer to that.
        state.assign(pending[1])
        lazy.set_builder(generator, _build, (algorithm, state))
        lazy.build_now(generator)
    return generator


def _build(generator: Any, algorithm: int, state: Any) -> None:
    # A generator that is made under a strategy gives each replica its own numbers.
    strategy = getattr(state, "distribute_strategy", None)
    with strategy.scope() if strategy else nullcontext():
        tf().random.Generator.__init__(generator, state=state, alg=algorithm)


def describe_global() -> Description | None:
    """Describes what `tf.random.get_global_generator()` returns; None before it is first used."""
    generator = GLOBAL_GENERATOR()
    if generator is None:
        return None
    if pending := lazy.pending_arguments(generator):
        return _token(generator), *pending
    return _token(generator), int(generator.algorithm), generator.state.numpy().tolist()


def set_global(description: Description | None) -> None:
    """Makes the global generator as described, without starting the context."""
    if description is None:
        GLOBAL_GENERATOR.set(None)
        return
    token, algorithm, state = description
    generator = _global_with(token)
    if generator is None:
        generator = lazy.create(tf().random.Generator, _build, (algorithm, state))
        vars(generator)[_TOKEN] = token
        GLOBAL_GENERATOR.set(generator)
    elif lazy.pending_arguments(generator):
        lazy.set_builder(generator, _build, (algorithm, state))
    else:
        generator.reset(state)


# The seeds of single ops. `tf.random.uniform([], seed=1)` gives a new number on each call, from a
# counter inside the op's kernel. That counter cannot be read, so a new worker starts it again, and
# gives a notice.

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
