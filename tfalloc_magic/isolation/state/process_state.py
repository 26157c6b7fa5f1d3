"""Transfers the state that is in no variable: seeds, options, the working folder.

Kernel and worker exchange one flat dict, ``"provider/key" -> pickled plain value``. Each process
remembers that dict as it was last exchanged, and its own readings at that time::

    capture() = the last exchange + what this process has changed since
    restore() = apply what differs from the last exchange

So a kept worker is not set back by a kernel that knows less, a worker's own defaults never reach
the kernel, and a process that lacks a library hands that library's entries on untouched.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tfalloc_magic.isolation.state import libraries, mentions, notebook_imports
from tfalloc_magic.isolation.values import left_behind
from tfalloc_magic.isolation.values.plugins import PLUGINS
from tfalloc_magic.isolation.values.plugins import StateProvider as StateProvider
from tfalloc_magic.system.imports import after_import, is_imported
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.private_names import MissingName

State = dict[str, bytes]
"""Pickled plain values, by "provider/key"."""


def _growing(name: str, table: dict[str, Any]) -> StateProvider:
    """Returns the provider of a table from which nothing is ever removed."""
    return StateProvider(name, "sys", table.copy, lambda k, v: table.update({k: v} if v else {}))


_LEFT_BEHIND = [
    _growing("notices given", left_behind.reported),
    _growing("suspected changes", left_behind.suspects),
]


def known() -> list[StateProvider]:
    """Returns every provider, in the order in which they are restored."""
    of_frameworks = (provider for plugin in PLUGINS for provider in plugin.providers())
    return [
        *libraries.PROVIDERS,
        *of_frameworks,
        mentions.PROVIDER,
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


class _Baseline:
    """The state that this process last exchanged with its peer."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets every exchange, as a process that has just been forked must."""
        self.lock = threading.RLock()
        self.is_new = True  # There has been no exchange yet.
        self.is_undoing = False  # A block of `undoing_changes` is running.
        self.exchanged: State = {}
        self.readings: dict[str, State] = {}  # How each provider read here at that time.

    def current(self) -> tuple[State, dict[str, State]]:
        """Returns the exchanged state with this process's changes, and the new readings."""
        state, readings = dict(self.exchanged), dict(self.readings)
        for provider in loaded():
            before, now = readings.get(provider.name, {}), read(provider)
            for key in differences(before, now):
                if key in now:
                    state[key] = now[key]
                else:
                    state.pop(key, None)
            readings[provider.name] = now
        return state, readings

    def _write(self, provider: StateProvider, keys: list[str]) -> State:
        """Sets those keys as exchanged, and returns how the provider then reads."""
        local = read(provider)
        stale = [key for key in keys if self.exchanged.get(key) != local.get(key)]
        for key in stale:
            write(provider, key, self.exchanged.get(key))
        return read(provider) if stale else local

    def apply(self, provider: StateProvider, keys: list[str]) -> None:
        """Sets those keys as exchanged. Other changes made here stay to be captured."""
        now = self._write(provider, keys)
        readings = self.readings.setdefault(provider.name, {})
        for key in keys:
            readings.pop(key, None)
        readings.update({key: now[key] for key in keys if key in now})

    def initialise(self, provider: StateProvider) -> None:
        """Brings a library that no cell has used here to the exchanged state."""
        with self.lock:
            if provider.name not in self.readings:
                self.readings[provider.name] = self._write(
                    provider, _keys_of(provider, list(self.exchanged))
                )


_baseline = _Baseline()


os.register_at_fork(after_in_child=_baseline.reset)


def capture() -> State:
    """Returns this process's state, as an exchange with the peer.

    Call it on the thread that runs cells, as a framework may keep its state for each thread.
    """
    with _baseline.lock:
        _baseline.exchanged, _baseline.readings = _baseline.current()
        _baseline.is_new = False
        return dict(_baseline.exchanged)


def checkpoint() -> Callable[[], None]:
    """Returns a function that undoes the next `capture`, for a state that the peer never gets."""
    before = _baseline.exchanged, _baseline.readings

    def undo() -> None:
        with _baseline.lock:
            _baseline.exchanged, _baseline.readings = before

    return undo


def capture_for_call() -> State:
    """Returns this process's state for a call of an isolated function, which is no exchange.

    No state comes back from a call, so the random streams are left out: each would repeat them.
    """
    streams = tuple(f"{provider.name}/" for provider in known() if provider.stream)
    with _baseline.lock:
        state = _baseline.current()[0]
    return {key: value for key, value in state.items() if not key.startswith(streams)}


def restore(state: State) -> None:
    """Applies what the peer has changed, now or when its library is imported."""
    with _baseline.lock:
        changed = differences(_baseline.exchanged, state)
        _baseline.exchanged = dict(state)
        if _baseline.is_new and is_imported("numpy.random"):
            # Workers are forks of one template. Python reseeds itself after a fork; NumPy does not.
            sys.modules["numpy.random"].seed()
        for provider in known():
            keys = _keys_of(provider, changed)
            if not is_imported(provider.module):
                if keys:
                    after_import(
                        provider.module, provider.name, partial(_baseline.initialise, provider)
                    )
            elif _baseline.is_new:
                _baseline.initialise(provider)
            elif keys:
                _baseline.apply(provider, keys)
        _baseline.is_new = False
    notebook_imports.guard_repeats(undoing_changes)


@contextmanager
def undoing_changes() -> Iterator[None]:
    """Restores the state after a block that an ordinary kernel would not have run.

    Such a block repeats an import or a set-up cell, or rebuilds values. Any of these may draw
    random numbers, or set an option that the notebook has changed since.
    """
    if _baseline.is_undoing:
        yield
        return
    with _baseline.lock:
        wanted, before = _baseline.current()
    _baseline.is_undoing = True
    try:
        yield
    finally:
        _baseline.is_undoing = False
        for provider in loaded():
            # For a library that the block has imported, this is how it read once initialised.
            then = before.get(provider.name, _baseline.readings.get(provider.name))
            for key in differences(read(provider), then) if then is not None else ():
                write(provider, key, wanted.get(key, (then or {}).get(key)))


def _keys_of(provider: StateProvider, keys: list[str]) -> list[str]:
    return [key for key in keys if key.startswith(f"{provider.name}/")]
