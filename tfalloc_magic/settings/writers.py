"""Writes one setting's value as text that parses back to it, for people and for other processes."""

import shlex
from decimal import Decimal

from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.units import GIB, MIB


def switch(value: bool) -> str:
    return "on" if value else "off"


def size(value: int) -> str:
    """Writes bytes in the largest unit that loses none of them."""
    scale, unit = next(u for u in ((GIB, "GiB"), (MIB, "MiB"), (1, "B")) if not value % u[0])
    return f"{value // scale}{unit}"


def duration(seconds: float) -> str:
    """Writes seconds in the largest unit that loses none of them."""
    if seconds >= YEAR:
        return "forever"
    for scale, unit in ((3600, "h"), (60, "m")):
        if seconds and not seconds % scale:
            return f"{seconds // scale:.0f}{unit}"
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def suspend(value: float | str) -> str:
    return value if isinstance(value, str) else duration(value)


def fraction(value: float) -> str:
    """Writes a share. From 10 up it is a percentage, since the bare number would be ambiguous."""
    return f"{Decimal(repr(value)) * 100:f}%" if value >= 10 else repr(value).removesuffix(".0")


def names(value: tuple[str, ...]) -> str:
    """Writes variables' names. One that is called `none` needs brackets, or it would mean none."""
    text = ",".join(value)
    return f"[{text}]" if text.lower() == "none" else text or "none"


def arguments(value: tuple[str, ...]) -> str:
    return quoted(shlex.join(value))


def quoted(text: str) -> str:
    """Quotes text as a shell needs it, and also around a comma, which may end a setting."""
    if "'" in text and '"' not in text:
        return f'"{text}"'
    return f"'{text}'" if "," in text and "'" not in text else shlex.quote(text)
