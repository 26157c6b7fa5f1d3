"""Tells which objects are TensorFlow's, without importing it."""

from __future__ import annotations

import contextlib
from typing import Any

from tfalloc_magic.transfer.records import per_class
from tfalloc_magic.transfer.reducers import modules

_SMALL_VALUES = {"DType", "TensorShape", "Dimension", "TensorSpec"}


@per_class
def is_foreign(cls: type) -> bool:
    return not issubclass(cls, type) and any(
        modules.package_of(parent.__module__) in modules.FRAMEWORKS for parent in cls.__mro__
    )


def is_small_value(cls: type) -> bool:
    """Immutable, and built without starting TensorFlow's context."""
    return cls.__name__ in _SMALL_VALUES and is_foreign(cls)


def is_tracked_container(cls: type) -> bool:
    return cls.__name__ in ("TrackedList", "TrackedDict", "TrackedSet") and is_foreign(cls)


def public_name(obj: Any) -> tuple[str, str] | None:
    """For a function that a decorator has hidden from its own module."""
    if modules.package_of(getattr(obj, "__module__", "")) != "tensorflow":
        return None
    for path in vars(obj).get("_tf_api_names", ()):  # The only record of its public name.
        with contextlib.suppress(AttributeError):
            if modules.find("tensorflow", path) is obj:
                return "tensorflow", path
    return None
