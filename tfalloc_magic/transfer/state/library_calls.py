"""Finds the places in libraries that a call, such as `tqdm.pandas()`, has set.

Comparing every module and class before and after each cell would cost more than starting a worker.
So the bytecode of what a cell calls is read instead:

- If it sets attributes, the libraries are searched for code that belongs to the caller's side.
  No earlier state is needed for that, since pandas, say, holds none of tqdm's code by itself.
- If it is named like a setter, the globals that it assigns are watched.
"""

import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.transfer import left_behind, plugins
from tfalloc_magic.transfer.records import package_of
from tfalloc_magic.transfer.reducers import instances, modules
from tfalloc_magic.transfer.state import assignments
from tfalloc_magic.transfer.state.assignments import Place

_NOTEBOOK = "__main__"
_SETTER = re.compile(r"(set|enable|disable|use|configure|register)(_|$|[A-Z])")
_CONFIGURES = re.compile(r"set|enable|disable|use$|config|register|patch|install|init|seed|update")
# State providers have what the calls of these change.
_PROVIDED = ("matplotlib", "seaborn", "pandas", "sklearn", "mlflow", "absl")
_DEPTH = 3
_PLAIN = (type(None), bool, int, float, str, tuple)


def note(callee: Any, text: str) -> set[str]:
    """Watches what a setter assigns. Returns whose code the call may have put into libraries."""
    function = modules.function_in(callee)
    home = getattr(function, "__globals__", {}).get("__name__") or ""
    if not function:
        return set()
    if home == _NOTEBOOK or modules.is_users(sys.modules.get(home)):
        return {_NOTEBOOK, package_of(home)} if _sets_attributes(function) else set()
    function = modules.function_in(inspect.unwrap(function)) or function
    package = package_of(function.__globals__.get("__name__"))
    if modules.is_always_there(package) or plugins.is_heavy_package(package):
        return set()
    if package in _PROVIDED:  # Its own code is no sign of a patch, but an accessor's class is.
        return {_NOTEBOOK} if function.__name__.startswith("register") else set()
    if _SETTER.match(function.__name__):
        _watch_globals(function)
    if _CONFIGURES.search(function.__name__):
        left_behind.suspects[text] = package
    return {_NOTEBOOK, package} if _sets_attributes(function) else set()


def _codes(function: types.FunctionType) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
    """Yields a function's code, and that of the functions of its package that it may call."""
    package = package_of(function.__globals__.get("__name__"))
    level, seen = [(function.__code__, function.__globals__)], set()
    for _ in range(_DEPTH):
        callees = []
        for code, scope in level:  # It grows, for nested functions.
            if code not in seen:
                seen.add(code)
                yield code, scope
                level += [(c, scope) for c in code.co_consts if type(c) is types.CodeType]
                callees += [scope.get(name) for name in code.co_names]
        level = [
            (callee.__code__, callee.__globals__)
            for callee in callees
            if type(callee) is types.FunctionType
            and package_of(callee.__globals__.get("__name__")) == package
        ]


@functools.lru_cache(maxsize=1024)
def _stores(code: types.CodeType) -> tuple[bool, list[str], bool]:
    """Returns whether code sets others' attributes, the globals it sets, and if it sets items."""
    attributes, names, items = "setattr" in code.co_names, [], "update" in code.co_names
    previous = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR":
            attributes |= "self" not in str(previous)
        elif instruction.opname == "STORE_GLOBAL":
            names.append(instruction.argval)
        items |= instruction.opname == "STORE_SUBSCR"
        previous = instruction.argval
    return attributes, names, items


def _sets_attributes(function: types.FunctionType) -> bool:
    return any(_stores(code)[0] for code, _ in _codes(function))


def _watch_globals(setter: types.FunctionType) -> None:
    """Watches the globals that a setter itself assigns, and the items of the dicts that it fills.

    What it calls is left alone, since a flag such as `_initialised` would go without its effect.
    """
    code, scope = setter.__code__, setter.__globals__
    _, names, sets_items = _stores(code)
    for name in names:
        assignments.watch(Place(scope["__name__"], (name,)))
    for name in code.co_names if sets_items else ():
        for key, value in scope[name].items() if type(scope.get(name)) is dict else ():
            if type(key) is str and (type(value) in _PLAIN or _author(value) == _NOTEBOOK):
                assignments.watch(Place(scope["__name__"], (name,), (key,)))


def all_classes() -> list[type]:
    """Returns every class in this process."""
    found: list[type] = [object]
    seen = {id(object)}
    for cls in found:  # It grows.
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen:
                seen.add(id(subclass))
                found.append(subclass)
    return found


def watch_patches(authors: set[str]) -> None:
    """Watches each member of a library's module or class that holds code of these packages."""
    for name, module in list(sys.modules.items()):
        if type(module) is types.ModuleType and package_of(name) not in authors:
            for key, value in list(vars(module).items()):
                # What has a name of its own is there by an import statement.
                is_code = type(value) is types.FunctionType or issubclass(type(value), type)
                if is_code and _author(value) in authors and not modules.name_of(value):
                    assignments.watch(Place(name, (key,)))
    for cls in all_classes():
        if package_of(vars(cls).get("__module__")) not in authors:
            for key, value in list(vars(cls).items()):
                if _author(value) in authors and (named := modules.name_of(cls)):
                    assignments.watch(Place(named[0], (*named[1].split("."), key)))


def _author(value: Any) -> str | None:
    """Returns the package whose code a function, class or descriptor is."""
    if function := modules.function_in(value):
        return package_of(function.__globals__.get("__name__"))
    if issubclass(type(value), type):
        return package_of(vars(value).get("__module__"))
    if hasattr(type(value), "__get__"):  # It may wrap the notebook's, as pandas's accessors do.
        for part in (type(value), *(instances.attributes_of(value) or {}).values()):
            if type(part) in (type, types.FunctionType) and part.__module__ == _NOTEBOOK:
                return _NOTEBOOK
    return None
