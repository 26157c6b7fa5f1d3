"""Sends ordinary cells, completion and inspection to the kept worker, for `isolate=all`."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tfalloc_magic.ipython.cells import CellRunner
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.workers.protocol import Inspect, as_plain_data
from tfalloc_magic.workers.shell_state import line_magic

_OURS = re.compile(r"%(tfalloc\b|(re)?load_ext\s+tfalloc_magic\b)")


class Router:
    """Diverts a shell's requests to the `runner`, from `start` to `stop`."""

    def __init__(self, shell: Any) -> None:
        self.runner = CellRunner(shell)
        self._shell, self._on = shell, False
        self._kernel_methods = ("do_complete", "do_inspect") if hasattr(shell, "kernel") else ()

    def start(self, magic_line: str) -> None:
        """Diverts later cells, and what follows this line of `%tfalloc` in the current one."""
        if not self._on:
            self._on = True
            self._shell.events.register("pre_run_cell", self._before_cell)
            for name in self._kernel_methods:
                setattr(self._shell.kernel, name, self._asking_worker(name))
            self._divert_rest_of_cell(magic_line)

    def stop(self) -> None:
        """Brings the values back, and runs later cells in the kernel again."""
        if self._on:
            self.runner.manager.release()
            self._on = False
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            for name in self._kernel_methods:
                delattr(self._shell.kernel, name)

    def _asking_worker(self, name: str) -> Callable[..., Any]:
        """Returns a version of the kernel's method that asks the worker, if that is idle."""
        in_kernel, manager = getattr(self._shell.kernel, name), self.runner.manager

        def answer(code: str, *details: Any) -> Any:
            reply = None
            # Only the kernel knows our magics' settings.
            if not code.lstrip().startswith(("%tfalloc", "%%tf_isolated")) or "\n" in code:
                reply = manager.ask(Inspect(name, as_plain_data([code, *details])))
            manager.commit_released()
            return reply or in_kernel(code, *details)

        return answer

    def _before_cell(self, info: Any) -> None:
        """Lets our magics at the top of a cell run in the kernel, and diverts the rest."""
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
        """Diverts the cell that has just said isolate=all, which often goes on with imports."""
        lines = self._shell.history_manager.input_hist_raw[-1].splitlines(keepends=True)
        for number, line in enumerate(lines[:-1]):
            if line.startswith("%tfalloc") and line.split()[1:] == magic_line.split():
                self._divert(_after(lines, number), skip=0)
                return

    def _divert(self, code: str, skip: int) -> None:
        """Runs `code` in the worker, in place of all but the cell's first `skip` statements.

        IPython hands `run_code` one statement at a time, so that is replaced until the cell ends.
        """
        shell, original = self._shell, self._shell.run_code
        seen = 0

        async def run_code(code_obj: Any, result: Any = None, **options: Any) -> bool:
            nonlocal seen
            seen += 1
            # One of those statements may have been isolate=off.
            if seen <= skip or (seen == skip + 1 and not self._on):
                seen = min(seen, skip)
                return bool(await original(code_obj, result, **options))
            if seen > skip + 1:
                return False
            try:
                self.runner.run_routed(code, replace(this_process.in_force(), keep=True))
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
    """Returns the cell with its lines up to `last_own` as comments, which keeps the numbers."""
    return "".join(f"# {line}" if at <= last_own else line for at, line in enumerate(lines))
