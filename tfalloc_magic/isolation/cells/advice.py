"""Tells the user what is wrong with an isolated cell.

Before the cell runs, `misspelling` finds a name in `in=` or `out=` that cannot be meant. After an
error, `hint_for` says when isolation was the likely cause, and what to do about that.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.isolation.values import analysis, left_behind
from tfalloc_magic.isolation.values.analysis import read_through_functions, variables_in
from tfalloc_magic.isolation.workers.protocol import ErrorReport
from tfalloc_magic.settings import Settings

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
    if not analysis.parse(source):  # The syntax error says more.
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


def _error(problem: str, name: str, known: Collection[str]) -> SettingsError:
    near = get_close_matches(name, known, 1)
    return SettingsError(
        f"{problem}{f'; did you mean {near[0]}?' if near else '.'} Nothing has run."
    )


_UNDEFINED = re.compile(r"(?:name|variable) '(\w+)' is not defined|^'(\w+)'$")
_NO_MODULE = re.compile(r"^No module named '([\w.]+)'")


def hint_for(error: ErrorReport, was_not_sent: Callable[[str], bool]) -> str | None:
    """Returns advice if the kernel has what the worker lacked, or may have."""
    undefined = _UNDEFINED.search(error.text)
    where = "\n".join(error.traceback or ())
    # A KeyError counts only if a namespace was the dict.
    looked_up = error.name != "KeyError" or re.search("globals|f_locals|user_ns|__dict__", where)
    if undefined and looked_up and was_not_sent(name := undefined[1] or undefined[2]):
        return (
            f"The notebook has a variable {name}, but nothing in the cell's code told that it "
            f"needs it. Add it to the first line: %%tf_isolated in={name}"
        )
    if (absent := _NO_MODULE.search(error.text)) and _was_made_here(absent[1]):
        return (
            f"The kernel has a module {absent[1]} that no import finds. {left_behind.SETUP_ADVICE}"
        )
    suspects = [
        place
        for place, package in left_behind.suspects.items()
        if re.search(rf"\b{package}\b", error.text) or re.search(f"/{package}[/.]", where)
    ]
    if suspects:
        return (
            f"An earlier cell changed {', '.join(suspects[-3:])}, which stayed in that cell's "
            f"process. If this cell relies on it: {left_behind.SETUP_ADVICE}"
        )
    return None


def _was_made_here(name: str) -> bool:
    """Tells whether the kernel's code has put a module into `sys.modules` under this name."""
    module = sys.modules.get(name)
    return module is not None and getattr(getattr(module, "__spec__", None), "name", "") != name
