"""Parks CuPy's arrays. Their own pickling works, but takes the GPU on loading."""

from typing import Any

from tfalloc_magic.transfer.plugins import Plugin
from tfalloc_magic.transfer.records import NEEDS_FRAMEWORK, Label, Reduction, package_of


def _reduce(array: Any) -> Reduction:
    from tfalloc_magic.transfer.reducers import instances  # Late, as it imports NumPy.

    label = Label("ndarray", str(array.shape), always_true=False)
    return instances.reduce_by_protocol(array)._replace(flags=NEEDS_FRAMEWORK, label=label)


PLUGIN = Plugin(
    lambda cls: cls.__name__ == "ndarray" and package_of(cls.__module__) == "cupy", _reduce
)
