"""Uses the private attributes of a shell and of a widget, each with a fallback."""

import sys
from typing import Any, cast

import IPython

from tfalloc_magic.private_names import Attribute, optional

FILENAME_MAP = Attribute("IPython's CachingCompiler", "_filename_map")
INSPECT = Attribute("IPython's InteractiveShell", "_inspect")
SHOW_TRACEBACK = Attribute("IPython's InteractiveShell", "_showtraceback")
VIEW_COUNT = Attribute("ipywidgets.Widget", "_view_count")
"""How often the browser shows a widget. It counts only once this is set to a number."""


def cell_numbers(shell: Any) -> dict[str, int]:
    """Returns the shell's own table of the execution count for each cell's file name."""
    if IPython.version_info < (8,):  # Its own tracebacks name files too.
        return {}
    with optional("tracebacks from a worker name files in place of cells"):
        return cast(dict[str, int], FILENAME_MAP(shell.compile))
    return {}


def show_traceback(shell: Any, name: str, text: str, lines: list[str]) -> None:
    """Shows an error that is already formatted. The public method formats it again."""
    with optional("errors that a worker's callbacks raise are shown as plain text"):
        SHOW_TRACEBACK(shell)(type(name, (Exception,), {}), text, lines)
        return
    print(*lines, sep="\n", file=sys.stderr)
