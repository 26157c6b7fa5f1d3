"""Describes JAX to the transfer layer: its options, and classes that are registered as pytrees.

Every value that has a device is parked in the kernel, even if the device is the CPU: to name any
device, JAX starts every backend that it has. `jax_values` has the reducers.
"""

import dataclasses
import enum
import re
import sys
from importlib import import_module
from typing import Any

from tfalloc_magic.isolation.values.plugins import Plugin, StateProvider
from tfalloc_magic.isolation.values.records import Reduction
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.private_names import Member

# Pytrees. A notebook class's registration is transferred with the class. JAX cannot be asked how
# a class was registered, so a recorder is added to its list of registries.

_REGISTRIES = Member("jax._src.tree_util", "_all_registries")
_Call = tuple[str, tuple[Any, ...]]
"""A function of `jax.tree_util`, and its arguments after the class."""

_registrations: dict[type, _Call] = {}


class _Recorder:
    """Takes the calls that JAX makes on each of its registries."""

    def register_node(self, cls: type, *functions: Any) -> None:
        _registrations[cls] = "register_pytree_node", functions

    def register_dataclass_node(self, cls: type, data: Any, meta: Any, *_: Any) -> None:
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        dropped = tuple(f.name for f in fields if f.init and f.name not in (*data, *meta))
        _registrations[cls] = "register_dataclass", (tuple(data), tuple(meta), dropped)


FEATURE = patches.Feature(
    "a class must be registered as a pytree in each worker",
    [patches.Patch(_REGISTRIES, lambda registries: (*registries, _Recorder()))],
)


def _add_registration(cls: type, reduction: Reduction) -> Reduction:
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
    if cls not in _registrations:  # An update, or a base class, may have registered the class.
        getattr(tree_util, register)(cls, *arguments)


# The options of `jax.config`.

# Which devices a process uses is for its share to say.
_DEVICES = re.compile("platform|visible_devices|backend")


def _read_options() -> dict[str, Any]:
    options = sys.modules["jax"].config.values
    plain = {k: v.value if isinstance(v, enum.Enum) else v for k, v in options.items()}
    return {
        key: (value,)
        for key, value in plain.items()
        if isinstance(value, str | int | float | None) and not _DEVICES.search(key)
    }


def _write_option(key: str, value: tuple[Any] | None) -> None:
    config = sys.modules["jax"].config
    if value is not None and key in config.values:  # Some come with a submodule.
        config.update(key, value[0])


# The plugin.


def _reduce(obj: Any) -> Reduction | None:
    from tfalloc_magic.isolation.frameworks import jax_values

    return jax_values.reduce(obj)


def _public_name(obj: Any) -> tuple[str, str] | None:
    """Names a class of a submodule that exists only inside one of jaxlib's compiled modules."""
    if not issubclass(type(obj), type) or package_of(obj.__module__) != "jaxlib":
        return None
    library, _, submodule = obj.__module__.rpartition(".")
    members = getattr(sys.modules.get(library), submodule, None)
    found = getattr(members, obj.__name__, None) is obj
    return (library, f"{submodule}.{obj.__name__}") if found else None


PLUGIN = Plugin(
    owns=lambda cls: package_of(cls.__module__) in ("jax", "jaxlib"),
    reduce=_reduce,
    public_name=_public_name,
    providers=lambda: [StateProvider("JAX", "jax", _read_options, _write_option)],
    extend_class=_add_registration,
)
