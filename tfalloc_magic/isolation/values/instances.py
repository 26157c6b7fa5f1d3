"""Reduces containers and instances so that an existing object can be brought up to date."""

import array
import ctypes
import datetime
import decimal
import gc
import logging
import math
import os
import pathlib
import re
import struct
import sys
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from importlib import import_module
from pickle import BINFLOAT, PickleBuffer
from typing import Any

import cloudpickle
import numpy as np

from tfalloc_magic.isolation.values import handles, modules, plugins, sets
from tfalloc_magic.isolation.values.records import (
    CONTAINER,
    FROZEN,
    TOLERANT,
    NotTransferable,
    Reduction,
    per_class,
)

NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
# Immutable, and without parts.
ATOMS = frozenset({
    type(None), bool, int, float, complex, str, bytes, decimal.Decimal, datetime.date,
    datetime.datetime, datetime.timedelta, np.bool_, np.str_, np.bytes_, *NUMBERS,
})  # fmt: skip
CONTAINERS = frozenset({list, dict})
NESTING = CONTAINERS | {tuple}
# Pickle copies every float, but code asks `x is np.nan`, and a dict finds a NaN only by identity.
NAMED_FLOATS = {
    id(getattr(module, name)): modules.by_name(module.__name__, name)
    for module in (np, math)
    for name in ("nan", "inf")
}


def may_hold_named_float(data: bytes) -> bool:
    """Tells whether a pickle has the value of one of the `NAMED_FLOATS`."""
    return any(BINFLOAT + struct.pack(">d", value) in data for value in (math.nan, math.inf))


# The built-in types whose content can be read and set in full, subclasses first.
_BASES: tuple[Any, ...] = (
    OrderedDict, defaultdict, deque, dict, list, set, datetime.tzinfo, object,
)  # fmt: skip
IMMUTABLE = 1 << 8  # The flag of a type that is written in C.
_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__")
_LOCKS: dict[type, Any] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def _fill_list(obj: list[Any], items: list[Any]) -> None:
    list.__setitem__(obj, slice(None), items)


def _fill_dict(obj: dict[Any, Any], items: dict[Any, Any]) -> None:
    dict.clear(obj)
    dict.update(obj, items)


FILLS: dict[type, Any] = {list: _fill_list, dict: _fill_dict}


@per_class
def layout_of(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """Returns the built-in type that holds a class's items, and the descriptors of its slots.

    The type is None if the instances have other state in C.
    """
    slots = []
    for parent in cls.__mro__:
        if parent in _BASES:
            continue
        if parent.__flags__ & IMMUTABLE or type(vars(parent).get("__new__")) is type(len):
            return None, ()
        if "__slots__" in vars(parent):
            slots += [v for v in vars(parent).values() if type(v) is types.MemberDescriptorType]
    base = next(base for base in _BASES if issubclass(cls, base))
    # An instance larger than its slots, dict and weak references explain has fields in C.
    added = len(slots) + (cls.__dictoffset__ > 0 >= base.__dictoffset__)
    added += cls.__weakrefoffset__ > 0 >= base.__weakrefoffset__
    if cls.__basicsize__ > base.__basicsize__ + added * struct.calcsize("P"):
        return None, ()
    return base, tuple(slots)


def is_transparent(cls: type) -> bool:
    """Tells whether attributes and items are all that the instances of a class hold."""
    return layout_of(cls)[0] is not None


def pickle_hooks(cls: type) -> list[Any]:
    """Returns the functions by which a class, other than a standard container, is pickled."""
    parents = [vars(parent) for parent in cls.__mro__ if parent not in (*_BASES, Counter, tuple)]
    hooks = [own[name] for own in parents for name in _PICKLE_HOOKS if name in own]
    reducer = cloudpickle.Pickler.dispatch_table.get(cls)
    return [*hooks, reducer] if reducer else hooks


@per_class
def has_own_pickling(cls: type) -> bool:
    """Tells whether a class has any `pickle_hooks`."""
    return bool(pickle_hooks(cls))


def make_empty(cls: type, *limit: int | None) -> Any:
    """Returns an instance without running its `__new__` or `__init__`. A deque needs `limit`."""
    base = layout_of(cls)[0]
    obj = base.__new__(cls)
    if base is deque:
        deque.__init__(obj, (), *limit)
    return obj


def state_of(obj: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Returns copies of the attributes, items and slots, taken without calling any override."""
    base, slots = layout_of(type(obj))
    items: Any = None
    if issubclass(base, dict):
        pairs = OrderedDict.items(obj) if base is OrderedDict else dict.items(obj)
        items = list(pairs), obj.default_factory if base is defaultdict else None
    elif base is set:
        items = sets.read(obj)
    elif base in (list, deque):
        items = list(base.__iter__(obj))
    filled = {}
    for slot in slots:
        with suppress(AttributeError):  # The slot is empty.
            filled[slot.__name__] = slot.__get__(obj)
    return _attribute_state(obj), items, filled


def attributes_of(obj: Any) -> Any:
    """Returns an object's own `__dict__`, past any override, or None if it has none."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return None


SOLE_DICT = 2
"""What `sys.getrefcount` gives for a `__dict__` that only its object holds, and the call itself."""


def _attribute_state(obj: Any) -> Any:
    """Returns a copy of the attributes, or their dict in a tuple if something else holds that.

    `config = vars(args)` is one such holder, and `self.__dict__ = self` another.
    """
    if attributes_of(obj) is None:
        return None
    has_alias = sys.getrefcount(attributes_of(obj)) > SOLE_DICT and _holds_users_data(type(obj))
    attributes = attributes_of(obj)
    return (attributes,) if has_alias or attributes is obj else dict(attributes) or None


def _holds_users_data(cls: type) -> bool:
    """Tells whether an alias of an instance's `__dict__` is the user's, and so must be kept.

    The comparison of libraries holds their instances' dicts too, and a framework's reducer needs
    a copy to edit.
    """
    home = cls.__module__
    is_users = home in ("__main__", "argparse", "types") or modules.is_users(sys.modules.get(home))
    return is_users and not plugins.owner(cls)


def _fill_attributes(obj: Any, state: Any) -> None:
    if type(state) is tuple and type(obj) is types.SimpleNamespace:  # Python would refuse this.
        ctypes.pythonapi.PyObject_GenericSetDict(*map(ctypes.py_object, (obj, state[0])), None)
    elif type(state) is tuple:
        object.__setattr__(obj, "__dict__", state[0])
    elif (own := attributes_of(obj)) is not None:
        _fill_dict(own, state or {})
        if constants := _text_constants(type(obj)):
            texts = {key: value for key, value in dict.items(own) if type(value) is str}
            dict.update(own, {key: constants.get(text, text) for key, text in texts.items()})


@per_class
def _text_constants(cls: type) -> dict[str, str]:
    """Returns the strings that a class's module has as constants, each by its own text.

    Pickle copies a string, but a library may ask `self.default is SUPPRESS`, as argparse does.
    """
    homes = {parent.__module__ for parent in cls.__mro__} - {"__main__", "builtins"}
    return {
        value: value
        for home in homes
        for name, value in list(getattr(sys.modules.get(home), "__dict__", {}).items())
        if type(value) is str and name.isupper()
    }


def fill_structure(obj: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    """Replaces an object's attributes, items and slots with what `state_of` returned."""
    attributes, items, filled = state
    base, slots = layout_of(type(obj))
    _fill_attributes(obj, attributes)
    for slot in slots:
        # Deleting an empty slot would raise, so each is set first.
        slot.__set__(obj, filled.get(slot.__name__))
        if slot.__name__ not in filled:
            slot.__delete__(obj)
    if issubclass(base, dict):
        base.clear(obj)
        for key, value in items[0]:
            base.__setitem__(obj, key, value)
        if base is defaultdict:
            obj.default_factory = items[1]
    elif base is set:
        sets.fill(obj, items)
    elif base in (list, deque):
        base.clear(obj)
        base.extend(obj, items)


def reduce_structure(obj: Any) -> Reduction:
    """Reduces an instance of a transparent class to its attributes, items and slots."""
    cls = type(obj)
    args = (cls, obj.maxlen) if issubclass(cls, deque) else (cls,)
    return Reduction(make_empty, args, fill_structure, state_of(obj))


def _fill_by_protocol(obj: Any, parts: tuple[Any, ...]) -> None:
    """Fills an object as pickle does, but first drops the items that it already has."""
    state, items, pairs, setter = parts
    if (items is not None or pairs is not None) and hasattr(type(obj), "clear") and len(obj):
        obj.clear()
    for item in items or ():
        obj.append(item)
    for key, value in pairs or ():
        obj[key] = value
    if state is None:
        return
    _drop_deleted(obj, state)
    if setter is not None:
        setter(obj, state)
    elif hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(obj).update(attributes)
        for key, value in (slots or {}).items():
            setattr(obj, key, value)


def _drop_deleted(obj: Any, state: Any) -> None:
    """Deletes the attributes that an existing object's state has, and the new state has not.

    Those that its class leaves out of every state, such as a connection, so stay.
    """
    own = attributes_of(obj)
    if type(state) is dict and type(own) is dict and (absent := own.keys() - state.keys()):
        with suppress(Exception):  # A new object may have no state to give yet.
            for name in absent & reduce_by_protocol(obj).state[0].keys():
                del own[name]


def reduce_by_protocol(obj: Any) -> Reduction:
    """Reduces an object as cloudpickle would."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(obj))
    parts = reducer(obj) if reducer else obj.__reduce_ex__(5)
    if isinstance(parts, str):
        module = getattr(obj, "__module__", None) or modules.home_of(obj, parts)
        if type(obj) is types.BuiltinFunctionType and modules.find(module, parts) is not obj:
            modules.displaced[module, parts] = obj
        if modules.displaced.get((module, parts)) is obj:
            return Reduction(modules.find_displaced, (module, parts), flags=FROZEN)
        if module == "__main__" or modules.find(module, parts) is not obj:
            raise NotTransferable(f"it cannot be imported as {module}.{parts}")
        return modules.by_name(module, parts)
    if parts[0] is iter and type(parts[1][0]) is list and not hasattr(obj, "__setstate__"):
        # A dict's or set's iterator gives a list of what is left. It could not take the position
        # of that list's iterator, whereas a deque's is made anew whenever it has moved.
        return Reduction(iter, (deque(parts[1][0]),))
    make, args = parts[:2]
    state, items, pairs, setter = (*parts[2:], None, None, None, None)[:4]
    if state is None and items is None and pairs is None:
        return Reduction(make, args)
    if state is not None and state is attributes_of(obj):  # That dict is not a value of its own.
        state = dict(state)
    items, pairs = (None if part is None else list(part) for part in (items, pairs))
    return Reduction(make, args, _fill_by_protocol, (state, items, pairs, setter))


def reduce(obj: Any) -> Reduction:
    """Reduces any container or instance, by the first way that fits it."""
    cls = type(obj)
    if cls in FILLS:
        return Reduction(cls, (), FILLS[cls], obj.copy(), CONTAINER)
    if reduction := handles.reduce(obj):
        return reduction
    if cls in WEAK:
        items = list(obj) if cls is weakref.WeakSet else list(obj.items())
        return Reduction(cls, (), _fill_weak, items)
    if issubclass(cls, logging.FileHandler):
        _close_until_needed(obj)
    if is_transparent(cls) and not has_own_pickling(cls):
        return reduce_structure(obj)
    reduction = _reduce_builtin(obj) or reduce_by_protocol(obj)
    if _is_pandas_object(cls):
        # pandas's own pickling drops what a notebook adds, as in `df.name = "train"`.
        state = _added_attributes(obj), reduction.fill, reduction.state
        return reduction._replace(fill=_fill_with_added, state=state)
    if is_figure(cls):
        return reduction._replace(make=make_figure, args=(reduction.make, *reduction.args))
    return reduction


@per_class
def _is_pandas_object(cls: type) -> bool:
    return any(parent.__name__ == "NDFrame" for parent in cls.__mro__)


def _added_attributes(obj: Any) -> dict[str, Any]:
    """Returns an object's public attributes, but not those in which its class caches a member."""
    public = {name: value for name, value in vars(obj).items() if not name.startswith("_")}
    return {name: value for name, value in public.items() if not hasattr(type(obj), name)}


def _fill_with_added(obj: Any, state: tuple[dict[str, Any], Any, Any]) -> None:
    added, fill, own_state = state
    for name in _added_attributes(obj):
        del vars(obj)[name]
    if fill:
        fill(obj, own_state)
    vars(obj).update(added)


def _close_until_needed(handler: Any) -> None:
    """Closes a log file. Its handler opens it again for the next line, in whichever process.

    By then another process may have rotated the file, so this one must not keep it open either.
    """
    handler.acquire()
    try:
        if stream := handler.stream:
            handler.stream, handler.mode = None, handler.mode.replace("w", "a").replace("x", "a")
            stream.close()
    finally:
        handler.release()


# The standard types that need a reducer

_VIEWS = {
    type(getattr(mapping, name)()): name
    for mapping in (dict[str, None](), OrderedDict[str, None]())
    for name in ("keys", "values", "items")
}
# What each of these classes takes besides a name. cloudpickle has a reducer for TypeVar.
_TYPE_NAMES = {
    "NewType": ("__supertype__",), "TypeAliasType": ("__value__",), "ParamSpec": (),
    "TypeVarTuple": (),
}  # fmt: skip
_MATCHERS = ("match", "fullmatch", "search")


def _reduce_builtin(obj: Any) -> Reduction | None:
    """Reduces the standard types that pickle refuses, cannot update or cuts off from a source."""
    cls = type(obj)
    if cls in _LOCKS:
        return Reduction(modules.call, ("threading", _LOCKS[cls]), flags=FROZEN)
    if cls in (bytearray, array.array):
        args = (obj.typecode,) if cls is array.array else ()
        return Reduction(cls, args, _fill_bytes, PickleBuffer(bytes(obj)))
    if cls is types.SimpleNamespace:
        return Reduction(cls, (), _fill_attributes, _attribute_state(obj))
    if cls is threading.local:
        return Reduction(cls, (), _fill_local, dict(vars(obj)))
    if cls is weakref.ref:
        return Reduction(_make_weak, ("ref", obj()), flags=FROZEN)
    if cls in weakref.ProxyTypes:
        return Reduction(_make_weak, ("proxy", _behind(obj)), flags=FROZEN)
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and "__reduce__" not in vars(cls):
        # A subclass may have attributes too, as the results of SciPy's tests do.
        fill = _fill_attributes if cls.__dictoffset__ else None
        items = tuple(tuple.__iter__(obj))
        return Reduction(_make_tuple, (cls, items), fill, _attribute_state(obj), TOLERANT)
    if issubclass(cls, BaseException):
        return _reduce_error(obj)
    if cls in _VIEWS:  # A view's `mapping` attribute is only a read-only proxy.
        return Reduction(_view, (gc.get_referents(obj)[0], _VIEWS[cls]), flags=FROZEN)
    if cls is types.MappingProxyType:
        mapping = gc.get_referents(obj)[0]
        return Reduction(modules.call, ("types", "MappingProxyType", mapping), flags=FROZEN)
    if cls is memoryview:
        return _reduce_memory(obj)
    if cls is re.Match:
        return _reduce_match(obj)
    return _reduce_type_name(obj) if cls.__module__ == "typing" else None


def reduce_path(path: pathlib.Path) -> Any:
    """Reduces a path for pickle, whose own way names a module that only some Pythons have."""
    return _make_path, (str(path),)


def _make_path(text: str) -> pathlib.Path:
    return pathlib.Path(text)


def _make_weak(kind: str, target: Any) -> Any:
    """Returns a weak reference or proxy. A dead one needs a target that dies at once."""
    return getattr(weakref, kind)(set() if target is None else target)


def _behind(proxy: Any) -> Any:
    """Returns a weak proxy's object, or None if that is dead. Only a bound method gives it away."""
    with suppress(ReferenceError):
        return proxy.__repr__.__self__
    return None


def _fill_weak(obj: Any, items: list[Any]) -> None:
    obj.clear()
    obj.update(items)


def _make_tuple(cls: Any, items: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, items)


def _fill_bytes(obj: Any, data: memoryview) -> None:
    obj[:] = data if isinstance(obj, bytearray) else array.array(obj.typecode, bytes(data))


def _fill_local(obj: Any, attributes: dict[str, Any]) -> None:
    _fill_dict(vars(obj), attributes)


def _reduce_error(error: BaseException) -> Reduction | None:
    """Reduces an error so that it is built without its `__init__`, unless it has its own way.

    Pickle would call `__init__` with `args`, which most subclasses do not accept.
    """
    cls = type(error)
    base: Any = next(parent for parent in cls.__mro__ if parent.__module__ == "builtins")
    if cls.__reduce__ is not base.__reduce__:
        return None
    parts: Any = base.__reduce__(error)
    state = dict(parts[2]) if len(parts) > 2 else {}
    return Reduction(_make_error, (cls, base, parts[1]), _fill_error, state)


def _make_error(cls: type, base: Any, args: tuple[Any, ...]) -> Any:
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def _fill_error(error: BaseException, state: dict[str, Any]) -> None:
    vars(error).clear()
    BaseException.__setstate__(error, state)


def _reduce_type_name(obj: Any) -> Reduction | None:
    """Reduces the notebook's names for types, which pickle would look up in `__main__`."""
    kind = type(obj).__name__
    if kind not in _TYPE_NAMES or obj.__module__ != "__main__":
        return None
    arguments = [getattr(obj, name) for name in ("__name__", *_TYPE_NAMES[kind])]
    parameters = getattr(obj, "__type_params__", ())
    return Reduction(_make_type_name, (type(obj), tuple(arguments), parameters), flags=FROZEN)


def _make_type_name(cls: Any, arguments: tuple[Any, ...], parameters: tuple[Any, ...]) -> Any:
    # Each of these classes takes its module from the globals of its caller.
    scope = {"__name__": "__main__", "make": cls, "arguments": arguments}
    scope["options"] = {"type_params": parameters} if parameters else {}
    return eval("make(*arguments, **options)", scope)


def _view(mapping: Any, name: str) -> Any:
    """Returns a view of a mapping, past any override in a subclass."""
    base = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return getattr(base, name)(mapping)


def _reduce_memory(view: memoryview) -> Reduction | None:
    """Reduces a plain view of a whole bytearray."""
    with suppress(ValueError):  # The view has been released.
        whole = type(view.obj) is bytearray and view.shape == (len(view.obj),)
        if whole and view.contiguous and view.format == "B" and not view.readonly:
            return Reduction(memoryview, (view.obj,), flags=FROZEN)
    return None


def _reduce_match(match: re.Match[Any]) -> Reduction | None:
    """Reduces a match to a call that finds the same again.

    A match does not say which method found it, and `finditer` hides where it went on from.
    """
    for start in (match.pos, match.start()):
        for name in _MATCHERS:
            arguments = match.re, name, match.string, start, match.endpos
            if getattr(_match(*arguments), "regs", None) == match.regs:
                return Reduction(_match, arguments, flags=FROZEN)
    return None


def _match(pattern: re.Pattern[Any], name: str, *where: Any) -> Any:
    return getattr(pattern, name)(*where)


def is_figure(cls: type) -> bool:
    """Tells whether a class is matplotlib's figure, without importing matplotlib."""
    home = sys.modules.get("matplotlib.figure")
    return home is not None and issubclass(cls, home.Figure)


def make_figure(make: Any, *arguments: Any) -> Any:
    """Calls `make`, after loading the inline backend, by which IPython draws figures.

    Only making a figure with pyplot would otherwise load it.
    """
    if "inline" in os.environ.get("MPLBACKEND", ""):
        with suppress(ImportError):
            import_module("matplotlib_inline.backend_inline")
    return make(*arguments)
