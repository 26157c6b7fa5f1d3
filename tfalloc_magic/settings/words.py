"""Splits a line, as people type it, into keys and values.

A shell's rules do not fit: ``gpu = [0, 1]``, ``mem=8 GB`` and ``gpu=1, frac=0,5`` are each meant
in one way only. So a value runs until the next key starts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings.readers import plain

_INVISIBLE = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_BLANK = re.compile(rf"(?:[\s{_INVISIBLE}]|\\(?:\r?\n|$))*")
_GAP = re.compile(rf"(?:[\s{_INVISIBLE},;\uff0c]|\\(?:\r?\n|$)|#[^\n]*)*")
_DASHES = "[-\u2010-\u2014\u2212\uff0d]{0,2}"
_NAME = r"[^\W\d][\w-]{0,39}"
_KEY = re.compile(rf"({_DASHES})({_NAME})[{_INVISIBLE}]*")
_EQUALS = re.compile(r"\s*[=\uff1d:]")
_NEXT_KEY = re.compile(rf"{_DASHES}{_NAME}\s*[=\uff1d]")
_VARIABLE = re.compile(r"\$(?:\{([^\W\d]\w*)\}|([^\W\d]\w*))")
_QUOTES = {
    '"': '"',
    "'": "'",
    "`": "`",
    "\uff02": "\uff02",
    "\u00ab": "\u00bb",
    **dict.fromkeys("\u201c\u201d\u201e", '\u201c\u201d"'),
    **dict.fromkeys("\u2018\u2019\u201a", "\u2018\u2019'"),
}
_LISTS = ("in", "out", "inputs", "outputs")
_BRACKETS = {"[": "]", "(": ")"}


class Scanner:
    """`kind` says what a key takes: "flag", "text" (kept exactly) or "words"; it raises for a key
    that does not exist. `is_key` only asks."""

    def __init__(
        self,
        line: str,
        namespace: Mapping[str, Any] | None,
        kind: Callable[[str], str],
        is_key: Callable[[str], bool],
    ) -> None:
        line = line.strip()
        self._line = line[1:-1] if line[:1] + line[-1:] == "()" else line
        self._at = 0
        self._namespace = namespace
        self._kind = kind
        self._is_key = is_key

    def pairs(self) -> Iterator[tuple[str, object]]:
        previous = ""
        while self._skip(_GAP):
            found = _KEY.match(self._line, self._at)
            if not found:
                word = self._line[self._at :].split()[0][:40]
                hint = f"gpu={word}" if word.isdigit() else "gpu=1 frac=0.5"
                raise SettingsError(f"{word!r} is not a setting. Write key=value, as in {hint}.")
            key, self._at = plain(found[2]), found.end()
            if key.lower()[:3] in ("no-", "no_") and self._kind(key[3:]) == "flag":
                yield key[3:], False
                continue
            self._refuse_stray(previous, key, bool(found[1]))
            kind, previous = self._kind(key), key
            equals = _EQUALS.match(self._line, self._at)
            self._at = equals.end() if equals else self._at
            if self._value_follows(kind, bool(equals)):
                yield key, self._value(kind)
            elif kind == "flag" and not equals:
                yield key, True
            else:
                raise SettingsError(f"{key} needs a value: write {key}=VALUE.")

    def _refuse_stray(self, previous: str, word: str, dashed: bool) -> None:
        """A word that is no key may be the rest of the value before it."""
        if not previous or self._is_key(word):
            return
        if previous.lower() == "srun" and dashed:
            raise SettingsError('Put all of the arguments for srun in quotes: srun="-p gpu -t 30".')
        if dashed or _EQUALS.match(self._line, self._at):
            return
        if self._kind(previous) == "text":
            raise SettingsError(f"There is no setting {word!r}. Put a value with spaces in quotes.")
        if previous.lower() in _LISTS:
            raise SettingsError(f"There is no setting {word!r}. Separate names with commas.")

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Moves past the pattern, and says whether anything is left."""
        found = pattern.match(self._line, self._at)
        self._at = found.end() if found else self._at
        return self._at < len(self._line)

    def _value_follows(self, kind: str, equals: bool) -> bool:
        start = self._at
        if not self._skip(_BLANK):
            return False
        if equals and self._at == start:
            return True
        if self._line[self._at] in "#,;":
            return False
        word = _KEY.match(self._line, self._at)
        if word and word[1] and kind == "text":  # --srun --partition=gpu
            return not self._is_key(word[2])
        if _NEXT_KEY.match(self._line, self._at) or (word and word[1]):
            return False
        if kind == "flag" and not equals:  # `growth on` is a value; `keep on slurm` is not.
            place = re.compile(r"on\s+(slurm|local)\b", re.IGNORECASE).match(self._line, self._at)
            return not word or not (place or (self._is_key(word[2]) and word[2].lower() != "on"))
        return True

    def _value(self, kind: str) -> object:
        parts = self._word(kind)
        while kind != "text" and self._continues(str(parts[-1]) if parts else ""):
            parts += [" ", *self._word(kind)]
        if len(parts) == 1 and not isinstance(parts[0], str):
            return parts[0]  # A list or a Path from {name} stays what it is.
        text = "".join(map(str, parts))
        return text if kind == "text" else text.rstrip(",; \uff0c")

    def _continues(self, so_far: str) -> bool:
        """Whether the next word belongs to this value, as a unit or the rest of a list does."""
        start = self._at
        if self._skip(_BLANK) and self._at > start and self._line[self._at] not in "#;":
            word = _KEY.match(self._line, self._at)
            if not word:
                return True
            if not _NEXT_KEY.match(self._line, self._at) and not word[1]:
                unit = so_far[-1:].isdigit() and re.fullmatch(
                    r"(?i)[kmgt]i?[bo]?|[kmgt][a-z]{0,3}bytes?|[gm][ie]gs?|b(ytes?)?|percent|pct"
                    r"|m?s(ec(ond)?s?)?|min(ute)?s?|h((ou)?rs?)?|d(ays?)?",
                    plain(word[2]),
                )
                listed = so_far.endswith(",") and not self._is_setting(word)
                if unit or listed:
                    return True
        self._at = start
        return False

    def _is_setting(self, word: re.Match[str]) -> bool:
        """In ``in=x, path`` the last word is a variable, since the setting would need a value."""
        if not self._is_key(word[2]):
            return False
        rest = self._line[word.end() :].lstrip()
        return self._kind(word[2]) == "flag" or not (rest[:1] in ",#" or _NEXT_KEY.match(rest))

    def _word(self, kind: str) -> list[object]:
        line, parts, closers = self._line, list[object](), ""
        while self._at < len(line):
            char = line[self._at]
            if char in _QUOTES and (kind == "text" or not closers):
                parts += self._quoted(_QUOTES[char])
                continue
            if not closers:
                if char.isspace() or (char == "#" and kind != "text"):
                    break
                if char in ",;\uff0c" and self._separates(kind):
                    break
            if char == "\\" and line[self._at + 1 : self._at + 2] in ("", "\r", "\n"):
                break
            if char == "\\" and line[self._at + 1] == " ":
                self._at += 1
            elif char in _BRACKETS and kind != "text":
                closers += _BRACKETS[char]
            elif closers and char == closers[-1]:
                closers = closers[:-1]
            parts.append(self._character())
        if closers:
            raise SettingsError(f"A bracket is not closed: add {closers[-1]}.")
        return parts

    def _separates(self, kind: str) -> bool:
        """Whether the comma here stands between two settings."""
        after = self._line[self._at + 1 : self._at + 2]
        if kind != "text":
            return bool(_NEXT_KEY.match(self._line, self._at + 1))
        word = _KEY.match(self._line, self._at + 1)
        follows = word and self._is_key(word[2]) and _NEXT_KEY.match(self._line, self._at + 1)
        return bool(follows) or not after.strip()

    def _quoted(self, closers: str) -> list[object]:
        self._at += 1
        parts: list[object] = []
        while self._at < len(self._line):
            if self._line[self._at] in closers:
                self._at += 1
                return parts
            parts.append(self._character())
        raise SettingsError("A quotation mark is not closed.")

    def _character(self) -> object:
        """The next character, or the value of the ``{expression}`` or ``$name`` here."""
        line, start = self._line, self._at
        char = line[start]
        self._at += 1
        if self._namespace is None or char not in "{}$":
            return char
        if line[self._at : self._at + 1] == char:  # Doubled, as in IPython, it stands for itself.
            self._at += 1
            return char
        if variable := _VARIABLE.match(line, start):
            self._at, name = variable.end(), variable[1] or variable[2]
            if name not in self._namespace and name in os.environ:
                return os.environ[name]
            return self._evaluate(name, variable[0])
        if char != "{":
            return char
        depth = 1
        for end in range(self._at, len(line)):
            depth += {"{": 1, "}": -1}.get(line[end], 0)
            if not depth:
                self._at = end + 1
                return self._evaluate(line[start + 1 : end], line[start : end + 1])
        raise SettingsError("A brace is not closed: add }.")

    def _evaluate(self, source: str, typed: str) -> object:
        names = dict(self._namespace or {})
        try:
            try:
                code = compile(source.strip(), "<settings>", "eval")
            except SyntaxError:  # It may have a format, as in {run:03d}.
                code = compile(f"f'''{{{source}}}'''", "<settings>", "eval")
            value = eval(code, names)
        except Exception as error:
            raise SettingsError(f"{typed} has no value: {type(error).__name__}: {error}") from None
        return "none" if value is None else value
