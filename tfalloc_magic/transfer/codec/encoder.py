"""Turns one object into one record, and decides what is a link and what is written inline.

A part with an identity that someone could observe becomes a link to a record of its own. The rest
is written inline, which is much quicker: immutable values, and parts that nothing else refers to.
"""

import contextlib
import gc
import inspect
import io
import pathlib
import pickle
import types
from typing import Any

import numpy as np

from tfalloc_magic import notices
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.codec.dispatch import DEFINITIONS, VALUES, Dispatcher
from tfalloc_magic.transfer.codec.ownership import ATOMS, CONTAINERS, NESTING, sole_owned
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.codec.watchdog import Abandoned, abandonable
from tfalloc_magic.transfer.records import (
    CLOSED,
    CONTAINER,
    FAILED,
    NEEDS_FRAMEWORK,
    WITHHELD,
    AlreadyClosed,
    Content,
    Label,
    NotTransferable,
    Record,
    Reduction,
    StandIn,
    canonical,
    package_of,
    per_class,
)
from tfalloc_magic.transfer.reducers import arrays, definitions, handles, instances, modules
from tfalloc_magic.transfer.wire.shortages import shortage

_BY_NAME = (*DEFINITIONS, types.BuiltinFunctionType)
_ALWAYS_LINKED = (
    *DEFINITIONS, StandIn, types.ModuleType, types.CodeType, types.CellType, definitions.Source,
    arrays.HostTensor,
)  # fmt: skip
# A container this long is data, whose unshared rows need no identity of their own.
_BULK = 1000
_EMPTY: dict[type, bytes] = {cls: pickle.dumps((cls, ()), 5) for cls in CONTAINERS}
# By id: the functions and classes met so far that every process can import.
_always_inline: dict[int, Any] = {}


class Encoder:
    """The encoder for one pass over one namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._dispatcher = Dispatcher(namespace)
        self.singletons = self._dispatcher.singletons
        _always_inline.clear()  # A cell may have put another function under one of the names.

    def encode(self, obj: Any, anchor: Any = None) -> tuple[Record, list[str]]:
        """Returns the record and the notices about it. What fails becomes a placeholder's record.

        `anchor` is the array of which `obj` is to remain a view.
        """
        try:
            if type(obj) in CONTAINERS and (quick := self._encode_data(obj)):
                return quick, []
            with notices.collecting() as notes:
                return self._encode(obj, anchor), notes
        except NotTransferable as error:
            notes = [] if type(error) is AlreadyClosed else [str(error)]
            return failure(obj, str(error), error.attributes), notes
        except MissingName as error:
            why = str(error)
        except Abandoned:
            why = "copying it, which runs any __getstate__, was interrupted"
            return postponement(obj, why), [why]
        except Exception as error:
            if cause := shortage(error):
                why = f"the process that has it {cause}"
                return postponement(obj, why), [why]
            why = f"it cannot be pickled ({type(error).__name__}: {error})"
        return failure(obj, why), [why]

    def record_of(self, reduction: Reduction) -> Record:
        """Returns the record for a reduction that runs none of the user's code, or raises."""
        return self._write(_Writer(self._dispatcher, in_pandas=False), reduction, Reduction)

    def _encode_data(self, obj: Any) -> Record | None:
        """Encodes a container of plain data, which needs no links and no Python call per item."""
        if id(obj) in self._dispatcher.singletons:
            return None
        if len(obj) >= _BULK:
            if not sole_owned([obj])[1]:
                return None
        elif not ATOMS.issuperset(map(type, [*obj, *obj.values()] if type(obj) is dict else obj)):
            return None
        body = pickle.dumps((instances.FILLS[type(obj)], obj), 5)
        return Record(Content(CONTAINER, _EMPTY[type(obj)], body), [], [])

    @abandonable
    def _encode(self, obj: Any, anchor: Any) -> Record:
        cls = type(obj)
        writer = _Writer(self._dispatcher, in_pandas=package_of(cls.__module__) == "pandas")
        # This counts references, so it comes before the reducer, which adds some.
        if plugins.is_heavy(cls) or _is_bulk(obj):
            writer.inline_unshared(obj)
        reduce = self._dispatcher.reduce
        reduction = reduce(obj) if anchor is None else arrays.reduce_view(obj, anchor)
        return self._write(writer, reduction, cls)

    def _write(self, writer: "_Writer", reduction: Reduction, cls: type) -> Record:
        writer.in_framework = bool(reduction.flags & NEEDS_FRAMEWORK)
        writer.inline_temporaries(reduction)
        exposed = reduction.exposed or {}
        for value in exposed.values():  # These must be loadable without the rest.
            writer.inline.pop(id(value), None)
        head = writer.dumps((reduction.make, reduction.args))
        counts = len(writer.links), len(writer.buffers)
        body = writer.dumps((reduction.fill, reduction.state)) if reduction.fill else b""
        positions = {key: writer.link(value) for key, value in exposed.items()} if exposed else None
        label, names = reduction.label or _label(cls), (reduction.reads, reduction.words)
        content = Content(reduction.flags, head, body, *counts, label, *names, positions)
        return Record(content, writer.links, writer.buffers)


def failure(obj: Any, why: str, attributes: dict[str, Any] | None = None) -> Record:
    """Returns the record that builds a placeholder in place of `obj`."""
    attributes = {**(attributes or {}), **({"closed": True} if handles.can_close(obj) else {})}
    head = pickle.dumps((Placeholder, (type(obj).__name__, why, attributes)), 5)
    flags = FAILED | CLOSED if attributes.get("closed") else FAILED
    return Record(Content(flags, head, label=_label(type(obj))), [], [])


def postponement(obj: Any, why: str) -> Record:
    """Returns the record of a placeholder for an object that another transfer may well carry."""
    advice = "While its worker is held, a `%%tf_isolated` cell can use it."
    head = pickle.dumps((Placeholder, (type(obj).__name__, why, None, advice)), 5)
    return Record(Content(FAILED | WITHHELD, head, label=_label(type(obj))), [], [])


@per_class
def _label(cls: type) -> Label:
    return Label(cls.__name__)


def _is_bulk(obj: Any) -> bool:
    """Tells whether it is a long standard container. Other classes' `__len__` may do anything."""
    if type(obj).__module__ in ("builtins", "collections"):
        with contextlib.suppress(TypeError, OverflowError):
            return not isinstance(obj, type) and len(obj) >= _BULK
    return False


class _Writer:
    """The links and buffers of one record, collected while its head and body are pickled."""

    def __init__(self, dispatcher: Dispatcher, in_pandas: bool) -> None:
        self.dispatcher = dispatcher
        # pandas shares arrays between frames and copies them on write, so they must not be
        # shared or updated behind its back.
        self.in_pandas = in_pandas
        # Such a record is built only where its framework is, so it may name that inline.
        self.in_framework = False
        self.links: list[Any] = []
        self.buffers: list[memoryview] = []
        self.inline: dict[int, Any] = {}
        self._positions: dict[int, int] = {}

    def inline_unshared(self, obj: Any) -> None:
        """Inlines the containers that only `obj` refers to: nothing can tell them from copies."""
        attributes = instances.attributes_of(obj)
        # Depending on the version of Python, the object or its dict holds the attributes.
        for child in sole_owned([obj, attributes] if type(attributes) is dict else [obj])[0]:
            if _is_container(type(child)):
                self.inline[id(child)] = child

    def inline_temporaries(self, reduction: Reduction) -> None:
        """Inlines what a reducer has just made, which as a link would be a change every time."""
        for child in sole_owned([reduction])[0]:
            if type(child) in NESTING or not _must_be_linked(type(child)):
                self.inline[id(child)] = child

    def link(self, obj: Any) -> int:
        """Returns the position of `obj` among the links, after adding it if it is new."""
        obj = definitions.deduplicate(obj) if type(obj) is types.FunctionType else canonical(obj)
        position = self._positions.setdefault(id(obj), len(self.links))
        if position == len(self.links):
            self.links.append(obj)
        return position

    def dumps(self, value: tuple[Any, Any]) -> bytes:
        """Pickles the head or the body."""
        file = io.BytesIO()
        pickler = _Pickler(file, 5)
        pickler.writer = self
        pickler.dump(value)
        return file.getvalue()

    def is_inline(self, obj: Any) -> bool:
        """Tells whether a part is inlined for what it is, whoever else refers to it."""
        cls = type(obj)
        if issubclass(cls, DEFINITIONS):
            name = self.dispatcher.name_of(obj)
            # Pickle can write only those that it finds under their own names.
            if name is None or name != (obj.__module__, obj.__qualname__):
                return cls is type and obj in VALUES
            if modules.is_always_there(name[0]):
                _always_inline[id(obj)] = obj
            return self.in_framework or self.in_pandas or id(obj) in _always_inline
        if issubclass(cls, np.generic | np.dtype):
            return True
        if cls is types.BuiltinFunctionType:
            is_method = not isinstance(obj.__self__, types.ModuleType)
            has_name = not is_method and getattr(obj.__self__, obj.__name__, None) is obj
            has_name = has_name and (obj.__module__, obj.__name__) not in modules.displaced
            return has_name and modules.is_always_there(obj.__module__)
        if self.in_framework:
            return _is_small_value(cls)
        if self.in_pandas and obj is not self.dispatcher.namespace:
            is_frame = cls.__name__ in ("DataFrame", "Series")  # As a groupby holds one.
            return not (is_frame or _must_be_linked(cls) or cls.__module__ == "__main__")
        return False


@per_class
def _must_be_linked(cls: type) -> bool:
    return issubclass(cls, _ALWAYS_LINKED) or plugins.is_heavy(cls)


@per_class
def _is_container(cls: type) -> bool:
    plugin = plugins.owner(cls)
    return plugin.is_container(cls) if plugin else cls in CONTAINERS


@per_class
def _is_small_value(cls: type) -> bool:
    plugin = plugins.owner(cls)
    return plugin.is_small_value(cls) if plugin else cls in (inspect.Signature, inspect.Parameter)


class _Pickler(pickle.Pickler):
    """A pickler that leaves links and buffers to its writer, and uses our reducers for the rest."""

    writer: _Writer

    def persistent_id(self, obj: Any) -> int | None:
        """Returns a link's position, the complement of a buffer's, or None to write it inline."""
        cls = type(obj)
        if cls in VALUES:
            return None
        writer = self.writer
        if cls is pickle.PickleBuffer:
            writer.buffers.append(obj.raw())
            return -len(writer.buffers)
        if id(obj) in writer.inline or id(obj) in _always_inline or writer.is_inline(obj):
            return None
        return writer.link(obj)

    def reducer_override(self, obj: Any) -> Any:
        """Reduces an inline part, in the form that pickle expects."""
        cls = type(obj)
        if cls is pathlib.PosixPath:  # Its module differs between versions of Python.
            return _make_path, (str(obj),)
        if cls in VALUES or issubclass(cls, _BY_NAME):
            return NotImplemented
        if issubclass(cls, np.generic | np.dtype):
            reduction = instances.reduce_by_protocol(obj)
            level = [reduction.args, reduction.state]  # The containers in these are private to it.
            while level := [part for part in level if type(part) in NESTING]:
                self.writer.inline.update((id(part), part) for part in level)
                level = gc.get_referents(*level)
        else:
            reduction = self.writer.dispatcher.reduce(obj)
            self.writer.inline_temporaries(reduction)
        if reduction.fill is None:
            return reduction.make, reduction.args
        return reduction.make, reduction.args, (reduction.fill, reduction.state), None, None, _apply


def _make_path(text: str) -> pathlib.Path:
    return pathlib.Path(text)


def _apply(obj: Any, body: tuple[Any, Any]) -> None:
    body[0](obj, body[1])
