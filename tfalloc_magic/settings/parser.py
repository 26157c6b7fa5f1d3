"""Makes `Settings` from a line, a command line, keyword arguments or the defaults."""

import os
import shlex
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import readers
from tfalloc_magic.settings.record import FIELDS, Settings
from tfalloc_magic.settings.scanner import Scanner
from tfalloc_magic.settings.schema import Key, find_key, require_key
from tfalloc_magic.settings.writers import quoted

MAX_LINE = 10_000
"""The most characters in a line of settings, or in one value."""


def parse(line: str, namespace: Mapping[str, Any] | None = None) -> Settings:
    """Reads a line. Given a namespace, ``{expression}`` and ``$name`` are looked up in it."""
    if len(line) > MAX_LINE:
        raise SettingsError(
            f"A line of settings may have at most {MAX_LINE:,} characters; this has {len(line):,}."
        )
    return _build(Scanner(line, namespace).pairs())


def from_arguments(arguments: Iterable[str]) -> Settings:
    """Reads a command line. The shell has removed the quotes, so a path gets them back first."""
    words, value_is_next = [], False
    for argument in arguments:
        name, equals, value = argument.partition("=")
        key = find_key(name)
        if value_is_next and argument != "=":
            argument, value_is_next = quoted(argument), False
        elif key and key.is_verbatim:
            argument = f"{name}={quoted(value)}" if value else argument
            value_is_next = not equals
        words.append(argument)
    return parse(" ".join(words))


def from_keywords(keywords: Mapping[str, object]) -> Settings:
    """Reads keyword arguments. ``in`` is spelt ``in_`` or ``inputs``. ``None`` is not given."""
    for name in keywords:  # A misspelt name is refused even if its value is None.
        require_key(name)
    return _build((name, value) for name, value in keywords.items() if value is not None)


def defaults() -> Settings:
    """Reads an administrator's defaults from the environment."""
    try:
        return parse(os.environ.get("TFALLOC_DEFAULTS", ""))
    except SettingsError as error:
        raise SettingsError(f"In TFALLOC_DEFAULTS: {error}") from None


def _build(pairs: Iterable[tuple[str, object]]) -> Settings:
    """Reads each value, and refuses settings that contradict each other."""
    found: dict[str, Any] = {}
    for typed, raw in pairs:
        key = require_key(typed)
        value, field = _read(key, typed, raw), FIELDS[key.name]
        if key.read is readers.names:  # Lists of variables add up.
            value = tuple(dict.fromkeys(found.get(field, ()) + value))
        elif found.get(field, value) != value:
            raise SettingsError(f"{key.name} is given twice, with different values. Keep one.")
        found[field] = value
    if "frac" in found and "mem" in found:
        raise SettingsError("frac and mem both give the share. Keep one.")
    return Settings(**found)


def _read(key: Key, typed: str, raw: object) -> Any:
    """Reads one value. A refusal quotes the setting as it was `typed`, with the reader's advice."""
    text = "..."
    try:
        text = _as_text(key, raw)
        if len(text) > MAX_LINE:
            raise ValueError(f"a value may have at most {MAX_LINE:,} characters")
        return key.read(text)
    except ValueError as error:
        shown = text if text.isprintable() and text else repr(text)
        shown = shown if len(shown) <= 60 else shown[:57] + "..."
        advice = str(error).replace("{key}", key.name)
        stop = "" if advice.endswith("?") else "."
        raise SettingsError(f"{typed}={shown}: {advice}{stop}") from None


def _as_text(key: Key, value: object) -> str:
    """Returns a Python value as it would be typed, so that one reader serves both."""
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        value = value.tolist()
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, list | tuple | set | frozenset | range):
        if len(value) > MAX_LINE:
            raise ValueError("the list is too long")
        items = sorted(map(str, value)) if isinstance(value, set | frozenset) else map(str, value)
        return shlex.join(items) if key.read is readers.arguments else f"[{','.join(items)}]"
    if key.is_verbatim and not isinstance(value, str):
        raise ValueError("it takes text")
    return str(value)
