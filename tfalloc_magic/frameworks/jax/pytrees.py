"""Transfers a notebook class's registration as a pytree, along with the class."""

import inspect
import sys
from importlib import import_module
from typing import Any

from tfalloc_magic.frameworks.jax import _compat as compat
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.records import Reduction


def add_registration(cls: type, reduction: Reduction) -> Reduction:
    """Adds to the reduction of a class the call that registered it, if one did."""
    with optional("it may have to be registered as a pytree again", notify):
        if "jax.tree_util" in sys.modules and (entry := compat.PYTREES().get(cls)):
            state = reduction.fill, reduction.state, _registration(cls, *entry)
            return reduction._replace(fill=_fill, state=state)
    return reduction


def _registration(cls: type, flatten: Any, unflatten: Any) -> tuple[str, tuple[Any, ...]]:
    """Returns the function of `jax.tree_util` that registers the class, and its other arguments."""
    if getattr(flatten, "__qualname__", "").startswith("register_dataclass."):
        fields = inspect.getclosurevars(flatten).nonlocals
        return "register_dataclass", (tuple(fields["data_fields"]), tuple(fields["meta_fields"]))
    if hasattr(cls, "tree_flatten_with_keys"):
        return "register_pytree_with_keys_class", ()
    return "register_pytree_node", (flatten, unflatten)


def _fill(cls: type, state: tuple[Any, Any, tuple[str, tuple[Any, ...]]]) -> None:
    fill, own_state, (register, arguments) = state
    if fill:
        fill(cls, own_state)
    tree_util = import_module("jax.tree_util")
    if cls not in compat.PYTREES():  # A base class may have registered it.
        getattr(tree_util, register)(cls, *arguments)
