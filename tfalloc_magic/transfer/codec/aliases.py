"""Finds and redirects the references to an object that has been replaced by another."""

import gc
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfalloc_magic.transfer import plugins
from tfalloc_magic.transfer.codec.batches.batch import Batch
from tfalloc_magic.transfer.codec.ownership import ATOMS
from tfalloc_magic.transfer.records import UNSET, Record, StandIn, package_of
from tfalloc_magic.transfer.reducers import instances, modules


def _children(obj: Any) -> list[Any]:
    """Returns what an object holds, unless it is a library's and not ours to look into."""
    cls = type(obj)
    if issubclass(cls, StandIn):
        return [obj._record]
    if cls is Record:
        return [*obj.links, obj.value]
    if cls is Batch:
        return [obj.members]
    if cls is types.FunctionType:
        parts = [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        return parts if obj.__module__ == "__main__" else []
    if issubclass(cls, type):
        return list(vars(obj).values()) if obj.__module__ == "__main__" else []
    if issubclass(cls, (types.ModuleType, types.FrameType)) or plugins.is_heavy(cls):
        return []
    # These lead to the whole shell, and through it to every object in the process.
    if package_of(cls.__module__) in ("IPython", "ipykernel", "ipywidgets", "tfalloc_magic"):
        return []
    if cls is dict:  # The collector skips one whose values are stored in its instance.
        return [*obj, *obj.values()]
    attributes = instances.attributes_of(obj)
    children = gc.get_referents(obj)
    return children if attributes is None else [attributes, *children]


def reachable(roots: Iterable[Any], skip: object = None) -> Iterator[tuple[Any, list[Any]]]:
    """Yields each of the user's objects and records under `roots`, with its children."""
    stack = [root for root in roots if root is not skip]
    seen = {id(skip), *map(id, stack)}
    while stack:
        obj = stack.pop()
        children = [c for c in _children(obj) if type(c) not in ATOMS]
        yield obj, children
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                stack.append(child)


def redirect(roots: list[Any], new: Callable[[Any], Any], skip: object = None) -> list[Any]:
    """Puts `new(obj)` wherever `obj` is held. Returns those still held where that cannot be."""
    holders = [
        (obj, moved)
        for obj, children in reachable(roots, skip)
        if (moved := [child for child in children if new(child) is not child])
    ]
    # A tuple is itself replaced, in whatever holds it.
    tuples = {id(obj): tuple(map(new, obj)) for obj, _ in holders if type(obj) is tuple}
    stuck = [old for obj, moved in holders if not _redirect_in(obj, new) for old in moved]
    return stuck + (redirect(roots, lambda obj: tuples.get(id(obj), obj), skip) if tuples else [])


def built_value(obj: Any) -> Any:
    """Returns the value behind a stand-in if that has been built, and otherwise `obj` itself."""
    if issubclass(type(obj), StandIn) and obj._record.value is not UNSET:
        return obj._record.value
    return obj


def replace_stand_ins(roots: list[Any]) -> None:
    """Gives built objects their real parts. Variables keep stand-ins, so `unpark` works on each."""
    redirect(roots, built_value, skip=modules.main_namespace())


def _redirect_in(obj: Any, new: Callable[[Any], Any]) -> bool:
    """Redirects the references in one holder, past its overrides. Tells if all were."""
    cls = type(obj)
    if cls is Record:
        obj.links, obj.value = list(map(new, obj.links)), new(obj.value)
    elif cls is types.CellType:
        obj.cell_contents = new(obj.cell_contents)
    elif cls is types.FunctionType:
        obj.__defaults__ = new(obj.__defaults__)
    elif issubclass(cls, type):
        for key, value in list(vars(obj).items()):
            if new(value) is not value:
                type.__setattr__(obj, key, new(value))
    elif issubclass(cls, dict | list | deque):
        base: Any = next(base for base in (dict, list, deque) if issubclass(cls, base))
        for key, value in list(dict.items(obj) if base is dict else enumerate(obj)):
            if new(value) is not value:
                base.__setitem__(obj, key, new(value))
        return base is not dict or _redirect_keys(obj, new)
    else:  # An instance's dict is a holder of its own.
        return cls is tuple or instances.attributes_of(obj) is not None
    return True


def _redirect_keys(table: dict[Any, Any], new: Callable[[Any], Any]) -> bool:
    """Replaces the stand-ins among a dict's keys, as in an optimizer's. Tells if all keys moved."""
    moved = [key for key in dict.keys(table) if new(key) is not key]
    if not moved:
        return True
    # Another kind of key may be equal to one that stays, and a value may have no hash.
    if not all(issubclass(type(k), StandIn) and type(new(k)).__hash__ for k in moved):
        return False
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    items = [(new(key), value) for key, value in base.items(table)]
    base.clear(table)
    for key, value in items:
        base.__setitem__(table, key, value)
    return True
