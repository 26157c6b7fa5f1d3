"""The kinds of ambient state that this process knows, and reading and writing one of them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.imports import is_imported
from tfalloc_magic.notices import notify

State = dict[str, bytes]


@dataclass(frozen=True)
class StateProvider:
    """One kind of state.

    `read` gives plain values by key, and is called only once `module` is imported. `write` sets
    one of them; None stands for a key that `read` left out, which is to say for the default.
    """

    name: str
    module: str
    read: Callable[[], dict[str, Any]]
    write: Callable[[str, Any], None]
    stream: bool = False  # Moves on with use, as random states and name counters do.


KNOWN: list[StateProvider] = []
"""Filled by `ambient`, in the order in which parts are restored."""


def loaded() -> list[StateProvider]:
    return [part for part in KNOWN if is_imported(part.module)]


def differences(old: State, new: State) -> list[str]:
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def read(part: StateProvider) -> State:
    try:
        values = part.read()
    except Exception as error:  # A release that has moved its private state must not stop a cell.
        notify(f"The state of {part.name} does not pass between workers: {error!r}.")
        return {}
    state = {}
    for key, value in values.items():
        try:
            state[f"{part.name}/{key}"] = pickle.dumps(value, protocol=4)
        except Exception:
            notify(f"The {part.name} setting {key!r} cannot travel: set it in each isolated cell.")
    return state


def write(part: StateProvider, key: str, pickled: bytes | None) -> None:
    name = key.partition("/")[2]
    try:
        part.write(name, None if pickled is None else pickle.loads(pickled))
    except Exception as error:
        notify(f"The {part.name} setting {name!r} could not be applied here: {error}")


@contextmanager
def streams_untouched() -> Iterator[None]:
    """Undoes what the block draws from the random streams and Keras's name counters."""
    before = {part: read(part) for part in loaded() if part.stream}
    try:
        yield
    finally:
        for part, readings in before.items():
            for key in differences(read(part), readings):
                write(part, key, readings.get(key))
