"""State that belongs to a process and not to a variable: seeds, options, the working folder.

Kernel and worker exchange one flat dict, ``"part/key" -> pickled plain value``. Each process
remembers that dict as it was last exchanged, and its own readings at that time::

    capture() = the last exchange + what this process has changed since
    restore() = apply what differs from the last exchange

So a kept worker is not set back by a kernel that knows less, a worker's own defaults never reach
the kernel, and a process that lacks a library hands that library's entries on untouched.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable

from tfalloc_magic.frameworks.tensorflow.reducers import summaries
from tfalloc_magic.frameworks.tensorflow.state import keras
from tfalloc_magic.frameworks.tensorflow.state import options as tensorflow_parts
from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.transfer.state import libraries, warnings_and_logging
from tfalloc_magic.transfer.state.providers import (
    KNOWN,
    State,
    StateProvider,
    differences,
    loaded,
    read,
    write,
)

KNOWN[:] = [
    part
    for module in (libraries, warnings_and_logging, tensorflow_parts, keras, summaries)
    for part in module.PROVIDERS
]


class _Ledger:
    """What this process last agreed with its peer."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_new = True
        self.exchanged: State = {}
        self.readings: dict[str, State] = {}

    def current(self) -> tuple[State, dict[str, State]]:
        state, readings = dict(self.exchanged), dict(self.readings)
        for part in loaded():
            before, now = readings.get(part.name, {}), read(part)
            for key in differences(before, now):
                if key in now:
                    state[key] = now[key]
                else:
                    state.pop(key, None)
            readings[part.name] = now
        return state, readings

    def _write(self, part: StateProvider, keys: list[str]) -> State:
        """Sets those keys as exchanged, and returns how the part then reads."""
        local = read(part)
        stale = [key for key in keys if self.exchanged.get(key) != local.get(key)]
        for key in stale:
            write(part, key, self.exchanged.get(key))
        return read(part) if stale else local

    def apply(self, part: StateProvider, keys: list[str]) -> None:
        """Other changes that were made here stay to be captured."""
        now = self._write(part, keys)
        readings = self.readings.setdefault(part.name, {})
        for key in keys:
            readings.pop(key, None)
        readings.update({key: now[key] for key in keys if key in now})

    def adopt(self, part: StateProvider) -> None:
        """Brings a library that no cell has used here to the exchanged state."""
        with self.lock:
            if part.name not in self.readings:
                self.readings[part.name] = self._write(part, _keys_of(part, list(self.exchanged)))


_ledger = _Ledger()


def _start_anew() -> None:
    global _ledger
    _ledger = _Ledger()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)


def capture(*, for_call: bool = False) -> State:
    """This process's state. Call it on the thread that runs cells: Keras's is per thread.

    A call of an isolated function returns no state, so `for_call` leaves out the random streams,
    which every call would otherwise repeat, and does not count as an exchange.
    """
    with _ledger.lock:
        state, readings = _ledger.current()
        if for_call:
            streams = tuple(f"{part.name}/" for part in KNOWN if part.stream)
            return {key: value for key, value in state.items() if not key.startswith(streams)}
        _ledger.exchanged, _ledger.readings, _ledger.is_new = state, readings, False
        return dict(state)


def restore(state: State) -> None:
    """Applies what the peer has changed, now or when its library is imported."""
    ledger = _ledger
    with ledger.lock:
        changed = differences(ledger.exchanged, state)
        ledger.exchanged = dict(state)
        if ledger.is_new and is_imported("numpy.random"):
            # Workers are forks of one template. Python reseeds itself after a fork; NumPy does not.
            sys.modules["numpy.random"].seed()
        for part in KNOWN:
            keys = _keys_of(part, changed)
            if not is_imported(part.module):
                if keys:
                    after_import(part.module, part.name, _adopt_later(part))
            elif ledger.is_new:
                ledger.adopt(part)
            elif keys:
                ledger.apply(part, keys)
        ledger.is_new = False


def _adopt_later(part: StateProvider) -> Callable[[], None]:
    return lambda: _ledger.adopt(part)


def _keys_of(part: StateProvider, keys: list[str]) -> list[str]:
    return [key for key in keys if key.startswith(f"{part.name}/")]
