"""Transfers with a class its part in calls of `register` on abstract base classes."""

import abc
import collections.abc
import numbers
from typing import Any

from tfalloc_magic.private_names import Member

# Nothing public lists the classes that `register` was called with.
_ABC_STATE = Member("abc", "_get_dump")
_STANDARD_ABCS: list[type] = [
    member
    for module in (collections.abc, numbers)
    for member in vars(module).values()
    if isinstance(member, abc.ABCMeta)
]


def read(cls: type) -> tuple[list[type], list[type]]:
    """Returns the classes registered with this one, and the standard ABCs it is registered with."""
    parents = [parent for parent in _STANDARD_ABCS if cls in _registered_with(parent)]
    return _registered_with(cls) if isinstance(cls, abc.ABCMeta) else [], parents


def _registered_with(parent: type) -> list[type]:
    found = filter(None, (reference() for reference in _ABC_STATE()(parent)[0]))
    return sorted(found, key=lambda cls: (str(cls.__module__), cls.__qualname__))


def restore(cls: Any, children: list[Any], parents: list[Any]) -> None:
    """Repeats the registrations that `read` has returned."""
    for child in children:
        if isinstance(child, type):  # Not one that is parked.
            abc.ABCMeta.register(cls, child)
    for parent in parents:
        parent.register(cls)
