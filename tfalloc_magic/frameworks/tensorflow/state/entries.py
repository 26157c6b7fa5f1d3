"""Makes a provider of process state from a table of entries, each of which can fail alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfalloc_magic.notices import say_once
from tfalloc_magic.transfer.state.providers import StateProvider


class Entry(NamedTuple):
    """How to read and write one piece of state. None stands for its default, in both."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def switch(is_on: Callable[[], object], turn: Callable[[bool], object]) -> Entry:
    """Returns the entry of something that is off by default."""
    return Entry(lambda: True if is_on() else None, lambda on: turn(bool(on)))


def provider(
    name: str, module: str, entries: Callable[[], Mapping[str, Entry]], stream: bool = False
) -> StateProvider:
    """Returns the provider of the `entries()`, which are asked for once `module` is imported."""

    def read() -> dict[str, Any]:
        values = {}
        for key, entry in entries().items():
            try:
                if (value := entry.get()) is not None:
                    values[key] = value
            except Exception as error:  # A private name has gone, or now holds something else.
                say_once(f"The {name} setting {key!r} does not pass between workers: {error}.")
        return values

    def write(key: str, value: Any) -> None:
        if entry := entries().get(key):  # The other process may have another Keras.
            entry.set(value)

    return StateProvider(name, module, read, write, stream)
