"""Makes a worker's IPython behave as the kernel's does: its extensions, magics and options."""

import ast
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout, suppress
from types import FunctionType
from typing import Any

from tfalloc_magic.isolation.ipython_compat import cell_numbers
from tfalloc_magic.isolation.values import analysis
from tfalloc_magic.isolation.workers.protocol import CellContext, ShellState, as_plain_data

KERNEL_MAGICS = {"tfalloc": "tfalloc_magic", "tensorboard": "tensorboard"}
"""The magics that a worker hands to the kernel, with their extensions. They outlive a cell."""

HISTORY_MAGICS = ("history", "hist", "save")
"""These go to the kernel too, since only the kernel has the database of earlier cells."""

# Magics that change the shell. They are replayed, since their state has no other form.
_STATEFUL = {"aimport", "alias", "alias_magic", "autoreload", "config", "pdb", "precision", "xmode"}
_LOADING = {"load_ext", "reload_ext"}
_OPTIONS = ("ast_node_interactivity", "automagic", "autoawait", "colors")
_READS_HISTORY = re.compile(r"\b(In|_ih|_i+|_i\d+|hist|history)\b[^.\w]")


def line_magic(statement: ast.stmt) -> tuple[str, str] | None:
    """Returns the name and the line, if the statement is what IPython makes of `%name line`."""
    match statement:
        case ast.Expr(
            ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic"),
                [ast.Constant(str(name)), ast.Constant(str(line))],
            )
        ):
            return name, line
    return None


def _stateful_magics(source: str) -> list[tuple[str, str]]:
    """Returns the magics at the top level of a cell that change the shell or load an extension."""
    if not ("run_line_magic" in source and (tree := analysis.parse(source))):
        return []
    found = filter(None, map(line_magic, tree.body))
    return [(name, line) for name, line in found if name in _STATEFUL | _LOADING]


def _replay(shell: Any, name: str, line: str) -> None:
    """Runs a magic in silence: it has shown its output, or its error, where the user typed it."""
    with suppress(Exception), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        shell.run_line_magic(name, line)


def _is_or_wraps(value: object, function: object) -> bool:
    """Returns whether a variable holds a magic's function. IPython 7 leaves a wrapper there."""
    return value is function or (
        type(value) is FunctionType and vars(value).get("__wrapped__") is function
    )


def _options_of(shell: Any) -> dict[str, Any]:
    return {name: getattr(shell, name) for name in _OPTIONS}


class KernelShellState:
    """Describes the kernel's shell to workers, and applies what their cells change in it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cells_read = 0
        self._magics: dict[tuple[str, str], None] = {}
        """The magics to replay, as a set in the order of their last use."""

    def _remember(self, magic: tuple[str, str]) -> None:
        self._magics.pop(magic, None)
        self._magics[magic] = None

    def context(self, source: str, autoreload: bool) -> CellContext:
        """Returns what a worker needs to know to run `source` as part of the current cell.

        Only a kept worker needs `autoreload`. A new one imports afresh, and the extension would
        spend seconds there on reading TensorFlow.
        """
        shell = self._shell
        history = shell.history_manager.input_hist_parsed[:-1]  # The last is the current cell.
        for earlier in history[self._cells_read :]:
            for magic in _stateful_magics(earlier):
                if magic[0] not in _LOADING:
                    self._remember(magic)
        self._cells_read = len(history)
        magics = [
            (name, line)
            for name, line in self._magics
            if autoreload or {name, line.strip()}.isdisjoint({"autoreload", "aimport"})
        ]
        inline = json.dumps(
            dict(shell.config.get("InlineBackend", {})),
            default=lambda value: list(value) if isinstance(value, set | frozenset) else None,
        )
        state = ShellState(
            magics=[*self._extensions_for(source, magics), *magics],
            options=_options_of(shell),
            compiler_flags=shell.compile.flags,
            cell_numbers=cell_numbers(shell),
            inline_backend=json.loads(inline),
            history=history if _READS_HISTORY.search(source + "\n") else None,
            own_magics=self._own_magics(source),
        )
        header = shell.get_parent().get("header") if hasattr(shell, "get_parent") else None
        parent = {"header": as_plain_data(header)} if header else {}
        return CellContext(shell.displayhook.prompt_count, parent, state)

    def _extensions_for(self, source: str, magics: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Returns a `%load_ext` for each extension in use. Others may be slow, or rewrite cells."""
        used = {*re.findall(r"_magic\('(\w+)'", source), *(name for name, _ in magics)}
        modules = {
            f".{getattr(table[name], '__module__', '')}."
            for table in self._shell.magics_manager.magics.values()
            for name in used & table.keys()
        }
        return [
            ("load_ext", extension)
            for extension in sorted(self._shell.extension_manager.loaded)
            if any(f".{extension}." in module for module in modules)
        ]

    def _own_magics(self, source: str) -> list[tuple[str, str, str]]:
        return [
            (kind, name, function.__name__)
            for kind, table in self._shell.magics_manager.magics.items()
            for name, function in table.items()
            if f"_magic({name!r}" in source
            and _is_or_wraps(self._shell.user_ns.get(getattr(function, "__name__", "")), function)
        ]

    def apply(self, changes: ShellState) -> None:
        """Does in the kernel what a cell did to its worker's shell."""
        shell = self._shell
        for name, line in changes.magics:
            self._remember((name, line))
            if name not in _LOADING:  # An extension might import TensorFlow.
                _replay(shell, name, line)
        for name, value in changes.options.items():
            setattr(shell, name, value)
        shell.compile.flags |= changes.compiler_flags
        cell_numbers(shell).update(changes.cell_numbers)


class WorkerShellState:
    """Sets a worker's shell up as described, and finds out what a cell then changes in it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._replayed: set[tuple[str, str]] = set()
        self._options: dict[str, Any] = {}
        self._cell_numbers: dict[str, int] = {}

    def apply(self, state: ShellState) -> None:
        """Brings the shell to the kernel's state."""
        shell = self._shell
        for name, value in state.options.items():
            if getattr(shell, name) != value:
                with suppress(Exception):  # Another IPython may not know the colours.
                    setattr(shell, name, value)
        if not self._options:  # After the first cell, the worker's own `%config` is newer.
            shell.config.InlineBackend.update(state.inline_backend)
        for name, line in state.magics:
            if (name, line) not in self._replayed and line.strip() not in KERNEL_MAGICS.values():
                self._replayed.add((name, line))
                _replay(shell, name, line)
        for kind, name, variable in state.own_magics:
            if variable in shell.user_ns:
                shell.register_magic_function(shell.user_ns[variable], kind, name)
        if state.history is not None:
            shell.history_manager.input_hist_parsed[:] = state.history
            shell.history_manager.input_hist_raw[:] = state.history
        shell.compile.flags |= state.compiler_flags
        cell_numbers(shell).update(state.cell_numbers)
        self._options, self._cell_numbers = _options_of(shell), state.cell_numbers

    def changes(self) -> ShellState:
        """Returns what the last cell changed."""
        shell = self._shell
        magics = _stateful_magics("".join(shell.history_manager.input_hist_parsed[-1:]))
        self._replayed.update(magics)
        return ShellState(
            magics,
            dict(_options_of(shell).items() - self._options.items()),
            shell.compile.flags,
            dict(cell_numbers(shell).items() - self._cell_numbers.items()),
        )
