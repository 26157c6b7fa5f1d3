"""Transfers `tf.random.Generator`, as a variable's value and as the global generator.

A variable may hold the global one. Each generator therefore gets a token, by which the next
process finds that the two are one object.
"""

import uuid
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat.state import GLOBAL_GENERATOR, tf
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.records import Reduction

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


def reduce(value: Any) -> Reduction | None:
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
