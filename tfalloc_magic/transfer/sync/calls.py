"""Carries one function call to a worker, and its result or error back. The caller is unchanged."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from tfalloc_magic.frameworks.tensorflow import custom_objects
from tfalloc_magic.transfer.analysis import ANY_VALUE
from tfalloc_magic.transfer.reducers import definitions, modules
from tfalloc_magic.transfer.state import process_state
from tfalloc_magic.transfer.sync.applier import ChangeApplier
from tfalloc_magic.transfer.sync.link import gather
from tfalloc_magic.transfer.sync.scanner import ChangeScanner
from tfalloc_magic.transfer.sync.shared_objects import SharedObjects
from tfalloc_magic.transfer.wire.buffers import SharedBuffers
from tfalloc_magic.transfer.wire.payload import Payload

__all__ = [
    "SharedBuffers",
    "pack_call",
    "pack_error",
    "pack_result",
    "unpack_call",
    "unpack_error",
    "unpack_result",
]

_former_mains: list[types.ModuleType] = []


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _home(function: Any) -> dict[str, Any]:
    """The notebook's or script's namespace, even where that is not the module `__main__`."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, types.FunctionType | types.MethodType):
        scope: dict[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        if scope.get("__name__") == "__main__":
            return scope
    return _main()


def pack_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    shared: Any = None,
    after_python: SharedBuffers | None = None,  # SHIM: use pack_call without the Python version
) -> tuple[Payload, list[str]]:
    shared = shared if isinstance(shared, SharedBuffers) else after_python
    namespace = _home(function)
    survey = ChangeScanner(SharedObjects(namespace, in_worker=False))
    parts = {"the function": survey.visit(function)}
    parts |= {f"argument {place}": survey.visit(arg) for place, arg in enumerate(args, 1)}
    parts |= {f"argument {key}": survey.visit(arg) for key, arg in kwargs.items()}
    available = {key: value for key, value in namespace.items() if key != "__builtins__"}
    available.pop("get_ipython", None)
    if type(available.get("open")) is types.FunctionType and "IPython" in sys.modules:
        del available["open"]
    named = gather(survey, available, ())
    told = parts | named
    if ANY_VALUE in survey.reads:
        named |= gather(survey, available, [key for key in available if key[:1] != "_"])
    registered = {key: survey.visit(value) for key, value in custom_objects.held().items()}
    named |= gather(survey, available, ())
    survey.settle()
    chosen = survey.select([*parts.values(), *named.values(), *registered.values()])
    notices = survey.notices(told, "could not go to the worker")
    message = {
        "names": {name: entry.key for name, entry in reversed(named.items())},
        "parts": {name: entry.key for name, entry in parts.items()},
        "registered": {name: entry.key for name, entry in registered.items()},
        "keywords": list(kwargs),
        "submodules": modules.submodules_used(survey.modules, survey.words),
        "ambient": process_state.capture(for_call=True),
    }
    return survey.pack(chosen, message, lasting=False, shared=shared), notices


def unpack_call(parcel: Payload) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The caller's variables become this process's `__main__`."""
    if not _former_mains:
        _former_mains.append(sys.modules["__main__"])  # Its code is still running.
    sys.modules["__main__"] = types.ModuleType("__main__")
    namespace = _main()
    namespace["__builtins__"] = builtins
    delivery = ChangeApplier(SharedObjects(namespace, in_worker=True), parcel)
    message = delivery.message
    process_state.restore(message["ambient"])
    modules.import_quietly(message["submodules"])
    for name, key in message["names"].items():
        namespace[name] = delivery.value(key, name)
    custom_objects.adopt(delivery.values(message["registered"]))
    function, *values = delivery.values(message["parts"]).values()
    delivery.commit(lasting=False)
    for notice in delivery.notices:
        print(notice, file=sys.stderr)
    count = len(values) - len(message["keywords"])
    keywords = dict(zip(message["keywords"], values[count:], strict=True))
    return function, tuple(values[:count]), keywords


def _pack(value: Any) -> Payload:
    survey = ChangeScanner(SharedObjects(_main(), in_worker=True))
    root = survey.visit(value)
    survey.settle()
    chosen = survey.select([root])
    notices = survey.notices({"the result": root}, "did not come back")
    return survey.pack(chosen, {"key": root.key, "notices": notices}, lasting=False)


def pack_result(value: Any) -> Payload:
    return _pack(value)


def unpack_result(parcel: Payload, function: Any) -> tuple[Any, list[str]]:
    delivery = ChangeApplier(SharedObjects(_home(function), in_worker=False), parcel, keep_own=True)
    value = delivery.value(delivery.message["key"], "the result")
    delivery.commit(lasting=False)
    notices = [*delivery.message["notices"], *delivery.notices]
    return value, [notice[:1].upper() + notice[1:] for notice in notices]


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<the message could not be made>"


def pack_error(error: BaseException) -> Payload:
    from tblib import Traceback

    chain, rows = [error], []

    def place(other: BaseException | None) -> int | None:
        if other is None:
            return None
        if not any(other is known for known in chain):
            chain.append(other)
        return next(index for index, known in enumerate(chain) if known is other)

    for item in chain:
        frames, sources = item.__traceback__, []
        while frames:
            sources.append(definitions.source_of(frames.tb_frame.f_code.co_filename))
            frames = frames.tb_next
        rows.append(
            {
                "error": item,
                "lineage": [(c.__module__, c.__name__) for c in type(item).__mro__[:-1]],
                "text": _text(item),
                "traceback": item.__traceback__ and Traceback(item.__traceback__).as_dict(),
                "sources": sources,
                "cause": place(item.__cause__),
                "context": place(item.__context__),
                "suppress": item.__suppress_context__,
            }
        )
    return _pack(rows)


@functools.cache
def _look_alike(lineage: tuple[tuple[str, str], ...]) -> type[BaseException]:
    """A class with the name and the ancestors of one that cannot be imported here."""
    (module, name), rest = lineage[0], lineage[1:]
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)  # type: ignore[no-any-return]
    base = _look_alike(rest) if rest else Exception
    methods = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    return type(name, (base,), {"__module__": module, **methods})


def unpack_error(parcel: Payload, function: Any) -> BaseException:
    from tblib import Traceback

    rows = unpack_result(parcel, function)[0]
    chain: list[BaseException] = []
    for row in rows:
        error = row["error"]
        if not isinstance(error, BaseException):
            cls = _look_alike(tuple(row["lineage"]))
            error = cls.__new__(cls)
            error.args = (row["text"],)
        chain.append(error)
    for row, error in zip(rows, chain, strict=True):
        if row["traceback"]:
            error.__traceback__ = Traceback.from_dict(row["traceback"]).as_traceback()
        error.__cause__ = None if row["cause"] is None else chain[row["cause"]]
        error.__context__ = None if row["context"] is None else chain[row["context"]]
        error.__suppress_context__ = row["suppress"]
    return chain[0]
