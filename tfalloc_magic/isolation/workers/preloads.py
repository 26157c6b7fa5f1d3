"""Learns which frameworks this process's workers use, so that their template imports just those.

The evidence is this process's imports, those that a cell spells out, and those that workers report.
"""

import ast
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from tfalloc_magic.isolation.frameworks import preloading
from tfalloc_magic.isolation.values import analysis

_OF_INTEREST = re.compile("|".join(preloading.MODULES))
_PRESETTABLE = ("KERAS_", "JAX_", "TORCH_", "PYTORCH_", "CUPY_")
"""The variables that choose a backend or a platform, and so are set just before an import."""

_used: set[str] = set()
_presets: dict[str, tuple[str | None, str]] = {}
"""For each variable that a cell sets: its value here at that time, and the cell's."""


def note_imports(names: Collection[str]) -> None:
    """Notes modules that were imported together. TensorFlow imports JAX, if that is installed."""
    _used.update({*names} - {"jax"} if "tensorflow" in names else names)


def note_cell(source: str) -> bool:
    """Notes what a cell will import and set. Returns whether only a new worker can follow that."""
    if not (_OF_INTEREST.search(source) and (tree := analysis.parse(source))):
        return False
    if not (imports := set(_packages(tree)) & set(preloading.MODULES)):
        return False
    _used.update(imports)
    in_force = {"KERAS_BACKEND": "tensorflow", **os.environ, **presets()}
    assigned = dict(pair for statement in tree.body for pair in _assigned(statement))
    new = {n: v for n, v in assigned.items() if n.startswith(_PRESETTABLE) and in_force.get(n) != v}
    _presets.update({name: (os.environ.get(name), value) for name, value in new.items()})
    # A template for TensorFlow has imported Keras and JAX too, though no cell has.
    return any(name.startswith(("KERAS_BACKEND", "JAX_")) for name in new)


def presets() -> dict[str, str]:
    """Returns the variables that a cell sets before its imports, as the template must too."""
    return {name: new for name, (old, new) in _presets.items() if os.environ.get(name) == old}


def forget_presets() -> None:
    """Drops the presets, once the worker that they were for has ended."""
    _presets.clear()


def wanted(variables: Mapping[str, str]) -> tuple[str, ...]:
    """Returns what a template with this environment should import, in order."""
    note_imports(preloading.imported())
    names = set(_used) or {"keras"}  # Until more is known: Keras, and its backend.
    if "keras" in names:
        if (backend := variables.get("KERAS_BACKEND")) in ("jax", "torch"):
            names.add(backend)
        elif backend or not names & {"jax", "torch"}:
            names.add("tensorflow")
    if "tensorflow" in names:
        names.discard("keras")  # TensorFlow imports Keras.
    return tuple(name for name in preloading.MODULES if name in names)


def _packages(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _assigned(statement: ast.stmt) -> list[tuple[str, str]]:
    """Returns the environment variables to which a statement gives a literal value."""
    pairs: list[tuple[object, object]] = []
    with suppress(ValueError, TypeError):  # A part of the statement is no literal.
        match statement:
            case ast.Assign([ast.Subscript(owner, key)], value) if _is_environ(owner):
                pairs = [(ast.literal_eval(key), ast.literal_eval(value))]
            case ast.Expr(ast.Call(ast.Attribute(owner, method), arguments, keywords)):
                values = list(map(ast.literal_eval, arguments))
                if _is_environ(owner) and method == "update":
                    named = {str(word.arg): ast.literal_eval(word.value) for word in keywords}
                    pairs = list(dict(*values, **named).items())
                elif _is_environ(owner) and method == "setdefault":
                    name, default = values
                    pairs = [] if name in os.environ else [(name, default)]
                elif method == "run_line_magic" and values[:1] in (["env"], ["set_env"]):
                    name, text = re.split(r"\s*=\s*|\s+", values[1].strip(), maxsplit=1)
                    pairs = [] if re.search("[{$]", text) else [(name, text)]
    return [(n, v) for n, v in pairs if isinstance(n, str) and isinstance(v, str)]


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")
