"""Reduces containers and instances so that an existing object can be brought up to date."""

import array
import logging
import struct
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from pickle import PickleBuffer
from typing import Any

import cloudpickle

from tfalloc_magic.transfer.records import (
    CONTAINER,
    FROZEN,
    TOLERANT,
    NotTransferable,
    Reduction,
    per_class,
)
from tfalloc_magic.transfer.reducers import handles, modules, rebuilt

# The built-in types whose content can be read and set in full, subclasses first.
_BASES: tuple[Any, ...] = (OrderedDict, defaultdict, deque, dict, list, set, object)
_IMMUTABLE = 1 << 8  # The flag of a type that is written in C.
PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__")
_LOCKS: dict[type, Any] = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)


def _fill_list(obj: list[Any], items: list[Any]) -> None:
    list.__setitem__(obj, slice(None), items)


def _fill_dict(obj: dict[Any, Any], items: dict[Any, Any]) -> None:
    dict.clear(obj)
    dict.update(obj, items)


def _fill_set(obj: set[Any], items: Any) -> None:
    set.clear(obj)
    set.update(obj, items)


FILLS: dict[type, Any] = {list: _fill_list, dict: _fill_dict, set: _fill_set}


@per_class
def layout_of(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """Returns the built-in type that holds a class's items, and the descriptors of its slots.

    The type is None if the instances have other state in C.
    """
    slots = []
    for parent in cls.__mro__:
        if parent in _BASES:
            continue
        if parent.__flags__ & _IMMUTABLE or type(vars(parent).get("__new__")) is type(len):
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


@per_class
def has_own_pickling(cls: type) -> bool:
    """Tells whether a class, other than a standard container, says how it is pickled."""
    return cls in cloudpickle.Pickler.dispatch_table or any(
        hook in vars(parent)
        for parent in cls.__mro__
        if parent not in _BASES and parent is not Counter
        for hook in PICKLE_HOOKS
    )


def make_empty(cls: type, *limit: int | None) -> Any:
    """Returns an instance without running its `__new__` or `__init__`. A deque needs `limit`."""
    base = layout_of(cls)[0]
    obj = base.__new__(cls)
    if base is deque:
        deque.__init__(obj, (), *limit)
    return obj


def state_of(obj: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Returns copies of the attributes, items and slots, taken without calling any override.

    The attributes are True for a dict that is its own `__dict__`.
    """
    base, slots = layout_of(type(obj))
    items: Any = None
    if issubclass(base, dict):
        pairs = OrderedDict.items(obj) if base is OrderedDict else dict.items(obj)
        items = list(pairs), obj.default_factory if base is defaultdict else None
    elif base is not object:
        items = list(base.__iter__(obj))
    filled = {}
    for slot in slots:
        with suppress(AttributeError):  # It is empty.
            filled[slot.__name__] = slot.__get__(obj)
    attributes = attributes_of(obj)
    return True if attributes is obj else (attributes and dict(attributes)) or None, items, filled


def attributes_of(obj: Any) -> Any:
    """Returns an object's own `__dict__`, past any override, or None if it has none."""
    try:
        return object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return None


def fill_structure(obj: Any, state: tuple[Any, Any, dict[str, Any]]) -> None:
    """Replaces an object's attributes, items and slots with what `state_of` returned."""
    attributes, items, filled = state
    base, slots = layout_of(type(obj))
    if attributes is True:  # `self.__dict__ = self`
        object.__setattr__(obj, "__dict__", obj)
    elif (own := attributes_of(obj)) is not None:
        _fill_dict(own, attributes or {})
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
    elif base is not object:
        base.clear(obj)
        (base.update if base is set else base.extend)(obj, items)


def reduce_structure(obj: Any) -> Reduction:
    """Reduces an instance of a transparent class to its attributes, items and slots."""
    cls = type(obj)
    args = (cls, obj.maxlen) if issubclass(cls, deque) else (cls,)
    return Reduction(make_empty, args, fill_structure, state_of(obj))


def from_protocol(parts: tuple[Any, ...]) -> Reduction:
    """Converts what `__reduce__` returns into a reduction."""
    make, args = parts[:2]
    state, items, pairs, setter = (*parts[2:], None, None, None, None)[:4]
    if state is None and items is None and pairs is None:
        return Reduction(make, args)
    items, pairs = (None if part is None else list(part) for part in (items, pairs))
    return Reduction(make, args, _fill_by_protocol, (state, items, pairs, setter))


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
    # The object's own dict is not a value of its own.
    if len(parts) > 2 and parts[2] is not None and parts[2] is attributes_of(obj):
        parts = (*parts[:2], dict(parts[2]), *parts[3:])
    return from_protocol(parts)


def reduce(obj: Any) -> Reduction:
    """Reduces any container or instance, by the first way that fits it."""
    cls = type(obj)
    if cls in FILLS:
        return Reduction(cls, (), FILLS[cls], obj.copy(), CONTAINER)
    if reduction := handles.reduce(obj) or rebuilt.reduce(obj):
        return reduction
    if cls in _WEAK:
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
    if rebuilt.is_figure(cls):
        return reduction._replace(make=rebuilt.make_figure, args=(reduction.make, *reduction.args))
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


def _reduce_builtin(obj: Any) -> Reduction | None:
    """Reduces the standard types that pickle refuses, or could not update in place."""
    cls = type(obj)
    if cls in _LOCKS:
        return Reduction(_make_lock, (_LOCKS[cls],), flags=FROZEN)
    if cls in (bytearray, array.array):
        args = (obj.typecode,) if cls is array.array else ()
        return Reduction(cls, args, _fill_bytes, PickleBuffer(bytes(obj)))
    if cls in (threading.local, types.SimpleNamespace):
        return Reduction(cls, (), _fill_attributes, dict(vars(obj)))
    if cls is weakref.ref:
        return Reduction(_make_weak_reference, (obj(),), flags=FROZEN)
    if cls in weakref.ProxyTypes:
        return Reduction(_make_weak_proxy, (_behind(obj),), flags=FROZEN)
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and "__reduce__" not in vars(cls):
        return Reduction(_make_tuple, (cls, tuple(obj)), flags=TOLERANT)
    if issubclass(cls, BaseException):
        return _reduce_error(obj)
    return None


def _make_lock(kind: str) -> Any:
    return getattr(threading, kind)()


def _make_weak_reference(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)  # A dead one needs a dying target.


def _behind(proxy: Any) -> Any:
    """Returns a weak proxy's object, or None if that is dead. Only a bound method gives it away."""
    with suppress(ReferenceError):
        return proxy.__repr__.__self__
    return None


def _make_weak_proxy(target: Any) -> Any:
    return weakref.proxy(set() if target is None else target)


def _fill_weak(obj: Any, items: list[Any]) -> None:
    obj.clear()
    obj.update(items)


def _make_tuple(cls: Any, items: tuple[Any, ...]) -> Any:
    return tuple.__new__(cls, items)


def _fill_bytes(obj: Any, data: memoryview) -> None:
    obj[:] = data if isinstance(obj, bytearray) else array.array(obj.typecode, bytes(data))


def _fill_attributes(obj: Any, attributes: dict[str, Any]) -> None:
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
    return Reduction(_make_error, (cls, base, parts[1]), BaseException.__setstate__, state)


def _make_error(cls: type, base: Any, args: tuple[Any, ...]) -> Any:
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error
