"""The way to the modules that import TensorFlow, which are loaded only when a value needs them."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from tfalloc_magic.frameworks.tensorflow.functions import reducer as functions
from tfalloc_magic.frameworks.tensorflow.kinds import is_foreign
from tfalloc_magic.transfer.records import NEEDS_FRAMEWORK, Label, Reduction, finish_later
from tfalloc_magic.transfer.reducers import instances, modules


def reduce(obj: Any) -> Reduction | None:
    cls = type(obj)
    if is_foreign(cls) and "tensorflow" in sys.modules:
        from tfalloc_magic.frameworks.tensorflow.reducers import objects

        return objects.reduce(obj)
    if _is_on_a_gpu(obj):
        plan = instances.reduce_by_protocol(obj)
        return plan._replace(
            flags=NEEDS_FRAMEWORK, label=Label(cls.__name__, str(obj.shape), False)
        )
    return None


def _is_on_a_gpu(obj: Any) -> bool:
    """Another framework's array, which would take the GPU when it is unpickled."""
    package = modules.package_of(type(obj).__module__)
    if package == "torch":
        return isinstance(obj, sys.modules["torch"].Tensor) and bool(obj.is_cuda)
    return package in ("cupy", "jaxlib") and type(obj).__name__ in ("ndarray", "ArrayImpl")


# What the tf.function methods of ordinary instances have traced, while those methods are parked.
_resting_traces: dict[int, Any] = {}


def with_method_traces(obj: Any, plan: Reduction) -> Reduction:
    traces = functions.method_traces(obj) or _resting_traces.get(id(obj))
    if not traces or plan.fill is None:
        return plan
    return plan._replace(fill=_fill_with_traces, state=(plan.fill, plan.state, traces))


def _fill_with_traces(obj: Any, state: tuple[Any, Any, Any]) -> None:
    fill, own, traces = state
    fill(obj, own)

    def adopt() -> None:
        if all(is_foreign(type(vars(owner).get(name))) for owner, name, _ in traces):
            functions.adopt_method_traces(obj, traces)
            return
        if id(obj) not in _resting_traces:
            weakref.finalize(obj, _resting_traces.pop, id(obj), None)
        _resting_traces[id(obj)] = traces

    finish_later(adopt)


def as_tensor(array: Any) -> Any:
    """Where there is no TensorFlow, or no tensor of this dtype, it stays an array."""
    try:
        from tfalloc_magic.frameworks.tensorflow.reducers import variables

        return variables.to_tensor(array)
    except (ImportError, TypeError, ValueError):
        return array
