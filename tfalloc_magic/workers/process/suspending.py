"""Lets a kept worker suspend itself, as its owner's settings say."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfalloc_magic.workers import protocol


def answer(request: protocol.SetSuspend, send: Callable[[protocol.Message], None]) -> object:
    """Carries out the request, and returns the value of its `Answer`."""
    return None


@contextmanager
def serving(request: protocol.Message) -> Iterator[None]:
    """Counts the block as work if the request is the user's, and resumes if it needs the GPU."""
    yield
