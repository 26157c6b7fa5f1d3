"""Describes JAX to the transfer layer. What does the work is imported when it is needed.

All that has a device is parked in the kernel, even if that is the CPU: to name any device, JAX
starts every backend that it has.
"""

import sys
from typing import Any

from tfalloc_magic.frameworks.jax import options, pytrees
from tfalloc_magic.transfer.plugins import Plugin
from tfalloc_magic.transfer.records import Reduction, package_of


def _reduce(obj: Any) -> Reduction | None:
    from tfalloc_magic.frameworks.jax import values

    return values.reduce(obj)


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
    providers=lambda: options.PROVIDERS,
    extend_class=pytrees.add_registration,
)
