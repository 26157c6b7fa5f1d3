"""Decides when this process suspends."""

from collections.abc import Iterator
from contextlib import contextmanager


class Policy:
    """Applies `suspend=` to this process."""

    @contextmanager
    def working(self) -> Iterator[None]:
        """Counts the block as work, during which nothing is suspended."""
        yield


policy = Policy()
