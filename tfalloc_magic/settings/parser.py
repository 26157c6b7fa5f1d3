"""Makes `Settings` from a line, a command line or keyword arguments.

A shell's rules do not fit a line as people type it: ``gpu = [0, 1]``, ``mem=8 GB`` and
``gpu=1, frac=0,5`` are each meant in one way only. So a value runs until the next key starts.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import readers
from tfalloc_magic.settings.readers import INVISIBLE, normalize
from tfalloc_magic.settings.schema import FIELDS, Key, Settings, find_key, quoted, require_key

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


def _build(pairs: Iterable[tuple[str, object]]) -> Settings:
    """Reads each value, and refuses settings that contradict each other."""
    found: dict[str, Any] = {}
    for typed, raw in pairs:
        key = require_key(typed)
        value, field = _read(key, typed, raw), FIELDS[key.name]
        if key.read is readers.names and None not in (value, earlier := found.get(field, ())):
            value = tuple(dict.fromkeys(earlier + value))  # Lists of variables add up.
        elif found.get(field, value) != value:
            raise SettingsError(f"{key.name} is given twice, with different values. Keep one.")
        found[field] = value
    if found.get("frac") and found.get("mem"):
        raise SettingsError("frac and mem both give the share. Keep one.")
    taken_back = frozenset(name for name, field in FIELDS.items() if found.get(field, ...) is None)
    return Settings(**found, taken_back=taken_back)


def _read(key: Key, typed: str, raw: object) -> Any:
    """Reads one value. A refusal quotes the setting as it was `typed`, with the reader's advice.

    ``off`` takes the setting back, which gives None, unless the reader has a meaning for the word.
    """
    text = "..."
    try:
        text = _as_text(key, raw)
        if len(text) > MAX_LINE:
            raise ValueError(f"a value may have at most {MAX_LINE:,} characters")
        return None if key.is_verbatim and readers.is_off(text) else key.read(text)
    except ValueError as error:
        if readers.is_off(text):
            return None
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
        text = os.fsdecode(value)
        return f"./{text}" if readers.is_off(text) else text
    if isinstance(value, list | tuple | set | frozenset | range):
        if len(value) > MAX_LINE:
            raise ValueError("the list is too long")
        items = sorted(map(str, value)) if isinstance(value, set | frozenset) else map(str, value)
        return shlex.join(items) if key.read is readers.arguments else f"[{','.join(items)}]"
    if key.is_verbatim and not isinstance(value, str) and value is not False:
        raise ValueError("it takes text")
    return str(value)


# The scanner's patterns also take the dashes, quotation marks and invisible characters that come
# with text pasted from a document or a web page.

_BLANK = re.compile(rf"(?:[\s{INVISIBLE}]|\\(?:\r?\n|$))*")
"""White space, and a backslash that continues the line."""
_GAP = re.compile(rf"(?:[\s{INVISIBLE},;\uff0c]|\\(?:\r?\n|$)|#[^\n]*)*")
"""What may stand between two settings: blanks, separators and comments."""
_DASHES = "[-\u2010-\u2014\u2212\uff0d]{0,2}"
_NAME = r"[^\W\d][\w-]{0,39}"
_WORD = re.compile(rf"(?P<dashes>{_DASHES})(?P<name>{_NAME})[{INVISIBLE}]*")
"""A word that has the form of a key, whether or not there is such a setting."""
_EQUALS = re.compile(r"\s*[=\uff1d:]")
_ASSIGNMENT = re.compile(rf"{_DASHES}{_NAME}\s*[=\uff1d]")
"""The start of ``key=value``, which always begins a new setting."""
_LAUNCHER = re.compile(r"(?i)on\s+(slurm|local)\b")
_UNIT = re.compile(
    r"(?i)[kmgt]i?[bo]?|[kmgt][a-z]{0,3}bytes?|[gm][ie]gs?|b(ytes?)?|percent|pct"
    r"|m?s(ec(ond)?s?)?|min(ute)?s?|h((ou)?rs?)?|d(ays?)?"
)
_VARIABLE = re.compile(r"\$(?:\{([^\W\d]\w*)\}|([^\W\d]\w*))")
_QUOTES = {
    **{mark: mark for mark in "\"'`\uff02"},
    "\u00ab": "\u00bb",
    **dict.fromkeys("\u201c\u201d\u201e", '\u201c\u201d"'),
    **dict.fromkeys("\u2018\u2019\u201a", "\u2018\u2019'"),
}
"""The marks that may close each opening quotation mark."""
_BRACKETS = {"[": "]", "(": ")"}


class Scanner:
    """A cursor over one line. With a `namespace`, it fills in ``{expression}`` and ``$name``."""

    def __init__(self, line: str, namespace: Mapping[str, Any] | None) -> None:
        line = line.strip()
        self._line = line[1:-1] if line[:1] + line[-1:] == "()" else line
        self._at = 0
        self._namespace = namespace

    def pairs(self) -> Iterator[tuple[str, object]]:
        """Yields each key as it was typed, with its value: text, a bool or a variable's object."""
        key = None
        while self._skip(_GAP):
            word = self._match(_WORD)
            if not word:
                text = self._line[self._at :].split()[0][:40]
                hint = f"gpu={text}" if text.isdigit() else "gpu=1 frac=0.5"
                raise SettingsError(f"{text!r} is not a setting. Write key=value, as in {hint}.")
            name, self._at = normalize(word["name"]), word.end()
            if name.lower()[:3] in ("no-", "no_") and require_key(name[3:]).is_flag:
                yield name[3:], False
                continue
            equals = bool(self._match(_EQUALS))
            if key and not find_key(name):
                _refuse_rest_of_value(key, name, bool(word["dashes"]), equals)
            key = require_key(name)
            self._skip(_EQUALS)
            if self._value_follows(key, equals):
                yield name, self._value(key)
            elif key.is_flag and not equals:
                yield name, True
            else:
                raise SettingsError(f"{name} needs a value: write {key.example}. {key.help}")

    def _match(self, pattern: re.Pattern[str], ahead: int = 0) -> re.Match[str] | None:
        """Matches the pattern here, without moving past it."""
        return pattern.match(self._line, self._at + ahead)

    def _peek(self, ahead: int = 0) -> str:
        """Returns a character without moving past it, or "" beyond the end of the line."""
        return self._line[self._at + ahead : self._at + ahead + 1]

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        """Moves past the pattern if it is here, and says whether anything is left."""
        if found := self._match(pattern):
            self._at = found.end()
        return bool(self._peek())

    def _value_follows(self, key: Key, equals: bool) -> bool:
        """Moves past blanks, and says whether what comes is this key's value or something else."""
        start = self._at
        if not self._skip(_BLANK):
            return False
        if equals and self._at == start:
            return True
        if self._peek() in "#,;":
            return False
        word = self._match(_WORD)
        if word and word["dashes"]:  # Only text may start so, as in `--srun --partition=gpu`.
            return key.is_verbatim and not find_key(word["name"])
        if self._match(_ASSIGNMENT):
            return False
        if word and key.is_flag and not equals:  # `growth on` has a value; `keep on slurm` has not.
            is_other_key = find_key(word["name"]) and word["name"].lower() != "on"
            return not (is_other_key or self._match(_LAUNCHER))
        return True

    def _value(self, key: Key) -> object:
        """Reads a value, which may take several words."""
        parts = self._word(key.is_verbatim)
        while not key.is_verbatim and self._continues(key, str(parts[-1]) if parts else ""):
            parts += [" ", *self._word(verbatim=False)]
        if len(parts) == 1 and not isinstance(parts[0], str):
            return parts[0]  # A list or a Path from {name} stays what it is.
        text = "".join(map(str, parts))
        return text if key.is_verbatim else text.rstrip(",; \uff0c")

    def _continues(self, key: Key, so_far: str) -> bool:
        """Moves to the next word if it belongs to this value, as a unit or a list's item does."""
        start = self._at
        if self._skip(_BLANK) and self._at > start and self._peek() not in "#;":
            word = self._match(_WORD)
            if not word:
                return True
            if not self._match(_ASSIGNMENT) and not word["dashes"]:
                name = normalize(word["name"])
                could_be_unit = _UNIT.fullmatch(name) or (key.has_unit and not find_key(name))
                is_unit = so_far[-1:].isdigit() and could_be_unit
                if is_unit or (so_far.endswith(",") and not self._starts_setting(word)):
                    return True
        self._at = start
        return False

    def _starts_setting(self, word: re.Match[str]) -> bool:
        """Says whether a word after a comma is a key, and not the next item of a list.

        In ``in=x, path`` the last word is a variable, since the setting would need a value.
        """
        key, rest = find_key(word["name"]), self._line[word.end() :].lstrip()
        has_value = rest[:1] not in ",#" and not _ASSIGNMENT.match(rest)
        return key is not None and (key.is_flag or has_value)

    def _word(self, verbatim: bool) -> list[object]:
        """Reads up to a space or separator outside quotes and brackets: characters and objects.

        In a `verbatim` value, brackets and ``#`` are ordinary characters.
        """
        parts, closers = list[object](), ""
        while char := self._peek():
            if not closers:
                if char in _QUOTES:
                    parts += self._quoted(_QUOTES[char])
                    continue
                if char.isspace() or (char == "#" and not verbatim):
                    break
                if char in ",;\uff0c" and self._separates(verbatim):
                    break
            if char == "\\" and self._peek(1) in ("", "\r", "\n"):
                break
            if char == "\\" and self._peek(1) == " ":
                self._at += 1
            elif char in _BRACKETS and not verbatim:
                closers += _BRACKETS[char]
            else:
                closers = closers.removesuffix(char)
            parts.append(self._character())
        if closers:
            raise SettingsError(f"A bracket is not closed: add {closers[-1]}.")
        return parts

    def _separates(self, verbatim: bool) -> bool:
        """Says whether the comma here stands between two settings."""
        assignment = self._match(_ASSIGNMENT, 1)
        if not verbatim:
            return bool(assignment)
        word = self._match(_WORD, 1)  # A path such as `lr=1,bs=8.log` goes on: `bs` is no key.
        return bool(assignment and word and find_key(word["name"])) or not self._peek(1).strip()

    def _quoted(self, closers: str) -> list[object]:
        """Reads from the quotation mark here to one of `closers`, and returns what is between."""
        self._at += 1
        parts: list[object] = []
        while char := self._peek():
            if char in closers:
                self._at += 1
                return parts
            parts.append(self._character())
        raise SettingsError("A quotation mark is not closed.")

    def _character(self) -> object:
        """Reads the next character, or the value of the ``{expression}`` or ``$name`` here."""
        line, start, char = self._line, self._at, self._peek()
        self._at += 1
        if self._namespace is None or char not in "{}$":
            return char
        if self._peek() == char:  # Doubled, as in IPython, it stands for itself.
            self._at += 1
            return char
        if variable := _VARIABLE.match(line, start):
            self._at, name = variable.end(), variable[1] or variable[2]
            if name not in self._namespace and name in os.environ:
                return os.environ[name]
            return _evaluate(name, variable[0], self._namespace)
        if char != "{":
            return char
        depth = 1
        for end in range(self._at, len(line)):
            depth += {"{": 1, "}": -1}.get(line[end], 0)
            if not depth:
                self._at = end + 1
                return _evaluate(line[start + 1 : end], line[start : end + 1], self._namespace)
        raise SettingsError("A brace is not closed: add }.")


def _refuse_rest_of_value(previous: Key, word: str, dashed: bool, equals: bool) -> None:
    """Raises with fitting advice if a word that is no key looks like more of the previous value."""
    if dashed and previous.read is readers.arguments:
        raise SettingsError('Put all of the arguments for srun in quotes: srun="-p gpu -t 30".')
    if dashed or equals:
        return
    if previous.is_verbatim:
        raise SettingsError(f"There is no setting {word!r}. Put a value with spaces in quotes.")
    if previous.read is readers.names:
        raise SettingsError(f"There is no setting {word!r}. Separate names with commas.")


def _evaluate(source: str, typed: str, namespace: Mapping[str, Any]) -> object:
    """Evaluates an expression in a copy of the namespace. An error quotes it as it was `typed`."""
    try:
        try:
            code = compile(source.strip(), "<settings>", "eval")
        except SyntaxError:  # It may have a format, as in {run:03d}.
            code = compile(f"f'''{{{source}}}'''", "<settings>", "eval")
        value = eval(code, dict(namespace))
    except Exception as error:
        raise SettingsError(f"{typed} has no value: {type(error).__name__}: {error}") from None
    return "none" if value is None else value
