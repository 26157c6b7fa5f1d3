"""The records that the messages in protocol.py hold, and the form of other libraries' data."""

import json
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.frontend import Frontend


def as_plain_data(value: Any) -> Any:
    """Returns a copy of another library's data that is made of built-in types alone."""
    return json.loads(json.dumps(value, default=lambda v: [*v] if type(v) is set else str(v)))


@dataclass
class TemplateOptions:
    """What a template is started with, on its command line."""

    owner: int
    control: int
    """The descriptor of its end of the control channel."""
    frontend: Frontend
    sys_path: list[str] | None
    """None for another interpreter, which keeps its own."""
    site: str | None
    """The folder that `path=` names."""
    idle_limit: float
    frameworks: list[str]
    """The modules to import ahead of any cell."""


@dataclass(frozen=True)
class Devices:
    """What a worker cannot change once it has listed its GPUs."""

    mask: str | None
    hardware: str
    """The models of the GPUs, by which compiled programs are cached."""


@dataclass
class ShellState:
    """How an IPython shell is set up or, on the way back, what a cell changed in that."""

    magics: list[tuple[str, str]]
    """The name and line of each magic to replay."""
    options: dict[str, Any]
    compiler_flags: int
    """The `from __future__` imports."""
    cell_numbers: dict[str, int]
    inline_backend: dict[str, Any] = field(default_factory=dict)
    history: list[str] | None = None
    """None if the cell does not read it."""
    own_magics: list[tuple[str, str, str]] = field(default_factory=list)
    """The kind, name and variable of each of the notebook's own magics that the cell uses."""


@dataclass
class CellContext:
    """The cell on whose behalf a worker runs code."""

    count: int = 0
    parent: dict[str, Any] = field(default_factory=dict)
    """Jupyter's request. An Output widget captures by its id."""
    shell: ShellState | None = None
    """None where nothing is displayed: in a script, and in a task of a sweep."""


@dataclass
class ErrorReport:
    """An error in the user's code."""

    name: str
    text: str
    traceback: list[str] | None = None
    """As IPython formatted it. None for a call, and for a UsageError, which shows none."""
