"""Writes again the methods that `dataclass` and `namedtuple` generate for a class.

They have no source, so they could not reach another version of Python. They stay behind, and the
standard library generates them on the other side.
"""

import collections
import copy
import dataclasses
import inspect
import types
from typing import Any

from tfalloc_magic.private_names import Attribute

# Nothing public tells an InitVar from a ClassVar.
_FIELD_TYPE = Attribute("dataclasses.Field", "_field_type")
_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_GETTER = type(vars(collections.namedtuple("_", "field"))["field"])


def _is_named_tuple(cls: type) -> bool:
    return "_fields" in vars(cls) and tuple in cls.__bases__


def is_generated(cls: type, member: Any) -> bool:
    """Tells whether the standard library wrote this member of the class."""
    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
    if type(function) is not types.FunctionType:
        return type(member) is _FIELD_GETTER
    home = str(function.__globals__.get("__name__"))
    if _is_named_tuple(cls):
        return home == "collections" or home.startswith("namedtuple_")
    # `__getstate__` and `__setstate__` are ordinary functions of the dataclasses module.
    if "__dataclass_fields__" not in vars(cls) or function.__name__.endswith("state"):
        return False
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    if hasattr(code, "co_qualname"):  # From Python 3.11.
        return home == "dataclasses" or str(code.co_qualname).startswith("__create_fn__")
    return home == "dataclasses" or (code.co_filename == "<string>" and code.co_firstlineno <= 2)


def regenerate(cls: type) -> None:
    """Adds the generated methods that a class lacks, from a twin with the same fields."""
    if _is_named_tuple(cls):
        defaults = list(vars(cls).get("_field_defaults", {}).values())
        make: Any = collections.namedtuple
        twin = make("Twin", vars(cls)["_fields"], rename=True, defaults=defaults)
    elif "__dataclass_fields__" in vars(cls):
        twin = _dataclass_twin(cls)
    else:
        return
    for key, member in vars(twin).items():
        if key not in vars(cls) and is_generated(twin, member):
            # A frozen dataclass's `__setattr__` refers to its class.
            for cell in getattr(member, "__closure__", None) or ():
                if _is_twin(cell.cell_contents, twin):
                    cell.cell_contents = cls
            type.__setattr__(cls, key, member)


def _is_twin(value: object, twin: type) -> bool:
    """Tells whether a value is the twin, or the copy that `slots=True` makes of it."""
    marker = vars(twin).get("__dataclass_params__")
    return isinstance(value, type) and vars(value).get("__dataclass_params__", 0) is marker


def _dataclass_twin(cls: Any) -> Any:
    """Returns a new dataclass with the fields and options of `cls`."""
    body: dict[str, Any] = {"__annotations__": {}, "__doc__": "-", "__qualname__": cls.__qualname__}
    for name, field in cls.__dataclass_fields__.items():
        kind = _FIELD_TYPE(field).name
        if kind != "_FIELD_CLASSVAR":
            plain = Any if isinstance(field.type, str) else field.type
            body["__annotations__"][name] = dataclasses.InitVar if "INITVAR" in kind else plain
            body[name] = copy.copy(field)
    if hasattr(cls, "__post_init__"):
        body["__post_init__"] = None  # So that `__init__` calls it.
    options = {name: getattr(cls.__dataclass_params__, name) for name in _OPTIONS}
    twin = type(cls.__name__, (), body)
    # With slots, `__init__` must set every default itself. The decorator then returns a copy.
    dataclasses.dataclass(**options, slots="__slots__" in vars(cls))(twin)
    return twin
