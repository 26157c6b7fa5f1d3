"""What a framework tells the transfer layer about itself, and the list of those that have.

The transfer layer imports no framework. Each one describes itself with a `Plugin` and passes it to
`register`, in the kernel and in workers alike. This module is imported when the extension loads,
so it must not import NumPy or cloudpickle.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.values.records import Reduction, per_class
from tfalloc_magic.system.notices import notify


@dataclass(frozen=True)
class StateProvider:
    """One kind of process state, such as a library's options or its random seed."""

    name: str
    module: str
    """The provider is used only once this module has been imported."""
    read: Callable[[], dict[str, Any]]
    """Returns plain values by key."""
    write: Callable[[str, Any], None]
    """Sets one value. None stands for a key that `read` left out, and so for the default."""
    stream: bool = False
    """Whether the state moves on with use, as random states and name counters do."""


@dataclass(frozen=True, eq=False)
class Plugin:
    """A framework's support for transfer. Only the first two fields are required."""

    owns: Callable[[type], bool]
    """Tells whether the instances of a class are this framework's, without importing it."""
    reduce: Callable[[Any], Reduction | None]
    """Takes such an instance apart, or returns None to have it treated like any other object."""

    heavy_packages: tuple[str, ...] = ()
    """The packages that a transfer must not import in a kernel, unless the first is loaded."""
    complete_packages: tuple[str, ...] = ()
    """The packages that import all of their public submodules themselves."""
    is_small_value: Callable[[type], bool] = lambda cls: False
    """Tells which of its classes are immutable and cheap, and so need no record of their own."""
    is_container: Callable[[type], bool] = lambda cls: False
    """Tells which of its classes are its own kinds of list, dict and set."""
    public_name: Callable[[Any], tuple[str, str] | None] = lambda obj: None
    """Returns the module and path of a function, class or module whose own name misleads."""
    reduce_function: Callable[[Any], Reduction | None] = lambda function: None
    """Takes apart a function that the framework has made, if its code and closure will not do."""
    extend: Callable[[Any, Reduction], Reduction] = lambda obj, reduction: reduction
    """Adds what the framework keeps about an instance of a user's class to its reduction."""
    extend_class: Callable[[type, Reduction], Reduction] = lambda cls, reduction: reduction
    """Does the same for a user's class itself."""
    to_tensor: Callable[[Any], Any] = lambda array: array
    """Turns a `HostTensor` back into the framework's tensor."""
    assign: Callable[[Any, Any], object] = lambda old, new: None
    """Copies new content into an object that `reduce` gave the flag ARRAY."""
    may_share: Callable[[Any], bool] = lambda obj: False
    """Tells whether such an object may be on the same memory as an array."""
    as_bytes: Callable[[Any], Any] = lambda obj: None
    """Returns an array of bytes on that memory."""
    on_bytes: Callable[[Any], Any] = lambda array: None
    """Does the reverse, also with no copy."""

    registered_objects: Callable[[], dict[str, Any]] = dict
    """Returns the user's objects that the framework knows by name, and no variable need hold."""
    register_objects: Callable[[dict[str, Any]], None] = lambda objects: None
    """Takes in what `registered_objects` returned in another process."""
    providers: Callable[[], Iterable[StateProvider]] = tuple
    """Returns the providers of its process state, in the order in which they are restored."""
    own_variables: tuple[str, ...] = ()
    """The prefixes of the environment variables that each process must keep to itself."""
    environment: Callable[[], Mapping[str, str]] | None = None
    """Returns `os.environ` without what tfalloc has set in it for the framework."""


PLUGINS: list[Plugin] = []


def register(plugin: Plugin) -> None:
    """Adds a plugin, once. If several own a class, the earliest has it."""
    if plugin not in PLUGINS:
        PLUGINS.append(plugin)
        owner.cache_clear()  # type: ignore[attr-defined]
        is_heavy.cache_clear()  # type: ignore[attr-defined]


@per_class
def owner(cls: type) -> Plugin | None:
    """Returns the plugin that owns the instances of a class, if there is one."""
    return next((plugin for plugin in PLUGINS if plugin.owns(cls)), None)


@per_class
def is_heavy(cls: type) -> bool:
    """Tells whether the instances of a class belong to a framework that kernels must not load."""
    plugin = owner(cls)
    return bool(plugin and plugin.heavy_packages)


def is_heavy_package(package: str) -> bool:
    """Tells whether a top-level package is part of a framework that kernels must not load."""
    return any(package in plugin.heavy_packages for plugin in PLUGINS)


_reported: set[str] = set()


@contextmanager
def contained(loss: str) -> Iterator[None]:
    """Abandons the block at any error, and tells the user once. `loss` says what that costs.

    A plugin wraps in this whatever serves no value of its own. A fault there would otherwise fail
    unrelated values, or the whole transfer.
    """
    try:
        yield
    except Exception as error:
        if loss not in _reported:
            _reported.add(loss)
            notify(f"{loss} ({type(error).__name__}: {error}).")
