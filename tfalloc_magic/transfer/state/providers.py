"""Lists the providers of process state, and reads and writes one without ever failing."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.imports import is_imported
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer import left_behind
from tfalloc_magic.transfer.plugins import PLUGINS
from tfalloc_magic.transfer.plugins import StateProvider as StateProvider
from tfalloc_magic.transfer.state import (
    libraries,
    mlflow_runs,
    notebook_imports,
    warnings_and_logging,
)

State = dict[str, bytes]
"""Pickled plain values, by "provider/key"."""


def _growing(name: str, table: dict[str, Any]) -> StateProvider:
    """Returns the provider of a table from which nothing is ever removed."""
    return StateProvider(name, "sys", table.copy, lambda k, v: table.update({k: v} if v else {}))


_LEFT_BEHIND = [
    _growing("notices given", left_behind.reported),
    _growing("suspected calls", left_behind.suspects),
]


def known() -> list[StateProvider]:
    """Returns every provider, in the order in which they are restored."""
    of_frameworks = (provider for plugin in PLUGINS for provider in plugin.providers())
    return [
        *libraries.PROVIDERS,
        *warnings_and_logging.PROVIDERS,
        mlflow_runs.PROVIDER,
        *of_frameworks,
        notebook_imports.PROVIDER,
        *_LEFT_BEHIND,
    ]


def loaded() -> list[StateProvider]:
    """Returns the providers whose library this process has imported."""
    return [provider for provider in known() if is_imported(provider.module)]


def differences(old: State, new: State) -> list[str]:
    """Returns the keys that were added, changed or removed, in the order of the new state."""
    return [key for key in {**new, **old} if old.get(key) != new.get(key)]


def read(provider: StateProvider) -> State:
    """Returns a provider's present state. What cannot be read is left out, with a notice."""
    try:
        values = provider.read()
    except Exception as error:  # A release that has moved its private state must not stop a cell.
        why = error if isinstance(error, MissingName) else repr(error)
        notify(f"The state of {provider.name} does not pass between workers: {why}.")
        return {}
    state = {}
    for key, value in values.items():
        try:
            state[f"{provider.name}/{key}"] = pickle.dumps(value, protocol=4)
        except Exception:
            notify(
                f"The {provider.name} setting {key!r} cannot be transferred: set it in a "
                "`%%tfalloc setup` cell."
            )
    return state


def write(provider: StateProvider, key: str, pickled: bytes | None) -> None:
    """Sets one key of a provider's state, or resets it if there is no value."""
    name = key.partition("/")[2]
    try:
        provider.write(name, None if pickled is None else pickle.loads(pickled))
    except Exception as error:
        notify(f"The {provider.name} setting {name!r} could not be applied here: {error}")


@contextmanager
def streams_untouched() -> Iterator[None]:
    """Undoes what the block draws from the random streams and from counters of names."""
    before = {provider: read(provider) for provider in loaded() if provider.stream}
    try:
        yield
    finally:
        for provider, readings in before.items():
            for key in differences(read(provider), readings):
                write(provider, key, readings.get(key))
