"""Refuses a cell whose `in=` or `out=` is misspelt, before it has run."""

import ast
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer import analysis
from tfalloc_magic.transfer.sync.variables import read_through_functions, variables_in

# Code that binds names which it does not spell out, as IPython has turned it into Python.
_BINDS_UNSEEN = re.compile(r"import\s*\*|run_line_magic\('(run|store|pylab|load_ext|macro)'")
_GLOBAL = re.compile(r"\bglobal[ \t]+([\w, \t]+)")


def misspelling(
    settings: Settings, source: str, namespace: dict[str, Any], history: Iterable[str]
) -> SettingsError | None:
    """Returns the error for a name that cannot be meant. In doubt, there is none.

    `source` is the cell as Python, and `history` has the earlier cells, whose functions may bind
    variables too.
    """
    for name in settings.inputs or ():
        if name not in namespace:
            return _error(f"in={name}: there is no such variable", name, variables_in(namespace))
    if not (unknown := [name for name in settings.outputs or () if name not in namespace]):
        return None
    usage = analysis.of_source(source)
    reads = read_through_functions(usage.reads, namespace)
    if not parses(source):  # Its own error is the better one.
        return None
    if analysis.ANY_VALUE in reads or _BINDS_UNSEEN.search(source):
        return None
    declared = " ".join(names for text in (source, *history) for names in _GLOBAL.findall(text))
    # What a magic binds, as `%%capture shown` does, counts among the reads.
    possible = usage.binds | usage.reads | set(re.findall(r"\w+", declared))
    for name in unknown:
        if name not in possible:
            known = usage.binds | variables_in(namespace).keys()
            return _error(f"out={name}: the cell makes no such variable", name, known)
    return None


def parses(source: str) -> bool:
    """Tells whether a cell is free of syntax errors."""
    try:
        compile(source, "<cell>", "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    except RecursionError:
        pass
    return True


def _error(problem: str, name: str, known: Collection[str]) -> SettingsError:
    near = get_close_matches(name, known, 1)
    return SettingsError(
        f"{problem}{f'; did you mean {near[0]}?' if near else '.'} Nothing has run."
    )
