"""What a variable holds when its value is not in this process."""

from __future__ import annotations

import dis
import numbers
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.records import IMPORT, MODULE, UNSET, Label, Record
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.units import format_size

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OPERATIONS = [
    *(f"{side}{name}" for name in _BINARY.split() for side in ("", "r")),
    *["lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "int", "float", "round", "call"],
    *["len", "iter", "next", "contains", "getitem", "setitem", "delitem", "enter", "exit"],
    *["array", "instancecheck", "subclasscheck"],
]
# What variable inspectors ask every value for.
_PROBES = {"shape", "size", "ndim", "dtype", "columns", "nbytes", "count", "index", "name"}
_TOOLS = (
    "IPython",
    "ipykernel",
    "jedi",
    "inspect",
    "pydoc",
    "debugpy",
    "pydev",
    "spyder",
    "stack_data",
)


class Builders(NamedTuple):
    """How a stand-in gets at its value. The loader, which makes stand-ins, supplies these."""

    unpark: Callable[[Record], Any]
    load_at_rest: Callable[[Any], Any]
    import_if_light: Callable[[Record], Any]


class StandInError(TravelError, TypeError):
    """Also a TypeError, which is what code that merely tries `len(value)` expects."""


class StandInAttributeError(TravelError, AttributeError):
    """Also an AttributeError, so that `hasattr` is harmless."""


def _operations(handle: Callable[[Any, str], Any]) -> Callable[[type], Any]:
    """Gives a class every operator: Python does not look those up through `__getattr__`."""

    def method(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: handle(self, name)(*args, **kwargs)

    def decorate(cls: type) -> type:
        for name in _OPERATIONS:
            setattr(cls, f"__{name}__", method(f"__{name}__"))
        return cls

    return decorate


def _refuse(placeholder: Placeholder, operation: str = "") -> NoReturn:
    raise StandInError(placeholder._explanation())


@_operations(_refuse)
class Placeholder:
    """Stands for a value that could not travel, and says so when it is used."""

    __slots__ = ("__weakref__", "_parts")
    _parts: tuple[str, str, dict[str, Any]]

    def parts(self) -> tuple[str, str, dict[str, Any]]:
        return self._parts

    def _explanation(self) -> str:
        kind, why, _ = self._parts
        return (
            f"This {kind} stayed in another process: {why.rstrip('.')}. Make it in the cell that "
            "uses it, or run both cells in one worker with `%%tf_isolated keep`."
        )

    def __repr__(self) -> str:
        return f"<placeholder for a {self._parts[0]} that did not travel: {self._parts[1]}>"

    def __getattr__(self, name: str) -> Any:
        if name != "_parts" and name in self._parts[2]:
            return self._parts[2][name]
        raise StandInAttributeError(self._explanation())

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse(self)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse(self)


def make_placeholder(kind: str, why: str, attributes: dict[str, Any]) -> Placeholder:
    placeholder = Placeholder()
    object.__setattr__(placeholder, "_parts", (kind, why, attributes))
    return placeholder


def _label(record: Record) -> Label:
    return record.content.label or Label("value")


def _woken(parked: Parked, name: str) -> Any:
    if parked._record.value is UNSET:
        raise StandInError(parked._explanation())
    return getattr(parked._record.value, name)


@_operations(_woken)
class Parked:
    """A TensorFlow object at rest. It is itself again in a cell that starts with %%tf_isolated.

    `unpark()` builds it in this kernel, which then loads TensorFlow and may take the GPU.
    """

    __slots__ = ("__weakref__", "_builders", "_record")
    _builders: Builders
    _record: Record

    def unpark(self) -> Any:
        """Returns the real object, built in this process."""
        return self._builders.unpark(self._record)

    def _explanation(self) -> str:
        record = self._record
        why = f" ({record.problem})" if record.problem else ", so that this kernel holds no GPU"
        main = getattr(sys.modules.get("__main__"), "__dict__", {})
        names = (key for key, value in list(main.items()) if value is self and key[:1] != "_")
        name = next(names, "value")
        return (
            f"This {_label(record).kind} is parked{why}. Use it in a cell that starts with "
            f"%%tf_isolated, or load it into this kernel with `{name} = {name}.unpark()`."
        )

    def __repr__(self) -> str:
        record = self._record
        if record.value is not UNSET:
            return repr(record.value)
        return f"<parked {_label(record)}, {format_size(record.size())}>"

    def __dir__(self) -> list[str]:
        return ["unpark", *(self._record.content.exposed or ())]

    def __getattr__(self, name: str) -> Any:
        record = object.__getattribute__(self, "_record")
        if record.value is not UNSET:
            return getattr(record.value, name)
        if name in (record.content.exposed or ()):
            return self._builders.load_at_rest(record.links[record.content.exposed[name]])
        raise StandInAttributeError(self._explanation())

    def __setattr__(self, name: str, value: Any) -> None:
        _woken(self, "__setattr__")(name, value)

    def __delattr__(self, name: str) -> None:
        _woken(self, "__delattr__")(name)

    def __bool__(self) -> bool:
        if self._record.value is not UNSET:
            return bool(self._record.value)
        return _label(self._record).always_true or _woken(self, "__bool__")

    def __eq__(self, other: object) -> Any:
        # A plain False for `variable == 3` or `shape == (2, 3)` would be a wrong answer.
        sized = not _label(self._record).always_true
        if sized and isinstance(other, numbers.Number | np.ndarray | tuple | list):
            return _woken(self, "__eq__")(other)
        return self is other

    __hash__ = object.__hash__

    def __format__(self, spec: str) -> Any:
        return _woken(self, "__format__")(spec) if spec else repr(self)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        _woken(self, "__mro__")
        return (self._record.value,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _woken(self, "__reduce_ex__")(protocol)


def _imported(deferred: Any) -> Any:
    return deferred._builders.unpark(deferred._record)


def _imported_attribute(deferred: Any, name: str) -> Any:
    """Imports on a real use, but not for a tool that looks at every variable."""
    record = object.__getattribute__(deferred, "_record")
    if record.value is UNSET:
        caller = sys._getframe(2)
        package = modules.package_of(caller.f_globals.get("__name__"))
        written_out = dis.opname[caller.f_code.co_code[caller.f_lasti]].startswith("LOAD_")
        probe = name in _PROBES or name.startswith("_")
        if package.lstrip("_").startswith(_TOOLS) or (
            probe and not (written_out and package == "__main__")
        ):
            raise AttributeError(name)
    return getattr(_imported(deferred), name)


def _imported_operation(deferred: Any, name: str) -> Any:
    if name == "__call__":
        return _imported(deferred)
    if name in ("__len__", "__iter__", "__array__"):
        raise TypeError(f"{deferred!r} has no {name}")
    value = _imported(deferred)
    return types.MethodType(getattr(type(value), name), value)


@_operations(_imported_operation)
class Deferred:
    """A function or class that a worker imported. This kernel imports it on first use."""

    __slots__ = ("__weakref__", "_builders", "_record")
    _builders: Builders
    _record: Record

    def __repr__(self) -> str:
        return f"<{_label(self._record)}, imported on first use>"

    def __getattr__(self, name: str) -> Any:
        return _imported_attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_imported(self), name, value)

    def __bool__(self) -> bool:
        return True

    def __dir__(self) -> list[str]:
        return []

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        return (_imported(self),)


class DeferredModule(types.ModuleType):
    """A module that a worker imported. This kernel imports it on first use."""

    __slots__ = ("_builders", "_record")
    _builders: Builders
    _record: Record

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, imported on first use>"

    def __getattr__(self, name: str) -> Any:
        return _imported_attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_imported(self), name, value)

    def __dir__(self) -> list[str]:
        module = self._builders.import_if_light(self._record)
        return [] if module is UNSET else dir(module)


STAND_INS = (Parked, Deferred, DeferredModule)


def stand_in_for(record: Record, builders: Builders) -> Any:
    stand_in = record.stand_in() if record.stand_in else None
    if stand_in is None:
        if record.content.flags & MODULE:
            stand_in = DeferredModule(_label(record).kind)
        else:
            stand_in = Deferred() if record.content.flags & IMPORT else Parked()
        object.__setattr__(stand_in, "_record", record)
        object.__setattr__(stand_in, "_builders", builders)
        record.stand_in = weakref.ref(stand_in)
    return stand_in


def canonical(thing: Any) -> Any:
    """The live object behind a stand-in or a record if there is one, and else the record."""
    if type(thing) in STAND_INS:
        thing = thing._record
    return thing.value if type(thing) is Record and thing.value is not UNSET else thing
