"""Notes what a kernel can say of a parked value without building it."""

from contextlib import suppress
from typing import Any

import numpy as np

from tfalloc_magic.transfer.records import Summary, per_class
from tfalloc_magic.transfer.reducers import modules

_ATOMS = frozenset({type(None), bool, int, float, str})


def summarise(obj: Any, attributes: dict[str, Any]) -> Summary:
    """Returns an object's class, its public names, and those of its attributes that are plain."""
    base, members, properties = _of_class(type(obj))
    values = {name: value for name, value in attributes.items() if not name.startswith("_")}
    names = (*values, *members)
    # A property that only returns a plain attribute, as `name` does `_name`, is cheap and safe.
    for name in properties:
        if _is_plain(attributes.get(f"_{name}", obj)):
            with suppress(Exception):
                values[name] = getattr(obj, name)
    numbers = {k: v.item() for k, v in values.items() if issubclass(type(v), np.number | np.bool_)}
    return Summary(base, names, {k: v for k, v in (values | numbers).items() if _is_plain(v)})


def _is_plain(value: Any) -> bool:
    return type(value) in _ATOMS or (type(value) is tuple and _ATOMS.issuperset(map(type, value)))


@per_class
def _of_class(cls: type) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Returns the nearest class that can be imported, what the others add, and the properties."""
    depth, name = next((i, n) for i, c in enumerate(cls.__mro__) if (n := modules.name_of(c)))
    added = [key for own in cls.__mro__[:depth] for key in vars(own) if not key.startswith("_")]
    members = {key: value for own in cls.__mro__[::-1] for key, value in vars(own).items()}
    properties = [key for key, value in members.items() if type(value) is property]
    return ".".join(name), tuple(added), tuple(properties)
