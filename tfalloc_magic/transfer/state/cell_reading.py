"""Reads in a cell's source where it may have changed a library, and what it imports."""

import ast
import functools
import sys
import types
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.transfer.records import UNSET, StandIn, canonical

Chain = tuple[str, ...]
"""The names in an expression such as `a.b.c`."""
CONTENTS = ...
"""In place of a key: all that a list, set or dict holds."""
_RUNNING_MAGICS = ("time", "capture", "prun")
_MUTATORS = {"append", "extend", "insert", "remove", "add", "discard", "update", "pop", "clear"}


@dataclass
class Reading:
    """What a cell's statements, and those of the functions in it, do."""

    stores: list[tuple[Chain, Any]] = field(default_factory=list)
    """Each attribute that it sets or deletes, with UNSET; and each container, with a constant
    key or else with CONTENTS."""
    calls: list[Chain] = field(default_factory=list)
    """Its decorators, and the calls whose result it drops."""
    certain_calls: set[Chain] = field(default_factory=set)
    """Those of the calls that are statements of the cell itself, in no function or branch."""
    sets_unnamed: bool = False
    """Whether it sets attributes on owners that the source does not name, as a loop does."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The dotted name behind each name that an import binds."""
    imports: dict[str, str] = field(default_factory=dict)
    """Each module that it may import, with the word by which code would use that module."""
    words: set[str] = field(default_factory=set)
    """The names and attributes that it uses."""


@functools.lru_cache(maxsize=16)
def read(source: str) -> Reading:
    """Analyses a cell whose magics IPython has already turned into Python."""
    reading, loop_variables = Reading(), set()
    try:
        nodes = list(ast.walk(tree := ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return reading
    for node in nodes:  # It grows, by the code in magics such as %%time.
        match node:
            case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [magic, *_, text]):
                if getattr(magic, "value", None) in _RUNNING_MAGICS:
                    with suppress(SyntaxError, ValueError, TypeError):
                        nodes += ast.walk(ast.parse(getattr(text, "value", "")))
            case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                reading.words.add(name)
            case ast.Attribute():
                reading.stores.append((_chain(node), UNSET))
            case ast.Subscript(owner, ast.Constant(key), ast.Store() | ast.Del()):
                reading.stores.append((_chain(owner), key))
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                reading.stores.append((_chain(owner), CONTENTS))
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                reading.stores.append((_chain(owner), CONTENTS))
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, ast.Constant(str(name)), *_]):
                reading.stores.append(((*_chain(owner), name), UNSET))
            case ast.Call(ast.Attribute(_, "object"), [owner, ast.Constant(str(name)), *_]):
                reading.stores.append(((*_chain(owner), name), UNSET))  # `mock.patch.object`
            case ast.Call(
                ast.Name("patch") | ast.Attribute(_, "patch"), [ast.Constant(str(name)), *_]
            ):
                reading.stores.append((chain := tuple(name.split(".")), UNSET))  # `mock.patch`
                reading.aliases.setdefault(chain[0], chain[0])
            case ast.Call(ast.Name("setattr")):
                reading.sets_unnamed = True
            case ast.Expr(ast.Call() as call):
                reading.calls.append(_callee(call))
            case ast.FunctionDef() | ast.ClassDef():
                reading.calls += map(_callee, node.decorator_list)
            case ast.For(ast.Name(name)):
                loop_variables.add(name)
            case ast.Import() | ast.ImportFrom(level=0):
                _note_import(node, reading)
    reading.certain_calls = {_callee(node.value) for node in tree.body if type(node) is ast.Expr}
    reading.sets_unnamed |= any(
        len(chain) == 2 and chain[0] in loop_variables for chain, _ in reading.stores
    )
    return reading


def _chain(node: ast.AST) -> Chain:
    """Returns the names in `a.b.c`. The first is "" for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        return (*_chain(node.value), node.attr)
    return (node.id if isinstance(node, ast.Name) else "",)


def _callee(node: ast.expr) -> Chain:
    return _chain(node.func if isinstance(node, ast.Call) else node)


def _note_import(node: ast.Import | ast.ImportFrom, reading: Reading) -> None:
    for alias in node.names:
        if isinstance(node, ast.Import):
            name, root = alias.name, alias.name.partition(".")[0]
            reading.aliases[alias.asname or root] = name if alias.asname else root
        else:
            name = reading.aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
            reading.imports.setdefault(str(node.module), "")
        reading.imports[name] = alias.asname or name.rpartition(".")[2]


def follow(chain: Chain, namespace: dict[str, Any], reading: Reading) -> list[Any]:
    """Returns what each name of a chain stands for, as far as this process has it.

    A chain is followed only from a module, class or function, and nothing is imported for it.
    """
    root = namespace.get(chain[0], UNSET)
    if root is UNSET and (dotted := reading.aliases.get(chain[0])):  # A function imported it.
        parent, _, name = dotted.rpartition(".")
        root = sys.modules.get(dotted) or getattr(sys.modules.get(parent), name, UNSET)
    found = [canonical(root) if issubclass(type(root), StandIn) else root]
    if not issubclass(type(found[0]), (types.ModuleType, type, types.FunctionType)):
        return []
    for name in chain[1:]:
        try:
            found.append(getattr(found[-1], name))
        except Exception:
            break
    return found
