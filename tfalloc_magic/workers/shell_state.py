"""How IPython itself is set up: extensions, magics and options follow a cell into its worker."""

from __future__ import annotations

import ast
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

# Magics that a worker hands to the kernel, with their extensions. TensorBoard must outlive a cell.
KERNEL_MAGICS = {"tfalloc": "tfalloc_magic", "tensorboard": "tensorboard"}

# Magics whose effect lasts. They are replayed, since their state has no other form.
_LASTING = {"aimport", "alias", "alias_magic", "autoreload", "config", "pdb", "precision", "xmode"}
_OPTIONS = ("ast_node_interactivity", "automagic", "autoawait", "colors")
_LOADING = {"load_ext", "reload_ext"}


def line_magic(statement: ast.stmt) -> tuple[str, str] | None:
    """The name and the line, if the statement is what IPython makes of `%name line`."""
    match statement:
        case ast.Expr(
            ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic"),
                [ast.Constant(str(name)), ast.Constant(str(line))],
            )
        ):
            return name, line
    return None


def _lasting_magics(python: str) -> list[tuple[str, str]]:
    if "run_line_magic" not in python:
        return []
    try:
        found = filter(None, map(line_magic, ast.parse(python).body))
    except (SyntaxError, ValueError):
        return []
    return [(name, line) for name, line in found if name in _LASTING | _LOADING]


def _autoreloads(name: str, line: str) -> bool:
    return name in ("autoreload", "aimport") or line.strip() == "autoreload"


def _replay(shell: Any, name: str, line: str) -> None:
    """It has shown its output, or its error, where the user typed it."""
    with suppress(Exception), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        shell.run_line_magic(name, line)


class Leader:
    """The kernel's side."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cells_read = 0
        self._magics: dict[tuple[str, str], None] = {}

    def _remember(self, magic: tuple[str, str]) -> None:
        self._magics.pop(magic, None)
        self._magics[magic] = None

    def describe(self, python: str, kept: bool) -> dict[str, Any]:
        shell = self._shell
        history = shell.history_manager.input_hist_parsed
        # The last entry is the cell that is about to run.
        for source in history[min(self._cells_read, len(history)) : -1]:
            for magic in _lasting_magics(source):
                if magic[0] not in _LOADING:
                    self._remember(magic)
        self._cells_read = max(0, len(history) - 1)
        # A new worker imports afresh, and autoreload would spend seconds on reading TensorFlow.
        lasting = [magic for magic in self._magics if kept or not _autoreloads(*magic)]
        config = json.dumps(dict(shell.config.get("InlineBackend", {})), default=_jsonable)
        reads_history = re.search(r"\b(In|_ih|_i+|_i\d+|hist|history)\b[^.\w]", python + "\n")
        return {
            "magics": [*self._extensions_for(python, lasting), *lasting],
            "options": {name: getattr(shell, name) for name in _OPTIONS},
            "future": shell.compile.flags,
            "inline": json.loads(config),
            "cells": getattr(shell.compile, "_filename_map", {}),
            "history": list(history[:-1]) if reads_history else None,
            "own_magics": self.own_magics(python),
        }

    def _extensions_for(self, python: str, lasting: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Only those whose magics are used: others may be slow to load, or rewrite the cell."""
        used = {*re.findall(r"_magic\('(\w+)'", python), *(name for name, _ in lasting)}
        tables = self._shell.magics_manager.magics.values()
        modules = {
            f".{getattr(table[name], '__module__', '')}."
            for table in tables
            for name in used & table.keys()
        }
        return [
            ("load_ext", extension)
            for extension in sorted(self._shell.extension_manager.loaded)
            if any(f".{extension}." in module for module in modules)
        ]

    def own_magics(self, python: str) -> list[tuple[str, str, str]]:
        """Kind, name and variable of the notebook's own magic functions that the cell uses."""
        return [
            (kind, name, function.__name__)
            for kind, table in self._shell.magics_manager.magics.items()
            for name, function in table.items()
            if f"_magic({name!r}" in python
            and self._shell.user_ns.get(getattr(function, "__name__", "")) is function
        ]

    def adopt(self, changes: dict[str, Any]) -> None:
        """Takes over what a cell did in its worker."""
        shell = self._shell
        for name, line in changes["magics"]:
            self._remember((name, line))
            if name not in _LOADING:  # An extension might import TensorFlow.
                _replay(shell, name, line)
        for name, value in changes["options"].items():
            setattr(shell, name, value)
        shell.compile.flags |= changes["future"]
        getattr(shell.compile, "_filename_map", {}).update(changes["cells"])


def _jsonable(value: object) -> object:
    return list(value) if isinstance(value, set | frozenset) else None


class Follower:
    """The worker's side."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._replayed: list[tuple[str, str]] = []
        self._given: dict[str, Any] = {}

    def follow(self, state: dict[str, Any]) -> None:
        shell = self._shell
        for name, value in state["options"].items():
            if getattr(shell, name) != value:
                with suppress(Exception):  # Another IPython may not know the colours.
                    setattr(shell, name, value)
        if not self._given:
            shell.config.InlineBackend.update(state["inline"])
        for name, line in state["magics"]:
            if (name, line) not in self._replayed:
                self._replayed.append((name, line))
                if line.strip() not in KERNEL_MAGICS.values():
                    _replay(shell, name, line)
        for kind, name, variable in state["own_magics"]:
            if variable in shell.user_ns:
                shell.register_magic_function(shell.user_ns[variable], kind, name)
        if state["history"] is not None:
            shell.history_manager.input_hist_parsed[:] = state["history"]
            shell.history_manager.input_hist_raw[:] = state["history"]
        shell.compile.flags |= state["future"]
        getattr(shell.compile, "_filename_map", {}).update(state["cells"])
        self._given = {**state, "options": {name: getattr(shell, name) for name in _OPTIONS}}

    def changes(self) -> dict[str, Any]:
        shell = self._shell
        magics = _lasting_magics("".join(shell.history_manager.input_hist_parsed[-1:]))
        self._replayed += magics
        cells = getattr(shell.compile, "_filename_map", {})
        return {
            "magics": magics,
            "options": {
                name: getattr(shell, name)
                for name, given in self._given["options"].items()
                if getattr(shell, name) != given
            },
            "future": shell.compile.flags,
            "cells": {name: n for name, n in cells.items() if self._given["cells"].get(name) != n},
        }
