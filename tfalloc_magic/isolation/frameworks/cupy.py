"""Parks CuPy's arrays. Their own pickling works, but takes the GPU on loading."""

from typing import Any

from tfalloc_magic.isolation.values.plugins import Plugin
from tfalloc_magic.isolation.values.records import NEEDS_FRAMEWORK, Label, Reduction
from tfalloc_magic.system.imports import package_of


def _reduce(array: Any) -> Reduction:
    from tfalloc_magic.isolation.values import instances  # Late, as it imports NumPy.

    label = Label("ndarray", str(array.shape), always_true=False)
    return instances.reduce_by_protocol(array)._replace(flags=NEEDS_FRAMEWORK, label=label)


PLUGIN = Plugin(
    lambda cls: cls.__name__ == "ndarray" and package_of(cls.__module__) == "cupy", _reduce
)
