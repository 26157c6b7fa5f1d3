"""Describes a library's module, class or function, in a worker, for completion and help."""

import inspect
import pkgutil
from contextlib import suppress
from typing import NamedTuple


class Description(NamedTuple):
    """What a frontend shows of an object."""

    members: list[str]
    text: str
    """Its signature and docstring."""


def describe(name: str) -> Description:
    """Describes what has this dotted name. The description is empty if nothing has."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return Description([], "")
    # A property's members are not those of its value.
    members = [] if isinstance(found, property) else dir(found)
    lines = []
    with suppress(TypeError, ValueError):
        signature = inspect.signature(found)
        parameters = [p for p in signature.parameters.values() if p.name != "self"]
        lines.append(
            f"Signature: {name.rpartition('.')[2]}{signature.replace(parameters=parameters)}"
        )
    lines.append(f"Docstring:\n{inspect.getdoc(found) or '<no docstring>'}")
    return Description(members, "\n".join(lines))
