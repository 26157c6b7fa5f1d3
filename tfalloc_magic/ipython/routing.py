"""isolate=all: sends ordinary cells, completion and inspection to the kept worker."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from tfalloc_magic.ipython.cells import Cell, Cells
from tfalloc_magic.shares.process import in_force
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.shell_state import line_magic

_OURS = re.compile(r"%(tfalloc\b|(re)?load_ext\s+tfalloc_magic\b)")
_QUESTIONS = ("do_complete", "do_inspect")


class Router:
    def __init__(self, shell: Any, cells: Cells) -> None:
        self._shell, self._cells = shell, cells
        self._on = False

    def switch(self, on: bool, magic_line: str = "") -> None:
        if on == self._on:
            return
        if not on:
            self._cells.keeper.sync(final=True)
        self._on = on
        kernel = getattr(self._shell, "kernel", None)
        if on:
            self._shell.events.register("pre_run_cell", self._before_cell)
            for name in _QUESTIONS if kernel else ():
                setattr(kernel, name, self._asking_worker(name, getattr(kernel, name)))
            self._divert_rest_of_cell(magic_line)
        else:
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            for name in _QUESTIONS if kernel else ():
                delattr(kernel, name)

    def _asking_worker(self, name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def answer(code: str, *details: Any) -> Any:
            keeper, reply = self._cells.keeper, None
            if not code.lstrip().startswith(("%tfalloc", "%%tf_isolated")) or "\n" in code:
                plain = [sorted(item) if isinstance(item, set) else item for item in details]
                reply = keeper.ask(Message("ask", {"about": name, "details": [code, *plain]}))
            keeper.settle(tell=False)
            return reply or own(code, *details)

        return answer

    def _before_cell(self, info: Any) -> None:
        """Our magics at the top of a cell run in the kernel, and the rest in the worker."""
        try:
            statements = ast.parse(self._shell.transform_cell(info.raw_cell)).body
        except Exception:
            return  # IPython reports it.
        if info.raw_cell.lstrip().startswith("%%tf_isolated"):
            return
        own = 0
        for statement in statements:
            magic = line_magic(statement)
            if not magic or not _OURS.match("%{} {}".format(*magic)):
                break
            own += 1
        if own < len(statements):
            lines = info.raw_cell.splitlines(keepends=True)
            ours = [number for number, line in enumerate(lines) if _OURS.match(line.lstrip())]
            self._divert(_after(lines, ours[own - 1] if 0 < own <= len(ours) else -1), skip=own)

    def _divert_rest_of_cell(self, magic_line: str) -> None:
        """For the cell that has just said isolate=all, which often goes on with the imports."""
        lines = self._shell.history_manager.input_hist_raw[-1].splitlines(keepends=True)
        for number, line in enumerate(lines[:-1]):
            if line.startswith("%tfalloc") and line.split()[1:] == magic_line.split():
                self._divert(_after(lines, number), skip=0)
                return

    def _divert(self, code: str, skip: int) -> None:
        """IPython hands `run_code` one statement at a time. After `skip`, the worker gets all."""
        shell, original = self._shell, self._shell.run_code
        seen = 0

        async def run_code(code_obj: Any, result: Any = None, **options: Any) -> bool:
            nonlocal seen
            seen += 1
            if seen <= skip or (seen == skip + 1 and not self._on):
                seen = min(seen, skip)
                return bool(await original(code_obj, result, **options))
            if seen > skip + 1:
                return False
            try:
                self._cells.run(Cell(code, in_force(), routed=True))
            except BaseException as error:
                if result is not None:
                    result.error_in_exec = error
                shell.showtraceback()
                return True
            return False

        def restore(*_: object) -> None:
            shell.events.unregister("post_run_cell", restore)
            if vars(shell).get("run_code") is run_code:
                del shell.run_code

        shell.run_code = run_code
        shell.events.register("post_run_cell", restore)


def _after(lines: list[str], last_own: int) -> str:
    """The cell with its lines up to `last_own` as comments, which keeps the line numbers."""
    if last_own < 0:
        return "".join(lines)
    rest = "".join(lines[last_own + 1 :])
    return "".join(f"# {line}" for line in lines[: last_own + 1]) + rest
