"""Turns one object into one record.

The `Dispatcher` chooses a reducer. A reducer takes an object and returns a `Reduction`, or None if
the object is not of its kind. It raises `NotTransferable` for one that cannot leave the process.

The `Encoder` then pickles the reduction. A part with an identity that someone could observe becomes
a link to a record of its own. The rest is written inline, which is much quicker: immutable values,
and parts that nothing else refers to.
"""

import contextlib
import datetime
import decimal
import functools
import gc
import inspect
import io
import math
import pathlib
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfalloc_magic.isolation.values import (
    arrays,
    batches,
    caches,
    definitions,
    handles,
    instances,
    modules,
    plugins,
    sets,
    users_modules,
)
from tfalloc_magic.isolation.values.instances import (
    ATOMS,
    CONTAINERS,
    NAMED_FLOATS,
    NESTING,
    NUMBERS,
)
from tfalloc_magic.isolation.values.payload import shortage
from tfalloc_magic.isolation.values.records import (
    CLOSED,
    CONTAINER,
    FAILED,
    FROZEN,
    IMPORT,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    TOLERANT,
    WITHHELD,
    AlreadyClosed,
    Content,
    Label,
    NotTransferable,
    Placeholder,
    Record,
    Reduction,
    StandIn,
    canonical,
    kind_of,
    per_class,
)
from tfalloc_magic.isolation.values.watchdog import Abandoned, abandonable
from tfalloc_magic.system import notices
from tfalloc_magic.system.frontend import running_shell
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.private_names import MissingName

# Immutable, so that a copy is as good as the original.
VALUES = ATOMS | {
    tuple, range, slice, type(...), type(NotImplemented), datetime.time,
    pathlib.PosixPath, *(type(np.dtype(number)) for number in {*NUMBERS, np.bool_}),
}  # fmt: skip
DEFINITIONS = (type, types.FunctionType)
_NUMPY_VALUES = (np.generic, np.dtype)
_BY_TYPE: dict[type, Callable[[Any], Reduction]] = {
    **dict.fromkeys(CONTAINERS, instances.reduce),
    **dict.fromkeys(sets.KINDS, sets.reduce),
    Placeholder: lambda obj: Reduction(Placeholder, obj._parts, flags=FROZEN),
    Reduction: lambda reduction: reduction,
    batches.Batch: batches.reduce_former,
    types.CodeType: definitions.reduce_code,
    types.CellType: definitions.reduce_cell,
    definitions.Source: definitions.reduce_source,
    functools.cached_property: definitions.reduce_cached_property,
}
# There is one of each in a process, and a copy would be cut off from its effects.
_SINGLETONS = (
    ("sys", "stdin"), ("sys", "stdout"), ("sys", "stderr"), ("sys", "path"), ("sys", "modules"),
    ("os", "environ"), ("random", "_inst"), ("numpy.random.mtrand", "_rand"),
    ("matplotlib", "rcParams"), ("builtins", "__dict__"),
)  # fmt: skip


class Dispatcher:
    """The choice of reducers for one pass over one namespace, with the names looked up so far."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        # A name that its module lacks, such as `__dict__`, stands for the module's own dict.
        self.singletons = (
            {
                id(vars(sys.modules[module]).get(name, vars(sys.modules[module]))): (module, name)
                for module, name in _SINGLETONS
                if module in sys.modules
            }
            | modules.setup_value_names()
            | modules.library_tables
        )
        # Each entry holds its object, so that the id is not reused.
        self._names: dict[int, tuple[Any, tuple[str, str] | None]] = {}
        self._module_members: dict[str, dict[int, str]] = {}

    def name_of(self, obj: Any) -> tuple[str, str] | None:
        """Returns the module and path by which another process can import a function or class."""
        if id(obj) not in self._names:
            self._names[id(obj)] = obj, modules.name_of(obj) or _public_name(obj)
        return self._names[id(obj)][1]

    def reduce(self, obj: Any) -> Reduction:
        """Takes any object apart."""
        cls = type(obj)
        if cls is float and obj != obj and id(obj) not in NAMED_FLOATS:
            return Reduction(math.copysign, (math.nan, math.copysign(1, obj)), flags=FROZEN)
        if arrays.is_row(obj):
            return arrays.reduce_subclass(obj)
        if cls in VALUES or issubclass(cls, _NUMPY_VALUES):
            return Reduction(_identity, (obj,), flags=FROZEN | TOLERANT)
        if id(obj) in modules.library_tables:  # Not FROZEN: a cell may give its name to another.
            return modules.by_name(*modules.library_tables[id(obj)])._replace(flags=IMPORT)
        if cls is decimal.Context and obj is decimal.getcontext():  # Not FROZEN either.
            return Reduction(decimal.getcontext, ())
        if id(obj) in self.singletons:
            return modules.by_name(*self.singletons[id(obj)])
        if cls in _BY_TYPE:
            return _BY_TYPE[cls](obj)
        if issubclass(cls, np.ndarray):
            return arrays.reduce(obj)
        if cls is types.FunctionType and vars(obj) and not self.name_of(obj):
            reductions = (plugin.reduce_function(obj) for plugin in plugins.PLUGINS)
            if reduction := next(filter(None, reductions), None):
                return reduction
        if issubclass(cls, (*DEFINITIONS, caches.CACHED)):
            if name := self.name_of(obj):
                return modules.by_name(*name)
            if cls is types.FunctionType:
                return definitions.reduce_function(obj, self.namespace)
            return caches.reduce(obj, self.reduce) if cls is caches.CACHED else _reduce_class(obj)
        if issubclass(cls, types.ModuleType):
            if cls is types.ModuleType and not modules.has_name(obj):
                return definitions.reduce_unlisted_module(obj)
            if modules.is_users(obj) and obj.__name__ != "__main__":
                return users_modules.reduce(obj, self.reduce)
            name = _public_name(obj)
            return modules.by_name(*name) if name else modules.reduce_module(obj)
        plugin = plugins.owner(cls)
        return (plugin and plugin.reduce(obj)) or self._reduce_instance(obj)

    def _reduce_instance(self, obj: Any) -> Reduction:
        """Reduces an instance of the user's class or of an ordinary library's."""
        cls = type(obj)
        if cls.__name__.endswith("Shell") and obj is running_shell():
            return Reduction(running_shell, (), flags=FROZEN)
        home, package = sys.modules.get(cls.__module__), package_of(cls.__module__)
        if not (home and self.name_of(cls)) or modules.is_users(home):
            reduction = instances.reduce(obj)
            for plugin in plugins.PLUGINS:
                reduction = plugin.extend(obj, reduction)
            return reduction
        # A sentinel, such as dataclasses.MISSING, is compared by identity.
        if cls is object and (place := _sentinels(len(sys.modules)).get(obj)):
            return modules.by_name(*place)
        stateless = cls.__basicsize__ <= 32 and not instances.attributes_of(obj)
        name = self._members(cls.__module__).get(id(obj))
        if name and (stateless or package in sys.stdlib_module_names):
            return modules.by_name(cls.__module__, name)
        reduction = instances.reduce(obj)
        for module in (package, cls.__module__):  # `scipy.stats.norm` also has a state.
            if (name := self._members(module).get(id(obj), "_"))[0] != "_":
                args = module, name, cls, reduction.make, *reduction.args
                reduction = reduction._replace(make=_member_or_new, args=args)
                break
        if package == "pandas":
            reduction = reduction._replace(state=_without_caches(reduction.state))
        # These hold whatever the user puts in them, and are of use without some of it.
        holder = cls.__module__ in ("collections", "types", "argparse")
        return reduction._replace(
            flags=reduction.flags | (CONTAINER if holder else NEEDS_ALL_PARTS)
        )

    def _members(self, module: str) -> dict[int, str]:
        """Returns the names of a module's members by their ids. `_` is only the last result."""
        if module not in self._module_members:
            self._module_members[module] = {
                id(value): key
                for key, value in list(getattr(sys.modules.get(module), "__dict__", {}).items())
                if key != "_" and (module, key) not in modules.reassigned
            }
        return self._module_members[module]


@functools.lru_cache(maxsize=1)
def _sentinels(module_count: int) -> dict[object, tuple[str, str]]:
    """Returns the place of each plain `object()` in a library. An import outdates the answer."""
    return {
        value: (name, key)
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and name != "__main__"
        for key, value in list(vars(module).items())
        if type(value) is object and key != "_" and (name, key) not in modules.reassigned
        if not modules.is_users(module)
    }


def _member_or_new(module: str, name: str, cls: type, make: Any, *args: Any) -> Any:
    """Returns a library's own instance, unless the library has yet to make it in this process."""
    member = vars(modules.load(module)).get(name)
    return member if type(member) is cls else make(*args)


def _reduce_class(cls: type) -> Reduction:
    reduction = definitions.reduce_class(cls)
    for plugin in plugins.PLUGINS:
        reduction = plugin.extend_class(cls, reduction)
    return reduction


def _identity(value: Any) -> Any:
    return value


def _public_name(obj: Any) -> tuple[str, str] | None:
    return next(filter(None, (plugin.public_name(obj) for plugin in plugins.PLUGINS)), None)


def _without_caches(state: Any) -> Any:
    """Removes the caches that pandas pickles, or reading a frame would look like changing it."""
    if type(state) is tuple:
        if state and type(state[-1]) is dict and state[-1].keys() == {"_cache"}:
            state = state[:-1]
        return tuple(map(_without_caches, state))
    if type(state) is dict and "_cache" in state:
        return {key: value for key, value in state.items() if key != "_cache"}
    return state


# From a reduction to a record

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

        `anchor` is the object of which `obj` is to remain a view.
        """
        try:
            if type(obj) in CONTAINERS and (quick := self._encode_data(obj)):
                return quick, []
            with notices.collecting() as notes:
                return self._encode(obj, anchor), notes
        except (Exception, Abandoned) as error:
            return in_place_of(obj, error)

    def record_of(self, reduction: Reduction) -> Record:
        """Returns the record for a reduction that runs none of the user's code, or raises."""
        return self._write(_Writer(self._dispatcher, in_pandas=False), reduction, Reduction)

    def _encode_data(self, obj: Any) -> Record | None:
        """Encodes a container of plain data, which needs no links and no Python call per item."""
        if id(obj) in self._dispatcher.singletons:
            return None
        if len(obj) >= _BULK:
            if not _sole_owned([obj])[1]:
                return None
        elif not ATOMS.issuperset(map(type, [*obj, *obj.values()] if type(obj) is dict else obj)):
            return None
        body = pickle.dumps((instances.FILLS[type(obj)], obj), 5)
        # A datetime's zone may be of the notebook's class.
        if b"__main__" in body or instances.may_hold_named_float(body):
            return None
        return Record(Content(CONTAINER, _EMPTY[type(obj)], body), [], [])

    @abandonable
    def _encode(self, obj: Any, anchor: Any) -> Record:
        cls = type(obj)
        writer = _Writer(self._dispatcher, in_pandas=package_of(cls.__module__) == "pandas")
        # This counts references, so it comes before the reducer, which adds some.
        if plugins.is_heavy(cls) or _is_bulk(obj):
            writer.inline_unshared(obj)
        reduce = self._dispatcher.reduce
        reduction = reduce(obj) if anchor is None else arrays.reduce_on(obj, anchor)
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


def in_place_of(obj: Any, error: BaseException) -> tuple[Record, list[str]]:
    """Returns a placeholder's record and the notices, for an object whose encoding has raised."""
    if isinstance(error, NotTransferable):
        notes = [] if type(error) is AlreadyClosed else [str(error)]
        return failure(obj, str(error), error.attributes), notes
    if isinstance(error, Abandoned):
        why = "copying it, which runs any __getstate__, was interrupted"
        return postponement(obj, why), [why]
    if cause := shortage(error):
        why = f"the process that has it {cause}"
        return postponement(obj, why), [why]
    why = f"it cannot be pickled ({type(error).__name__}: {error})"
    why = str(error) if isinstance(error, MissingName) else why
    return failure(obj, why), [why]


def failure(obj: Any, why: str, attributes: dict[str, Any] | None = None) -> Record:
    """Returns the record that builds a placeholder in place of `obj`."""
    attributes = {**(attributes or {}), **({"closed": True} if handles.can_close(obj) else {})}
    head = pickle.dumps((Placeholder, (kind_of(type(obj)), why, attributes)), 5)
    flags = FAILED | CLOSED if attributes.get("closed") else FAILED
    return Record(Content(flags, head, label=_label(type(obj))), [], [])


def postponement(obj: Any, why: str) -> Record:
    """Returns the record of a placeholder for an object that another transfer may well carry."""
    advice = "While its worker is held, a `%%tf_isolated` cell can use it."
    head = pickle.dumps((Placeholder, (kind_of(type(obj)), why, None, advice)), 5)
    return Record(Content(FAILED | WITHHELD, head, label=_label(type(obj))), [], [])


@per_class
def _label(cls: type) -> Label:
    return Label(kind_of(cls))


def _is_bulk(obj: Any) -> bool:
    """Tells whether `obj` is a long standard container. Another `__len__` may do anything."""
    if type(obj).__module__ in ("builtins", "collections"):
        with contextlib.suppress(TypeError, OverflowError):
            return not isinstance(obj, type) and len(obj) >= _BULK
    return False


def _referent_counts(parents: list[Any]) -> tuple[list[Any], list[int], set[type]]:
    """Returns the children that are not atoms, their reference counts, and all children's types."""
    children = gc.get_referents(*parents)
    found = set(map(type, children))
    children = [] if found <= ATOMS else [child for child in children if type(child) not in ATOMS]
    return children, list(map(sys.getrefcount, children)), found


# Measured, since the references that the counting itself holds vary with the version of Python.
_SOLE = _referent_counts([[[]]])[1][0]


def _sole_owned(parents: list[Any]) -> tuple[list[Any], bool]:
    """Returns what only these containers refer to, at any depth, and if they hold only data.

    That is so if everything in them is an atom, or a standard container without an alias.
    """
    owned: list[Any] = []
    all_data = True
    while parents:
        children, counts, found = _referent_counts(parents)
        if children and max(counts) > _SOLE:
            all_data = False
            children = [c for c, count in zip(children, counts, strict=True) if count <= _SOLE]
        all_data = all_data and found - ATOMS <= NESTING
        owned += children
        parents = [child for child in children if type(child) in NESTING]
    return owned, all_data


class _Writer:
    """The links and buffers of one record, collected while its head and body are pickled."""

    def __init__(self, dispatcher: Dispatcher, in_pandas: bool) -> None:
        self.dispatcher = dispatcher
        # pandas shares arrays between frames and copies them on write, so they must not be
        # shared or updated behind its back.
        self.in_pandas = in_pandas
        # Such a record is built only where its framework is, so it may name the framework inline.
        self.in_framework = False
        self.links: list[Any] = []
        self.buffers: list[memoryview] = []
        self.inline: dict[int, Any] = {}
        self.inline_sets: dict[int, Reduction] = {}
        self._items_of_frame: set[int] = set()
        self._positions: dict[int, int] = {}

    def inline_unshared(self, obj: Any) -> None:
        """Inlines the containers that only `obj` refers to: nothing can tell them from copies."""
        attributes = instances.attributes_of(obj)
        # Depending on the version of Python, the object or its dict holds the attributes.
        for child in _sole_owned([obj, attributes] if type(attributes) is dict else [obj])[0]:
            if _is_container(type(child)):
                self.inline[id(child)] = child

    def inline_temporaries(self, reduction: Reduction) -> None:
        """Inlines what a reducer has just made, which as a link would be a change every time."""
        for child in _sole_owned([reduction])[0]:
            if type(child) in NESTING or not _must_be_linked(type(child)):
                self.inline[id(child)] = child

    def link_items(self, column: arrays.Array) -> None:
        """Links the objects in a frame's cells, unless they are so many as to be mere data."""
        if column.size < _BULK:
            self._items_of_frame.update(map(id, column.flat))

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
        if issubclass(cls, _NUMPY_VALUES):
            return len(self.links) >= _BULK or not arrays.is_row(obj)
        if cls is types.BuiltinFunctionType:
            is_method = not isinstance(obj.__self__, types.ModuleType)
            has_name = not is_method and getattr(obj.__self__, obj.__name__, None) is obj
            has_name = has_name and (obj.__module__, obj.__name__) not in modules.displaced
            return has_name and modules.is_always_there(obj.__module__)
        if self.in_framework:
            return _is_small_value(cls)
        if self.in_pandas and not (
            obj is self.dispatcher.namespace or id(obj) in self._items_of_frame
        ):
            is_frame = cls.__name__ in ("DataFrame", "Series")  # As a groupby holds one.
            return not (is_frame or _must_be_linked(cls) or cls.__module__ == "__main__")
        return False


@per_class
def _must_be_linked(cls: type) -> bool:
    return issubclass(cls, _ALWAYS_LINKED) or plugins.is_heavy(cls)


@per_class
def _is_container(cls: type) -> bool:
    plugin = plugins.owner(cls)
    return plugin.is_container(cls) if plugin else cls in CONTAINERS or cls in sets.KINDS


@per_class
def _is_small_value(cls: type) -> bool:
    plugin = plugins.owner(cls)
    return plugin.is_small_value(cls) if plugin else cls in (inspect.Signature, inspect.Parameter)


class _Pickler(pickle.Pickler):
    """A pickler that leaves links and buffers to its writer, and uses our reducers for the rest."""

    writer: _Writer

    def persistent_id(self, obj: Any) -> int | Reduction | None:
        """Returns a link's position, the complement of a buffer's, or None to write it inline.

        Pickle asks no reducer about a float or a set, so such a reduction is returned from here.
        """
        cls = type(obj)
        if cls is not float and cls in VALUES:  # Most parts end here.
            return None
        writer = self.writer
        if cls is float:
            # Any NaN has an identity, but data has too many to link.
            is_linked = obj != obj and not writer.in_pandas and len(writer.links) < _BULK
            return NAMED_FLOATS.get(id(obj)) or (writer.link(obj) if is_linked else None)
        if cls is pickle.PickleBuffer:
            writer.buffers.append(obj.raw())
            return -len(writer.buffers)
        if not (id(obj) in writer.inline or id(obj) in _always_inline or writer.is_inline(obj)):
            return writer.link(obj)
        if cls in sets.KINDS:
            reduction = writer.inline_sets.setdefault(id(obj), sets.reduce(obj))
            # Pickle names the reduction again to fill it, and a link would fill another set.
            writer.inline.update({id(obj): obj, id(reduction): reduction})
            return reduction
        return None

    def reducer_override(self, obj: Any) -> Any:
        """Reduces an inline part, in the form that pickle expects."""
        cls = type(obj)
        if cls is pathlib.PosixPath:
            return instances.reduce_path(obj)
        if issubclass(cls, np.dtype) and obj.isbuiltin == 1:
            return np.dtype, (obj.char,)  # Pickle would make a copy of NumPy's own.
        if cls in VALUES or issubclass(cls, _BY_NAME):
            return NotImplemented
        if issubclass(cls, _NUMPY_VALUES):
            reduction = instances.reduce_by_protocol(obj)
            level = [reduction.args, reduction.state]  # Only `obj` has the containers in these.
            while level := [part for part in level if type(part) in NESTING]:
                self.writer.inline.update((id(part), part) for part in level)
                level = gc.get_referents(*level)
        else:
            if self.writer.in_pandas and cls is np.ndarray and obj.dtype == object:
                self.writer.link_items(obj)
            reduction = self.writer.dispatcher.reduce(obj)
            self.writer.inline_temporaries(reduction)
        if reduction.fill is None:
            return reduction.make, reduction.args
        return reduction.make, reduction.args, (reduction.fill, reduction.state), None, None, _apply


def _apply(obj: Any, body: tuple[Any, Any]) -> None:
    body[0](obj, body[1])
