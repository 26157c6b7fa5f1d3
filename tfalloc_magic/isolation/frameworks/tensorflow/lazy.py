"""Builds a transferred TensorFlow object when it is first used.

Building one starts the context, and may call a notebook's functions, which need their globals.
Neither can happen while values are being loaded. Until then the object is *pending*: an empty
instance of a subclass, which the first attribute that it lacks turns into the real thing, in place.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values.records import Label, Reduction, finish_later
from tfalloc_magic.system.private_names import MissingName
from tfalloc_magic.system.shutdown import PENDING_CLASS

Builder = Callable[..., None]
"""Initialises the empty instance that is its first argument."""

_PENDING = "_tfalloc_pending"
_updaters: dict[Builder, Builder] = {}
_lock = threading.RLock()


def create(cls: type, build: Builder, arguments: tuple[Any, ...]) -> Any:
    """Returns a pending instance of `cls`, which `build(instance, *arguments)` will initialise."""
    value = _empty(cls)
    set_builder(value, build, arguments)
    return value


def set_builder(value: Any, build: Builder, arguments: tuple[Any, ...]) -> None:
    """Sets or replaces the call that will initialise a pending value."""
    vars(value)[_PENDING] = build, arguments


def pending_arguments(value: Any) -> tuple[Any, ...] | None:
    """Returns the arguments of a pending value's builder, or None for any other value."""
    pending = vars(value).get(_PENDING)
    return pending[1] if pending else None


def real_class(value: Any) -> Any:
    """Returns the class that a value has, or will have once it is built."""
    return vars(type(value)).get(PENDING_CLASS, type(value))


def public_attributes(value: Any) -> dict[str, Any]:
    """Returns the attributes that a notebook or Keras added, such as a Dataset's `class_names`."""
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def reduce(
    value: Any, build: Builder, arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> Reduction:
    """Returns a reduction that loads as a pending value with these attributes.

    The arguments belong to its state, so they may refer back to the value.
    """
    cls = real_class(value)
    state = build, arguments, attributes
    return Reduction(_empty, (cls,), _fill, state, label=Label(cls.__name__))


def reduce_pending(value: Any, attributes: dict[str, Any]) -> Reduction | None:
    """Returns the reduction with which a pending value arrived, or None for any other value."""
    pending = vars(value).get(_PENDING)
    return reduce(value, pending[0], pending[1], attributes) if pending else None


def updater_for(build: Builder) -> Callable[[Builder], Builder]:
    """Registers what runs in place of `build` when a value returns to where it is already built."""
    return lambda update: _updaters.setdefault(build, update)


def build_now(value: Any) -> None:
    """Builds a pending value. If that fails it stays pending, and its next use tries again."""
    __tracebackhide__ = True
    with _lock:
        attributes, pending_class = dict(vars(value)), type(value)
        if _PENDING not in attributes:
            return
        build, arguments = vars(value).pop(_PENDING)
        object.__setattr__(value, "__class__", real_class(value))
        tf = sys.modules["tensorflow"]
        try:
            # The first use may be inside a trace or a device scope, where the value was not made.
            with tf.init_scope(), tf.device(None):
                build(value, *arguments)
        except BaseException as error:  # An interrupt too.
            vars(value).clear()
            vars(value).update(attributes)
            object.__setattr__(value, "__class__", pending_class)
            if isinstance(error, MissingName):
                raise TravelError(f"{error}: make this value again here, or use `keep`") from None
            raise
        del attributes[_PENDING]
        vars(value).update(attributes)


@contextlib.contextmanager
def letting_others_build() -> Iterator[None]:
    """Lets other threads build pending values while a builder waits for them."""
    depth = 0
    with contextlib.suppress(RuntimeError):  # This thread no longer holds the lock.
        while True:
            _lock.release()
            depth += 1
    try:
        yield
    finally:
        for _ in range(depth):
            _lock.acquire()


def _empty(cls: type) -> Any:
    return object.__new__(_pending_class(cls))


def _fill(value: Any, state: tuple[Any, ...]) -> None:
    """Gives a new or pending value its builder, or brings a built one up to date."""
    build, arguments, attributes = state
    vars(value).update(attributes)
    if real_class(value) is not type(value):
        set_builder(value, build, arguments)
    elif update := _updaters.get(build):
        finish_later(lambda: update(value, *arguments))


def _build_and_get(value: Any, name: str) -> Any:
    """Serves as `__getattr__` of a pending value."""
    __tracebackhide__ = True
    # Making a class asks each of its members for `__isabstractmethod__` and the like.
    if name.startswith("__") and name not in ("__wrapped__", "__signature__"):
        raise AttributeError(name)
    build_now(value)
    if real_class(value) is not type(value):
        raise AttributeError(name)  # The value is still being loaded, and has no builder yet.
    return getattr(value, name)


@functools.cache
def _pending_class(cls: Any) -> Any:
    """Returns a subclass with the names and the layout of `cls`, so that `__class__` can be set."""
    members = {
        "__getattr__": _build_and_get,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__slots__": (),
        PENDING_CLASS: cls,
    }
    return type(cls)(cls.__name__, (cls,), members)
