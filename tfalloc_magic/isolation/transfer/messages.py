"""Every message between the two ends of a transfer.

A message names objects by their keys in `SharedObjects`. The records of the objects that the other
end lacks go with it, as rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfalloc_magic.isolation.state.process_state import State
from tfalloc_magic.isolation.state.setup_cells import SetupCell
from tfalloc_magic.isolation.values import hashing
from tfalloc_magic.isolation.values.buffers import Unpacked
from tfalloc_magic.isolation.values.records import Placeholder

Keys = Mapping[str, int]
"""The keys of objects, by their names."""
_NONE: Mapping[str, Any] = {}


class Row(NamedTuple):
    """One record. It is sent as a plain tuple, as is its content, which pickles faster."""

    key: int
    content: tuple[Any, ...]
    links: list[int]
    buffers: int
    """How many of the payload's next buffers are this record's."""
    replaced: bool
    """Whether the receiver's object cannot be updated, and must be built anew."""
    parked: bool
    """Whether the sender has the object only as a record."""


class Inputs(NamedTuple):
    """What a worker needs in order to run code, be it a cell or a call."""

    variables: Keys
    registered: Keys
    """The objects that frameworks know by name, and those of `state/carried.py`."""
    modules: list[str]
    """The modules to import first."""
    state: State
    setup_cells: list[SetupCell]
    users_modules: list[str]
    """The user's modules of which the sender has a state, whether or not that is sent."""
    hash_sample: int = hashing.SAMPLE


class CellInputs(NamedTuple):
    """The kernel's message before a cell."""

    inputs: Inputs
    unread: set[str]
    """The variables that the cell does not name, and whose failure so needs no notice."""
    stubs: dict[str, str]
    """The kind of each parked variable that goes by name only."""
    forced: set[str]
    """The names for which the kernel's value wins over one that the worker has not returned."""
    deleted: set[str]
    untouched: list[int]
    """The keys of the batches that the cell cannot reach."""


class CellOutputs(NamedTuple):
    """A worker's message with what its cells have bound, changed and deleted."""

    modules: list[str]
    """The submodules that the worker has imported since its last message."""
    state: State
    final: bool
    variables: Keys = _NONE
    registered: Keys = _NONE
    deleted: Sequence[str] = ()
    result: int | None = None
    losses: Sequence[str] = ()
    """In a final message, the notices about what does not survive the worker."""
    stranded: Sequence[str] = ()
    """The variables that cannot be transferred, and that last only as long as the worker."""
    withheld: Mapping[str, str] = _NONE
    """The variables that did not go whole this time, each with the reason."""
    forgotten: Sequence[int] = ()
    """The keys of the objects that no variable holds any more."""
    costliest: tuple[float, str] = 0, ""
    """The seconds that the slowest variable to transfer costs, about, and its name."""
    is_complete: bool = False
    """Whether the kernel, once it has committed this, has every variable as the worker has it."""


def withheld_from(unpacked: Unpacked) -> dict[str, str]:
    """Returns the variables that a worker's message lacks, each with the reason."""
    message: CellOutputs = unpacked[0][0]
    return dict(message.withheld)


class Receipt(NamedTuple):
    """What became of a worker's values in the kernel."""

    notices: list[str]
    losses: list[str]
    """The notices that hold only if the worker now ends."""
    placeholders: list[Placeholder]
    """The placeholders that the worker's end has made permanent."""
    undelivered: dict[str, str]
    """The variables that only the worker has in full, each with the reason."""
    missed: list[int]
    """The keys of the objects that could not be updated."""
    worker_stays: bool


class Call(NamedTuple):
    """A caller's message."""

    inputs: Inputs
    arguments: Keys
    """The function, the positional arguments and the keyword ones, by their names in notices."""
    keywords: list[str]


class Result(NamedTuple):
    """A worker's answer to a call. For an error, the value is what `describe_error` returns."""

    key: int
    notices: list[str]


class Raised(NamedTuple):
    """One error of a chain, with what is needed to imitate it if it cannot be built."""

    error: object
    ancestry: tuple[tuple[str, str], ...]
    """The module and name of its class, and of each ancestor."""
    text: str
    traceback: dict[str, Any] | None
    sources: list[object]
    """The texts of the cells in the traceback, which enter `linecache` as they arrive."""
    cause: int
    """Like `context`, the id that the other error, or None, had in the worker."""
    context: int
    suppress_context: bool
