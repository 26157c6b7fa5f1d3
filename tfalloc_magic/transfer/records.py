"""The form in which an object travels, and in which a parked one rests.

Every object with an identity becomes one record: a small pickle in which other such objects
are only links. So sharing survives, depth costs no recursion, a change or a failure concerns
one object, and a graph can be loaded in part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

FROZEN = 1 << 0  # Never changes, so it is encoded once.
NEEDS_FRAMEWORK = 1 << 1  # Building it would start TensorFlow or take a GPU, so it is parked.
ARRAY = 1 << 2  # New content can be copied into the existing object.
VIEW = 1 << 3  # An array on another array's memory.
SCATTERED = 1 << 4  # An array whose memory is laid out differently at the two ends.
TENSOR = 1 << 5  # An array in the kernel, a tensor in a worker.
IMPORT = 1 << 6  # Found by name, so it may be loaded on first use.
MODULE = 1 << 7
TOLERANT = 1 << 8  # Can be constructed from parked values.
NEEDS_ALL_PARTS = 1 << 9  # A library's object, of no use if a part of it is missing.
CONTAINER = 1 << 10
FAILED = 1 << 11  # Stands for an object that could not be encoded.

UNSET: Any = object()
T = TypeVar("T")


class Label(NamedTuple):
    """What a stand-in shows."""

    kind: str
    detail: str = ""
    always_true: bool = True

    def __str__(self) -> str:
        return f"{self.kind} {self.detail}".strip()


class Reduction(NamedTuple):
    """`obj = make(*args)`, then `fill(obj, state)`, which also brings an old `obj` up to date."""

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
    """A record without its links and buffers. Plain data, so it is pickled as it is."""

    flags: int
    head: bytes  # Pickled (make, args).
    body: bytes = b""  # Pickled (fill, state).
    head_links: int = 0  # How many of the links, and of the buffers, the head uses.
    head_buffers: int = 0
    label: Label | None = None
    reads: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    exposed: Mapping[str, int] | None = None


class Record:
    """Links are other records or live objects. `value` is set once it has been built here."""

    __slots__ = ("__weakref__", "buffers", "content", "links", "problem", "stand_in", "value")

    def __init__(self, content: Content, links: list[Any], buffers: list[memoryview]) -> None:
        self.content = content
        self.links = links
        self.buffers = buffers
        self.value: Any = UNSET
        self.problem = ""  # Why it could not be built here.
        self.stand_in: Callable[[], Any] | None = None  # Weak, so that `del` frees at once.

    def size(self) -> int:
        """The bytes that rest in this record and in those that it reaches."""
        seen, stack, total = {self}, [self], 0
        while stack:
            record = stack.pop()
            total += len(record.content.head) + len(record.content.body)
            total += sum(buffer.nbytes for buffer in record.buffers)
            fresh = {link for link in record.links if type(link) is Record} - seen
            seen |= fresh
            stack += fresh
        return total


class NotTransferable(Exception):
    """A value cannot leave its process. `why` says so, and what to do.

    The value's placeholder can still answer for the `attributes`.
    """

    def __init__(self, why: str, **attributes: Any) -> None:
        super().__init__(why)
        self.attributes = attributes


class AlreadyClosed(NotTransferable):
    """A spent object, such as a closed file, whose loss needs no notice."""


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


finishers: ContextVar[list[Callable[[], object]]] = ContextVar("finishers")


def finish_later(step: Callable[[], object]) -> None:
    """For a `fill` that needs the objects around it to be complete."""
    finishers.get().append(step)
