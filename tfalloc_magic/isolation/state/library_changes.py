"""Decides which changes to libraries travel, and carries those.

The comparison also finds what a library does for itself: caches, contexts, flags of lazy
initialisation. Those must stay, so `travels` picks out what is the notebook's doing. A place that
has once travelled is *followed*: whenever it holds another value, that goes to the other process,
which sets it as soon as it has the library.
"""

import dis
import functools
import logging
import operator
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tfalloc_magic.isolation.state import comparison, libraries, mentions
from tfalloc_magic.isolation.state.comparison import CONTENTS, MACHINERY, Change, Place
from tfalloc_magic.isolation.values import instances, left_behind, modules, sets
from tfalloc_magic.isolation.values.records import UNSET, Placeholder, StandIn, canonical
from tfalloc_magic.system.imports import after_import, package_of

FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "torch", "jax", "jaxlib", "cupy", "absl"}
# State providers have the settings of these. What else changes in them is their own business.
_PROVIDED = {
    *FRAMEWORKS, *(package_of(provider.module) for provider in libraries.PROVIDERS),
    "builtins", "tempfile",
}  # fmt: skip
_SETTER = re.compile(r"set|(enable|disable|use|configure|register|install)(_|$|[A-Z])|add[_A-Z]")
_USER = "__main__"
_NESTING = {*instances.NESTING, *sets.KINDS}

# Which changes travel


def travels(change: Change, private: Collection[tuple[str, str]] = ()) -> bool:
    """Tells whether a change is the notebook's doing.

    `private` has the module and name of each private attribute that has changed along with it.
    """
    place, value = change.place, change.place.get()
    package, is_attribute = package_of(place.module), type(place.path[-1]) is str
    if _is_submodule(place):
        return False
    if change.is_refill and not (mentions.assigns(place.names[-1]) or _has_setter(place)):
        return False  # The library has made its table anew. The items are judged one by one.
    if _is_meant(place, value):
        return _author(value) not in MACHINERY - {_USER} or _is_written(place)
    if not change.has_original_owner or issubclass(type(value), types.ModuleType):
        return False
    if is_attribute and (author := _author(value)):  # It is code, as `tqdm.pandas()` leaves.
        return author != package and _is_unknown(author)
    if _lists_instances(place, value) and package not in _PROVIDED:
        return mentions.has(place.module.rpartition(".")[2])
    if not is_public(place) or _is_bookkeeping(place, private):
        return False
    if package in _PROVIDED or (is_attribute and type(value) not in _PLAIN):
        return _is_named(place)
    return mentions.has(package)


_PLAIN = {*instances.ATOMS, *_NESTING, type(UNSET)}


def _is_submodule(place: Place) -> bool:
    """Tells whether a place holds just what an import binds there."""
    module = sys.modules.get(str(place))
    return getattr(module, "__spec__", None) is not None and place.get() is module


def is_public(place: Place) -> bool:
    """Tells whether a place is among its library's public data."""
    return not (any(name.startswith("_") for name in place.names) or is_cache(place))


def is_cache(place: Place) -> bool:
    """Tells whether a place is within something that is called a cache."""
    return any("cache" in str(step).lower() for step in place.path[:-1])


def _is_unknown(package: str) -> bool:
    """Tells whether a package is one of the many of which tfalloc knows nothing."""
    return not (package in _PROVIDED or package in MACHINERY or package in sys.stdlib_module_names)


def _is_meant(place: Place, value: Any) -> bool:
    """Tells whether there is a reason to carry a change, even one that is private."""
    step, is_frameworks = place.path[-1], package_of(place.module) in FRAMEWORKS
    if type(step) is str:
        is_users = _author(value) == _USER
    else:  # A framework's other tables have native twins, which its plugin fills.
        is_named = type(step) is tuple and type(step[0]) is str
        is_users = (is_named or not is_frameworks) and not is_cache(place) and _holds_users(value)
    return is_users or _is_written(place) or _has_setter(place)


def _lists_instances(place: Place, value: Any) -> bool:
    """Tells whether a place is a class's list of its module's objects, as of mock's patches.

    An object that arrived without that would not know that it is in force.
    """
    if type(value) is not list or not value or place.path[-1] is not CONTENTS:
        return False
    holder = place.owners()[-2]
    homes = {type(item).__module__ for item in value}
    return isinstance(holder, type) and homes == {holder.__module__}


def _is_named(place: Place) -> bool:
    """Tells whether the user's code has the words that lead to a place."""
    has_start = len(place.names) > 1 or any(map(mentions.has, place.module.split(".")))
    return has_start and all(map(mentions.has, place.names))


def _is_written(place: Place) -> bool:
    """Tells whether the user's code seems to write to this very place, or to one on its way."""
    private = [name for name in place.names if name.startswith("_")]
    is_written = any(map(mentions.writes, place.names)) and all(map(mentions.writes, private))
    return is_written and any(map(mentions.has, [*place.module.split("."), *place.names[:-1]]))


def _functions_around(
    place: Place, is_wanted: Callable[[str], bool] = bool
) -> Iterator[tuple[Any, str, types.CodeType]]:
    """Yields each function on the way to a place that names it: its owner, name and code."""
    with suppress(Exception):  # The way has gone.
        for owner in place.owners():
            is_namespace = issubclass(type(owner), (type, types.ModuleType))
            homes = [owner] if is_namespace else type(owner).__mro__[:-1]
            members = [pair for home in homes for pair in vars(home).copy().items()]
            for name, member in (pair for pair in members if is_wanted(pair[0])):
                function = modules.function_in(member)
                function = modules.function_in(getattr(function, "__wrapped__", 0)) or function
                if function and place.names[-1] in function.__code__.co_names:
                    yield owner, name, function.__code__


def _has_setter(place: Place) -> bool:
    """Tells whether the user's code names a setter of a place, as `install_opener` is."""
    package, last = package_of(place.module), place.module.rpartition(".")[2]
    if is_cache(place) or not mentions.has(package):
        return False
    for owner, name, code in _functions_around(place, mentions.has):
        if _SETTER.match(name) and (package not in FRAMEWORKS or _sets_option(code, place)):
            # Many a private module has a plain `register`, and the user's may be another.
            is_deep = type(owner) is types.ModuleType and name not in vars(sys.modules[package])
            if not is_deep or "_" in name or mentions.has(last):
                return True
    return False


def _sets_option(setter: types.CodeType, place: Place) -> bool:
    """Tells whether a setter itself stores a number or text at a place in a module or class.

    Whatever else a framework's setters touch, such as its context, belongs to its process.
    """
    is_namespace = issubclass(type(place.owners()[-1]), (type, types.ModuleType))
    stored = (s.argval for s in dis.get_instructions(setter) if s.opname.startswith("STORE"))
    return is_namespace and type(place.get()) in instances.ATOMS and place.path[-1] in stored


def _is_bookkeeping(place: Place, private: Collection[tuple[str, str]]) -> bool:
    """Tells whether one function sees to this place and to a private one that has changed too.

    Lazy initialisation does that. Half of its result would mislead the other process's library.
    """
    named = (name for _, _, code in _functions_around(place) for name in code.co_names)
    return bool(private) and any((place.module, name) in private for name in named)


def _author(value: Any) -> str | None:
    """Returns the package whose code a value is, or `_USER`, or None if it is no code."""
    if function := modules.function_in(value):
        home = function.__globals__.get("__name__")
    elif issubclass(type(value), (type, types.BuiltinFunctionType)):
        home = value.__module__ or "builtins"
    elif hasattr(type(value), "__get__"):  # It may wrap the user's, as pandas's accessors do.
        parts = (instances.attributes_of(value) or {}).values()
        definitions = [part for part in parts if type(part) in (type, types.FunctionType)]
        return _USER if _USER in map(_author, definitions) else _author(type(value))
    else:
        return _author(type(value)) if callable(value) else None
    home = str(home)
    return _USER if modules.is_users(sys.modules.get(home)) else package_of(home)


def _holds_users(value: Any, depth: int = 2) -> bool:
    """Tells whether a value is a function or class of the user's, or a small container of one."""
    if type(value) in _NESTING:
        parts = list(value.values() if type(value) is dict else value)[-100:] if depth else []
        return any(_holds_users(part, depth - 1) for part in parts)
    return issubclass(type(value), (type, types.FunctionType)) and _author(value) == _USER


# Following the places that travel

found: list[Change] = []
"""The changes that cells have made, and that `collect` has yet to judge."""
_NEVER_SEEN = object()
_seen: dict[Place, Any] = {}
"""What each followed place held when it was last read or set here."""
_latest: dict[Place, list[Any]] = {}
"""The newest value in any process, as `[place, value]`, or `[place]` once it has been deleted.

A new value gets a new list, which is how a transfer tells that it must be sent.
"""


def compare() -> None:
    """Counts what has changed in libraries as the doing of cells."""
    found.extend(comparison.changes())


def judge(namespace: dict[str, Any], reduce: left_behind.Reduce) -> None:
    """Compares the libraries, and follows the places whose change travels."""
    mentions.read_cells()
    for value in list(namespace.values()):  # As `%run` binds them, in code that is no cell.
        if type(value) is types.ModuleType:
            mentions.add(package_of(value.__name__))
    comparison.watch_new_modules()
    with comparison.lock:
        changes, found[:] = [*found, *comparison.changes()], []
    attributes = [change.place for change in changes if type(change.place.path[-1]) is str]
    private = {(place.module, place.path[-1]) for place in attributes if not is_public(place)}
    for change in changes:
        place = change.place
        if place.is_within(_seen):
            continue
        # A library's own thread or connection needs no notice, as the notebook's would.
        if travels(change, private) and (
            _is_meant(place, place.get()) or not left_behind.obstacle(place.get(), reduce)
        ):
            _follow(place)
        elif _is_numbered_callback(place):
            _report(place, "a framework's table of callbacks is not transferred")
        elif _is_suspect(place):
            left_behind.suspects[".".join([place.module, *place.names])] = package_of(place.module)
    for names, is_call in mentions.new_statements():
        _note_statement(names, is_call, namespace)
    name_tables()


def _is_numbered_callback(place: Place) -> bool:
    """Tells whether a framework holds the user's function under a number, as a global hook."""
    step = place.path[-1]
    is_numbered = type(step) is tuple and type(step[0]) is int and not is_cache(place)
    return is_numbered and package_of(place.module) in FRAMEWORKS and _holds_users(place.get(), 0)


def _is_suspect(place: Place) -> bool:
    """Tells whether a change that stays is worth naming, should its library fail elsewhere."""
    package = package_of(place.module)
    is_routine = is_cache(place) or issubclass(type(place.get()), types.ModuleType)
    return _is_unknown(package) and mentions.has(package) and not is_routine


def _follow(place: Place) -> None:
    """Follows a place. What its value holds is then transferred with that value."""
    for inner in [known for known in {*_seen, *_latest} if known != place]:
        if inner.is_within([place]):
            _seen.pop(inner, None)
            _latest.pop(inner, None)
    _seen.setdefault(place, _NEVER_SEEN)
    if place.names == list(place.path):
        modules.reassigned.add((place.module, ".".join(place.path)))


def name_tables() -> None:
    """Has a library's public dicts, lists and sets go by name, so that an alias stays one."""
    followed = {*_seen, *_latest}
    modules.library_tables = {
        id(watch.owner): (place.module, path)
        for name in mentions.among(comparison.tables)
        for watch, path in comparison.tables[name].copy().items()
        if package_of((place := watch.place).module) not in FRAMEWORKS
        and (package_of(place.module) not in _PROVIDED or _is_named(place))
        and not place.is_within(followed)
    }


def _note_statement(names: list[str], is_call: bool, namespace: dict[str, Any]) -> None:
    """Sees to a statement on a library whose effect the comparison cannot see."""
    root = namespace.get(names[0])
    root = canonical(root) if issubclass(type(root), StandIn) else root
    if issubclass(type(root), types.ModuleType):
        module, path = str(getattr(root, "__name__", "")), names[1:]
    elif issubclass(type(root), (type, types.FunctionType)) and (name := modules.name_of(root)):
        module, path = name[0], [*name[1].split("."), *names[1:]]
    else:
        return
    if modules.is_users(sys.modules.get(module)):
        return
    place = _from_nearest_module(Place(module, tuple(path)))
    package = package_of(place.module)
    if not place.is_watched() or place.is_within(_seen) or (value := place.get()) is UNSET:
        return
    is_native_setter = type(value) is types.BuiltinFunctionType and _SETTER.match(names[-1])
    if not is_call:
        owner = place.owners()[-1]
        is_logger = issubclass(type(owner), logging.Logger)  # Loggers are carried in another way.
        if not (comparison.compares(owner, names[-1]) or is_logger):
            _follow(place)
    # The standard library's other setters concern the process itself, as `gc.disable` does.
    elif is_native_setter and (_is_unknown(package) or package in ("csv", "codecs")):
        left_behind.report(
            f"What {'.'.join(names)}(…) has set may hold only in the process that ran it. "
            f"{left_behind.SETUP_ADVICE}"
        )


def _from_nearest_module(place: Place) -> Place:
    """Names a place from the last submodule on its way, whose import it must wait for."""
    while len(place.path) > 1 and _is_submodule(Place(place.module, place.path[:1])):
        place = Place(f"{place.module}.{place.path[0]}", place.path[1:])
    return place


def _is_same(place: Place, now: Any, before: Any) -> bool:
    """Tells whether two results of `Place.get` stand for the same state."""
    if place.path[-1] is not CONTENTS or type(now) is not type(before) or now is UNSET:
        return now is before
    parts = [[*x, *x.values()] if type(x) is dict else x for x in (now, before)]
    return len(now) == len(before) and all(map(operator.is_, *parts))


def collect(reduce: left_behind.Reduce) -> dict[str, list[Any]]:
    """Returns the newest value of every place, by the place's name, for `apply` elsewhere."""
    for place, before in list(_seen.items()):
        now = _seen[place] = place.get()
        if _is_same(place, now, before):
            continue
        _latest.pop(place, None)
        holder = [tuple(place)] if now is UNSET else [tuple(place), now]
        if (kind := left_behind.obstacle(now, reduce)) is None:
            _latest[place] = holder
        elif kind:
            _report(place, f"a {kind} cannot be transferred")
    return {str(place): holder for place, holder in _latest.items()}


def apply(holder: list[Any]) -> None:
    """Sets a value that `collect` has returned, now or when its module is imported."""
    place = Place(*holder[0])
    _follow(place)
    del _seen[place]  # There is nothing to see until the value has been set.
    _latest[place] = holder
    after_import(place.module, str(place), functools.partial(_set_latest, place))


def _set_latest(place: Place) -> None:
    if place in _latest:
        _set(place, [*_latest[place], UNSET][1])
        _seen[place] = place.get()


def _set(place: Place, value: Any) -> None:
    try:
        if issubclass(type(value), Placeholder):
            _report(place, "its value did not arrive")
        elif not _is_same(place, place.get(), value):
            place.set(value)
    except Exception as error:
        _report(place, f"setting it failed with {error!r}")


@contextmanager
def undoing_changes() -> Iterator[None]:
    """Restores the followed places after a block, such as an import that is only repeated."""
    before = {place: place.get() for place in list(_seen)}
    try:
        yield
    finally:
        for place, value in before.items():
            _set(place, value)


@contextmanager
def not_carried() -> Iterator[None]:
    """Leaves what a block changes in libraries in this process."""
    compare()
    try:
        yield
    finally:
        comparison.changes()


def _report(place: Place, why: str) -> None:
    left_behind.report(
        f"What the notebook has set as {place} stays in its process: {why}. "
        f"{left_behind.SETUP_ADVICE}"
    )
