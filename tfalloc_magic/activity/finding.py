"""Describes one thread, task or process."""

from typing import NamedTuple


class Finding(NamedTuple):
    """Something that is work, or a helper that may be."""

    phrase: str
    if_busy: str | None = None
    """A helper's entry in /proc. It is work only if it uses the CPU."""
