"""Transfers the arrays of frameworks whose own pickling works, but takes the GPU on loading."""

from typing import Any

from tfalloc_magic.transfer.plugins import Plugin
from tfalloc_magic.transfer.records import NEEDS_FRAMEWORK, Label, Reduction, package_of


def reduce_gpu_array(array: Any) -> Reduction:
    """Reduces an array as pickle would, and marks it to be parked in the kernel."""
    from tfalloc_magic.transfer.reducers import instances  # Late, as it imports NumPy.

    label = Label(type(array).__name__, str(array.shape), always_true=False)
    return instances.reduce_by_protocol(array)._replace(flags=NEEDS_FRAMEWORK, label=label)


def array_plugin(package: str, name: str) -> Plugin:
    """Returns a plugin that parks the instances of the class with this name in this package."""
    return Plugin(
        lambda cls: cls.__name__ == name and package_of(cls.__module__) == package, reduce_gpu_array
    )
