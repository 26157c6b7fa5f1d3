"""Turns one object into one record, and decides what is a link and what is written inline."""

from __future__ import annotations

import contextlib
import datetime
import functools
import gc
import inspect
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfalloc_magic import notices
from tfalloc_magic.frameworks.tensorflow import kinds, plugin
from tfalloc_magic.transfer.codec.ownership import ATOMS, CONTAINERS, NESTING, NUMBERS, sole_owned
from tfalloc_magic.transfer.codec.stand_ins import (
    STAND_INS,
    Placeholder,
    canonical,
    make_placeholder,
)
from tfalloc_magic.transfer.records import (
    CONTAINER,
    FAILED,
    FROZEN,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    TOLERANT,
    AlreadyClosed,
    Content,
    Label,
    NotTransferable,
    Record,
    Reduction,
    per_class,
)
from tfalloc_magic.transfer.reducers import arrays, definitions, instances, modules

# Immutable, so that a copy is as good as the original.
_VALUES = ATOMS | {
    tuple, frozenset, range, slice, type(...), type(NotImplemented), datetime.time,
    pathlib.PosixPath, *(type(np.dtype(number)) for number in {*NUMBERS, np.bool_}),
}  # fmt: skip
_DEFINITIONS = (type, types.FunctionType)
_BY_NAME = (*_DEFINITIONS, types.BuiltinFunctionType)
_CACHED = type(functools.lru_cache(len))
_ALWAYS_LINKED = (
    *_DEFINITIONS, *STAND_INS, types.ModuleType, types.CodeType, types.CellType,
    definitions.Source, arrays.HostTensor,
)  # fmt: skip
# There is one of each in a process, and a copy would be cut off from its effects.
_SINGLETONS = (
    ("sys", "stdin"), ("sys", "stdout"), ("sys", "stderr"), ("sys", "path"), ("sys", "modules"),
    ("os", "environ"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"),
    ("matplotlib", "rcParams"), ("builtins", "__dict__"),
)  # fmt: skip
# A container this long is data, whose unshared rows need no identity of their own.
BULK = 1000


@per_class
def _label(cls: type) -> Label:
    return Label(cls.__name__)


def _identity(value: Any) -> Any:
    return value


def _make_path(text: str) -> pathlib.Path:
    return pathlib.Path(text)


def _running_shell() -> Any:
    return modules.find("IPython", "get_ipython")()


# The functions and classes met so far that every process can import.
_always_inline: dict[int, Any] = {}
_EMPTY: dict[type, bytes] = {cls: pickle.dumps((cls, ()), 5) for cls in CONTAINERS}


class Encoder:
    """Serves one pass over one namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._names: dict[int, tuple[Any, tuple[str, str] | None]] = {}
        self._module_members: dict[str, dict[int, str]] = {}
        self._singletons = {
            id(vars(sys.modules[module]).get(name, vars(sys.modules[module]))): (module, name)
            for module, name in _SINGLETONS
            if module in sys.modules
        }

    def encode(self, obj: Any, anchor: Any = None) -> tuple[Record, list[str]]:
        """The record, and notices about it. What cannot be encoded becomes a placeholder."""
        try:
            if type(obj) in CONTAINERS and (quick := self._encode_data(obj)):
                return quick, []
            with notices.collecting() as notes:
                return self._encode(obj, anchor), notes
        except NotTransferable as stays:
            notes = [] if type(stays) is AlreadyClosed else [str(stays)]
            return self.failure(obj, str(stays), stays.attributes), notes
        except MemoryError:
            why = "there was not enough memory to copy it"
        except Exception as error:
            why = f"it cannot be pickled ({type(error).__name__}: {error})"
        return self.failure(obj, why), [why]

    def failure(self, obj: Any, why: str, attributes: dict[str, Any] | None = None) -> Record:
        label = Label(type(obj).__name__)
        head = pickle.dumps((make_placeholder, (label.kind, why, attributes or {})), 5)
        return Record(Content(FAILED, head, label=label), [], [])

    def _encode_data(self, obj: Any) -> Record | None:
        """Plain data needs no links, and so no Python call for each item."""
        if id(obj) in self._singletons:
            return None
        if len(obj) >= BULK:
            if not sole_owned([obj])[1]:
                return None
        elif not ATOMS.issuperset(map(type, [*obj, *obj.values()] if type(obj) is dict else obj)):
            return None
        body = pickle.dumps((instances.FILLS[type(obj)], obj), 5)
        return Record(Content(CONTAINER, _EMPTY[type(obj)], body), [], [])

    def _encode(self, obj: Any, anchor: Any) -> Record:
        cls = type(obj)
        foreign = kinds.is_foreign(cls)
        writer = _Writer(self, foreign, opaque=modules.package_of(cls.__module__) == "pandas")
        if foreign or (cls.__module__ in ("builtins", "collections") and _is_bulk(obj)):
            writer.inline_unshared(obj)
        plan = self.reduce(obj) if anchor is None else arrays.reduce_view(obj, anchor)
        writer.foreign = bool(plan.flags & NEEDS_FRAMEWORK)
        writer.inline_temporaries(plan)
        for value in (plan.exposed or {}).values():
            writer.inline.pop(id(value), None)
        head = writer.dumps((plan.make, plan.args))
        counts = len(writer.links), len(writer.buffers)
        body = writer.dumps((plan.fill, plan.state)) if plan.fill else b""
        exposed = plan.exposed and {key: writer.link(v) for key, v in plan.exposed.items()}
        label = plan.label or _label(cls)
        content = Content(plan.flags, head, body, *counts, label, plan.reads, plan.words, exposed)
        return Record(content, writer.links, writer.buffers)

    def name_of(self, obj: Any) -> tuple[str, str] | None:
        if id(obj) not in self._names:
            self._names[id(obj)] = obj, modules.name_of(obj) or kinds.public_name(obj)
        return self._names[id(obj)][1]

    def reduce(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls in _VALUES or issubclass(cls, np.generic | np.dtype):
            return Reduction(_identity, (obj,), flags=FROZEN | TOLERANT)
        if id(obj) in self._singletons:
            return modules.by_name(*self._singletons[id(obj)])
        if cls in CONTAINERS:
            return instances.reduce(obj)
        if cls is Placeholder:
            return Reduction(make_placeholder, Placeholder.parts(obj), flags=FROZEN)
        if issubclass(cls, np.ndarray):
            return arrays.reduce(obj)
        return self._reduce_code(obj) or plugin.reduce(obj) or self._reduce_instance(obj)

    def _reduce_code(self, obj: Any) -> Reduction | None:
        cls = type(obj)
        if issubclass(cls, (*_DEFINITIONS, _CACHED)):
            if name := self.name_of(obj):
                return modules.by_name(*name)
            if cls is types.FunctionType:
                return definitions.reduce_function(obj, self.namespace)
            return (definitions.reduce_cached if cls is _CACHED else definitions.reduce_class)(obj)
        if issubclass(cls, types.ModuleType):
            return modules.reduce_module(obj)
        if cls is types.CodeType:
            return definitions.reduce_code(obj)
        if cls is types.CellType:
            return definitions.reduce_cell(obj)
        if cls is definitions.Source:
            return definitions.reduce_source(obj)
        if cls is functools.cached_property:
            return definitions.reduce_cached_property(obj)
        return None

    def _reduce_instance(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls.__name__.endswith("Shell") and "IPython" in sys.modules and obj is _running_shell():
            return Reduction(_running_shell, (), flags=FROZEN)
        if not self.is_librarys(cls):
            return plugin.with_method_traces(obj, instances.reduce(obj))
        # A sentinel, such as dataclasses.MISSING, is compared by identity.
        stateless = cls.__basicsize__ <= 32 and not instances.attributes_of(obj)
        standard = modules.package_of(cls.__module__) in sys.stdlib_module_names
        if (stateless or standard) and (name := self._members(cls.__module__).get(id(obj))):
            return modules.by_name(cls.__module__, name)
        plan = instances.reduce(obj)
        if modules.package_of(cls.__module__) == "pandas":
            plan = plan._replace(state=_without_caches(plan.state))
        holder = cls.__module__ in ("collections", "types", "argparse")
        return plan._replace(flags=plan.flags | (CONTAINER if holder else NEEDS_ALL_PARTS))

    def _members(self, module: str) -> dict[int, str]:
        if module not in self._module_members:
            members = list(vars(sys.modules[module]).items())
            self._module_members[module] = {id(value): key for key, value in members if key != "_"}
        return self._module_members[module]

    def is_librarys(self, cls: type) -> bool:
        module = sys.modules.get(cls.__module__)
        return bool(module and self.name_of(cls)) and not modules.is_users(module)


def _without_caches(state: Any) -> Any:
    """pandas pickles them, so merely reading a frame would look like a change to it."""
    if type(state) is tuple:
        if state and type(state[-1]) is dict and state[-1].keys() == {"_cache"}:
            state = state[:-1]
        return tuple(map(_without_caches, state))
    if type(state) is dict and "_cache" in state:
        return {key: value for key, value in state.items() if key != "_cache"}
    return state


def _is_bulk(obj: Any) -> bool:
    with contextlib.suppress(TypeError, OverflowError):
        return not isinstance(obj, type) and len(obj) >= BULK
    return False


class _Writer:
    """Collects one record's links and buffers while its head and body are pickled."""

    def __init__(self, encoder: Encoder, foreign: bool, opaque: bool) -> None:
        self.encoder = encoder
        self.foreign = foreign
        # pandas shares arrays between frames and copies them on write, so they must not be
        # shared or updated behind its back.
        self.opaque = opaque
        self.links: list[Any] = []
        self.buffers: list[memoryview] = []
        self.inline: dict[int, Any] = {}
        self._places: dict[int, int] = {}

    def inline_unshared(self, obj: Any) -> None:
        """Nothing else refers to these containers, so nothing can tell them from copies."""
        attributes = instances.attributes_of(obj)
        # Depending on the version of Python, the object or its dict holds the attributes.
        owned = sole_owned([obj, attributes] if type(attributes) is dict else [obj])[0]
        self._allow(child for child in owned if _is_container(type(child)))

    def inline_temporaries(self, plan: Reduction) -> None:
        """What a reducer has just made would be a new object, and a change, every time."""
        self._allow(
            child
            for child in sole_owned([plan])[0]
            if type(child) in NESTING or not _must_be_linked(type(child))
        )

    def _allow(self, objects: Iterable[Any]) -> None:
        for obj in objects:
            self.inline[id(obj)] = obj

    def link(self, obj: Any) -> int:
        obj = definitions.twin(obj) if type(obj) is types.FunctionType else canonical(obj)
        place = self._places.setdefault(id(obj), len(self.links))
        if place == len(self.links):
            self.links.append(obj)
        return place

    def dumps(self, value: tuple[Any, Any]) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, 5)
        pickler.writer = self
        pickler.dump(value)
        return file.getvalue()

    def is_inline(self, obj: Any) -> bool:
        cls = type(obj)
        if issubclass(cls, _DEFINITIONS):
            name = self.encoder.name_of(obj)
            if name is None or name[1] != obj.__qualname__ or name[0] != obj.__module__:
                return cls is type and obj in _VALUES
            if modules.is_always_there(name[0]):
                _always_inline[id(obj)] = obj
            return self.foreign or self.opaque or id(obj) in _always_inline
        if issubclass(cls, np.generic | np.dtype):
            return True
        if cls is types.BuiltinFunctionType:
            return isinstance(obj.__self__, types.ModuleType) and modules.is_always_there(
                obj.__module__
            )
        if self.foreign:
            return cls in (inspect.Signature, inspect.Parameter) or kinds.is_small_value(cls)
        if self.opaque and obj is not self.encoder.namespace:
            is_frame = cls.__name__ in ("DataFrame", "Series")  # As a groupby holds one.
            return not (is_frame or _must_be_linked(cls) or cls.__module__ == "__main__")
        return False


@per_class
def _is_container(cls: type) -> bool:
    return cls in CONTAINERS or kinds.is_tracked_container(cls)


@per_class
def _must_be_linked(cls: type) -> bool:
    return issubclass(cls, _ALWAYS_LINKED) or kinds.is_foreign(cls)


class _Pickler(pickle.Pickler):
    writer: _Writer

    def persistent_id(self, obj: Any) -> int | None:
        """A link's place, or the complement of a buffer's."""
        cls = type(obj)
        if cls in _VALUES:
            return None
        writer = self.writer
        if cls is pickle.PickleBuffer:
            writer.buffers.append(obj.raw())
            return -len(writer.buffers)
        if id(obj) in writer.inline or id(obj) in _always_inline or writer.is_inline(obj):
            return None
        return writer.link(obj)

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is pathlib.PosixPath:  # Its module differs between versions of Python.
            return _make_path, (str(obj),)
        if cls in _VALUES or issubclass(cls, _BY_NAME):
            return NotImplemented
        if issubclass(cls, np.generic | np.dtype):
            plan = instances.reduce_by_protocol(obj)
            self.writer.inline.update((id(part), part) for part in _parts(plan))
        else:
            plan = self.writer.encoder.reduce(obj)
            self.writer.inline_temporaries(plan)
        if plan.fill is None:
            return plan.make, plan.args
        return plan.make, plan.args, (plan.fill, plan.state), None, None, _apply


def _parts(plan: Reduction) -> list[Any]:
    """All containers in a dtype's or a scalar's reduction, which are private to it."""
    found, level = [], [plan.args, plan.state]
    while level := [part for part in level if type(part) in NESTING]:
        found += level
        level = gc.get_referents(*level)
    return found


def _apply(obj: Any, body: tuple[Any, Any]) -> None:
    body[0](obj, body[1])
