"""Makes the notebook's imports count in every process, though each has to repeat them.

An ordinary kernel runs a module once. So a repeated import prints nothing, and what it does to the
process state is undone: it draws no random number, and resets no logger's level.

Importing all of them in each worker would take seconds, so most wait until code asks for them. The
exception is a module whose import has changed another library, its *host*, as that of
`sklearn.experimental.enable_iterative_imputer` does. Such a change is not carried as a value.
Instead, the module is imported wherever its host is used.
"""

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tfalloc_magic.isolation.state import comparison, library_changes, mentions
from tfalloc_magic.isolation.state.comparison import MACHINERY, Change
from tfalloc_magic.isolation.state.library_changes import FRAMEWORKS
from tfalloc_magic.isolation.values import modules
from tfalloc_magic.isolation.values.plugins import StateProvider, contained
from tfalloc_magic.system.imports import around_import, package_of
from tfalloc_magic.system.patches import Feature, Patch
from tfalloc_magic.system.private_names import Member

_LOSS = "changes to a library in the cell that imports it may not reach other processes"
hosts: dict[str, list[str]] = {}
"""By each module that some process has imported for the notebook: the packages that it changed."""
_hooked: set[str] = set()


class _Imports(threading.local):
    """The imports under way on one thread."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.packages: set[str] = set()
        """Those in which the outermost import has loaded a module."""
        self.changes: list[Change] = []
        """What the outermost import has changed in modules that had already run."""


_under_way = _Imports()


def _watching(load: Callable[[ModuleSpec], Any]) -> Callable[[ModuleSpec], Any]:
    """Wraps the step of Python's import that runs a module which has been found."""

    @functools.wraps(load)
    def load_and_watch(spec: ModuleSpec) -> Any:
        with _nested(spec.name) if _under_way.names else _outermost(spec.name):
            return load(spec)

    # By this name Python leaves the frame out of tracebacks, and passes over it for a warning.
    wrapper: Any = load_and_watch
    wrapper.__code__ = wrapper.__code__.replace(co_filename=load.__code__.co_filename)
    return load_and_watch


FEATURE = Feature(_LOSS, [Patch(Member("importlib._bootstrap", "_load_unlocked"), _watching)])


def _changes(packages: Collection[str] | None) -> list[Change]:
    """Compares these packages, or all. A fault in that must not fail the import."""
    with contained(_LOSS.capitalize()):
        return comparison.changes(packages)
    return []


@contextmanager
def _running(name: str) -> Iterator[None]:
    """Takes the state in which the block leaves a module for its state at import."""
    _under_way.names.append(name)
    _under_way.packages.add(package_of(name))
    try:
        yield
    finally:
        _under_way.names.pop()
    with contained(_LOSS.capitalize()):
        comparison.watch_module(name)
        if modules.is_users(sys.modules.get(name)):
            mentions.read_module(name)


@contextmanager
def _nested(name: str) -> Iterator[None]:
    """Keeps what a library does to itself apart from what its importer does to it."""
    package = package_of(name)
    is_other = package != package_of(_under_way.names[-1])
    _under_way.changes += _changes([package]) if is_other else []
    with _running(name):
        yield
    if is_other:
        _changes([package])


@contextmanager
def _outermost(name: str) -> Iterator[None]:
    """Keeps what an import changes apart from what the cell around it does."""
    mentions.read_cells()
    # A library loads many parts of itself as it works, and each must not cost a whole comparison.
    is_notebooks = "." not in name or name in mentions.imports()
    is_notebooks &= threading.current_thread() is threading.main_thread()
    _under_way.packages, _under_way.changes = {package_of(name)}, []
    scope = None if is_notebooks else _under_way.packages
    library_changes.found.extend(_changes(scope))
    try:
        with _running(name):
            yield
    finally:
        changes = _under_way.changes + _changes(scope)
    is_own = modules.is_always_there(name) or package_of(name) in {*FRAMEWORKS, *MACHINERY}
    if is_notebooks and not is_own:
        with contained(_LOSS.capitalize()):
            changed = {package_of(c.place.module) for c in changes if _is_effect(c, name)}
            hosts[name] = sorted(changed.union(hosts.get(name, ())))
        import_guests(_under_way.packages)


def _is_effect(change: Change, name: str) -> bool:
    """Tells whether the import of `name` has done something that code without it would notice."""
    place, host = change.place, package_of(change.place.module)
    is_routine = place.names[-1].startswith("__") or issubclass(type(place.get()), ModuleType)
    is_routine |= host.startswith("_cython_")  # All modules that Cython has compiled share it.
    if host == name or is_routine or library_changes.is_cache(place):
        return False
    if modules.is_always_there(host):  # Every import leaves traces in these.
        return len(place.names) == len(place.path) and library_changes.travels(change)
    return library_changes.is_public(place) or host != package_of(name)


def guests_of(packages: Collection[str]) -> list[str]:
    """Returns the modules to import before code that uses these packages."""
    used = {*packages, "builtins"}
    return [name for name, changed in hosts.copy().items() if used.intersection(changed)]


def import_guests(packages: Collection[str]) -> None:
    """Imports the modules that change these packages, unless that would load a framework."""
    if missing := [name for name in guests_of(packages) if name not in sys.modules]:
        with modules.blocking_frameworks():
            modules.import_quietly(missing)


def guard_repeats(undoing: Callable[[], AbstractContextManager[object]]) -> None:
    """Has each import that another process has done run silently here, and inside `undoing()`."""

    @contextmanager
    def repeat() -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            with undoing(), library_changes.undoing_changes(), muted(sys.stdout, sys.stderr):
                yield
        else:  # Those would also affect what the cell does meanwhile.
            yield

    for name in hosts.keys() - _hooked:
        _hooked.add(name)
        while name:  # Its parents run first.
            if name not in sys.modules:
                around_import(name, "repeat", repeat)
            name = name.rpartition(".")[0]


@contextmanager
def muted(*streams: Any) -> Iterator[None]:
    """Drops what is written to the streams. They stay in place, as a log handler may keep one."""
    own = [
        vars(stream) for stream in streams if "write" not in getattr(stream, "__dict__", "write")
    ]
    for attributes in own:
        attributes["write"] = len
    try:
        yield
    finally:
        for attributes in own:
            attributes.pop("write", None)


def _write(name: str, value: Any) -> None:
    if value is not None:
        hosts[name] = value


PROVIDER = StateProvider("imports", "sys", hosts.copy, _write)
