"""Transfers a notebook class's registration as a pytree, along with the class.

JAX cannot be asked how a class was registered, so a recorder is added to its list of registries.
"""

import dataclasses
from importlib import import_module
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.jax import _compat as compat
from tfalloc_magic.transfer.records import Reduction

_Call = tuple[str, tuple[Any, ...]]
"""A function of `jax.tree_util`, and its arguments after the class."""

_registrations: dict[type, _Call] = {}


class _Recorder:
    """Takes the calls that JAX makes on each of its registries."""

    def register_node(self, cls: type, *functions: Any) -> None:
        _registrations[cls] = "register_pytree_node", functions

    def register_dataclass_node(self, cls: type, data: Any, meta: Any) -> None:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        dropped = tuple(f.name for f in fields if f.init and f.name not in (*data, *meta))
        _registrations[cls] = "register_dataclass", (tuple(data), tuple(meta), dropped)


FEATURE = patches.Feature(
    "a class must be registered as a pytree in each worker",
    [patches.Patch(compat.PYTREE_REGISTRIES, lambda registries: (*registries, _Recorder()))],
)


def add_registration(cls: type, reduction: Reduction) -> Reduction:
    """Adds to the reduction of a class the call that registered it, if one did."""
    if cls not in _registrations:
        return reduction
    state = reduction.fill, reduction.state, _registrations[cls]
    return reduction._replace(fill=_fill, state=state)


def _fill(cls: type, state: tuple[Any, Any, _Call]) -> None:
    fill, own_state, (register, arguments) = state
    if fill:
        fill(cls, own_state)
    tree_util = import_module("jax.tree_util")
    if cls not in _registrations:  # It may be an update, or a base class may have registered it.
        getattr(tree_util, register)(cls, *arguments)
