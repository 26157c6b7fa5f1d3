"""Knows the words in the user's code: in cells, in a script, and in the user's own modules.

They never tell whether something has changed. They tell, of a change that the comparison has found,
whether the user may have meant it. The words are process state, so every process has them all.
"""

import ast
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

_words: set[str] = set()
"""Each word. An attribute that code writes to, and a module that it imports, also with a prefix."""
_files_read: set[str] = set()
_statements: list[tuple[list[str], bool]] = []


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
                if tree := analysis.parse(text):
                    _note_statements(tree)


def _note_statements(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _])):
                _note_statement(ast.Attribute(owner, name), is_call=False)
            case ast.Expr(ast.Call(function)):
                _note_statement(function, is_call=True)
            case ast.Attribute(owner, name, ast.Store()):
                if not (isinstance(owner, ast.Name) and owner.id in ("self", "cls")):
                    _words.add(_ASSIGNING + name)  # The patterns miss one in a tuple of targets.
                _note_statement(node, is_call=False)
            case ast.Subscript(container, _, ast.Store()):
                _note_statement(container, is_call=False)


def _note_statement(target: ast.expr, is_call: bool) -> None:
    attributes: list[str] = []
    while isinstance(target, ast.Attribute):
        attributes.insert(0, target.attr)
        target = target.value
    if attributes and isinstance(target, ast.Name):
        _statements.append(([target.id, *attributes], is_call))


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
        yield _statements.pop(0)


def _read() -> dict[str, Any]:
    return {"words": "\n".join(sorted(_words))}


def _write(_: str, words: str | None) -> None:
    _words.update((words or "").splitlines())


PROVIDER = StateProvider("mentions", "sys", _read, _write)
