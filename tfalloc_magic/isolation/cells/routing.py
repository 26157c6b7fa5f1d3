"""Sends ordinary cells, completion and inspection to the kept worker, for `isolate=all`.

IPython gives all the statements of a request to one call of `run_ast_nodes`, which is replaced
here. That call passes each statement to the kernel or to the worker, and no other request has a
say in it. So requests that overlap, as those of subshells do, cannot make a statement run twice.
"""

import ast
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from tfalloc_magic.isolation.cells.runner import CellRunner
from tfalloc_magic.isolation.ipython_compat import override, running_cell
from tfalloc_magic.isolation.workers.handle import Stopped
from tfalloc_magic.isolation.workers.protocol import Inspect, as_plain_data
from tfalloc_magic.isolation.workers.shell_state import line_magic
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.notices import mention
from tfalloc_magic.system.private_names import optional
from tfalloc_magic.system.tracker import tracker

# The kernel runs our magics, the help on them, and a `%debug` that must find the right worker.
_OURS = re.compile(
    r"%(tfalloc\b|(re)?load_ext\s+tfalloc_magic\b|pinfo2?\s+%*(tfalloc|tf_isolated)\b|debug\s*$)"
)
_OUR_CELL = re.compile(r"\s*(#.*\n\s*)*%%(tf_isolated|tfalloc)")
_last_in_kernel: WeakKeyDictionary[Any, ast.stmt] = WeakKeyDictionary()
"""By a cell's `ExecutionResult`: the statement up to which it has run in the kernel."""


class Router:
    """Diverts a shell's requests to the `runner`, from `start` to `stop`."""

    def __init__(self, shell: Any) -> None:
        self.runner = CellRunner(shell)
        self._shell = shell
        self._undo: list[Callable[[], None]] = []
        """What puts back each method that is replaced. Empty unless cells are routed."""
        self._running_in: threading.Thread | None = None
        """The thread whose routed cell is running."""

    def start(self, magic_line: str) -> None:
        """Diverts later cells, and what follows this line of `%tfalloc` in the current one."""
        if self._undo:
            return
        shell = self._shell
        route = partial(self._route, shell.run_ast_nodes)
        self._undo.append(override(shell, "run_ast_nodes", route))
        for name in ("do_complete", "do_inspect") if hasattr(shell, "kernel") else ():
            self._undo.append(override(shell.kernel, name, self._asking_worker(name)))
        if magic_line:  # An administrator's default has none, and applies from the next cell.
            with optional("the rest of this cell runs in the kernel"):
                self._divert_rest_of_cell()

    def stop(self) -> None:
        """Brings the values back, and runs later cells in the kernel again."""
        if self._undo:
            with self.runner.manager.using():  # Or a subshell's cell could start a worker between.
                self.runner.manager.release()
                while self._undo:
                    self._undo.pop()()

    def _asking_worker(self, name: str) -> Callable[..., Any]:
        """Returns a version of the kernel's method that asks the worker, if that is idle."""
        in_kernel, manager = getattr(self._shell.kernel, name), self.runner.manager

        def answer(code: str, *details: Any) -> Any:
            reply = None
            # Only the kernel knows our magics' settings.
            if not code.lstrip().startswith(("%tfalloc", "%%tf")) or "\n" in code:
                reply = manager.ask(Inspect(name, as_plain_data([code, *details])))
            manager.commit_released()
            return reply or in_kernel(code, *details)

        return answer

    def _divert_rest_of_cell(self) -> None:
        """Diverts the cell that has just said isolate=all, which often goes on with imports.

        The cell is in IPython's loop, so the loop's next call of `run_code` submits the rest.
        """
        cell = running_cell()
        if not cell or not _is_ordinary_cell(own := cell.options["result"]):
            return
        shell, in_kernel, rest = self._shell, self._shell.run_code, cell.take_rest()
        _last_in_kernel[own] = cell.statement

        async def run_code(code: Any, result: Any = None, **options: Any) -> Any:
            nonlocal rest
            if result is not own or not rest:
                return await in_kernel(code, result, **options)
            statements, rest = rest, []
            undo()
            return await shell.run_ast_nodes(statements, cell.name, **cell.options)

        if rest:
            undo = override(shell, "run_code", run_code)

    async def _route(
        self, in_kernel: Any, statements: list[ast.stmt], *where: Any, **options: Any
    ) -> Any:
        """Serves as `run_ast_nodes`: runs the statements, and returns whether one has failed."""
        shell, result = self._shell, cast(Any, options.get("result"))
        if not (self._undo and statements and _is_ordinary_cell(result)):
            return await in_kernel(statements, *where, **options)
        if _is_ours(statements[0]):
            if await in_kernel(statements[:1], *where, **options):
                return True
            _last_in_kernel[result] = statements[0]
            # The shell is asked afresh, as the magic may have stopped or replaced this router.
            return await shell.run_ast_nodes(statements[1:], *where, **options)
        try:
            code = result.info.raw_cell
            if done := _last_in_kernel.get(result):
                code = _after(shell.transform_cell(code), done)
            if self._run_in_worker(code):
                return False
        except BaseException as error:
            result.error_in_exec = error
            shell.showtraceback()
            return True
        return await shell.run_ast_nodes(statements, *where, **options)

    def _run_in_worker(self, code: str) -> bool:
        """Runs code once the worker is free. Returns False instead if routing stops by then."""
        if self._running_in not in (None, threading.current_thread()):
            mention("This cell waits for the one that is running, as both need the kept worker.")
        with self.runner.manager.using() as interrupts:
            if interrupts.requested:
                raise Stopped("Interrupted before the cell started.")
            if not self._undo:
                return False
            outer, self._running_in = self._running_in, threading.current_thread()
            try:
                self.runner.run_routed(code, replace(this_process.in_force(), keep=True))
            finally:
                self._running_in = outer
        return True


def _is_ordinary_cell(result: Any) -> bool:
    """Tells whether a request is the user's, and no cell of our own magics."""
    info, request = getattr(result, "info", None), tracker.current()
    if not info or info.silent or (request and request.kind == "hidden"):
        return False
    return not _OUR_CELL.match(info.raw_cell)


def _is_ours(statement: ast.stmt) -> bool:
    magic = line_magic(statement)
    return bool(magic and _OURS.match("%{} {}".format(*magic)))


def _after(source: str, done: ast.stmt) -> str:
    """Returns the source with comments for all up to the end of `done`, which keeps the numbers."""
    lines, count = source.encode().splitlines(keepends=True), done.end_lineno or 0
    comments = [b"# " + line for line in lines[:count]]
    tail = lines[count - 1][done.end_col_offset :].lstrip()  # Columns are counted in bytes.
    if tail.startswith(b";"):
        comments[-1] = tail[1:].lstrip(b" \t")
    return b"".join([*comments, *lines[count:]]).decode()
