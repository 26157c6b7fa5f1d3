"""The frozen picture of the machine that every view and every plan starts from.

Sizes are bytes. A figure that is not known is ``None``.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    """One process's use of one card."""

    pid: int
    memory: int | None
    user: str | None = None
    command: str | None = None
    notebook: str | None = None


@dataclass(frozen=True)
class Card:
    """A whole card, or one MIG slice. A card in MIG mode appears only as its slices."""

    index: int
    """As nvidia-smi counts. A slice has its parent's index."""
    uuid: str
    name: str
    total: int | None = None
    """What processes can use: the driver's own reserve is left out."""
    used: int | None = None
    free: int | None = None
    processes: tuple[Process, ...] = ()
    mig_index: int | None = None
    """The slice's number on its card; ``None`` for a whole card."""
    compute_capability: tuple[int, int] | None = None
    error: str | None = None
    """Why the card does not answer."""


@dataclass(frozen=True)
class Snapshot:
    cards: tuple[Card, ...] = ()
    error: str | None = None
    """Why there is no driver to ask."""
