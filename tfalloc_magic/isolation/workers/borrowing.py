"""Lets a worker start workers of its own from its owner's templates.

A template of its own would end with it, so each isolated cell that calls an `@isolated` function
would import TensorFlow again. Instead the worker sends its owner one end of a new control channel.
The owner passes that end on to the right template, and starts the template if need be.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.frameworks.preloading import is_read_at_import
from tfalloc_magic.isolation.workers import protocol


@dataclass
class Connect(protocol.Fork):
    """Gives a template one more control channel. Its workers are killed when their owner ends."""


@dataclass
class WantTemplate(protocol.Fork):
    """Asks a worker's owner to pass the control channel on to the template with this key."""

    key: Any


@dataclass(frozen=True)
class Lender:
    """A worker's way to its owner."""

    send: Callable[[protocol.Message], None]
    at_start: Mapping[str, str]
    """The environment with which its template was started."""
    when_ready: Mapping[str, str]
    """The environment after the template's imports and the worker's own start."""

    def without_own(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Undoes what the imports and the start have set, or the template would seem another."""
        added = {
            v for v in self.when_ready.items() - self.at_start.items() if is_read_at_import(v[0])
        }
        undone = {n: self.at_start.get(n) if (n, v) in added else v for n, v in variables.items()}
        return {name: value for name, value in undone.items() if value is not None}


lender: Lender | None = None
"""None, unless this process is a worker."""


def _forget_in_child() -> None:
    global lender
    lender = None


os.register_at_fork(after_in_child=_forget_in_child)
