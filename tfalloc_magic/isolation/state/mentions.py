"""Knows the words in the user's code: in cells, in a script, and in the user's own modules.

They never tell whether something has changed. They tell, of a change that the comparison has found,
whether the user may have meant it. The words are process state, so every process has them all.
"""

import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tfalloc_magic.isolation.values import analysis, definitions
from tfalloc_magic.isolation.values.analysis import IMPORTING
from tfalloc_magic.isolation.values.plugins import StateProvider

_ASSIGNING, _WRITING = "= ", ". "
_WORD = re.compile(r"[^\W\d]\w*")
_WRITTEN = re.compile(
    r"(?<!\bself)(?<!\bcls)\.(\w+)(?=(?:\.\w+|\[[^]\n]*\])*"  # An attribute that leads to
    r"(?:\s*[-+*/|]?=(?!=)"  # an assignment,
    r"|\.(?:append|extend|insert|remove|add|discard|update|setdefault|pop|clear)\())"  # or to this.
)
_ASSIGNED = re.compile(r"(?<!\bself)(?<!\bcls)\.(\w+)\s*=(?!=)")
_ASSIGNING_LINE = re.compile(r"\b(?:del|setattr|delattr|patch)\b.*")
_STATEMENT = re.compile(r"(?:^|[;:])[ \t]*(\w+(?:\.\w+)+)\s*(\(|=(?!=))", re.MULTILINE)

_words: set[str] = set()
"""Each word. An attribute that code writes to, and a module that it imports, also with a prefix."""
_files_read: set[str] = set()
_statements: list[tuple[str, str]] = []


def read_cells() -> None:
    """Notes the words of the cells that have come to this process since the last call."""
    for file in linecache.cache.copy().keys() - _files_read:
        if len(linecache.cache.get(file, ())) > 1:  # Otherwise its lines are yet to be loaded.
            _files_read.add(file)
            if source := definitions.source_of(file):
                _note(text := "".join(source.lines))
                usage = analysis.of_source(text)
                imports = {*usage.imports, *analysis.imports_among(usage.words)}
                _words.update(IMPORTING + name for name in imports)
                _statements.extend(_STATEMENT.findall(text))


def read_module(name: str) -> None:
    """Notes the words of one of the user's modules, or of a script."""
    if file := vars(sys.modules[name]).get("__file__"):
        _note("".join(linecache.updatecache(file)))


def _note(text: str) -> None:
    assigned = _ASSIGNED.findall(text) + _WORD.findall(" ".join(_ASSIGNING_LINE.findall(text)))
    _words.update(_WORD.findall(text), (_ASSIGNING + name for name in assigned))
    _words.update(_WRITING + name for name in _WRITTEN.findall(text))


def add(word: str) -> None:
    """Counts a word as one that the user's code has."""
    _words.add(word)


def has(word: str) -> bool:
    """Tells whether the user's code has this word anywhere."""
    return word in _words


def spells(text: str) -> bool:
    """Tells whether the user's code has every word of a text."""
    return _words.issuperset(_WORD.findall(text))


def among(words: Mapping[str, object]) -> set[str]:
    """Returns those of the keys that the user's code has."""
    return words.keys() & _words


def assigns(name: str) -> bool:
    """Tells whether the user's code sets or deletes an attribute of this name, on any object."""
    return _ASSIGNING + name in _words


def writes(name: str) -> bool:
    """Tells whether the user's code assigns such an attribute, or changes what that holds."""
    return assigns(name) or _WRITING + name in _words


def imports() -> list[str]:
    """Returns the modules that the import statements in cells name."""
    return analysis.imports_among(_words.copy())


def new_statements() -> Iterator[tuple[list[str], bool]]:
    """Yields the names in each `a.b.c(…)` or `a.b.c = …` of a cell, once, and if it is a call."""
    while _statements:
        dotted, sign = _statements.pop(0)
        yield dotted.split("."), sign == "("


def _read() -> dict[str, Any]:
    return {"words": "\n".join(sorted(_words))}


def _write(_: str, words: str | None) -> None:
    _words.update((words or "").splitlines())


PROVIDER = StateProvider("mentions", "sys", _read, _write)
