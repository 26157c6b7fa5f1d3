"""Tells which objects are TensorFlow's, without importing it, and hands them to their reducers."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from .. import instances, modules
from ..records import FOREIGN, Label, Reduction

_SMALL_VALUES = {"DType", "TensorShape", "Dimension", "TensorSpec"}


@functools.lru_cache(maxsize=4096)
def is_foreign(cls: type) -> bool:
    return not issubclass(cls, type) and any(
        modules.package_of(parent.__module__) in modules.FRAMEWORKS for parent in cls.__mro__
    )


def is_small_value(cls: type) -> bool:
    """Immutable, and built without starting TensorFlow's context."""
    return cls.__name__ in _SMALL_VALUES and is_foreign(cls)


def public_name(obj: Any) -> tuple[str, str] | None:
    """For a function that a decorator has hidden from its own module."""
    if modules.package_of(getattr(obj, "__module__", "")) != "tensorflow":
        return None
    for path in vars(obj).get("_tf_api_names", ()):  # The only record of its public name.
        with contextlib.suppress(AttributeError):
            if modules.find("tensorflow", path) is obj:
                return "tensorflow", path
    return None


def reduce(obj: Any) -> Reduction | None:
    cls = type(obj)
    if is_foreign(cls) and "tensorflow" in sys.modules:
        from . import objects

        return objects.reduce(obj)
    if _is_on_a_gpu(obj):
        plan = instances.reduce_by_protocol(obj)
        return plan._replace(flags=FOREIGN, label=Label(cls.__name__, str(obj.shape), False))
    return None


def _is_on_a_gpu(obj: Any) -> bool:
    """Another framework's array, which would take the card when it is unpickled."""
    package = modules.package_of(type(obj).__module__)
    if package == "torch":
        return isinstance(obj, sys.modules["torch"].Tensor) and bool(obj.is_cuda)
    return package in ("cupy", "jaxlib") and type(obj).__name__ in ("ndarray", "ArrayImpl")


def as_tensor(array: Any) -> Any:
    """Where there is no TensorFlow, or no tensor of this dtype, it stays an array."""
    try:
        from . import variables

        return variables.to_tensor(array)
    except (ImportError, TypeError, ValueError):
        return array
