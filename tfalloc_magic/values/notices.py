"""How the code that carries a value says that it cannot, or cannot exactly."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collector: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class CannotTravel(Exception):
    """A value cannot leave its process. The argument says why, and what to do."""


def inexact(text: str) -> None:
    """Adds a notice, once, to this thread's innermost collector; with none, prints it.

    There is none while a cell runs, which is when a value that is built on first use speaks up.
    """
    notices = _collector.get()
    if notices is None:
        print(f"tfalloc: {text}", file=sys.stderr)
    elif text not in notices:
        notices.append(text)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yields the list that `inexact` fills until the block ends."""
    notices: list[str] = []
    token = _collector.set(notices)
    try:
        yield notices
    finally:
        _collector.reset(token)
