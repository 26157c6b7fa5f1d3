"""Tells which batches a cell cannot touch, so that neither end need compare them.

Comparing is quick, but takes longer the more objects there are. It is only ever put off: the next
cell that may touch a batch finds the changes at both ends, and so does a worker's last return.
"""

import builtins
from collections.abc import Collection, Mapping
from typing import Any

from tfalloc_magic.transfer.analysis import Usage
from tfalloc_magic.transfer.sync.shared_objects import SharedObjects
from tfalloc_magic.transfer.sync.visited import VisitedGraph

# Those that lead to no object but their arguments.
_HARMLESS = {
    name for name, value in vars(builtins).items() if getattr(value, "__module__", "") == "builtins"
} - {"__import__", "breakpoint", "dir", "eval", "exec", "globals", "locals", "vars"}


def untouched_batches(
    shared: SharedObjects,
    read: VisitedGraph,
    usage: Usage,
    in_step: Mapping[str, Any],
    bound: Collection[str],
) -> list[int]:
    """Returns the keys of the batches that a cell cannot reach. In doubt, it can reach all.

    `read` has visited what the cell reads. `in_step` has the variables that are known to be the
    same in the worker, and `bound` the names that its cells have bound.
    """
    if not shared.batches or usage.imports:
        return []
    is_known = all(n in in_step or (n in _HARMLESS and n not in bound) for n in read.reads)
    if not (is_known and read.is_closed()):
        return []
    return [entry.key for entry in shared.batches if entry.shared and not read.has_visited(entry)]
