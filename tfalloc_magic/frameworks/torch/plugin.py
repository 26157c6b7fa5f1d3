"""Describes PyTorch to the transfer layer. What does the work is imported when it is needed.

What is on a GPU is parked in the kernel, along with the models and optimizers that hold it. What is
on the CPU is an ordinary value there.
"""

from collections.abc import Iterable
from typing import Any

from tfalloc_magic.frameworks.torch import compiled
from tfalloc_magic.transfer.plugins import Plugin, StateProvider
from tfalloc_magic.transfer.records import Reduction, package_of


def _owns(cls: type) -> bool:
    parents = () if issubclass(cls, type) else cls.__mro__
    return any(package_of(parent.__module__) == "torch" for parent in parents)


def _reduce(obj: Any) -> Reduction | None:
    from tfalloc_magic.frameworks.torch import models, tensors

    return tensors.reduce(obj) or compiled.reduce(obj) or models.reduce(obj)


def _providers() -> Iterable[StateProvider]:
    from tfalloc_magic.frameworks.torch import state

    return state.PROVIDERS


PLUGIN = Plugin(
    owns=_owns,
    reduce=_reduce,
    reduce_function=compiled.reduce,
    assign=lambda old, new: old.copy_(new),
    providers=_providers,
    # PyTorch's compiler sets this one itself, when it is imported.
    own_variables=("TORCHINDUCTOR_CACHE_DIR",),
)
