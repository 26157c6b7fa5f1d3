"""Finds what has changed in the modules and classes of libraries.

A `Watch` remembers which objects one namespace holds. There is one for each module, and for the
classes, containers and plain objects within a few steps of it. `changes` compares them all by
identity, so it runs no code of a library's, and it does not matter how a change was made.
"""

import ctypes
import enum
import gc
import logging
import os
import sys
import threading
import types
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain, filterfalse
from typing import Any, NamedTuple

from tfalloc_magic.isolation.state.versions import HAS_VERSIONS, Versions, module_names, version_of
from tfalloc_magic.isolation.values import instances, modules
from tfalloc_magic.isolation.values.records import UNSET, StandIn
from tfalloc_magic.system.imports import package_of

# What runs the cells and the process. Each process needs its own.
MACHINERY = {
    "IPython", "ipykernel", "ipywidgets", "comm", "jupyter_client", "jupyter_core", "traitlets",
    "tornado", "zmq", "debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle", "jedi", "parso",
    "prompt_toolkit", "matplotlib_inline", "asyncio", "importlib", "_frozen_importlib", "linecache",
    "posix", "tfalloc_magic", "__main__", "__mp_main__",
}  # fmt: skip
# Each process has its own of these too, or else a state provider or a plugin transfers them.
_NOT_WATCHED = (
    "sys.std", "sys.__std", "sys.path", "sys.modules", "sys.meta_path", "sys.last_",
    "sys.excepthook", "sys.displayhook", "warnings.filters", "os.environ", "pandas.options",
    "re._cache",
)  # fmt: skip
_REGISTRY_OF_KERAS = ".saving.object_registration"  # In every generation. A plugin transfers it.
_PLUMBING = {*MACHINERY, "multiprocessing", "typing", "weakref", "_weakrefset"}
_NOT_ENTERED = (
    types.ModuleType, StandIn, enum.Enum, logging.Filterer, logging.Manager, type(os.environ),
)  # fmt: skip
_MOST_STEPS = 3
_MOST_ITEMS = 200
"""A larger dict is data: its items are compared, but not what they hold."""
CONTENTS = ...
"""In place of a key: all that a list, set or dict holds."""


class Place(NamedTuple):
    """Where a value is. Each step is an attribute's name, `(key,)`, or the CONTENTS."""

    module: str
    path: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.module + "".join(
            f".{step}" if type(step) is str else "[…]" if step is CONTENTS else f"[{step[0]!r}]"
            for step in self.path
        )

    @property
    def names(self) -> list[str]:
        """The steps that are attributes."""
        return [step for step in self.path if type(step) is str]

    def is_watched(self) -> bool:
        """Tells whether the place is a library's, and nothing else sees to it."""
        dotted = ".".join([self.module, *self.names])
        is_left_out = dotted.startswith(_NOT_WATCHED) or _REGISTRY_OF_KERAS in dotted
        return package_of(dotted) not in MACHINERY and not is_left_out

    def is_within(self, others: Collection["Place"]) -> bool:
        """Tells whether one of the others is this place, or leads to it."""
        ways = [self.path[:steps] for steps in range(len(self.path) + 1)]
        ways += [(*way, CONTENTS) for way in ways[:-1]]
        return any((self.module, way) in others for way in ways)

    def owners(self) -> list[Any]:
        """Returns the module, and what each step but the last leads to."""
        found: list[Any] = [sys.modules[self.module]]
        for step in self.path[:-1]:
            found.append(getattr(found[-1], step) if type(step) is str else found[-1][step[0]])
        return found

    def get(self) -> Any:
        """Returns the value, or UNSET. A class's is as it was set, and not bound or inherited."""
        with suppress(Exception):
            owner = self.owners()[-1]
            if not self.path:
                return owner
            if (step := self.path[-1]) is CONTENTS:
                return dict(dict.items(owner)) if isinstance(owner, dict) else owner.copy()
            if type(step) is tuple:
                return dict.get(owner, step[0], UNSET)
            if isinstance(owner, type) or type(owner) is types.ModuleType:
                return vars(owner)[step]
            return getattr(owner, step)
        return UNSET

    def set(self, value: Any) -> None:
        """Sets the value, or deletes it if that is UNSET."""
        owner, step = self.owners()[-1], self.path[-1]
        if step is CONTENTS and isinstance(owner, set):
            owner.clear()
            owner.update(value)
        elif step is CONTENTS:
            instances.FILLS[type(value)](owner, value)
        elif type(step) is tuple and value is UNSET:
            del owner[step[0]]
        elif type(step) is tuple:
            owner[step[0]] = value
        elif value is UNSET:
            delattr(owner, step)
        else:
            setattr(owner, step, value)


class Change(NamedTuple):
    """A place that holds another value than before."""

    place: Place
    is_refill: bool
    """Whether one dict has replaced another. The items that differ are then changes too."""
    has_original_owner: bool
    """Whether the import made what holds the value, so that another process has that too."""


def contents_of(owner: Any) -> Any:
    """Returns the dict, list or set with what an object holds, or None if it has none.

    It is the object's own, except for one with slots.
    """
    cls = type(owner)
    if cls in (list, set):
        return owner
    if issubclass(cls, dict):  # matplotlib's options have a provider.
        return None if cls.__name__ == "RcParams" else owner
    if issubclass(cls, type):  # `vars` gives only a proxy of the dict.
        proxy = type.__dict__["__dict__"].__get__(owner)
        return None if owner.__flags__ & instances.IMMUTABLE else gc.get_referents(proxy)[0]
    with suppress(Exception):  # A proxy may have nothing behind it yet.
        own = vars(owner) if issubclass(cls, threading.local) else instances.attributes_of(owner)
        if own is None and (slots := instances.layout_of(cls)[1]):
            return {slot.__name__: slot.__get__(owner) for slot in slots}
        return own if type(own) is dict else None
    return None


def _ids(objects: Iterable[Any]) -> bytes:
    """Returns the ids of the objects, as a tuple holds them. A call of `id` for each is slow."""
    row = tuple(objects)
    return ctypes.string_at(id(row) + tuple.__basicsize__, len(row) * tuple.__itemsize__)


class Watch:
    """What one namespace or container held when it was last read.

    It has only the ids of what came after the import, so that it keeps none of the user's objects
    alive.
    """

    def __init__(self, place: Place, owner: Any, is_original: bool) -> None:
        self.place, self._is_original = place, is_original
        self._inner: dict[Any, Watch] = {}
        self._attach(owner)
        self._take_reading()
        self._kept = tuple(self._values) if is_original else ()
        """What the import has put here. While that is alive, no other object can have its id."""
        self._atoms: Collection[Any] = ()  # Later numbers and strings, for the same reason.
        inner = [entry for entry in self.entries() if type(entry[1]) not in _LEAVES]
        inner = [entry for entry in inner if type(entry[0]) is str]
        # An object that has several names is watched under the first, so the public ones lead.
        for key, value in sorted(inner, key=lambda entry: entry[0].startswith("_")):
            self._enter(key, value, is_original)

    def _attach(self, owner: Any) -> None:
        self.owner, contents = owner, contents_of(owner)
        is_table = type(contents) not in (list, set)
        self.table = contents if is_table else {}
        self.has_slots = contents is not contents_of(owner)
        self._values = dict.values(contents) if is_table else contents
        # Python writes an instance's attributes past their dict, which so keeps its version.
        self.has_version = HAS_VERSIONS and issubclass(type(owner), (dict, type, types.ModuleType))
        _by_id[id(owner)] = _watches[package_of(self.place.module)][id(owner)] = self
        _outgrown.add(package_of(self.place.module))

    def _detach(self) -> None:
        for table in (_by_id, _watches[package_of(self.place.module)]):
            table.pop(id(self.owner), None)
        _sieves.pop(package_of(self.place.module), None)

    def drop(self) -> None:
        """Ends this watch, and those within it."""
        self._detach()
        for name in self.place.names[-1:]:
            tables[name].pop(self, None)
        for inner in self._inner.values():
            inner.drop()

    def _read(self) -> tuple[tuple[Any, ...], bytes]:
        if self.has_slots:
            self.table.update(contents_of(self.owner) or {})
        return tuple(dict.keys(self.table)), _ids(self._values)

    def _take_reading(self) -> None:
        self.version = version_of(self.table)
        self._reading = self._read()

    def views(self) -> list[Collection[Any]]:
        """Returns live views of the keys, if there are any, and of the values."""
        return [self.owner] if self._values is self.owner else [dict.keys(self.table), self._values]

    def is_unchanged(self) -> bool:
        """Tells whether the same objects are here as at the last reading."""
        if self.has_version:
            return version_of(self.table) == self.version
        return self._read() == self._reading

    def entries(self) -> list[tuple[Any, Any]]:
        """Returns the keys and values. A list or set has none."""
        return list(dict.items(self.table))

    def place_of(self, key: Any) -> Place:
        """Returns the place of an attribute, of an item, or of the CONTENTS."""
        is_item = self.owner is self.table and key is not CONTENTS
        return Place(self.place.module, (*self.place.path, (key,) if is_item else key))

    def _enter(self, key: Any, value: Any, is_original: bool) -> None:
        """Watches what a value holds, if that is its library's state."""
        cls, is_item = type(value), self.owner is self.table
        is_deep = len(self.place.path) >= _MOST_STEPS or type(key) is not str or key[:2] == "__"
        if is_deep or id(value) in _by_id or (is_item and len(self.table) > _MOST_ITEMS):
            return
        if issubclass(cls, type):  # One in a registry is watched under its own name.
            home = type.__getattribute__(value, "__module__")
            is_state = not is_item and package_of(home) == package_of(self.place.module)
        else:
            is_plumbing = package_of(cls.__module__) in _PLUMBING or issubclass(cls, _NOT_ENTERED)
            is_code = hasattr(cls, "__get__") or (is_item and callable(value))
            is_state = not (is_plumbing or is_code)
        place = self.place_of(key)
        if is_state and contents_of(value) is not None and place.is_watched():
            inner = self._inner[key] = Watch(place, value, is_original)
            steps = [step if type(step) is str else step[0] for step in place.path]
            is_public = all(step.isidentifier() and step[0] != "_" for step in steps)
            is_reachable = not is_item or type(self.owner) is dict
            if is_original and is_public and is_reachable and cls in (dict, list, set):
                tables[place.names[-1]][inner] = ".".join(steps)

    def disown(self, keys: Collection[Any]) -> None:
        """Notes that the values at these keys, or the CONTENTS, were not there at import."""
        with lock:
            later = {id(value) for key, value in self.entries() if key in keys}
            kept = () if CONTENTS in keys else self._kept
            self._kept = tuple(value for value in kept if id(value) not in later)
            for key in self._inner.keys() & keys:
                self._replace(key, self._inner[key].owner)

    def changes(self) -> list[Change]:
        """Returns what differs from the last reading, and takes a new one."""
        before = dict(zip(self._reading[0], array("Q", self._reading[1]), strict=False))
        self._take_reading()
        self._atoms = [value for value in tuple(self._values) if type(value) in instances.ATOMS]
        now, found, refilled = dict(self.entries()), [], []
        keys = [key for key in before | now if before.get(key) != id(now.get(key, UNSET))]
        for key, inner in [(key, self._inner[key]) for key in keys if key in self._inner]:
            if type(inner.owner) is type(now.get(key)) is dict and id(now[key]) not in _by_id:
                found += inner._go_on_with(now[key])
                refilled.append(key)
        for key in keys:
            if key not in refilled:
                self._replace(key, now.get(key, UNSET))
        return self.changes_at(keys, refilled) + found

    def _go_on_with(self, table: dict[Any, Any]) -> list[Change]:
        """Watches the dict that has replaced this one, and returns how the two differ."""
        self._detach()
        self._attach(table)
        return self.changes()

    def changes_at(self, keys: list[Any], refilled: Collection[Any] = ()) -> list[Change]:
        """Returns the changes for these keys. Very many items make one change of the CONTENTS."""
        if self.owner is self._values or (self.owner is self.table and len(keys) > _MOST_ITEMS):
            keys = [CONTENTS]
        return [Change(self.place_of(key), key in refilled, self._is_original) for key in keys]

    def _replace(self, key: Any, value: Any) -> None:
        if former := self._inner.pop(key, None):
            former.drop()
        # An item may be a cache's, and a watch would keep it alive.
        if type(value) not in _LEAVES and self.owner is not self.table:
            self._enter(key, value, is_original=False)


class _Sieve:
    """Rules out, in a few calls, nearly all the unchanged watches of one package.

    Asking each of TensorFlow's thousands would take longer than the rest of an empty cell.
    """

    def __init__(self, watches: Collection[Watch]) -> None:
        versioned = self._versioned = [watch for watch in watches if watch.has_version]
        self._versions = Versions([w.table for w in versioned], [w.version for w in versioned])
        others = self._others = [watch for watch in watches if not watch.has_version]
        self._slotted = [watch.owner for watch in others if watch.has_slots]
        self._views = [view for watch in others if not watch.has_slots for view in watch.views()]
        self._contents: object = None
        """What the `_others` held together, at a time when none of them had changed."""

    def changed(self) -> list[Watch]:
        """Returns the watches that hold something else than at their last reading, outer first."""
        suspects = [self._versioned[at] for at in self._versions.changed()]
        contents = self._read_others() if self._others else None
        suspects += self._others if contents != self._contents else []
        if not suspects:
            return []
        changed = [watch for watch in suspects if not watch.is_unchanged()]
        self._contents = contents if all(watch.has_version for watch in changed) else None
        return sorted(changed, key=lambda watch: len(watch.place.path))

    def _read_others(self) -> object:
        held = chain(gc.get_referents(*self._slotted), chain.from_iterable(self._views))
        return list(map(len, self._views)), _ids(held)


_LEAVES = {
    *instances.ATOMS, tuple, frozenset, property, classmethod, staticmethod, types.FunctionType,
    types.BuiltinFunctionType, types.MethodType, types.ModuleType, type(UNSET),
}  # fmt: skip
_watches: defaultdict[str, dict[int, Watch]] = defaultdict(dict)
"""By package, and by the id of the object that is watched."""
_by_id: dict[int, Watch] = {}
_sieves: dict[str, _Sieve] = {}
_outgrown: set[str] = set()
"""The packages with watches that their sieve lacks. Freeing that at once would delay a return."""
tables: defaultdict[str, dict[Watch, str]] = defaultdict(dict)
"""By last name: the public dicts, lists and sets that every import makes, each with its path."""
_known: set[str] = set()
"""The modules that `watch_module` has been given."""
_names_seen: Collection[str] = ()
lock = threading.RLock()
"""Guards the watches. Nothing is imported while it is held."""


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def watch_module(name: str) -> None:
    """Takes a library's module as it is now for its state at import."""
    with lock:
        _known.add(name)
        module, place = sys.modules.get(name), Place(name)
        if issubclass(type(module), types.ModuleType) and place.is_watched():
            own = contents_of(module)
            real_name = own.get("__name__")  # Under an alias, as `os.path` is, it may be missing.
            is_alias = real_name != name and sys.modules.get(real_name) is module
            if not (is_alias or modules.is_users(module)):
                if former := _by_id.get(id(module)):  # It has been reloaded.
                    former.drop()
                Watch(place, module, is_original=True)


def watch_new_modules() -> None:
    """Watches the modules that have come into this process in some other way than by an import."""
    global _names_seen
    if module_names() is _names_seen:
        return
    _names_seen = module_names()
    for name in filterfalse(_known.__contains__, _names_seen):
        spec = (contents_of(sys.modules.get(name)) or {}).get("__spec__")
        if not getattr(spec, "_initializing", False):
            watch_module(name)


def compares(owner: Any, name: str) -> bool:
    """Tells whether a change to this attribute of an object would be found."""
    return id(owner) in _by_id and name in _by_id[id(owner)].table


def watches() -> list[Watch]:
    """Returns all the watches. One that leads to another comes first."""
    with lock:
        return [watch for package in _watches.values() for watch in package.values()]


def changes(packages: Collection[str] | None = None) -> list[Change]:
    """Returns what has changed in these packages, or in all, since they were last compared."""
    found: list[Change] = []
    with lock:
        for package in list(packages or _watches):
            if package in _outgrown or package not in _sieves:
                _sieves[package] = _Sieve(_watches[package].values())
                _outgrown.discard(package)
            for watch in _sieves[package].changed():
                if _by_id.get(id(watch.owner)) is watch:  # An earlier change may have ended it.
                    found += watch.changes()
    return [change for change in found if change.place.is_watched()]
