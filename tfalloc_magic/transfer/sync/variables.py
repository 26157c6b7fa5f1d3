"""Tells which names in a namespace are the user's variables, and what a cell may do to them."""

import re
import types
from typing import Any

from tfalloc_magic.transfer import analysis
from tfalloc_magic.transfer.records import UNSET, StandIn, package_of
from tfalloc_magic.transfer.reducers import modules

# IPython's record of inputs and results.
HISTORY = re.compile(r"In|Out|_{1,3}|_i{1,3}|_i?\d+|_[iod]h")
_HISTORY_TWINS: dict[object, str] = {"In": "_ih", "Out": "_oh"}
_MODULE_NAMES = re.compile(r"__(builtins?|name|doc|package|loader|spec|session|warningregistry)__")


def is_variable(name: object, value: Any) -> bool:
    """Tells whether a name is the user's, and not one that Python or IPython keeps."""
    if name in _HISTORY_TWINS:  # `In` and `Out` are natural names for a model's two ends.
        return value is not modules.main_namespace().get(_HISTORY_TWINS[name], value)
    if not isinstance(name, str) or HISTORY.fullmatch(name) or _MODULE_NAMES.fullmatch(name):
        return False
    # IPython puts these four into the namespace, but the user may have bound them since.
    if name == "open" and isinstance(value, types.FunctionType):
        return value.__module__ == "__main__"
    if name in ("exit", "quit", "get_ipython"):
        owner = value if isinstance(value, types.MethodType) else type(value)
        return package_of(owner.__module__) not in ("IPython", "ipykernel")
    return True


def variables_in(namespace: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a namespace with only the user's variables."""
    return {name: value for name, value in list(namespace.items()) if is_variable(name, value)}


def rebound(old: dict[str, Any], new: dict[str, Any]) -> set[str]:
    """Returns the names that have been bound, deleted or given another object."""
    return {name for name in old | new if old.get(name, UNSET) is not new.get(name, UNSET)}


def read_through_functions(names: set[str], variables: dict[str, Any]) -> set[str]:
    """Returns the names, and those that the functions among them read, to any depth."""
    found, pending = set(names), list(names)
    while pending:
        value = variables.get(pending.pop())
        if type(value) is types.FunctionType:
            pending += set(analysis.of_code(value.__code__)[0]) - found
            found.update(pending)
    return found


def can_change(value: Any) -> bool:
    """Tells whether a cell could have changed a value in place."""
    fixed = (type(None), int, float, str, bytes, type, types.ModuleType, StandIn)
    return not issubclass(type(value), fixed)
