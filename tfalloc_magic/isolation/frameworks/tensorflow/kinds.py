"""Tells which objects are TensorFlow's or Keras's, without importing either."""

import contextlib
import sys
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow._compat.keras import PACKAGES, TRACKED_CONTAINERS
from tfalloc_magic.isolation.frameworks.tensorflow._compat.runtime import API_NAMES
from tfalloc_magic.isolation.values.records import NEEDS_FRAMEWORK, Label, Reduction, per_class
from tfalloc_magic.system.imports import package_of

_SMALL_VALUES = {"DType", "TensorShape", "Dimension", "TensorSpec"}


@per_class
def is_tensorflow_class(cls: type) -> bool:
    """Returns whether `cls` is no metaclass, and is or extends a class of TensorFlow or Keras."""
    return not issubclass(cls, type) and any(
        package_of(parent.__module__) in ("tensorflow", *PACKAGES) for parent in cls.__mro__
    )


def is_small_value(cls: type) -> bool:
    """Returns whether the instances of `cls` are immutable, and need no context."""
    return cls.__name__ in _SMALL_VALUES and is_tensorflow_class(cls)


def is_tracked_container(cls: type) -> bool:
    """Returns whether `cls` is a list, dict or set through which Keras 3 finds nested layers."""
    return cls.__name__ in TRACKED_CONTAINERS and is_tensorflow_class(cls)


def plain_label(cls: type) -> Label:
    """Returns the label of an instance of which only the class is worth showing."""
    return Label(cls.__name__, "", not hasattr(cls, "__len__") and not hasattr(cls, "__bool__"))


def parked(cls: type, reduction: Reduction) -> Reduction:
    """Marks the reduction of an instance of `cls` to be parked, and makes sure it has a label."""
    label = reduction.label or plain_label(cls)
    return reduction._replace(flags=reduction.flags | NEEDS_FRAMEWORK, label=label)


def public_name(obj: Any) -> tuple[str, str] | None:
    """Returns the module and path of `tf.keras`, or of a function that a decorator has hidden."""
    # `tf.keras` is a lazy loader that picks Keras 2 or 3, and cannot be imported by its own name.
    if obj is getattr(sys.modules.get("tensorflow"), "__dict__", {}).get("keras"):
        return "tensorflow", "keras"
    home = None if issubclass(type(obj), type(sys)) else getattr(obj, "__module__", None)
    if package_of(home) != "tensorflow":
        return None
    from tfalloc_magic.isolation.values import modules  # Late, to keep it out of %load_ext.

    for path in vars(obj).get(API_NAMES, ()):
        with contextlib.suppress(AttributeError):  # The list may name what is not exported.
            if modules.find("tensorflow", path) is obj:
                return "tensorflow", path
    return None
