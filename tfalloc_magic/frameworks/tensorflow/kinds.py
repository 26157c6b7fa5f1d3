"""Tells which objects are TensorFlow's or Keras's, without importing either."""

import contextlib
from typing import Any

from tfalloc_magic.frameworks.tensorflow._compat.keras import PACKAGES, TRACKED_CONTAINERS
from tfalloc_magic.frameworks.tensorflow._compat.objects import API_NAMES
from tfalloc_magic.transfer.records import package_of, per_class
from tfalloc_magic.transfer.reducers import modules

_SMALL_VALUES = {"DType", "TensorShape", "Dimension", "TensorSpec"}


@per_class
def is_tensorflow_class(cls: type) -> bool:
    """Returns whether it is, or derives from, a class of TensorFlow or Keras but no metaclass."""
    return not issubclass(cls, type) and any(
        package_of(parent.__module__) in ("tensorflow", *PACKAGES) for parent in cls.__mro__
    )


def is_small_value(cls: type) -> bool:
    """Returns whether its instances are immutable, and built without starting the context."""
    return cls.__name__ in _SMALL_VALUES and is_tensorflow_class(cls)


def is_tracked_container(cls: type) -> bool:
    """Returns whether it is a list, dict or set through which Keras 3 finds nested layers."""
    return cls.__name__ in TRACKED_CONTAINERS and is_tensorflow_class(cls)


def public_name(obj: Any) -> tuple[str, str] | None:
    """Returns the module and path of a function that a decorator has hidden from its own module."""
    if package_of(getattr(obj, "__module__", "")) != "tensorflow":
        return None
    for path in vars(obj).get(API_NAMES, ()):
        with contextlib.suppress(AttributeError):  # The list may name what is not exported.
            if modules.find("tensorflow", path) is obj:
                return "tensorflow", path
    return None
