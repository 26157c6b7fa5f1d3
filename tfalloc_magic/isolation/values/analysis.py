"""Tells which names are the user's variables, and which of them a cell reads and binds.

The answer for a cell comes from its source, and for a function from its bytecode. In doubt, a name
counts as read.
"""

import ast
import dis
import functools
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from tfalloc_magic.isolation.values import modules
from tfalloc_magic.isolation.values.records import UNSET, StandIn
from tfalloc_magic.system.imports import package_of

# Reading one of these stands for reading variables that cannot be told from the source.
ANY_VALUE = "<any value>"
ANY_NAME = "<any name>"
# Among the words of a function, this precedes the name of each module that it imports.
IMPORTING = "import "

_WORD = re.compile(r"[^\W\d]\w*")
_EXPANDED = re.compile(r"\$\w+|\{[^{}]*\}")  # What IPython fills in, in a shell command.
_QUERIED = re.compile(r"@(\w+)")
_DYNAMIC = {"eval", "exec", "globals", "user_ns", "__main__"}
# These search the notebook for its tests or for a name, or a class for its subclasses, and so find
# only what the process has.
_SEARCHES = re.compile(r"\b(unittest\.main|testmod|__subclasses__)\(|\bmodules\[\W?__(name|main)__")
# The methods of the shell that IPython turns `!command` and `%magic` into.
_SHELL_CALLS = {"system", "getoutput"}
_MAGIC_CALLS = {"run_line_magic", "run_cell_magic", "run_cell"}
_LISTING_MAGICS = {"who", "whos", "who_ls", "reset", "reset_selective", "psearch"}


@dataclass
class Usage:
    """What a cell does with names."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)  # Or deletes.
    touches: set[str] = field(default_factory=set)  # Perhaps changed in place.
    words: set[str] = field(default_factory=set)  # Attribute names.
    imports: set[str] = field(default_factory=set)  # Modules, by their full names.
    aliases: set[str] = field(default_factory=set)  # The names that imports bind.


@functools.lru_cache(maxsize=16)
def parse(source: str) -> ast.Module | None:
    """Returns the tree of a cell whose magics IPython has already turned into Python.

    All callers share the tree, so none may change it. None means that Python cannot parse the cell,
    which so will not run at all.
    """
    try:
        return ast.parse(source, "<cell>")
    except (SyntaxError, ValueError, RecursionError):
        return None


def of_source(source: str) -> Usage:
    """Returns what a cell does with names."""
    if not (tree := parse(source)):
        return Usage()
    visitor = _Visitor()
    try:
        visitor.visit(tree)
    except RecursionError:
        visitor.read_text(source)
    if _SEARCHES.search(source):
        visitor.usage.reads.add(ANY_VALUE)
    return visitor.usage


@functools.lru_cache(maxsize=4096)
def of_code(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the globals that a function reads, and the attribute names that it uses."""
    reads: set[str] = set()
    words = set(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL"):
            reads.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME" and instruction.argval:
            words.add(IMPORTING + instruction.argval)
    texts = " ".join(const for const in code.co_consts if isinstance(const, str))
    if "get_ipython" in reads:  # A magic in a function has its code in a string.
        reads.update(_WORD.findall(texts))
    if words & {"query", "eval"}:  # pandas reads `@name` from its caller.
        reads.update(_QUERIED.findall(texts))
    if reads & _DYNAMIC or ("modules" in words and ("__name__" in reads or "__main__" in texts)):
        reads.add(ANY_VALUE)
    for const in code.co_consts:
        if isinstance(const, CodeType):
            inner_reads, inner_words = of_code(const)
            reads.update(inner_reads)
            words.update(inner_words)
    return tuple(sorted(reads)), tuple(sorted(words))


def imports_among(words: Iterable[str]) -> list[str]:
    """Returns the modules that functions with these words import."""
    return [word.removeprefix(IMPORTING) for word in words if word.startswith(IMPORTING)]


def _root_name(node: ast.AST) -> str | None:
    """Returns the `a` of an expression such as `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


class _Visitor(ast.NodeVisitor):
    """A walk in the order of execution, so that `model = build(); model.fit()` reads no model."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._bound: set[str] = set()  # Certainly bound at this point.
        self._local = False  # Whether a name that is bound here is not a variable of the cell.

    def read(self, name: str) -> None:
        """Notes that a name is read, unless the cell has certainly bound it by now."""
        if name not in self._bound:
            self.usage.reads.add(name)
            if name in _DYNAMIC:
                self.usage.reads.add(ANY_VALUE)

    def read_text(self, text: str) -> None:
        """Takes each word of a text that cannot be parsed for a variable that is read."""
        for word in _WORD.findall(text):
            self.read(word)
            self.usage.words.add(word)

    def _bind(self, name: str) -> None:
        self._bound.add(name)
        if not self._local:
            self.usage.binds.add(name)

    def _unbind(self, name: str) -> None:
        # A worker can only report the deletion of a variable that it was given.
        if not self._local:
            self.usage.reads.add(name)
            self.usage.binds.add(name)

    def _each(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def _perhaps(self, *nodes: ast.AST | None, local: bool = False) -> None:
        """Visits code that may not run, or whose bindings are its own."""
        before = set(self._bound), self._local
        self._local |= local
        self._each(nodes)
        self._bound, self._local = before

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self.read(node.id)
        elif isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        else:
            self._unbind(node.id)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if isinstance(node, ast.Attribute):
            self.usage.words.add(node.attr)
            if node.attr == "user_ns":
                self.usage.reads.add(ANY_VALUE)
        if not isinstance(node.ctx, ast.Load) and (name := _root_name(node)):
            self.usage.touches.add(name)
        self.generic_visit(node)

    visit_Subscript = visit_Attribute

    def visit_Assign(self, node: ast.Assign) -> None:
        self._each([node.value, *node.targets])

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self.read(node.target.id)
        self._each([node.value, node.target])

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._each([node.value, node.annotation])
        (self.visit if node.value else self._perhaps)(node.target)
        if not self._local:  # The annotation is stored there.
            self.read("__annotations__")

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self._perhaps(node.target)

    def visit_If(self, node: ast.If | ast.While) -> None:
        self.visit(node.test)
        self._perhaps(*node.body)
        self._perhaps(*node.orelse)

    visit_While = visit_If

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._perhaps(node.target, *node.body)
        self._perhaps(*node.orelse)

    visit_AsyncFor = visit_For

    def visit_With(self, node: ast.With | ast.AsyncWith) -> None:
        self._each(node.items)
        self._perhaps(*node.body)  # The manager may swallow an error.

    visit_AsyncWith = visit_With

    def visit_Try(self, node: Any) -> None:
        self._perhaps(*node.body, *node.orelse)
        for handler in node.handlers:
            if handler.name:  # Python deletes the name after the handler.
                self._unbind(handler.name)
            self._perhaps(handler)
        self._each(node.finalbody)

    visit_TryStar = visit_Try

    def visit_match_case(self, node: ast.match_case) -> None:
        self._perhaps(node.pattern, node.guard, *node.body)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self.usage.imports.add(alias.name)
            self.usage.aliases.add(name)
            self._bind(name)
            if alias.name == "__main__":
                self.usage.reads.add(ANY_VALUE)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            if node.module and not node.level:  # The name may be that of a submodule.
                self.usage.imports |= {node.module, f"{node.module}.{alias.name}"}
            if node.module == "__main__":
                self.read(alias.name)
            if alias.name != "*":
                self._bind(alias.asname or alias.name)

    def visit_Lambda(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        """Notes the globals that a function reads, as it may be called in this cell."""
        self.visit(node.args)
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        # The compiler knows the scopes. Defaults and decorators run outside this code object.
        try:
            root = ast.Module([ast.Expr(node) if isinstance(node, ast.Lambda) else node], [])
            module = compile(ast.fix_missing_locations(root), "<cell>", "exec", dont_inherit=True)
        except SyntaxError:
            self._perhaps(*body, local=True)
            return
        for code in module.co_consts:
            if isinstance(code, CodeType):
                reads, words = of_code(code)
                # The body of a class is no scope for its methods.
                self.usage.reads.update(reads if self._local else set(reads) - self._bound)
                self.usage.words.update(words)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._each([*node.decorator_list, node.returns])
        self.visit_Lambda(node)
        self._bind(node.name)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._each([*node.decorator_list, *node.bases, *node.keywords])
        for statement in node.body:
            self._perhaps(statement, local=True)
        self._bind(node.name)

    def visit_ListComp(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> None:
        parts = [part for loop in node.generators for part in (loop.iter, loop.target, *loop.ifs)]
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._perhaps(*parts, *results, local=True)

    visit_SetComp = visit_GeneratorExp = visit_DictComp = visit_ListComp

    def visit_Call(self, node: ast.Call) -> None:
        """Notes what a call may change, and what it reads without naming it in code."""
        constants = (arg.value for arg in node.args if isinstance(arg, ast.Constant))
        texts = [text for text in constants if isinstance(text, str)]
        if isinstance(node.func, ast.Attribute):
            if name := _root_name(node.func):
                self.usage.touches.add(name)
            self._method_call(node.func.attr, texts)
            if node.func.attr in ("query", "eval") and node.args and not texts:
                self.usage.reads.add(ANY_NAME)  # The text is made at run time.
        elif isinstance(node.func, ast.Name) and not node.args:
            if node.func.id in ("locals", "vars"):
                self.usage.reads.add(ANY_VALUE)
            elif node.func.id == "dir":
                self.usage.reads.add(ANY_NAME)
        self.generic_visit(node)

    def _method_call(self, method: str, texts: list[str]) -> None:
        """Notes the variables that a method reads through its string arguments."""
        text = "\n".join(texts)
        if method in _SHELL_CALLS:
            self.read_text(" ".join(_EXPANDED.findall(text)))
        elif method in ("query", "eval"):  # pandas reads `@name` from its caller.
            self.read_text(" ".join(_QUERIED.findall(text)))
        elif method in _MAGIC_CALLS and texts:
            self._magic(texts[0], texts[1:] if method != "run_cell" else texts)

    def _magic(self, name: str, texts: list[str]) -> None:
        """Notes what a magic does with variables. `texts` are its line and its body."""
        text = "\n".join(texts)
        self.read_text(text)
        if name in _LISTING_MAGICS or re.search(r"^\s*%(who|reset)", text, re.MULTILINE):
            self.usage.reads.add(ANY_NAME)
        # `%run -i` runs a file in the namespace.
        if name == "run" and "-i" in text.split():
            self.usage.reads.add(ANY_VALUE)
        # These run their text as part of the cell.
        if name in ("time", "capture", "prun") and texts:
            inner = of_source(texts[-1])
            self.usage.reads |= inner.reads & {ANY_NAME, ANY_VALUE}
            self.usage.binds |= inner.binds
            self.usage.touches |= inner.touches
            self.usage.imports |= inner.imports


# The variables of a namespace

# The names under which IPython keeps earlier inputs and results.
HISTORY = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_HISTORY_TWINS: dict[object, str] = {"In": "_ih", "Out": "_oh"}
# A module's own names, and those that a compiler adds, as in `__compiled_fn_1` or `__import_os`.
_MODULE_NAMES = re.compile(
    r"__(builtins?|name|doc|package|loader|spec|session|warningregistry)__|__\w+_\d\w*"
    r"|__import_[^_]\w*"
)


def is_variable(name: object, value: Any) -> bool:
    """Tells whether a name is the user's, and not one that Python or IPython keeps."""
    if name in _HISTORY_TWINS:  # `In` and `Out` are natural names for a model's two ends.
        return value is not modules.main_namespace().get(_HISTORY_TWINS[name], value)
    if not isinstance(name, str) or HISTORY.fullmatch(name) or _MODULE_NAMES.fullmatch(name):
        return False
    # IPython puts these four into the namespace, but the user may have bound them since.
    if name == "open" and isinstance(value, types.FunctionType):
        return value.__module__ == "__main__"
    if name in ("exit", "quit", "get_ipython"):
        owner = value if isinstance(value, types.MethodType) else type(value)
        return package_of(owner.__module__) not in ("IPython", "ipykernel")
    return True


def variables_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a namespace with only the user's variables."""
    return {name: value for name, value in list(namespace.items()) if is_variable(name, value)}


def rebound(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Returns the names that have been bound, deleted or given another object."""
    return {name for name in old | new if old.get(name, UNSET) is not new.get(name, UNSET)}


def read_through_functions(names: set[str], variables: dict[str, Any]) -> set[str]:
    """Returns the names, and those that the functions among them read, to any depth."""
    found, pending = set(names), list(names)
    while pending:
        value = variables.get(pending.pop())
        if type(value) is types.FunctionType:
            pending += set(of_code(value.__code__)[0]) - found
            found.update(pending)
    return found


def can_change(value: Any) -> bool:
    """Tells whether a cell could have changed a value in place."""
    fixed = (type(None), int, float, str, bytes, type, types.ModuleType, StandIn)
    return not issubclass(type(value), fixed)
