"""Formats sizes, durations and names for people to read."""

import unicodedata
from itertools import pairwise

MIB = 1 << 20
GIB = 1 << 30
_TIME_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def format_size(size: int) -> str:
    """Formats bytes in binary units, as nvidia-smi counts them: ``512 MiB``, ``7.5 GiB``."""
    if size >= GIB:
        return f"{size / GIB:.1f}".removesuffix(".0") + " GiB"
    if size >= MIB or size == 0:
        return f"{size / MIB:.0f} MiB"
    return f"{size / 1024:.0f} KiB" if size >= 1024 else f"{size} B"


def format_duration(seconds: float) -> str:
    """Formats seconds: ``0.25 s``, ``42 s``, ``5 min 3 s``, ``2 h 10 min``, ``3 d 4 h``."""
    if seconds < 9.95:
        return f"{round(seconds, 2):.2g} s"
    whole = round(seconds)
    for (large, step), (small, unit) in pairwise(_TIME_UNITS.items()):
        if whole >= step:
            rest = whole % step // unit
            return f"{whole // step} {large}" + (f" {rest} {small}" if rest else "")
    return f"{whole} s"


def printable(text: str) -> str:
    """Returns the text as one line that can neither move a cursor nor reorder what is around it.

    Other users choose the names of their notebooks and programs.
    """
    return "".join(
        " " if c.isspace() else "?" if unicodedata.category(c) in ("Cc", "Cf", "Cs") else c
        for c in text
    )
