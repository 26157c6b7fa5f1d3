"""`%tfalloc` and `%%tf_isolated`: they parse, delegate and print."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.ipython import help
from tfalloc_magic.ipython.help import ACTIONS, FOR_CELLS, FOR_KERNEL
from tfalloc_magic.settings import KEYS, Settings, parse
from tfalloc_magic.shares import process
from tfalloc_magic.units import format_duration

if TYPE_CHECKING:
    from tfalloc_magic.ipython.cells import Cells
    from tfalloc_magic.ipython.routing import Router


@magics_class
class TfallocMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._label = Posting(Label(os.getpid(), "kernel", os.getpid()))
        self._made: tuple[Cells, Router] | None = None

    @property
    def _cells(self) -> Cells:
        return self._workers()[0]

    def _workers(self) -> tuple[Cells, Router]:
        if self._made is None:
            from tfalloc_magic.ipython.cells import Cells
            from tfalloc_magic.ipython.routing import Router

            cells = Cells(self.shell)
            self._made = cells, Router(self.shell, cells)
        return self._made

    @no_var_expand
    @line_magic
    def tfalloc(self, line: str) -> None:
        action, _, rest = line.partition("#")[0].strip().partition(" ")
        action = action.lower().lstrip("-")
        if not action:
            self._show()
        elif action in ("help", "h"):
            print(help.TFALLOC)
        elif action == "doctor":
            from tfalloc_magic.doctor import report

            print(report(self._parse(rest).over(process.in_force())))
        elif action in ACTIONS:
            if rest.strip():
                raise SettingsError(
                    f"%tfalloc {action} takes no settings. Give them on a new line."
                )
            getattr(self, f"_{action}")()
        elif (
            not rest
            and action not in KEYS
            and (near := get_close_matches(action, ACTIONS, 1, 0.75))
        ):
            raise SettingsError(f"There is no action {action!r}. Did you mean %tfalloc {near[0]}?")
        else:
            self._configure(line)

    @no_var_expand
    @cell_magic
    def tf_isolated(self, line: str, cell: str) -> None:
        from tfalloc_magic.ipython.cells import Cell

        settings = self._parse(line)
        settings.only(FOR_CELLS, "%%tf_isolated")
        heading = f"# %%tf_isolated {' '.join(line.split())}".rstrip() + "\n"
        self._cells.run(Cell(cell, settings.over(process.in_force()), heading))

    def _parse(self, line: str) -> Settings:
        if self._made and ("{" in line or "$" in line):
            self._cells.keeper.refresh()  # The variable may so far be only in a kept worker.
        return parse(line, self.shell.user_ns)

    def _show(self) -> None:
        from tfalloc_magic.gpus.sampler import snapshot
        from tfalloc_magic.monitor.static_view import bundle

        self.shell.display_pub.publish(bundle(snapshot()))
        print(process.describe())

    def _configure(self, line: str) -> None:
        settings = self._parse(line)
        settings.only(FOR_KERNEL, "%tfalloc")
        text = process.configure(settings, on_wait=lambda what: print(what, flush=True))
        if settings.isolate == "all":
            from tfalloc_magic.ipython.cells import DEFAULT_IDLE

            idle = process.in_force().idle
            after = format_duration(DEFAULT_IDLE if idle is None else idle)
            text += (
                f"\nCells now run in a kept worker, which gives the GPU back after {after} idle."
            )
        print(text)
        self.follow_settings(line)

    def follow_settings(self, line: str = "") -> None:
        settings = process.in_force()
        if self._made or settings.isolate == "all":
            self._workers()[1].switch(settings.isolate == "all", line)
            self._cells.keeper.set_idle(settings.idle)
        threading.Thread(target=_warm, args=(settings,), name="tfalloc-warm", daemon=True).start()

    def _monitor(self) -> None:
        from tfalloc_magic.ipython.widget import show_monitor

        show_monitor()

    def _release(self) -> None:
        released = self._made and self._cells.keeper.sync(final=True)
        print(
            "Released the kept worker; its values are parked." if released else "No worker is kept."
        )

    def _reset(self) -> None:
        if self._made:
            self._cells.keeper.sync(final=True)
        print(process.reset())
        self.follow_settings()

    def close(self) -> None:
        if self._made:
            self._made[1].switch(False)
            self._cells.close()
        if widget := sys.modules.get(f"{__package__}.widget"):
            widget.close_monitor()
        self._label.withdraw()


TfallocMagics.tfalloc.__doc__ = help.TFALLOC
TfallocMagics.tf_isolated.__doc__ = help.TF_ISOLATED


def _warm(settings: Settings) -> None:
    """Starts the template in the background. If that fails, the first cell will say why."""
    with suppress(Exception):
        from tfalloc_magic.workers.launchers.templates import warm

        warm(settings)


def load(shell: Any) -> None:
    from tfalloc_magic.frameworks.transfer_support import prepare_kernel

    magics = TfallocMagics(shell)
    shell.register_magics(magics)
    shell.Completer.custom_matchers.append(help.complete)
    prepare_kernel()
    process.adopt_defaults()
    with suppress(SettingsError):  # A fault in TFALLOC_DEFAULTS has just been reported.
        magics.follow_settings()


def unload(shell: Any) -> None:
    shell.magics_manager.registry.pop("TfallocMagics").close()
    shell.magics_manager.magics["line"].pop("tfalloc")
    shell.magics_manager.magics["cell"].pop("tf_isolated")
    shell.Completer.custom_matchers.remove(help.complete)
