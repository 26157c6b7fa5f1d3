"""Defines `%tfalloc`, `%%tfalloc` and `%%tf_isolated`, which parse, delegate and print.

What only some actions need is imported where it is used, so that `%load_ext` stays quick.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tfalloc_magic import activity
from tfalloc_magic.errors import SettingsError
from tfalloc_magic.frameworks import lifecycle, patches
from tfalloc_magic.gpus.registry import Label, Posting
from tfalloc_magic.ipython import action_advice, help
from tfalloc_magic.ipython.share_watch import watch
from tfalloc_magic.ipython.sidebar_link import SidebarLink
from tfalloc_magic.ipython.vscode import NotebookName
from tfalloc_magic.ipython_compat.completion import add_matcher
from tfalloc_magic.settings import KEYS, Scope, Settings, parse
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.units import format_duration

if TYPE_CHECKING:
    from tfalloc_magic.ipython.routing import Router


@magics_class
class TfallocMagics(Magics):
    """The magics of one shell."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._label = Posting(Label(os.getpid(), "kernel", os.getpid()))
        self._name = NotebookName(shell)
        self._remove_matcher = add_matcher(shell, help.complete)
        self._router: Router | None = None
        """None until a cell needs a worker."""
        self._has_setup_cells = False
        self._sidebar = SidebarLink(
            shell, lambda: self._router.runner.manager if self._router else None
        )
        self._suspends = False
        """Whether `suspend` has ever been set."""
        self._close_monitor: Callable[[], None] = lambda: None

    def _need_router(self) -> Router:
        from tfalloc_magic.ipython.routing import Router

        if self._router is None:
            from tfalloc_magic.ipython import suspending
            from tfalloc_magic.workers.suspending import act

            self._router = Router(self.shell)
            manager = self._router.runner.manager
            suspending.kept_worker = lambda action: act(manager, action, this_process.in_force())
        return self._router

    @no_var_expand
    @line_magic
    def tfalloc(self, line: str) -> None:
        action, _, rest = line.partition("#")[0].strip().partition(" ")
        action = action.lower().lstrip("-")
        if action in ("", "status"):
            self._show(rest)
        elif action in ("help", "h"):
            print(help.TFALLOC)
        elif action in ("setup", "set-up"):
            raise SettingsError("A set-up cell begins with `%%tfalloc setup`: two percent signs.")
        elif action == "doctor":
            from tfalloc_magic.doctor import report

            print(report(self._parse(rest).over(this_process.in_force())))
        elif action == "release" and re.fullmatch(r"\W*(dry[-_ ]?run|n)\s*", rest, re.IGNORECASE):
            print(self._need_router().runner.manager.preview_release())
        elif action in help.ACTIONS and not (action in KEYS and rest):  # As in `suspend 2m`.
            if rest.strip():
                raise SettingsError(
                    f"%tfalloc {action} takes no settings. Give them on a new line."
                )
            getattr(self, f"_{action}")()
        else:
            action_advice.refuse_unknown(action, rest.strip())
            self._configure(line)

    @no_var_expand
    @cell_magic
    def tf_isolated(self, line: str, cell: str) -> None:
        settings = self._parse(line)
        settings.only(Scope.CELL.keys, "%%tf_isolated")
        heading = f"# %%tf_isolated {' '.join(line.split())}".rstrip() + "\n"
        is_plain = not settings.pick(Scope.WORKER.keys).given()
        settings = settings.over(this_process.in_force())
        self._need_router().runner.run_isolated(cell, settings, heading, is_plain)

    @no_var_expand
    @cell_magic("tfalloc")  # type: ignore[arg-type]
    def setup(self, line: str, cell: str) -> None:
        from tfalloc_magic.ipython import setup_magic

        self._has_setup_cells = True
        if self._router:
            self._router.runner.manager.refresh()  # It may read what only a kept worker has.
        print(setup_magic.run(self.shell, line, cell))

    def _parse(self, line: str) -> Settings:
        if self._router and ("{" in line or "$" in line):
            self._router.runner.manager.refresh()  # The variable may be only in a kept worker.
        return parse(line, self.shell.user_ns)

    def _show(self, options: str) -> None:
        from tfalloc_magic.ipython import status

        if options.strip():
            print(status.as_asked(options))
            return
        status.display(self.shell)
        print(this_process.describe())
        if self._has_setup_cells:
            from tfalloc_magic.ipython import setup_magic

            print(setup_magic.listing(), end="")

    def _forget_setup_cells(self) -> None:
        if self._has_setup_cells:
            from tfalloc_magic.ipython import setup_magic

            setup_magic.clear()

    def _configure(self, line: str) -> None:
        settings = self._parse(line)
        settings.only(Scope.KERNEL.keys, "%tfalloc")
        print(this_process.configure(settings, on_wait=lambda what: print(what, flush=True)))
        if settings.isolate == "all":
            from tfalloc_magic.workers.session import DEFAULT_IDLE

            idle = this_process.in_force().idle
            after = format_duration(DEFAULT_IDLE if idle is None else idle)
            print(f"Cells now run in a kept worker, which is released after {after} idle.")
        self.follow_settings(line)
        if settings.suspend not in (None, "off"):
            from tfalloc_magic.ipython.suspending import warn_if_unsupported

            warn_if_unsupported()

    def follow_settings(self, line: str = "") -> None:
        """Applies `isolate` and `idle`, and starts the template that the next cell would need."""
        settings = this_process.in_force()
        if settings.isolate == "all":
            self._need_router().start(line)
        elif self._router:
            self._router.stop()
        if self._router:
            self._router.runner.manager.set_idle_limit(settings.idle)
        if settings.suspend is not None or self._suspends:
            self._follow_suspend(replace(settings, suspend=settings.suspend or "off"))
        warming = threading.Thread(target=_warm, args=(settings,), name="tfalloc-warm", daemon=True)
        with suppress(RuntimeError):  # No thread is left. The first cell then starts the template.
            warming.start()

    def _follow_suspend(self, settings: Settings) -> None:
        from tfalloc_magic.ipython import suspending

        self._suspends = True
        suspending.follow_settings(settings)
        if self._router:
            from tfalloc_magic.workers.suspending import update

            update(self._router.runner.manager, settings)

    def _suspend(self) -> None:
        from tfalloc_magic.ipython.suspending import suspend_now

        print(suspend_now())

    def _resume(self) -> None:
        from tfalloc_magic.ipython.suspending import resume_now

        if line := resume_now():
            print(line)

    def _monitor(self) -> None:
        from tfalloc_magic.ipython.widget import close_monitor, show_monitor

        self._close_monitor = close_monitor
        show_monitor()

    def _release(self) -> None:
        manager = self._router and self._router.runner.manager
        if not (manager and manager.release(give_up=True)):
            print("No worker is kept.")
        elif not manager.session:
            print("Released the kept worker; its values are parked.")

    def _reset(self) -> None:
        if self._router:
            self._router.runner.manager.release(give_up=True)
            self._router.runner.manager.refuse_if_held("Nothing has been reset")
        print(this_process.reset())
        self._forget_setup_cells()
        self.follow_settings()

    def close(self) -> None:
        """Releases the kept worker, and stops the live widget."""
        if self._router:
            self._router.stop()
            self._router.runner.close()
        if self._suspends:  # A suspended kernel stays so, and still resumes when it must.
            self._follow_suspend(Settings(suspend="off"))
        self._forget_setup_cells()
        self._close_monitor()
        self._remove_matcher()
        self._name.close()
        self._sidebar.close()
        self._label.withdraw()


TfallocMagics.tfalloc.__doc__ = help.TFALLOC
vars(TfallocMagics)["setup"].__doc__ = help.TFALLOC
TfallocMagics.tf_isolated.__doc__ = help.TF_ISOLATED


def _warm(settings: Settings) -> None:
    """Starts the template in the background. If that fails, the first cell will say why."""
    with suppress(Exception):
        from tfalloc_magic.workers.launchers.templates import warm

        warm(settings)


def load(shell: Any) -> None:
    """Adds the magics, and applies an administrator's defaults."""
    activity.watch()
    magics = TfallocMagics(shell)
    shell.register_magics(magics)
    lifecycle.prepare_kernel()
    watch.attach(shell)
    this_process.apply_defaults()
    with suppress(SettingsError):  # A fault in TFALLOC_DEFAULTS has just been reported.
        magics.follow_settings()


def unload(shell: Any) -> None:
    """Removes the magics, and the patches to other libraries that can safely go."""
    shell.magics_manager.registry["TfallocMagics"].close()  # A held worker makes this fail.
    del shell.magics_manager.registry["TfallocMagics"]
    shell.magics_manager.magics["line"].pop("tfalloc")
    shell.magics_manager.magics["cell"].pop("tf_isolated")
    shell.magics_manager.magics["cell"].pop("tfalloc")
    watch.detach(shell)
    patches.uninstall()
