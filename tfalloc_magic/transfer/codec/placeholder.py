"""What a variable holds when its value could not be transferred."""

from collections.abc import Callable
from typing import Any, NoReturn

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.records import Absent

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OPERATIONS = (
    *(side + name for name in _BINARY.split() for side in ("", "r")),
    "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "int", "float", "round", "call", "len",
    "iter", "next", "contains", "getitem", "setitem", "delitem", "enter", "exit", "array",
    "instancecheck", "subclasscheck",
)  # fmt: skip
_ADVICE = (
    "Make it in the cell that uses it, or run both cells in one worker with `%%tf_isolated keep`."
)


class StandInError(TravelError, TypeError):
    """The use of an absent value. Code that merely tries `len(value)` expects a TypeError."""


class StandInAttributeError(TravelError, AttributeError):
    """The use of an absent value's attribute. As an AttributeError, it leaves `hasattr` usable."""


def with_operators(find: Callable[[Any, str], Any]) -> Callable[[type], Any]:
    """Gives a class every operator, each of which calls what `find(self, "__name__")` returns.

    Python does not look operators up through `__getattr__`.
    """

    def method(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: find(self, name)(*args, **kwargs)

    def decorate(cls: type) -> type:
        for name in _OPERATIONS:
            setattr(cls, f"__{name}__", method(f"__{name}__"))
        return cls

    return decorate


def _refuse(placeholder: Any, *arguments: object) -> NoReturn:
    raise StandInError(placeholder._explanation())


@with_operators(_refuse)
class Placeholder(Absent):
    """A value that stayed in another process. Using it raises an error that says why.

    One with the attribute `closed` stands for a file, a connection or the like. It is false, and
    closing it does nothing, so that the object which holds it can tidy up and open another.
    """

    __slots__ = ("__weakref__", "_parts")
    _parts: tuple[str, str, dict[str, Any], str]
    """The name of the value's type, the reason, the attributes that can be read, and advice."""

    def __init__(
        self, kind: str, why: str, attributes: dict[str, Any] | None = None, advice: str = _ADVICE
    ) -> None:
        object.__setattr__(self, "_parts", (kind, why, attributes or {}, advice))

    def _reword(self, edit: Callable[[str], str], advice: str) -> None:
        """Edits the reason and replaces the advice, once the end of the worker has dated them."""
        kind, why, attributes, _ = self._parts
        object.__setattr__(self, "_parts", (kind, edit(why), attributes, advice))

    def _explanation(self) -> str:
        kind, why, _, advice = self._parts
        return f"This {kind} stayed in another process: {why.rstrip('.')}. {advice}"

    def __repr__(self) -> str:
        return f"<placeholder for a {self._parts[0]} that was not transferred: {self._parts[1]}>"

    def __getattr__(self, name: str) -> Any:
        if name != "_parts" and name in self._parts[2]:
            return self._parts[2][name]
        if name in ("close", "flush") and not self:
            return lambda *args, **kwargs: None
        raise StandInAttributeError(self._explanation())

    def __bool__(self) -> bool:
        return not self._parts[2].get("closed")

    __setattr__ = __reduce_ex__ = _refuse
