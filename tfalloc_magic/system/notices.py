"""Tells the user something without stopping their code.

`say` is for a fault or a risk, and is red in Jupyter. `mention` is for routine, and is quiet.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tfalloc_magic.system.frontend import LiveDisplay, in_hidden_request, status_line

_collector: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_said: set[tuple[int, str]] = set()


def say(text: str) -> None:
    """Prints a notice now."""
    print(f"tfalloc: {text}", file=sys.stderr, flush=True)


def mention(text: str) -> None:
    """Shows a routine line: small and grey in Jupyter, and elsewhere on stderr.

    It never goes to stdout, where a program or a frontend's hidden code may be printing data.
    """
    display = LiveDisplay()
    if display.is_enabled and not in_hidden_request():
        display.show(status_line([f"tfalloc: {text}"]))
    else:
        say(text)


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
