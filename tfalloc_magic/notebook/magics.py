"""Defines `%tfalloc`, `%%tfalloc` and `%%tf_isolated`, which parse, delegate and print.

What only some actions need is imported where it is used, so that `%load_ext` stays quick.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.isolation.frameworks import lifecycle
from tfalloc_magic.notebook import help
from tfalloc_magic.notebook.sidebar_link import SidebarLink
from tfalloc_magic.settings import Scope, Settings, parse
from tfalloc_magic.settings.readers import is_off
from tfalloc_magic.shares import upkeep
from tfalloc_magic.shares.process import Layer, this_process
from tfalloc_magic.shares.upkeep import trimmer
from tfalloc_magic.shares.watch import watch
from tfalloc_magic.system import patches
from tfalloc_magic.system.ipython_compat import add_matcher
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.tracker import tracker

if TYPE_CHECKING:
    from tfalloc_magic.isolation.kernel import Isolation

_NO_WORKER = "No worker is kept."


@magics_class
class TfallocMagics(Magics):
    """The magics of one shell."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._isolation: Isolation | None = None
        """None until the notebook first uses isolation."""
        self._undo = [
            tracker.listen(watch.before_request, watch.after_request),
            tracker.listen(trimmer.before_request, trimmer.after_request),
            tracker.listen(lambda _: this_process.in_force()),  # This tells of faulty defaults.
            trimmer.stop,
            add_matcher(shell, help.complete),
            help.guard_headings(shell),
            SidebarLink(shell, lambda: self._isolation).close,
        ]
        """What takes each of our hooks out of the shell again."""
        self._suspends = False
        """Whether `suspend` has ever been set."""
        self._close_monitor: Callable[[], None] = lambda: None

    def _need_isolation(self) -> Isolation:
        if self._isolation is None:
            from tfalloc_magic.isolation.kernel import Isolation
            from tfalloc_magic.suspension import kernel

            self._isolation = Isolation(self.shell)
            kernel.kept_worker = self._isolation.suspend_or_resume
        return self._isolation

    @no_var_expand
    @line_magic
    def tfalloc(self, line: str) -> None:
        action, rest = help.find_action(line)
        if action is None:
            self._configure(line)
        elif action == "status":
            self._show(rest)
        elif action == "help":
            print(help.TFALLOC)
        elif action == "doctor":
            from tfalloc_magic.doctor import report

            print(report(self._parse(rest).over(this_process.in_force())))
        elif action == "release" and re.fullmatch(r"\W*(dry[-_ ]?run|n)\s*", rest, re.IGNORECASE):
            print((self._isolation and self._isolation.preview_release()) or _NO_WORKER)
        elif action == "monitor" and is_off(rest):
            self._close_monitor()
        elif rest:
            raise SettingsError(f"{action} takes no settings. Write %tfalloc {action}")
        else:
            getattr(self, f"_{action}")()

    @no_var_expand
    @cell_magic
    def tf_isolated(self, line: str, cell: str) -> None:
        settings = self._parse(line)
        settings.only(Scope.CELL.keys, "%%tf_isolated")
        self._need_isolation().run_cell(line, cell, settings)

    @no_var_expand
    @cell_magic("tfalloc")  # type: ignore[arg-type]
    def setup(self, line: str, cell: str) -> None:
        print(self._need_isolation().run_setup_cell(line, cell))

    def _parse(self, line: str) -> Settings:
        if self._isolation and ("{" in line or "$" in line):
            self._isolation.refresh()  # The variable may be only in a kept worker.
        return parse(line, self.shell.user_ns)

    def _show(self, options: str) -> None:
        from tfalloc_magic.notebook import status

        status.show(self.shell, options)
        if not options:
            print(this_process.describe())
            print(self._isolation.list_setup_cells() if self._isolation else "", end="")

    def _configure(self, line: str) -> None:
        settings = self._parse(line)
        settings.only(Scope.KERNEL.keys, "%tfalloc")
        if self._isolation and {"mem", "frac"} & {*settings.given()}:  # First, since it may refuse.
            self._isolation.resize(settings.over(this_process.in_force()))
        print(this_process.apply(Layer("user", settings)))
        if settings.isolate == "all":
            print(self._need_isolation().describe_routing())
        self.follow_settings(line)

    def follow_settings(self, line: str = "") -> None:
        """Applies the settings of isolation and of suspension."""
        settings = this_process.in_force()
        if settings.isolate == "all" or self._isolation:
            self._need_isolation().follow_settings(settings, line)
        if settings.suspend is not None or self._suspends:
            self._follow_suspend(replace(settings, suspend=settings.suspend or "off"))

    def _follow_suspend(self, settings: Settings) -> None:
        from tfalloc_magic.suspension import kernel

        self._suspends = True
        kernel.follow_settings(settings)
        if self._isolation:
            self._isolation.follow_suspend(settings)

    def _suspend(self) -> None:
        from tfalloc_magic.suspension.kernel import suspend_now

        print(suspend_now())

    def _resume(self) -> None:
        from tfalloc_magic.suspension.kernel import resume_now

        if line := resume_now():
            print(line)

    def _trim(self) -> None:
        self._tell_of_memory("trim", upkeep.trim_now)

    def _vars(self) -> None:
        self._tell_of_memory("vars", upkeep.list_variables)

    def _tell_of_memory(
        self, action: Literal["trim", "vars"], in_kernel: Callable[[], str]
    ) -> None:
        """Acts in the kept worker, and in the kernel unless only the worker is on a GPU."""
        of_worker = self._isolation and self._isolation.look_after_memory(action)
        if of_worker:
            print(f"The kept worker:\n{of_worker}")
        if not of_worker or upkeep.holds_gpu():
            print("The kernel:\n" * bool(of_worker) + in_kernel())

    def _monitor(self) -> None:
        from tfalloc_magic.notebook.widget import close_monitor, show_monitor

        self._close_monitor = close_monitor
        show_monitor()

    def _release(self) -> None:
        if not (self._isolation and self._isolation.release()):
            print(_NO_WORKER)

    def _reset(self) -> None:
        if self._isolation:
            self._isolation.reset()
        print(this_process.apply(Layer("reset")))
        self.follow_settings()

    def close(self) -> None:
        """Releases the kept worker, and stops the live widget."""
        if self._isolation:
            self._isolation.close()
        if self._suspends:  # A suspended kernel stays so, and still resumes when it must.
            self._follow_suspend(Settings(suspend="off"))
        self._close_monitor()
        for undo in self._undo:
            undo()


TfallocMagics.tfalloc.__doc__ = help.TFALLOC
vars(TfallocMagics)["setup"].__doc__ = help.TFALLOC
TfallocMagics.tf_isolated.__doc__ = help.TF_ISOLATED


def load(shell: Any) -> None:
    """Adds the magics, and applies an administrator's defaults."""
    tracker.attach(shell)
    magics = TfallocMagics(shell)
    shell.register_magics(magics)
    lifecycle.prepare_kernel()
    try:
        for notice in this_process.apply(Layer("defaults")).notices:
            say(notice)
        magics.follow_settings()
    except ValueError as error:  # An administrator's slip must not stop the extension loading.
        say(f"The defaults do not apply: {error}")


def unload(shell: Any) -> None:
    """Removes the magics, and the patches to other libraries that can safely go."""
    shell.magics_manager.registry["TfallocMagics"].close()  # A held worker makes this fail.
    del shell.magics_manager.registry["TfallocMagics"]
    shell.magics_manager.magics["line"].pop("tfalloc")
    shell.magics_manager.magics["cell"].pop("tf_isolated")
    shell.magics_manager.magics["cell"].pop("tfalloc")
    tracker.detach()
    patches.uninstall()
