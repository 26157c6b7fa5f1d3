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
from typing import Any, NamedTuple, NoReturn, TypeVar

from tfalloc_magic.errors import TravelError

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

    @property
    def has_buffers(self) -> bool:
        """False for an array whose content is unchanged, which comes without its buffer."""
        return len(self.buffers) >= self.content.head_buffers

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


def kind_of(cls: type) -> str:
    """Returns what a message calls the instances of a class: its nearest public name."""
    names = (parent.__name__ for parent in cls.__mro__[:-1] if parent.__name__[:1] != "_")
    return next(names, cls.__name__.strip("_"))


# The steps that the loader at work has yet to run.
finishers: ContextVar[list[Callable[[], object]]] = ContextVar("finishers")


def finish_later(step: Callable[[], object]) -> None:
    """Runs a step once the objects around the one being filled are complete."""
    finishers.get().append(step)


# Placeholders: what a variable gets if its value could not be transferred

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OPERATIONS = (
    *(side + name for name in _BINARY.split() for side in ("", "r")),
    "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "int", "float", "round", "call", "len",
    "iter", "next", "contains", "getitem", "setitem", "delitem", "enter", "exit", "array",
    "instancecheck", "subclasscheck",
)  # fmt: skip
_ADVICE = (
    "Make it in the cell that uses it, or run both cells in one worker with `%%tf_isolated keep`."
)


class StandInError(TravelError, TypeError):
    """The use of an absent value. Code that merely tries `len(value)` expects a TypeError."""


class StandInAttributeError(TravelError, AttributeError):
    """The use of an absent value's attribute. As an AttributeError, it leaves `hasattr` usable."""


# Users know these errors by their base. Pickle still finds each by its qualified name.
StandInError.__name__ = StandInAttributeError.__name__ = TravelError.__name__


def with_operators(find: Callable[[Any, str], Any]) -> Callable[[type], Any]:
    """Gives a class every operator, each of which calls what `find(self, "__name__")` returns.

    Python does not look operators up through `__getattr__`.
    """

    def method(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: find(self, name)(*args, **kwargs)

    def decorate(cls: type) -> type:
        for name in _OPERATIONS:
            setattr(cls, f"__{name}__", method(f"__{name}__"))
        return cls

    return decorate


def _refuse(placeholder: Any, *arguments: object) -> NoReturn:
    raise StandInError(placeholder._explanation())


@with_operators(_refuse)
class Placeholder:
    """A value that stayed in another process. Using it raises an error that says why.

    One with the attribute `closed` stands for a file, a connection or the like. It is false, and
    closing it does nothing, so that the object which holds it can tidy up and open another.
    """

    __slots__ = ("__weakref__", "_parts")
    _parts: tuple[str, str, dict[str, Any], str]
    """The name of the value's type, the reason, the attributes that can be read, and advice."""

    def __init__(
        self, kind: str, why: str, attributes: dict[str, Any] | None = None, advice: str = _ADVICE
    ) -> None:
        object.__setattr__(self, "_parts", (kind, why, attributes or {}, advice))

    def _reword(self, edit: Callable[[str], str], advice: str) -> None:
        """Edits the reason and replaces the advice, once the end of the worker has dated them."""
        kind, why, attributes, _ = self._parts
        object.__setattr__(self, "_parts", (kind, edit(why), attributes, advice))

    def _explanation(self) -> str:
        kind, why, _, advice = self._parts
        return f"This {kind} stayed in another process: {why.rstrip('.')}. {advice}"

    def __repr__(self) -> str:
        return f"<placeholder for a {self._parts[0]} that was not transferred: {self._parts[1]}>"

    def __getattr__(self, name: str) -> Any:
        if name != "_parts" and name in self._parts[2]:
            return self._parts[2][name]
        if name in ("close", "flush") and not self:
            return lambda *args, **kwargs: None
        raise StandInAttributeError(self._explanation())

    def __bool__(self) -> bool:
        return not self._parts[2].get("closed")

    __setattr__ = __reduce_ex__ = _refuse
