"""Transfers Keras's objects where its backend is JAX or PyTorch. It needs no TensorFlow.

They go as their structure, as on TensorFlow. Their tensors are left to the backend's own plugin.
"""

import enum
from typing import Any

from tfalloc_magic.frameworks.tensorflow import kinds
from tfalloc_magic.frameworks.tensorflow.reducers import keras
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer.records import (
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.transfer.reducers import instances


def reduce(obj: Any) -> Reduction | None:
    """Returns the reduction of an instance of a class of Keras 3, or of a subclass."""
    cls = type(obj)
    if issubclass(cls, enum.Enum | BaseException):
        return None
    always_true = not hasattr(cls, "__len__") and not hasattr(cls, "__bool__")
    label = Label(cls.__name__, "", always_true)
    if not instances.is_transparent(cls):
        return instances.reduce(obj)._replace(flags=NEEDS_FRAMEWORK | NEEDS_ALL_PARTS, label=label)
    plan = instances.reduce_structure(obj)
    if kinds.is_tracked_container(cls):
        return plan._replace(flags=NEEDS_FRAMEWORK)
    attributes = plan.state[0] if type(plan.state[0]) is dict else {}
    label, exposed = keras.label(obj, attributes) or label, keras.exposed(obj, attributes)
    try:
        keras.export(obj, attributes)
    except MissingName as missing:
        raise NotTransferable(str(missing)) from None
    return plan._replace(fill=_fill, flags=NEEDS_FRAMEWORK, label=label, exposed=exposed)


def _fill(obj: Any, structure: Any) -> None:
    instances.fill_structure(obj, structure)
    keras.restore(obj, instances.attributes_of(obj) or {})
