"""What a kernel's variable holds while its value is a record that has not been built.

A stand-in builds its value when it is asked to, and building one value may leave stand-ins for
others. So the loaders that make stand-ins are here too.
"""

import contextlib
import dis
import numbers
import sys
import types
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values import definitions, modules
from tfalloc_magic.isolation.values.loader import Loader, built_value, replace_stand_ins
from tfalloc_magic.isolation.values.modules import Blocked, blocking_frameworks, load
from tfalloc_magic.isolation.values.records import (
    IMPORT,
    MODULE,
    NEEDS_FRAMEWORK,
    UNSET,
    Record,
    StandIn,
    StandInAttributeError,
    StandInError,
    Summary,
    per_class,
    with_operators,
)
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.units import format_size

# What variable inspectors ask every value for, and the packages that inspect variables.
_PROBES = {"shape", "size", "ndim", "dtype", "columns", "nbytes", "count", "index", "name"}
_INSPECTORS = (
    "IPython", "ipykernel", "jedi", "inspect", "pydoc", "debugpy", "pydev", "spyder", "stack_data"
)  # fmt: skip


def _unparked_attribute(parked: Any, name: str) -> Any:
    """Returns an attribute of the value if that has been built, and else explains why not."""
    if parked._record.value is UNSET:
        raise StandInError(parked._explanation())
    return getattr(parked._record.value, name)


@with_operators(_unparked_attribute)
class Parked(StandIn):
    """A value kept as bytes. It is itself again in a cell that starts with %%tf_isolated.

    `unpark()` builds it in this kernel, which then loads its framework and may take the GPU.
    """

    __slots__ = ("__weakref__", "_record")

    def unpark(self) -> Any:
        """Returns the real object, built in this process."""
        return _unpark(self._record)

    def _explanation(self) -> str:
        record = self._record
        why = f" ({record.problem})" if record.problem else ", so that this kernel holds no GPU"
        variables = list(modules.main_namespace().items())
        name = next((key for key, value in variables if value is self and key[:1] != "_"), "value")
        return (
            f"This {record.content.label.kind} is parked{why}. Use it in a cell that starts with "
            f"%%tf_isolated, or load it into this kernel with `{name} = {name}.unpark()`."
        )

    def __repr__(self) -> str:
        record = self._record
        if record.value is not UNSET:
            return repr(record.value)
        return f"<parked {record.content.label}, {format_size(record.size())}>"

    def __dir__(self) -> list[str]:
        content = self._record.content
        plain = content.label.summary.values if content.label.summary else ()
        return list({"unpark", *plain, *(content.exposed or ())})

    def __getattr__(self, name: str) -> Any:
        record = object.__getattribute__(self, "_record")  # `self._record` could recurse.
        if record.value is not UNSET:
            return getattr(record.value, name)
        if (summary := record.content.label.summary) and name in summary.values:
            return summary.values[name]
        if name not in (record.content.exposed or ()):
            raise StandInAttributeError(self._explanation())
        loader = ParkingLoader()
        value = loader.load(record.links[record.content.exposed[name]])
        loader.release()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        _unparked_attribute(self, "__setattr__")(name, value)

    def __delattr__(self, name: str) -> None:
        _unparked_attribute(self, "__delattr__")(name)

    def __bool__(self) -> bool:
        if self._record.value is not UNSET:
            return bool(self._record.value)
        return self._record.content.label.always_true or _unparked_attribute(self, "__bool__")

    def __eq__(self, other: object) -> Any:
        # A plain False for `variable == 3` or `shape == (2, 3)` would be a wrong answer.
        sized = not self._record.content.label.always_true
        if sized and isinstance(other, numbers.Number | np.ndarray | tuple | list):
            return _unparked_attribute(self, "__eq__")(other)
        return self is other

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> Any:
        return _unparked_attribute(self, "__format__")(spec) if spec else repr(self)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        _unparked_attribute(self, "__mro__")
        return (self._record.value,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unparked_attribute(self, "__reduce_ex__")(protocol)


class _LazyImport(StandIn):
    """Something that a worker imported, and that this kernel imports on first use."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        """Imports on a real use, but not for a tool that looks at every variable."""
        record = object.__getattribute__(self, "_record")
        if record.value is UNSET:
            caller = sys._getframe(1)
            package = package_of(caller.f_globals.get("__name__"))
            # The user who writes `x.shape` means it. `hasattr(x, "shape")` is only a probe.
            written_out = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("LOAD_")
            probe = name in _PROBES or name.startswith("_")
            if package.lstrip("_").startswith(_INSPECTORS) or (
                probe and not (written_out and package == "__main__")
            ):
                raise AttributeError(name)
        return getattr(_unpark(record), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_unpark(self._record), name, value)


def _imported_operator(member: Any, name: str) -> Any:
    """Imports a member and returns its operator, except for those that inspectors try."""
    if name in ("__len__", "__iter__", "__array__"):
        raise TypeError(f"{member!r} has no {name}")
    value = _unpark(member._record)
    return value if name == "__call__" else types.MethodType(getattr(type(value), name), value)


@with_operators(_imported_operator)
class LazyMember(_LazyImport):
    """A function or class that a worker imported. This kernel imports it on first use."""

    __slots__ = ("__weakref__", "_record")

    def __repr__(self) -> str:
        return f"<{self._record.content.label}, imported on first use>"

    def __bool__(self) -> bool:
        return True

    def __dir__(self) -> list[str]:
        return []

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (_unpark(self._record),)


class LazyModule(_LazyImport, types.ModuleType):
    """A module that a worker imported. This kernel imports it on first use."""

    __slots__ = ("_record",)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, imported on first use>"

    def __dir__(self) -> list[str]:
        """Lists the module's members for completion, unless that would load a framework."""
        with contextlib.suppress(Exception, Blocked), blocking_frameworks():
            load(self.__name__)
            return dir(_unpark(self._record))
        return []


class UnparkingLoader(Loader):
    """A kernel's loader that builds everything. A record that fails stays for the next worker."""

    def _substitute(self, record: Record) -> Any:
        """Returns the record's stand-in, which is the same one while anything refers to it."""
        stand_in = record.stand_in and record.stand_in()
        if stand_in is None:
            if record.content.flags & MODULE:
                stand_in = LazyModule(record.content.label.kind)
            else:
                stand_in = LazyMember() if record.content.flags & IMPORT else Parked()
            object.__setattr__(stand_in, "_record", record)
            record.stand_in = weakref.ref(stand_in)
        return stand_in

    def _give_up(self, record: Record) -> None:
        self._skipped.add(record)


class ParkingLoader(UnparkingLoader):
    """A kernel's usual loader, which leaves a stand-in for whatever needs a framework."""

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with blocking_frameworks(), super().working():
            yield

    def _skips(self, record: Record) -> bool:
        if record.content.flags & MODULE:  # Importing a module can wait for its first use.
            name = record.content.label.kind
            return name not in sys.modules and not modules.is_always_there(name)
        return bool(record.content.flags & NEEDS_FRAMEWORK)

    def _as_tensor(self, array: Any) -> Any:
        return array


class ResultLoader(ParkingLoader):
    """The loader of a call's result. It leaves the caller's own classes as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._unchangeable = definitions.known_classes()


def _unpark(record: Record) -> Any:
    """Builds the value in this process, with all that it needs, or changes nothing."""
    if record.value is not UNSET:
        return record.value
    loader = UnparkingLoader()
    try:
        loader.build_reachable([record])
        if loader.problems:
            failure = ImportError if record.content.flags & IMPORT else TravelError
            raise failure(f"{record.content.label} cannot be loaded: {loader.problems[0]}")
    except BaseException:
        for built in loader.built:
            built.value = UNSET
        raise
    parts = [link for built in loader.built for link in built.links]
    loader.release()
    replace_stand_ins(parts)
    if record.content.flags & IMPORT:  # From now on, `tf` is to be the module itself.
        main = modules.main_namespace()
        imports = [name for name in list(main) if issubclass(type(main[name]), _LazyImport)]
        main.update({name: built_value(main[name]) for name in imports})
    return record.value


# What a kernel can say of a parked value without building it

_PLAIN = frozenset({type(None), bool, int, float, str})
_NUMPY_NUMBERS = (np.number, np.bool_)


def summarise(obj: Any, attributes: dict[str, Any]) -> Summary:
    """Returns an object's class, its public names, and those of its attributes that are plain."""
    base, members, properties = _of_class(type(obj))
    values = {name: value for name, value in attributes.items() if not name.startswith("_")}
    names = (*values, *members)
    # A property that only returns a plain attribute, as `name` does `_name`, is cheap and safe.
    for name, private in properties.items():
        if private in attributes and _is_plain(attributes[private]):
            with suppress(Exception):
                values[name] = getattr(obj, name)
    numbers = {k: v.item() for k, v in values.items() if issubclass(type(v), _NUMPY_NUMBERS)}
    return Summary(base, names, {k: v for k, v in (values | numbers).items() if _is_plain(v)})


def _is_plain(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value)))


@per_class
def _of_class(cls: type) -> tuple[str, tuple[str, ...], dict[str, str]]:
    """Returns the nearest class that can be imported, what the others add, and the properties.

    Each property comes with the name of the private attribute that it may return.
    """
    depth, name = next((i, n) for i, c in enumerate(cls.__mro__) if (n := modules.name_of(c)))
    added = [key for own in cls.__mro__[:depth] for key in vars(own) if not key.startswith("_")]
    members = {key: value for own in cls.__mro__[::-1] for key, value in vars(own).items()}
    properties = {key: f"_{key}" for key, value in members.items() if type(value) is property}
    return ".".join(name), tuple(added), properties
