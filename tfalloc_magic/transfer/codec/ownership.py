"""Tells by reference counts which objects have no alias, and so need no identity of their own."""

import datetime
import decimal
import gc
import sys
from typing import Any

import numpy as np

NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
# Immutable, and without parts.
ATOMS = frozenset({
    type(None), bool, int, float, complex, str, bytes, decimal.Decimal, datetime.date,
    datetime.datetime, datetime.timedelta, np.bool_, np.str_, np.bytes_, *NUMBERS,
})  # fmt: skip
CONTAINERS = frozenset({list, dict, set})
NESTING = CONTAINERS | {tuple, frozenset}
_DATA = ATOMS | NESTING


def _referent_counts(parents: list[Any]) -> tuple[list[Any], list[int], set[type]]:
    """Returns the children that are not atoms, their reference counts, and all children's types."""
    children = gc.get_referents(*parents)
    found = set(map(type, children))
    children = [] if found <= ATOMS else [child for child in children if type(child) not in ATOMS]
    return children, list(map(sys.getrefcount, children)), found


# Measured, since the references that the counting itself holds vary with the version of Python.
_SOLE = _referent_counts([[[]]])[1][0]


def sole_owned(parents: list[Any]) -> tuple[list[Any], bool]:
    """Returns what only these containers refer to, at any depth, and if they hold only data.

    That is so if everything in them is an atom, or a standard container without an alias.
    """
    owned: list[Any] = []
    all_data = True
    while parents:
        children, counts, found = _referent_counts(parents)
        if children and max(counts) > _SOLE:
            all_data = False
            children = [c for c, count in zip(children, counts, strict=True) if count <= _SOLE]
        all_data = all_data and found <= _DATA
        owned += children
        parents = [child for child in children if type(child) in NESTING]
    return owned, all_data
