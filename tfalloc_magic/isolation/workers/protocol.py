"""Every message between an owner (a kernel or script), its template and its workers.

    owner ── control ──> template    Fork; Connect, in borrowing.py
    owner <─ lifeline ─> template    MarkBusy, Signal; Exited, once all of a worker is reaped
    owner <─ channel ──> worker      the requests below, which are answered in order
    owner <─ pipes ───── worker      Printed

    Request               Answer
    Start                 Ready
    RunCell               Started, then CellFinished
    RunCall               Started, Finished, then Values
    Collect               Values, to which the owner says Committed, Declined or Exit
    Preview               Forecast
    Inspect, CommEvent    Started, then Answer
    AskBusy, SetSuspend   Answer
    Prepare, SetLabel     none
    Exit                  none; the template sends Exited

A worker sends `Hello` first, and `Failed` in place of an answer that it cannot give. At any time it
may send `Published`, `Prompt`, `RunMagic`, `WantVariable`, `WantTemplate`, `ReleaseWanted`,
`Imported` or `ReservesItself`.

Messages are pickled. The two ends may have different libraries and versions of Python, so a field
holds only built-in types and this package's own: see `as_plain_data`.
"""

import json
import signal
import sys
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.gpus.registry import Role
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.system.frontend import Frontend

# The records that messages hold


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
    advice: str | None = None
    """What to do, if a cell has run out of GPU memory."""


def report_of(error: BaseException, traceback: list[str] | None = None) -> ErrorReport:
    """Describes an error, even one whose `__str__` fails."""
    try:
        text = as_plain_data(str(error))
    except Exception:
        text = ""
    return ErrorReport(type(error).__name__, text, traceback)


NUDGE = signal.SIGWINCH
"""Has a worker's `Watchdog` look at its transfer. The rest of its group ignores the signal."""


class Message:
    """The base of all messages."""

    @property
    def fds(self) -> list[int]:
        """The descriptors that go with the message, which owns them until it is posted."""
        return []


@dataclass
class _Carrier(Message):
    payload: Payload

    @property
    def fds(self) -> list[int]:
        return self.payload.fds


# Between an owner and its template


@dataclass
class Fork(Message):
    """Asks for a new worker, on these descriptors: channel, stdout, stderr and lifeline."""

    descriptors: list[int]

    @property
    def fds(self) -> list[int]:
        return self.descriptors


class MarkBusy(Message):
    """Says that a spare has been given work, so that the template must stay."""


@dataclass
class Signal(Message):
    """Asks for a signal to the worker's process group."""

    number: int


@dataclass
class Exited(Message):
    """Says that the worker and its descendants are gone. It is always the last event."""

    code: int | None
    """Negative for a signal. None if the template ended, or could not fork."""
    log: str = ""
    """The worker's crash log or, with no `code`, the end of the template's output."""
    template_status: int | None = None
    reason: str = ""
    """The whole explanation, where Slurm ended the job."""


# From an owner to a worker


@dataclass
class Prepare(Message):
    """Lets a spare work ahead, and list the `devices` that its cell will likely want."""

    devices: Devices | None


@dataclass
class Start(Message):
    """Gives a worker its owner's surroundings, and its share."""

    environment: dict[str, str | None]
    """The variables that differ from the template's. None unsets one."""
    cwd: str
    argv: list[str]
    umask: int
    sys_path: list[str] | None
    hardware: str
    plan: Plan
    settings: Settings


@dataclass
class RunCell(_Carrier):
    """Runs a cell, after applying the inputs in the payload."""

    code: str
    heading: str
    """The magic's own line as a comment, which keeps the line numbers that the user sees."""
    context: CellContext
    wait: float | None = None
    """How long a suspended worker may queue for room."""


class MoreInputs(_Carrier):
    """Carries the variable for a `WantVariable`."""


@dataclass
class RunCall(_Carrier):
    """Calls the function in the payload."""

    context: CellContext


@dataclass
class Collect(Message):
    """Asks for what the cells have changed, in all variables or `only` in these."""

    only: tuple[str, ...] | None
    refusal: str = ""
    """Why the owner could not take the last `Values`, if it could not. The next must be smaller."""


class CollectFinal(Collect):
    """Asks for the changes for the last time, so that what cannot be transferred is named."""


class Preview(Collect):
    """Asks what `CollectFinal` would name, and for no values."""


@dataclass
class Drop(Message):
    """Deletes variables, or sets them to None. The answer is False if the worker is suspended."""

    names: dict[str, bool]


@dataclass
class Committed(Message):
    """Says that the last `Values` are in the notebook, but for the objects with these keys."""

    missed: list[int]


class Declined(Message):
    """Says that the last `Values` have been dropped, so that the next must repeat them."""


@dataclass
class Inspect(Message):
    """Calls `do_complete` or `do_inspect` of the worker's kernel."""

    method: str
    arguments: list[Any]


@dataclass
class CommEvent(Message):
    """Passes on the browser's `comm_msg` or `comm_close` for a widget of the worker."""

    kind: str
    message: dict[str, Any]
    buffers: list[bytes]


class AskBusy(Message):
    """Asks for the names of the threads, tasks and processes that are at work in the worker."""


@dataclass
class SetSuspend(Message):
    """Says when the worker suspends itself, or has it suspend or resume at once.

    With "fetch" it resumes only if it could not otherwise return its values.
    """

    settings: Settings
    action: Literal["follow", "suspend", "resume", "fetch"] = "follow"
    takes_turns: bool = True
    """Whether the worker also gives way to others, and has others give way."""
    python: str = field(default_factory=lambda: sys.executable)
    """The owner's interpreter, for the helpers of a worker that lacks NVML's bindings."""


@dataclass
class Upkeep(Message):
    """Has the worker trim, list its variables, or take the size of share in the settings."""

    action: Literal["trim", "vars", "sizes", "resize"]
    settings: Settings = field(default_factory=Settings)


@dataclass
class SetLabel(Message):
    """Changes what the monitor shows for the worker."""

    role: Role
    cell: int = 0
    release_at: int = 0
    waiting_for: str = ""


@dataclass
class Reply(Message):
    """Answers a `Question`. The value is None if nobody is there to type one."""

    id: str
    value: str | None = None


@dataclass
class Exit(Message):
    """Has the worker flush its files, run its exit handlers and end."""

    owner_ends: bool = False
    """Whether the owner is ending too, so that no later cell can need a temporary folder."""


# From a worker to its owner


@dataclass
class Hello(Message):
    """Says that the fork has succeeded."""

    pid: int


@dataclass
class Ready(Message):
    """Says that the worker keeps to this plan, and takes requests."""

    plan: Plan


@dataclass
class Started(Message):
    """Says that the inputs have arrived, and that the user's code can now be interrupted."""

    notices: list[str]


@dataclass
class Finished(Message):
    """Says that the user's code has ended."""

    error: ErrorReport | None


@dataclass
class CellFinished(Finished):
    """Says that a cell has ended, and what it did besides changing variables."""

    frontend_actions: list[dict[str, Any]]
    """Jupyter's "payloads": a page of help, the next cell's text, or an exit."""
    shell: ShellState
    late_variables: list[str] = field(default_factory=list)
    """Environment variables that the cell set after TensorFlow had read them."""


@dataclass
class Values(_Carrier):
    """Carries changed variables, or a call's result or error."""

    unfinished: list[str] = field(default_factory=list)
    """After `CollectFinal`, the work that will end with the worker."""
    notices: list[str] = field(default_factory=list)


@dataclass
class Forecast(Message):
    """Says what a release would end, the notices that it would give, and what it would withhold."""

    unfinished: list[str]
    losses: list[str]
    withheld: dict[str, str]


@dataclass
class Answer(Message):
    """Answers `Inspect`, `CommEvent`, `AskBusy` or `SetSuspend`."""

    value: Any


@dataclass
class Failed(Message):
    """Says that a request could not be carried out. The worker is otherwise well."""

    error: TfallocError


@dataclass
class Printed(Message):
    """Carries bytes from the worker's "stdout" or "stderr"."""

    stream: str
    data: bytes


@dataclass
class Published(Message):
    """Carries a message of Jupyter's IOPub channel, with its content and metadata as JSON."""

    kind: str
    content: bytes
    metadata: bytes
    buffers: list[bytes]


@dataclass
class Question(Message):
    """A message after which the worker waits for the `Reply` with the same id."""

    id: str = field(default_factory=lambda: uuid4().hex, kw_only=True)


@dataclass
class Prompt(Question):
    """Asks for `input()` or `getpass()`."""

    text: str
    password: bool


@dataclass
class RunMagic(Question):
    """Asks the kernel to run a line magic whose effect must outlive the worker."""

    name: str
    line: str


@dataclass
class WantVariable(Question):
    """Asks for a variable that the cell's code did not name. The value precedes the `Reply`."""

    name: str


class ReleaseWanted(Message):
    """Says that the user has clicked Release in the sidebar."""


@dataclass
class Imported(Message):
    """Names the frameworks that the worker has imported itself, as its template had not."""

    names: list[str]


@dataclass
class ReservesItself(Message):
    """Says that the worker keeps its own reservation from now on: it has suspended, or resized."""

    plan: Plan | None


# From the agent on a Slurm node, besides its worker's messages


@dataclass
class NodeAssigned(Message):
    """Says where the job runs."""

    host: str
    job: str


@dataclass
class Waiting(Message):
    """Says what the worker's start is waiting for."""

    what: str


@dataclass
class Memory(Message):
    """The bytes that a worker holds, each None if it is not known."""

    gpu: int | None = None
    host: int | None = None
