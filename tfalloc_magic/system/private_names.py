"""Reaches the private names of other libraries, any of which their next release may drop.

Each such name is declared once, in a compatibility module, as a `Member` or an `Attribute`. Using
one that has gone raises `MissingName`, and `optional` turns that into a notice, so that it costs
only the feature that needed it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib import import_module
from inspect import unwrap
from types import FunctionType
from typing import Any

from tfalloc_magic.system.notices import say_once


class MissingName(Exception):
    """A private name is gone or has changed. Not an AttributeError, which `hasattr` would hide."""

    def __str__(self) -> str:
        return f"{self.args[0]} is missing or has changed in the installed version"


@dataclass
class Member:
    """A private module, or the member of it at a dotted `path`. A call returns the member."""

    module: str
    path: str = ""

    def __str__(self) -> str:
        return f"{self.module}.{self.path}".rstrip(".")

    def __call__(self) -> Any:
        return self._follow(self.path)

    def owner(self) -> tuple[Any, str]:
        """Returns the module or class that holds the member, and the member's name in it."""
        parents, _, name = self.path.rpartition(".")
        return self._follow(parents), name

    def set(self, value: Any) -> None:
        """Replaces the member, which must exist."""
        self()
        setattr(*self.owner(), value)

    def _follow(self, path: str) -> Any:
        """Returns what lies at `path` in the module, which is imported if need be."""
        try:
            module = sys.modules.get(self.module) or import_module(self.module)
            return reduce(getattr, filter(None, path.split(".")), module)
        except (ImportError, AttributeError):
            raise MissingName(self) from None


@dataclass
class Attribute:
    """A private attribute of the instances of class `owner`. A call reads one's value."""

    owner: str
    name: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.name}"

    def __call__(self, instance: Any) -> Any:
        try:
            return getattr(instance, self.name)
        except AttributeError:
            raise MissingName(self) from None

    def set(self, instance: Any, value: Any) -> None:
        """Replaces the attribute, which must exist: a new one would be ignored in silence."""
        self(instance)
        setattr(instance, self.name, value)

    def check_used_by(self, *owners: Any) -> None:
        """Raises `MissingName` unless the code of one of these classes or modules has the name.

        This is for an attribute that exists only at times, whose absence alone would tell nothing.
        """
        if not any(self.name in _names_used_by(owner) for owner in owners):
            raise MissingName(self)


@cache
def _names_used_by(owner: Any) -> set[object]:
    """Returns the names and constants in the functions, and the strings, of a class or module."""
    names: set[object] = set()
    for member in vars(owner).values():
        if type(member) is str:
            names.add(member)
        elif type(member) is FunctionType and (code := getattr(unwrap(member), "__code__", None)):
            names.update(code.co_names, code.co_consts)
        elif type(member) is type and member.__module__ == owner.__name__:  # A module's own class.
            names |= _names_used_by(member)
    return names


@contextmanager
def optional(loss: str, tell: Callable[[str], None] = say_once) -> Iterator[None]:
    """Abandons the block at a missing name, and tells the user once. `loss` follows "so".

    A reducer passes `notices.notify` as `tell`, so that each value concerned gets the notice.
    """
    try:
        yield
    except MissingName as error:
        tell(f"{error}, so {loss}.")
