"""The form in which an object is transferred, and in which a parked one is kept.

Every object with an identity becomes one record: a small pickle in which other such objects are
only links. So sharing survives, depth costs no recursion, a change or a failure concerns one
object, and a graph can be loaded in part.

A record's head makes the object, and its body fills in the state. A change in the body can be
applied to the existing object. A change in the head needs a new one.
"""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

FROZEN = 1 << 0  # Never changes, so it is encoded once.
NEEDS_FRAMEWORK = 1 << 1  # Building it would load a framework or take a GPU, so it is parked.
ARRAY = 1 << 2  # New content can be copied into the existing object.
SCATTERED = 1 << 3  # An array whose memory is laid out differently at the two ends.
TENSOR = 1 << 4  # An array in the kernel, a tensor in a worker.
IMPORT = 1 << 5  # Found by name, so it may be loaded on first use.
MODULE = 1 << 6  # An IMPORT that is a module.
TOLERANT = 1 << 7  # Can be constructed from parked values.
NEEDS_ALL_PARTS = 1 << 8  # A library's object, of no use if a part of it is missing.
CONTAINER = 1 << 9  # Holds the user's values, and is of use without some of them.
FAILED = 1 << 10  # Stands for an object that could not be encoded.
CLOSED = 1 << 11  # FAILED, and a file, connection or the like, whose placeholder is a closed one.
OWNED = 1 << 12  # A temporary folder that the sender is to delete, until it hands that over.
WITHHELD = 1 << 13  # FAILED only for now: for lack of memory, say, or by an interrupt.

UNSET: Any = object()  # No value, where None is a value.
T = TypeVar("T")


class Summary(NamedTuple):
    """What a parked value can show of itself."""

    base: str  # The dotted name of the nearest class that can be imported.
    names: tuple[str, ...]  # The public attributes that this class lacks.
    values: Mapping[str, Any]  # Those that are numbers, texts and the like.


class Label(NamedTuple):
    """The few words by which a stand-in describes its value."""

    kind: str
    detail: str = ""
    always_true: bool = True  # False if `bool` or `==` depends on the content.
    summary: Summary | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class Reduction(NamedTuple):
    """A reducer's recipe for an object: `obj = make(*args)`, then `fill(obj, state)`.

    `fill` must also be able to bring an existing object up to date.
    """

    make: Callable[..., Any]
    args: tuple[Any, ...]
    fill: Callable[[Any, Any], object] | None = None
    state: Any = None
    flags: int = 0
    label: Label | None = None
    reads: tuple[str, ...] = ()  # The notebook's variables that its code reads.
    words: tuple[str, ...] = ()  # The attribute names in its code.
    exposed: Mapping[str, Any] | None = None  # Attributes that stay usable while it is parked.


class Content(NamedTuple):
    """A record without its links and buffers. It is plain data, and is pickled as it is."""

    flags: int
    head: bytes  # Pickled (make, args).
    body: bytes = b""  # Pickled (fill, state).
    head_links: int = 0  # How many of the links, and of the buffers, the head uses.
    head_buffers: int = 0
    label: Label = Label("value")
    reads: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    exposed: Mapping[str, int] | None = None  # Positions among the links.


class Record:
    """One encoded object. Its links are other records or live objects.

    `value` is set once the object has been built in this process.
    """

    __slots__ = ("__weakref__", "buffers", "content", "links", "problem", "stand_in", "value")

    def __init__(self, content: Content, links: list[Any], buffers: list[memoryview]) -> None:
        self.content = content
        self.links = links
        self.buffers = buffers
        self.value: Any = UNSET
        self.problem = ""  # Why it could not be built here.
        self.stand_in: Callable[[], Any] | None = None  # Weak, so that `del` frees at once.

    def size(self) -> int:
        """Returns the number of bytes in this record and in those that it reaches."""
        seen, stack, total = {self}, [self], 0
        while stack:
            record = stack.pop()
            total += len(record.content.head) + len(record.content.body)
            total += sum(buffer.nbytes for buffer in record.buffers)
            fresh = {link for link in record.links if type(link) is Record} - seen
            seen |= fresh
            stack += fresh
        return total


class StandIn:
    """The base of the objects that take the place of a record's value until it is built.

    Test for it with `issubclass(type(obj), StandIn)`: `isinstance` would ask a proxy for its
    `__class__`, which can run any code.
    """

    __slots__ = ()
    _record: Record


class Absent:
    """The base of a placeholder, by which a reducer knows that a part has not arrived."""

    __slots__ = ()


def canonical(link: Any) -> Any:
    """Returns the live object behind a stand-in or a record, or the record if there is none."""
    if issubclass(type(link), StandIn):
        link = link._record
    return link.value if type(link) is Record and link.value is not UNSET else link


class NotTransferable(Exception):
    """A reducer's refusal of a value that cannot leave its process.

    `why` is a clause that gives the reason and any remedy. The value's placeholder will still have
    the `attributes`.
    """

    def __init__(self, why: str, **attributes: Any) -> None:
        super().__init__(why)
        self.attributes = attributes


class AlreadyClosed(NotTransferable):
    """The refusal of a spent object, such as a closed file, whose loss needs no notice."""


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class. The bound lets go of classes that a notebook defines again."""
    return functools.lru_cache(maxsize=4096)(function)


def package_of(module: object) -> str:
    """Returns the top-level package of a module's name. A `__module__` need not be a string."""
    return module.partition(".")[0] if isinstance(module, str) else ""


# The list of the loader that is at work.
finishers: ContextVar[list[Callable[[], object]]] = ContextVar("finishers")


def finish_later(step: Callable[[], object]) -> None:
    """Runs a step once the objects around the one being filled are complete."""
    finishers.get().append(step)
