"""Waits for the user to import TensorFlow, to quieten the import and then guard the result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tfalloc_magic.imports import around_import
from tfalloc_magic.shares.guard import guard, install
from tfalloc_magic.shares.quiet import filtered_native_log, set_loggers


@contextmanager
def _quiet_then_guarded() -> Iterator[None]:
    with filtered_native_log(guard.loglevel):
        yield
    install()
    set_loggers(guard.loglevel, guard.loglevel_asked)


def await_tensorflow() -> None:
    around_import("tensorflow", "guard", _quiet_then_guarded)
