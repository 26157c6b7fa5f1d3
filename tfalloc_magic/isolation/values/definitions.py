"""Transfers by value the functions and classes that cannot be imported, such as a notebook's.

Unlike cloudpickle's, these functions keep the live namespace as their globals. Their code keeps its
file name and source, which tracebacks need, and so do frameworks that rewrite functions.
"""

import abc
import ast
import builtins
import collections
import collections.abc
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import linecache
import marshal
import numbers
import os
import sys
import types
import uuid
import weakref
from collections.abc import Iterator
from importlib.util import MAGIC_NUMBER
from typing import Any

from tfalloc_magic.isolation.values import analysis, modules, plugins
from tfalloc_magic.isolation.values.modules import load
from tfalloc_magic.isolation.values.records import FROZEN, Label, NotTransferable, Reduction
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.private_names import Attribute, Member

_FUNCTION_SLOTS = (
    "__defaults__", "__kwdefaults__", "__annotations__", "__doc__", "__module__", "__name__",
    "__qualname__",
)  # fmt: skip
# What must be in the body of a class when it is made, and cannot be set afterwards.
_SHADOWING = ("__name__", "__class__")  # Setting these would change the class's own.
_CREATION_KEYS = ("__module__", "__doc__", "__slots__", "__orig_bases__", "__annotations__")
# What Python makes for each class by itself.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slots__", "__slotnames__", "_abc_impl"}
_MODULE_MACHINERY = {"__builtins__", "__spec__", "__loader__"}
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Source:
    """The text of one cell, which all of its functions share."""

    def __init__(self, filename: str, lines: list[str]) -> None:
        self.filename, self.lines = filename, lines


_sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


def source_of(filename: str) -> Source | None:
    """Returns the text that code was compiled from, unless that is a file on disk."""
    entry = linecache.cache.get(filename)
    # A shorter entry is a lazy one. One without a time of change has no file behind it.
    if entry is None or len(entry) != 4 or (entry[1] is not None and os.path.exists(filename)):
        return None
    return _sources.setdefault(filename, Source(filename, entry[2]))


def reduce_source(source: Source) -> Reduction:
    """Reduces a cell's text, which goes into `linecache` where it arrives."""
    return Reduction(_make_source, (source.filename, "".join(source.lines)), flags=FROZEN)


def _make_source(filename: str, text: str) -> Source:
    lines = text.splitlines(keepends=True)
    linecache.cache[filename] = (len(text), None, lines, filename)
    return _sources.setdefault(filename, Source(filename, lines))


def reduce_code(code: types.CodeType) -> Reduction:
    """Reduces code to its bytecode, and to what another version of Python needs to find it."""
    place = code.co_filename, code.co_name, code.co_firstlineno, code.co_freevars, _shape(code)
    args = MAGIC_NUMBER, marshal.dumps(code), place, source_of(code.co_filename)
    return Reduction(_make_code, args, flags=FROZEN)


def _shape(code: types.CodeType) -> tuple[str, ...]:
    """Returns what tells two lambdas on one line apart, in any version of Python."""
    numbers = (repr(c) for c in code.co_consts if type(c) in (int, float))
    return (*code.co_varnames[: code.co_argcount], *sorted(code.co_names), *sorted(numbers))


def _make_code(magic: bytes, data: bytes, place: tuple[Any, ...], source: object) -> Any:
    """Loads bytecode, or compiles the source again if it came from another version of Python.

    `source` is an argument only so that it is in `linecache` by now.
    """
    if magic == MAGIC_NUMBER:
        return marshal.loads(data)
    filename, name, line, free, shape = place
    text = "".join(linecache.getlines(filename))
    module = compile(text, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    found = [
        code
        for code in _nested(module)
        if (code.co_name, code.co_firstlineno, code.co_freevars) == (name, line, free)
    ]
    if len(found) > 1:
        found = [code for code in found if _shape(code) == shape]
    if len(found) != 1:
        raise NotTransferable(
            f"{name} was compiled by another version of Python, and its source was not found"
        )
    return found[0]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield const
            yield from _nested(const)


def reduce_cell(cell: types.CellType) -> Reduction:
    """Reduces a closure's cell, which several functions may share."""
    contents = tuple(gc.get_referents(cell))  # Nothing, if the cell is empty.
    return Reduction(modules.call, ("types", "CellType"), _fill_cell, contents)


def _fill_cell(cell: types.CellType, state: tuple[Any, ...]) -> None:
    if state:
        cell.cell_contents = state[0]
    else:
        del cell.cell_contents


def reduce_function(function: types.FunctionType, namespace: dict[str, Any]) -> Reduction:
    """Reduces a function, with its globals in one of three ways.

    They are the notebook's `namespace`, which is the other end's own; or a module, which is
    imported; or some other dict, of which the function takes the entries that it reads.
    """
    scope, code = function.__globals__, function.__code__
    name = scope.get("__name__")
    home: Any = None
    own: dict[str, Any] = {}
    used: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    if scope is namespace:
        home, used = namespace, analysis.of_code(code)
    elif name != "__main__" and getattr(sys.modules.get(name or ""), "__dict__", None) is scope:
        home = name
        modules.sent_by_value.add(function)
        if modules.is_users(sys.modules[home]):  # So that the module's state comes too.
            used = (), (analysis.IMPORTING + home,)
    elif module := _unlisted_module(scope):
        home = module
    else:
        own = {key: scope[key] for key in ("__name__", *analysis.of_code(code)[0]) if key in scope}
    slots = [getattr(function, slot) for slot in _FUNCTION_SLOTS]
    slots.append(getattr(function, "__type_params__", ()))  # From Python 3.12.
    slots = [dict(value) if type(value) is dict else value for value in slots]
    return Reduction(
        _make_function,
        (code, home, function.__closure__),
        _fill_function,
        (slots, dict(vars(function)), own),
        label=Label("function", function.__qualname__),
        reads=used[0],
        words=used[1],
    )


def _unlisted_module(scope: dict[str, Any]) -> types.ModuleType | None:
    """Returns the module with these globals, for one that is not in `sys.modules`."""
    holders = gc.get_referrers(scope) if "__spec__" in scope else []
    found = (holder for holder in holders if type(holder) is types.ModuleType)
    return next((m for m in found if vars(m) is scope and not modules.has_name(m)), None)


def reduce_unlisted_module(module: types.ModuleType) -> Reduction:
    """Reduces a module that cannot be imported, such as one that was loaded from a path."""
    members = {k: v for k, v in vars(module).items() if k not in _MODULE_MACHINERY}
    label = Label("module", module.__name__)
    return Reduction(_make_module, (module.__name__,), _fill_module, members, label=label)


def _make_module(name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    vars(module)["__builtins__"] = vars(builtins)
    return module


def _fill_module(module: types.ModuleType, members: dict[str, Any]) -> None:
    for key in vars(module).keys() - members.keys() - _MODULE_MACHINERY:
        del vars(module)[key]
    vars(module).update(members)


_lambdas: dict[int, types.FunctionType] = {}


def deduplicate(function: types.FunctionType) -> types.FunctionType:
    """Returns one function for all copies of a framework's lambda that hold nothing.

    Each layer of a model has lambdas of its own, and a record for each would be slow.
    """
    holds = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    if holds or function.__name__ != "<lambda>" or vars(function):
        return function
    if not plugins.is_heavy_package(package_of(function.__globals__.get("__name__"))):
        return function
    return _lambdas.setdefault(id(function.__code__), function)


def _make_function(code: types.CodeType, home: Any, closure: Any) -> types.FunctionType:
    if home is None:
        home = {"__builtins__": builtins}
    home = load(home) if isinstance(home, str) else home
    scope = home if isinstance(home, dict) else vars(home)
    function = types.FunctionType(code, scope, None, None, closure)
    modules.sent_by_value.add(function)
    return function


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    (*slots, type_parameters), attributes, own = state
    for slot, value in zip(_FUNCTION_SLOTS, slots, strict=True):
        setattr(function, slot, value)
    if type_parameters and sys.version_info >= (3, 12):
        function.__type_params__ = type_parameters
    function.__dict__ = attributes
    function.__globals__.update(own)


def reduce_cached_property(member: Any) -> Reduction:
    """Reduces a `cached_property` without the lock that it has before Python 3.12."""
    return Reduction(_make_cached_property, (member.func, member.attrname), flags=FROZEN)


def _make_cached_property(function: Any, name: str) -> Any:
    member = functools.cached_property(function)
    member.attrname = name
    return member


# A class has one id in all processes, so that it comes back as itself by any route.
_class_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def known_classes() -> set[int]:
    """Returns the `id` of each class that this process has sent or received by value."""
    return set(map(id, list(_classes.values())))


def register(cls: type, class_id: str) -> type:
    """Gives a class its id, unless it has one, and returns the class."""
    _classes[_class_ids.setdefault(cls, class_id)] = cls
    return cls


def _members(cls: type) -> dict[str, Any]:
    """Returns the members of a class, except those that are made anew with the class."""
    members = {
        key: value
        for key, value in vars(cls).items()
        if key not in _BOOKKEEPING
        and key not in _SHADOWING
        and not (isinstance(value, _DESCRIPTORS) and value.__objclass__ is cls)
        and not is_generated(cls, value)
    }
    if isinstance(cls, enum.EnumMeta):  # Its metaclass makes the members and the private tables.
        return {
            key: value
            for key, value in members.items()
            if key not in cls.__members__
            and (not key.startswith("_") or getattr(value, "__module__", "") == cls.__module__)
        }
    return members


def reduce_class(cls: type) -> Reduction:
    """Reduces a class to an almost empty one, and members that may refer back to it."""
    if not cls.__flags__ & (1 << 9):  # Not a heap type, so not made by Python code.
        if found := modules.member_name("types", cls):
            return modules.by_name(*found)
        raise NotTransferable(f"the built-in type {cls.__name__} cannot be found by its name")
    if type(cls).__module__ == "_ctypes":
        raise NotTransferable("a class of ctypes is laid out in C. Define it in a set-up cell")
    class_id = _class_ids[register(cls, _class_ids.get(cls) or uuid.uuid4().hex)]
    initial = {key: vars(cls)[key] for key in _CREATION_KEYS + _SHADOWING if key in vars(cls)}
    initial["__qualname__"] = cls.__qualname__
    if type(cls) in (type, abc.ABCMeta):
        initial.pop("__annotations__", None)  # Only some metaclasses need them this early.
    values = None
    if isinstance(cls, enum.EnumMeta):
        named: dict[str, Any] = dict(cls.__members__)
        values = [(key, member.name, member.value) for key, member in named.items()]
        if any(map(_makes_members, cls.__mro__)):  # That code took other arguments than the value.
            initial |= {"__new__": _new_member, "__init__": _init_member}
            values = [(key, name, (value, _content(named[key]))) for key, name, value in values]
    bases = cls.__bases__
    if type(cls).__name__ == "_TypedDictMeta":  # This metaclass adds the base, and refuses it.
        bases = tuple(base for base in bases if base is not dict)
    args = class_id, type(cls), cls.__name__, bases, initial, values
    state = (
        (cls.__name__, cls.__qualname__, cls.__bases__),
        _members(cls),
        [dict(vars(member)) for member in _enum_members(cls)],
        _registrations(cls),
        {key: function.__defaults__ for key, function in _generated_constructors(cls).items()},
    )
    return Reduction(_make_class, args, _fill_class, state, label=Label("class", cls.__name__))


def _makes_members(cls: type) -> bool:
    """Tells whether a class has a say in making the members of an enum."""
    own = vars(cls)
    hooks = filter(None, map(modules.function_in, map(own.get, ("__new_member__", "__init__"))))
    return cls.__module__ != "enum" and any(hook is not _init_member for hook in hooks)


def _content(member: Any) -> tuple[Any, ...]:
    """Returns the arguments that make the number or text which an enum's member is."""
    return tuple(getattr(member._member_type_, "__getnewargs__", lambda _: ())(member))


def _new_member(cls: Any, value: Any, content: tuple[Any, ...]) -> Any:
    member = cls._member_type_.__new__(cls, *content)
    vars(member)["_value_"] = value  # A frozen dataclass refuses an assignment.
    return member


def _init_member(*_: Any) -> None:
    """Does nothing, as a member's attributes are transferred."""


def _enum_members(cls: type) -> list[Any]:
    return list(cls.__members__.values()) if isinstance(cls, enum.EnumMeta) else []


def _make_class(
    class_id: str,
    meta: Any,
    name: str,
    bases: tuple[type, ...],
    initial: dict[str, Any],
    values: Any,
) -> type:
    """Returns the class with this id, after making it if this process lacks it.

    The notebook's own metaclasses and `__init_subclass__` hooks are passed over.
    """
    if class_id in _classes:
        return _classes[class_id]
    # The notebook's own hooks ran when the class was defined, and their effects are transferred.
    hooks = {
        parent: vars(parent)["__init_subclass__"]
        for base in bases
        for parent in base.__mro__
        if parent in _class_ids and "__init_subclass__" in vars(parent)
    }
    library_meta = next(parent for parent in meta.__mro__ if parent not in _class_ids)
    body = library_meta.__prepare__(name, bases)
    for key, value in [*initial.items(), *((key, value) for key, _, value in values or ())]:
        body[key] = value
    for parent in hooks:
        type.__delattr__(parent, "__init_subclass__")
    try:
        cls = library_meta.__new__(meta, name, bases, body)
        library_meta.__init__(cls, name, bases, body)
    finally:
        for parent, hook in hooks.items():
            type.__setattr__(parent, "__init_subclass__", hook)
    return register(cls, class_id)


def _fill_class(cls: Any, state: tuple[Any, ...]) -> None:
    """Sets the name, bases and members of a class, and removes what the other end has deleted."""
    heading, members, enum_states, registrations, defaults = state
    if type(cls) in (type, abc.ABCMeta):  # Another metaclass may have chosen them itself.
        for key, value in zip(("__name__", "__qualname__", "__bases__"), heading, strict=True):
            if getattr(cls, key) != value:
                setattr(cls, key, value)
    for key in _members(cls).keys() - members.keys():
        if not key.startswith("__"):  # Each version of Python adds some of its own.
            type.__delattr__(cls, key)
    for key, value in members.items():
        type.__setattr__(cls, key, value)
    for member, attributes in zip(_enum_members(cls), enum_states, strict=True):
        vars(member).update(attributes)
    regenerate(cls)
    for key, function in _generated_constructors(cls).items():
        function.__defaults__ = defaults.get(key, function.__defaults__)
    _register_again(cls, *registrations)


# The methods that `dataclass` and `namedtuple` generate have no source, so they could not reach
# another version of Python. They stay behind, and the other process generates them again.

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


def _generated_constructors(cls: type) -> dict[str, Any]:
    """Returns the generated methods whose `__defaults__` a notebook may have set."""
    members = {key: vars(cls).get(key) for key in ("__new__", "__init__")}
    return {key: modules.unwrapped(m) for key, m in members.items() if is_generated(cls, m)}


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


# A class's part in calls of `register` on abstract base classes

# Nothing public lists the classes that `register` was called with.
_ABC_STATE = Member("abc", "_get_dump")
_STANDARD_ABCS: list[type] = [
    member
    for module in (collections.abc, numbers)
    for member in vars(module).values()
    if isinstance(member, abc.ABCMeta)
]


def _registrations(cls: type) -> tuple[list[type], list[type]]:
    """Returns the classes registered with this one, and the standard ABCs it is registered with."""
    parents = [parent for parent in _STANDARD_ABCS if cls in _registered_with(parent)]
    return _registered_with(cls) if isinstance(cls, abc.ABCMeta) else [], parents


def _registered_with(parent: type) -> list[type]:
    found = filter(None, (reference() for reference in _ABC_STATE()(parent)[0]))
    return sorted(found, key=lambda cls: (str(cls.__module__), cls.__qualname__))


def _register_again(cls: Any, children: list[Any], parents: list[Any]) -> None:
    """Repeats the registrations that `_registrations` has returned."""
    for child in children:
        if isinstance(child, type):  # Not one that is parked.
            abc.ABCMeta.register(cls, child)
    for parent in parents:
        parent.register(cls)
