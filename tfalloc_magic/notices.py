"""Tells the user something without stopping their code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collector: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_said: set[tuple[int, str]] = set()


def say(text: str) -> None:
    """Prints a notice now."""
    print(f"tfalloc: {text}", file=sys.stderr, flush=True)


def say_once(text: str) -> None:
    """Prints a notice, unless this process has printed it before.

    What its parent printed before a fork does not count: a fork server prints only to its log.
    """
    if (key := (os.getpid(), text)) not in _said:
        _said.add(key)
        say(text)


def notify(text: str) -> None:
    """Adds a notice, once, to this thread's innermost `collecting` block, or else prints it.

    A transfer collects its notices, in order to name the variable that each one concerns.
    """
    notices = _collector.get()
    if notices is None:
        say(text)
    elif text not in notices:
        notices.append(text)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Yields the list that `notify` fills until the block ends."""
    notices: list[str] = []
    token = _collector.set(notices)
    try:
        yield notices
    finally:
        _collector.reset(token)
