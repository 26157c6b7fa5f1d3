"""How the code that carries a value says that it cannot, or cannot exactly."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collector: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class CannotTravel(Exception):
    """A value cannot leave its process. The argument says why, and what to do."""


def inexact(text: str) -> None:
    """Adds a notice, once, to the innermost collector of this thread."""
    notices = _collector.get()
    if notices is not None and text not in notices:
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
