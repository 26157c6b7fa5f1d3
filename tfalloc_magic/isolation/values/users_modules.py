"""Transfers the state of the user's own modules. Their code comes from their files.

The receiver imports the module, and then takes over all that can have changed since an import: its
variables, the attributes of its classes, and what its functions hold. A value that cannot be
transferred, such as a connection, stays as the receiver's own import has made it.
"""

import enum
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from tfalloc_magic.isolation.values import caches, instances, left_behind, modules, plugins
from tfalloc_magic.isolation.values.records import FROZEN, Placeholder, Reduction, StandIn
from tfalloc_magic.system.imports import package_of

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
_with_state = ContextVar("with_state", default=True)
in_kernel: set[str] = set()
"""In a worker: the modules of which the kernel has a state, which a fresh import lacks."""


class _State(NamedTuple):
    """What is sent with a module."""

    stamp: int
    """When the module's file was last changed."""
    reloads: int
    members: dict[str, tuple[dict[str, Any], list[str]]]
    """By the path of each class, and "" for the module: the attributes sent, and all the names."""
    functions: dict[str, tuple[Any, ...]]
    """By the path of each function: its outline, and its state."""
    remembered: dict[str, caches.Entries]
    """By the path of each `lru_cache`."""


@contextmanager
def names_only() -> Iterator[None]:
    """Sends modules without their state, for the result of a call, which changes nothing."""
    token = _with_state.set(False)
    try:
        yield
    finally:
        _with_state.reset(token)


def reduce(module: types.ModuleType, reduce_part: left_behind.Reduce) -> Reduction:
    """Reduces one of the user's modules to its name and its state."""
    by_name = modules.reduce_module(module)
    if not _with_state.get():
        return by_name
    if module.__name__ in in_kernel and module.__name__ not in _loads:
        left_behind.report(
            f"A worker imported {module.__name__} in a way that its cell's code did not show. It "
            "had the values in the file, not the notebook's, and its changes are lost. Add "
            f"`import {module.__name__}` to that cell, and run it in a new worker."
        )
        return by_name
    state = _State(_file_stamp(module), _reloads(module), {}, {}, {})
    for path, owner in _namespaces(module):
        sent = {}
        for name, value in _attributes(module, path, owner):
            kind = left_behind.obstacle(value, reduce_part)
            if kind is None:
                sent[name] = value
            elif kind:
                _report_own(".".join(filter(None, [module.__name__, path, name])), kind)
        state.members[path] = sent, list(vars(owner))
    for path, function in _functions(module).items():
        own_state = _state_of(function)
        if own_state and left_behind.obstacle(own_state, reduce_part) is not None:
            own_state = None
        state.functions[path] = _outline(function), own_state
    for path, cached in _defined(module, caches.CACHED).items():
        state.remembered[path] = caches.entries_of(cached, reduce_part)
    flags = by_name.flags & ~FROZEN
    return by_name._replace(fill=_fill, state=tuple(state), flags=flags)


def _report_own(name: str, kind: str) -> None:
    left_behind.report(
        f"{name} cannot be transferred ({kind}), so each worker has the one that its own import "
        "makes. If the notebook changes it, do that in a `%%tfalloc setup` cell."
    )


def _is_defined_as(value: Any, module: types.ModuleType, path: str) -> bool:
    """Tells whether a value is what a `def` or `class` in the module's file binds at this path."""
    if type(value) is types.FunctionType and modules.is_notebooks(value):
        return False  # `functools.wraps` may have given it that name.
    if issubclass(type(value), (type, types.FunctionType)):
        return bool(value.__module__ == module.__name__ and value.__qualname__ == path)
    own = instances.attributes_of(value) or {}  # A decorator may have made an object of it.
    return (own.get("__module__"), own.get("__qualname__")) == (module.__name__, path)


def _namespaces(module: types.ModuleType) -> list[tuple[str, Any]]:
    """Returns the module and the classes that its file defines, each with its path."""
    found: list[tuple[str, Any]] = [("", module)]
    for path, owner in found:  # The list grows, for nested classes.
        for name, value in list(vars(owner).items()):
            inner = f"{path}.{name}".lstrip(".")
            if issubclass(type(value), type) and _is_defined_as(value, module, inner):
                found.append((inner, value))
    return found


def _attributes(module: types.ModuleType, path: str, owner: Any) -> Iterator[tuple[str, Any]]:
    """Yields those attributes of the module, or of a class in it, that are state."""
    for name, value in list(vars(owner).items()):
        function = modules.function_in(value)
        if function and modules.is_notebooks(function):
            yield name, value
        elif name.startswith("__") or _is_defined_as(value, module, f"{path}.{name}".lstrip(".")):
            continue
        elif not _is_librarys_own(value) and (owner is module or _is_data(owner, name, value)):
            yield name, value


def _is_data(cls: type, name: str, value: Any) -> bool:
    """Tells a class's data from its methods, and from what a metaclass or a base has put in it."""
    kind = type(value)
    if hasattr(kind, "__get__") or name == "_abc_impl":
        return kind is types.FunctionType and modules.name_of(value) is not None
    if isinstance(cls, enum.EnumMeta) and name in cls.__members__:
        return False
    homes = {sys.modules.get(parent.__module__) for parent in (*cls.__mro__, type(cls))}
    if all(modules.is_users(home) or home in map(sys.modules.get, _PLAIN) for home in homes):
        return True
    package = package_of(kind.__module__)
    is_plain = package in ("builtins", "numpy", "__main__") or plugins.is_heavy(kind)
    return not name.startswith("_") and (is_plain or modules.is_users(sys.modules.get(package)))


_PLAIN = ("builtins", "abc", "typing")  # Their classes keep nothing in a subclass but dunders.


def _is_librarys_own(value: Any) -> bool:
    """Tells whether a value is only imported, and no state, as in `from loguru import logger`."""
    home, cls = type(value).__module__, type(value)
    if issubclass(cls, types.ModuleType):  # An instance of a subclass is an import that is put off.
        return cls is not types.ModuleType and not issubclass(cls, StandIn)
    if not isinstance(home, str) or package_of(home) in ("builtins", "__main__"):
        return False
    if issubclass(type(value), (type, StandIn)):
        return False
    while home and not modules.is_users(sys.modules.get(home)):
        if modules.member_name(home, value):
            return True
        home = home.rpartition(".")[0]
    return False


def _defined(module: types.ModuleType, cls: type) -> dict[str, Any]:
    """Returns the functions and methods of this class that the module's file defines, by path."""
    found = {}
    for path, owner in _namespaces(module):
        for name, value in list(vars(owner).items()):
            function, inner = modules.unwrapped(value), f"{path}.{name}".lstrip(".")
            if type(function) is cls and _is_defined_as(function, module, inner):
                found[inner] = function
    return found


def _functions(module: types.ModuleType) -> dict[str, types.FunctionType]:
    """Returns the plain functions, less a library's wrappers, which hold that library's state."""
    return {
        path: function
        for path, function in _defined(module, types.FunctionType).items()
        if modules.is_users(sys.modules.get(function.__globals__.get("__name__", "")))
    }


def _outline(function: types.FunctionType) -> tuple[Any, ...]:
    """Returns what changes with most edits of a function, in any version of Python."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_firstlineno, arguments, code.co_freevars, len(function.__defaults__ or ())


def _state_of(function: types.FunctionType) -> tuple[Any, ...] | None:
    """Returns a function's defaults, closure and attributes, or None if none of them is state.

    A default may be one of the module's variables, and must remain that object.
    """
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            if not issubclass(type(cell.cell_contents), (type, types.FunctionType)):
                cells[index] = cell.cell_contents
    attributes = {k: v for k, v in vars(function).items() if not k.startswith("__")}
    defaults, keywords = function.__defaults__, dict(function.__kwdefaults__ or {})
    constant = all(type(value) in _CONSTANTS for value in (*(defaults or ()), *keywords.values()))
    if constant and not cells and not attributes:
        return None
    return defaults, keywords, cells, attributes


def _file_stamp(module: types.ModuleType) -> int:
    try:
        return os.stat(module.__file__ or "").st_mtime_ns
    except OSError:
        return 0


# By module: the spec last seen, which a reload replaces; a count; and the file's stamp at the time.
_loads: dict[str, tuple[object, int, int]] = {}


def _reloads(module: types.ModuleType) -> int:
    """Returns how often a module is known to have been reloaded."""
    now = _file_stamp(module)
    spec, count, stamp = _loads.get(module.__name__, (module.__spec__, 0, now))
    if spec is not module.__spec__:
        count, stamp = count + 1, now
    elif now not in (stamp, 0) and "IPython.extensions.autoreload" not in sys.modules:
        left_behind.report(
            f"{module.__file__} has changed since it was imported. A new worker runs the new code "
            f"with the old variables, until you call importlib.reload({module.__name__})."
        )
    _loads[module.__name__] = module.__spec__, count, stamp
    return count


def _fill(module: types.ModuleType, plain_state: tuple[Any, ...]) -> None:
    """Repeats the other process's reload of a module, and takes over its state."""
    state, name = _State._make(plain_state), module.__name__
    if name in _loads:
        spec, count, _ = _loads[name]
        if state.reloads > count + (spec is not module.__spec__):
            importlib.reload(module)
    _loads[name] = module.__spec__, state.reloads, _file_stamp(module)
    if state.stamp != _file_stamp(module):  # The file has been edited since, and its code wins.
        return
    functions, is_same_code = _functions(module), True
    for path, (outline, own_state) in state.functions.items():
        if path not in functions or _outline(functions[path]) != outline:
            is_same_code = False
        elif own_state:
            _fill_function(functions[path], *own_state)
    for path, cached in _defined(module, caches.CACHED).items():
        if is_same_code and path in state.remembered:
            caches.fill(cached, state.remembered[path])
    for path, owner in _namespaces(module):
        if path in state.members:
            sent, names = state.members[path]
            if is_same_code:  # Otherwise the names that the sender lacks may be the new code's.
                _delete_others(owner, set(names))
            _set_attributes(owner, sent)


def _fill_function(
    function: types.FunctionType, defaults: Any, keywords: Any, cells: Any, attributes: Any
) -> None:
    function.__defaults__, function.__kwdefaults__ = defaults, keywords or None
    vars(function).update(attributes)
    for index, value in cells.items():
        (function.__closure__ or ())[index].cell_contents = value


def _delete_others(owner: Any, names: set[str]) -> None:
    for name in vars(owner).keys() - names:
        # A package gains its submodules as they are imported.
        is_code = callable(vars(owner)[name]) or type(vars(owner)[name]) is types.ModuleType
        if not name.startswith("__") and not is_code:
            delattr(owner, name)


def _set_attributes(owner: Any, sent: dict[str, Any]) -> None:
    assign = functools.partial(type.__setattr__, owner)
    if not isinstance(owner, type):
        assign = vars(owner).__setitem__
    for name, value in sent.items():
        if not (issubclass(type(value), Placeholder) and name in vars(owner)):
            assign(name, value)
