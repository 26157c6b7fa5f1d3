"""Finds the places in libraries that a call, such as `tqdm.pandas()`, has set.

Comparing every module and class before and after each cell would cost more than starting a worker.
So the bytecode of what a cell calls is read instead:

- If it sets attributes, the libraries are searched for code that belongs to the caller's side.
  No earlier state is needed for that, since pandas, say, holds none of tqdm's code by itself.
- If it is named like a setter, the globals that it assigns are watched. One that has none, as it
  works in native code or deeper in its library, gets a notice.
"""

import dis
import functools
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.transfer import left_behind, plugins
from tfalloc_magic.transfer.records import package_of
from tfalloc_magic.transfer.reducers import instances, modules
from tfalloc_magic.transfer.state import assignments, providers
from tfalloc_magic.transfer.state.assignments import Place
from tfalloc_magic.transfer.state.cell_reading import CONTENTS, Chain

_NOTEBOOK = "__main__"
_SETTER = re.compile(
    r"(set|enable|disable|use|configure|register)(_|$|[A-Z])|install_|addLevelName"
)
_CONFIGURES = re.compile(r"set|enable|disable|use$|config|register|patch|install|init|seed|update")
# State providers have what the calls of these change, besides those with a provider of their name.
_PROVIDED = ("seaborn", "absl")
# What a setter's code mentions if it only passes its work on to such a library.
_PASSES_ON = {"setLevel", "addHandler", "removeHandler", "propagate", "environ", "rcParams", "seed"}
# The standard library's other setters concern the process itself, as `gc.disable` does.
_STANDARD_SETTERS = re.compile(
    r"locale\.setlocale|(csv|codecs|sqlite3)\.register|mimetypes\.add_type"
)
_DEPTH = 3
_FILLS = {"STORE_SUBSCR", "update", "append", "add"}


def note(chain: Chain, found: list[Any], is_certain: bool) -> set[str]:
    """Watches what a call may have set. Returns whose code it may have put into libraries.

    `found` is what each name in the chain stands for. Only a call that `is_certain` gets a notice.
    """
    name, function = chain[-1], modules.function_in(found[-1])
    if function and _is_users(function.__globals__.get("__name__")):
        authors = {_NOTEBOOK, package_of(function.__globals__.get("__name__"))}
        return authors if _sets_attributes(function) else set()
    function = function and (modules.function_in(inspect.unwrap(function)) or function)
    root = (
        found[0].__name__ if issubclass(type(found[0]), types.ModuleType) else found[0].__module__
    )
    package, text = package_of(root), ".".join(chain) + "(…)"
    if _is_users(root) or package in assignments.MACHINERY or plugins.is_heavy_package(package):
        return set()
    is_watched = bool(function and _SETTER.match(name) and _watch_globals(function, found, package))
    if modules.is_always_there(package):
        if is_certain and _STANDARD_SETTERS.match(f"{package}.{name}"):
            _report(text)
        return set()
    if _has_provider(package):  # Its own code is no sign of a patch, but an accessor's class is.
        if is_certain and name == "register":  # As in `matplotlib.colormaps.register`.
            _report(text)
        return {_NOTEBOOK} if name.startswith("register") else set()
    if _CONFIGURES.search(name) and not is_watched:
        left_behind.suspects[text] = package
    if function and _sets_attributes(function):
        return {_NOTEBOOK, package}
    mentioned = {word for code, _ in _codes(function) for word in code.co_names} if function else ()
    if is_certain and _SETTER.match(name) and not is_watched and _PASSES_ON.isdisjoint(mentioned):
        _report(text)
    return set()


def _is_users(module: Any) -> bool:
    return module == _NOTEBOOK or modules.is_users(sys.modules.get(module))


def _has_provider(package: str) -> bool:
    return package in _PROVIDED or any(package == known.module for known in providers.known())


def _report(call: str) -> None:
    left_behind.report(
        f"What {call} has set may hold only in the process that ran it. {left_behind.SETUP_ADVICE}"
    )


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
def _sets_attributes_itself(code: types.CodeType) -> bool:
    """Tells whether code sets attributes on anything but `self`."""
    return "setattr" in code.co_names or any(
        step.opname == "STORE_ATTR" and _last_loaded(previous) != ("self",)
        for previous, step in itertools.pairwise(dis.get_instructions(code))
    )


def _sets_attributes(function: types.FunctionType) -> bool:
    return any(_sets_attributes_itself(code) for code, _ in _codes(function))


def _watch_globals(setter: types.FunctionType, found: list[Any], package: str) -> bool:
    """Watches the globals that a setter itself assigns or changes. Returns whether it has any.

    What it calls is left alone, since a flag such as `_initialised` would go without its effect.
    """
    code, scope = setter.__code__, setter.__globals__
    if _has_provider(package) and package != "logging":
        return False
    home, places = scope["__name__"], []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for previous, step in itertools.pairwise(steps):
        if step.opname == "STORE_GLOBAL":
            places.append(Place(home, (step.argval,)))
        elif step.opname == "STORE_ATTR" and previous.opname == "LOAD_GLOBAL":
            places.append(Place(home, (previous.argval, step.argval)))
        elif step.opname == "STORE_ATTR" and len(found) > 1:  # On its own class or object.
            own = modules.name_of(found[-2]) or modules.member_name(home, found[-2])
            if own and code.co_varnames[:1] == _last_loaded(previous):
                places.append(Place(own[0], (*own[1].split("."), step.argval)))
    if _FILLS & {*code.co_names, *(step.opname for step in steps)}:
        held = [name for name in code.co_names if type(scope.get(name)) in (dict, list, set)]
        places += [Place(home, (name,), (CONTENTS,)) for name in held]
    for place in places:
        assignments.watch(place)
    return bool(places)


def _last_loaded(step: dis.Instruction) -> tuple[Any, ...]:
    """Returns the local variable that an instruction loads. Since Python 3.13, it may load two."""
    return step.argval[-1:] if type(step.argval) is tuple else (step.argval,)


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
