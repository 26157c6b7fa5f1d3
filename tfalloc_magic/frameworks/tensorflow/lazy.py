"""TensorFlow objects that are built on first use.

Building one starts the context, and may call a notebook's functions, which need their globals.
Neither can happen while values are being loaded. Until then the object is an empty instance of a
subclass, and the first attribute that it lacks turns it into the real thing, in place.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from tfalloc_magic.transfer.records import finish_later

_PLAN = "_tfalloc_deferred"
Step = Callable[..., None]

_CATCH_UPS: dict[Step, Step] = {}
_lock = threading.RLock()


def shell(kind: type) -> Any:
    """An empty instance of `kind`, to be given to `defer`."""
    return object.__new__(_deferred_kind(kind))


def defer(value: Any, build: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """Arranges for `build(value, *arguments)` to run, eagerly, when the shell is first used."""
    vars(value)[_PLAN] = (build, arguments)
    return value


def waiting_arguments(value: Any) -> tuple[Any, ...] | None:
    """What `defer` was given, if the value has not been built yet."""
    plan = vars(value).get(_PLAN)
    return plan[1] if plan else None


def reduction(
    value: Any, build: Callable[..., None], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    """What `__reduce__` returns for a value to be deferred. The shell comes first, for cycles."""
    return shell, (real_kind(value),), (build, arguments, attributes), None, None, _fill


def _fill(value: Any, state: tuple[Any, ...]) -> None:
    build, arguments, attributes = state
    vars(value).update(attributes)
    if real_kind(value) is not type(value):
        defer(value, build, arguments)
    elif catch_up := _CATCH_UPS.get(build):
        finish_later(lambda: catch_up(value, *arguments))


def catches_up(build: Callable[..., None]) -> Callable[[Step], Step]:
    """Names what to do in place of `build` when a value returns to a process where it lives."""
    return lambda catch_up: _CATCH_UPS.setdefault(build, catch_up)


def reduction_as_loaded(value: Any, attributes: dict[str, Any]) -> tuple[Any, ...] | None:
    """The reduction of a value that has not been built since it was loaded."""
    plan = vars(value).get(_PLAN)
    return plan and reduction(value, plan[0], plan[1], attributes)


def public_attributes(value: Any) -> dict[str, Any]:
    """Those that a notebook or Keras added, such as a Dataset's `class_names`."""
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def real_kind(value: Any) -> Any:
    return vars(type(value)).get("_tfalloc_kind", type(value))


def build_now(value: Any) -> None:
    with _lock:
        plan = vars(value).pop(_PLAN, None)
        if plan is None:
            return
        before, waiting_kind = dict(vars(value)), type(value)
        object.__setattr__(value, "__class__", real_kind(value))
        tf = sys.modules["tensorflow"]
        try:
            with tf.init_scope(), tf.device(None):
                plan[0](value, *plan[1])
        except BaseException:  # Also an interrupt: the next use starts again.
            vars(value).clear()
            vars(value).update(before, **{_PLAN: plan})
            object.__setattr__(value, "__class__", waiting_kind)
            raise
        vars(value).update(before)


def _build_and_get(value: Any, name: str) -> Any:
    # Making a class asks each of its members for `__isabstractmethod__` and the like.
    if name.startswith("__") and name not in ("__wrapped__", "__signature__"):
        raise AttributeError(name)
    build_now(value)
    if "_tfalloc_kind" in vars(type(value)):
        raise AttributeError(name)  # It is still being loaded.
    return getattr(value, name)


@functools.cache
def _deferred_kind(kind: Any) -> Any:
    members = {
        "__getattr__": _build_and_get,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__slots__": (),
        "_tfalloc_kind": kind,
    }
    return type(kind)(kind.__name__, (kind,), members)
