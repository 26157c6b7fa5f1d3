"""Defines the magics for a system without workers. Their cells run as ordinary cells."""

from typing import Any

from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class, no_var_expand

from tfalloc_magic.notebook import help
from tfalloc_magic.settings import Scope, parse
from tfalloc_magic.settings.readers import is_off
from tfalloc_magic.system import platforms


@magics_class
class PortableMagics(Magics):
    """The magics of one shell."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.stop_guarding = help.guard_headings(shell)

    @no_var_expand
    @line_cell_magic
    def tfalloc(self, line: str, cell: str | None = None) -> None:
        if cell is not None:
            self._run(cell)
            return
        action, rest = help.find_action(line)
        if action == "status":
            from tfalloc_magic.notebook import status

            status.show(self.shell, rest)
        elif action == "monitor":
            from tfalloc_magic.notebook.widget import close_monitor, show_monitor

            close_monitor() if is_off(rest) else show_monitor()
        elif action == "help":
            print(help.TFALLOC)
        elif action == "doctor":
            print(platforms.LIMITS)
        elif action is None:
            # A slip shows here, and not only later on the machine that has the GPUs.
            parse(line, self.shell.user_ns).only(Scope.KERNEL.keys, "%tfalloc")

    @no_var_expand
    @cell_magic
    def tf_isolated(self, line: str, cell: str) -> None:
        self._run(cell)

    def _run(self, cell: str) -> None:
        """Serves a call from code. `_drop_heading` sees a typed cell first."""
        self.shell.ex(self.shell.transform_cell(cell))


PortableMagics.tfalloc.__doc__ = f"{platforms.LIMITS}\n\n{help.TFALLOC}"
PortableMagics.tf_isolated.__doc__ = f"{platforms.LIMITS}\n\n{help.TF_ISOLATED}"


def _drop_heading(lines: list[str]) -> list[str]:
    """Makes a cell of ours an ordinary one, which can await, and show its last expression."""
    if not (lines and help.HEADING.match(lines[0])):
        return lines
    # A comment keeps the lines' numbers, but another cell magic must come first.
    has_magic = "".join(lines[1:]).lstrip().startswith("%%")
    return (
        "".join(lines[1:]).lstrip().splitlines(True) if has_magic else [f"# {lines[0]}", *lines[1:]]
    )


def load(shell: Any) -> None:
    """Adds the magics, and says what they cannot do here."""
    shell.register_magics(PortableMagics(shell))
    shell.input_transformers_cleanup.append(_drop_heading)
    platforms.say_limits()


def unload(shell: Any) -> None:
    """Removes the magics."""
    shell.input_transformers_cleanup.remove(_drop_heading)
    shell.magics_manager.registry.pop("PortableMagics").stop_guarding()
    for kind, name in (("line", "tfalloc"), ("cell", "tfalloc"), ("cell", "tf_isolated")):
        del shell.magics_manager.magics[kind][name]
