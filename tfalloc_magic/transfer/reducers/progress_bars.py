"""Transfers tqdm's progress bars, which callbacks such as `TqdmCallback` keep between cells.

The other process makes a bar with the same options and count. It draws nothing until it is used.
"""

import sys
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.records import AlreadyClosed, NotTransferable, Reduction

# Other bars draw in a window or post to a service, and a subclass may take other arguments.
_MODULES = ("tqdm.std", "tqdm.asyncio", "tqdm.notebook", "tqdm.auto")
_OPTIONS = (
    "leave", "ncols", "nrows", "mininterval", "maxinterval", "ascii", "unit", "unit_divisor",
    "smoothing", "bar_format", "colour",
)  # fmt: skip
_PROGRESS = ("n", "total", "initial", "desc", "postfix", "unit_scale", "start_t", "iterable")
_SOON = 1e-9
"""A delay that keeps a bar from being drawn as it is made, and is too short to do anything else."""


class _AbsentIterator(Iterator[Any]):
    """What a closed bar loops over, in place of the iterator that it had."""

    def __next__(self) -> Any:
        raise TravelError("This bar's iterator stayed in another process. Make a new bar.")


def reduce(bar: Any) -> Reduction:
    """Reduces a bar to its options and its progress."""
    if type(bar).__module__ not in _MODULES:
        refusal = AlreadyClosed if bar.disable else NotTransferable
        raise refusal("this kind of progress bar belongs to its process", n=bar.n)
    progress = {name: getattr(bar, name) for name in _PROGRESS if hasattr(bar, name)}
    if bar.disable:
        if isinstance(bar.iterable, Iterator):  # Its loop has ended, so it is worth no notice.
            del progress["iterable"]
        return Reduction(_make, (type(bar),), _fill, (None, progress))
    options = {name: getattr(bar, name) for name in _OPTIONS}
    options["file"] = sys.stdout if bar.fp == sys.stdout else None
    return Reduction(_make, (type(bar),), _fill, (options, progress))


def _make(cls: Any) -> Any:
    """Returns a closed bar, which `_fill` may open. So closing one is a change of its state."""
    bar = cls(disable=True)
    bar.iterable = _AbsentIterator()
    return bar


def _fill(bar: Any, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
    """Sets a bar's progress, and opens or closes it. A closed bar has no options."""
    options, progress = state
    if options and bar.disable:
        bar.__init__(total=progress["total"], delay=_SOON, **options)
    vars(bar).update(progress)
    if not bar.disable:
        # tqdm takes such a bar for one that it has never drawn, and so closes it in silence.
        bar.last_print_t, bar.last_print_n = bar.start_t - 1, bar.n
    if not options:
        bar.close()
