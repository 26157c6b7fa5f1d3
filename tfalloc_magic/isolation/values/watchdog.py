"""Abandons the one object that keeps an interrupted transfer from ending.

A transfer runs the user's code, such as `__getstate__`, which may block. An interrupt that landed
just anywhere would cost the whole transfer. So a signal handler looks at the stack now and then,
and raises only in a step that concerns one object and has not moved on since the last look.
"""

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

PATIENCE = 1.0
"""Seconds between two looks."""

_steps: set[CodeType] = set()
_steady: set[CodeType] = set()


class Abandoned(BaseException):
    """Ends one step. It is not an Exception, which the code that blocks might swallow."""


def abandonable(step: F) -> F:
    """Marks a function whose callers all handle `Abandoned`. This costs its calls nothing."""
    _steps.add(step.__code__)
    return step


def steady(work: F) -> F:
    """Marks a part of a step that may be long, as it serves many objects, but does not block."""
    _steady.add(work.__code__)
    return work


class Watchdog:
    """Watches one transfer."""

    def __init__(self) -> None:
        self._suspect: FrameType | None = None

    def look(self, _signal: int, frame: FrameType | None) -> None:
        """Handles a signal: raises `Abandoned` if the last look found the same call under way."""
        while frame and frame.f_code not in _steps:
            frame = None if frame.f_code in _steady else frame.f_back
        before, self._suspect = self._suspect, frame
        if frame and frame is before:
            raise Abandoned
