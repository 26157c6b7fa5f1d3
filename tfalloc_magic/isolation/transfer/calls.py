"""Transfers one function call to a worker, and its result or error back.

Unlike a cell, a call changes nothing in the caller, and neither end remembers it.
"""

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from traceback import walk_tb
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.state import carried, process_state
from tfalloc_magic.isolation.transfer import inputs
from tfalloc_magic.isolation.transfer.applier import ChangeApplier
from tfalloc_magic.isolation.transfer.messages import Call, Raised, Result
from tfalloc_magic.isolation.transfer.scanner import ChangeScanner
from tfalloc_magic.isolation.transfer.shared_objects import SharedObjects
from tfalloc_magic.isolation.values import buffers, definitions, users_modules
from tfalloc_magic.isolation.values.analysis import ANY_VALUE, imports_among
from tfalloc_magic.isolation.values.buffers import Unpacked, unpack
from tfalloc_magic.isolation.values.loader import Loader
from tfalloc_magic.isolation.values.modules import main_namespace
from tfalloc_magic.isolation.values.payload import Payload, shortage
from tfalloc_magic.isolation.values.records import Placeholder
from tfalloc_magic.isolation.values.stand_ins import ResultLoader

# The module that started this worker. Its code is still running, so it must not be collected.
_first_main: list[types.ModuleType] = []
_UNPICKLING = {"load", "loads", "read_pickle"}
_PICKLERS = {"pickle", "_pickle", "joblib", "pandas"}


def pack_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Payload, list[str]]:
    """Packs a call with the variables that its code reads. Also returns the notices."""
    scanner, message, notices = scan_call(function, args, kwargs)
    return scanner.pack(message)[0], notices


def scan_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[ChangeScanner, Call, list[str]]:
    """Does all of `pack_call` but the packing."""
    namespace = _home(function)
    carried.catch_up(namespace)
    scanner = ChangeScanner(SharedObjects(namespace, in_worker=False))
    arguments = {"the function": scanner.visit(function)}
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        arguments[f"argument {name}"] = scanner.visit(value)
    variables = {n: v for n, v in namespace.items() if n not in ("__builtins__", "get_ipython")}
    if type(variables.get("open")) is types.FunctionType and "IPython" in sys.modules:
        del variables["open"]  # IPython's wrapper of the built-in one.
    named = scanner.visit_variables(variables, ())
    read = arguments | named
    if ANY_VALUE in scanner.reads:
        named |= scanner.visit_variables(variables, [n for n in variables if n[:1] != "_"])
    if scanner.words & _UNPICKLING and scanner.packages(imports_among(scanner.words)) & _PICKLERS:
        # A pickle names its classes only as it is read, and a call cannot ask for more.
        classes = [
            n for n, v in variables.items() if type(v) is type and v.__module__ == "__main__"
        ]
        named |= scanner.visit_variables(variables, classes)
    registered = inputs.visit_registered(scanner) | inputs.visit_carried(scanner, namespace, ())
    named |= scanner.visit_variables(variables, ())
    scanner.resolve()
    scanner.select([*arguments.values(), *named.values(), *registered.values()])
    notices = scanner.notices(read, inputs.NOT_SENT)
    needs = inputs.describe(scanner, named, registered, process_state.capture_for_call())
    return scanner, Call(needs, inputs.keys_of(arguments), list(kwargs)), notices


def unpack_call(payload: Payload) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Returns the function and its arguments. The caller's variables become a new `__main__`."""
    if not _first_main:
        _first_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = types.ModuleType("__main__")
    namespace = main_namespace()
    namespace["__builtins__"] = builtins
    applier = ChangeApplier(SharedObjects(namespace, in_worker=True), unpack(payload), Loader())
    call: Call = applier.message
    inputs.load(applier, call.inputs, namespace, namespace.__setitem__)
    function, *values = applier.values(call.arguments).values()
    applier.commit()
    for notice in applier.notices:
        print(notice, file=sys.stderr)
    count = len(values) - len(call.keywords)
    return function, tuple(values[:count]), dict(zip(call.keywords, values[count:], strict=True))


class Outcome:
    """What a call has returned. Its largest parts stay behind if either end has no room."""

    def __init__(self, value: Any) -> None:
        self._scanner = ChangeScanner(SharedObjects(main_namespace(), in_worker=True))
        with users_modules.names_only():
            self._root = self._scanner.visit(value)
        self._scanner.resolve()

    def pack(self, refusal: str = "") -> Payload:
        """Packs the value. `refusal` says why the previous attempt was too large."""
        scanner, root = self._scanner, self._root
        if refusal and not scanner.withhold_largest([root], refusal):
            raise TravelError(f"The result did not come back: {refusal}.")
        scanner.select([root])
        notices = scanner.notices({"the result": root}, inputs.NOT_RETURNED)
        try:
            return scanner.pack(Result(root.key, notices))[0]
        except (TravelError, MemoryError) as error:
            if not (cause := shortage(error)):
                raise
        return self.pack(f"the worker {cause}")


def unpack_result(unpacked: Unpacked, function: Any) -> tuple[Any, list[str]]:
    """Returns what `function` has returned, and the notices."""
    shared = SharedObjects(_home(function), in_worker=False)
    applier = ChangeApplier(shared, unpacked, ResultLoader())
    result: Result = applier.message
    value = applier.value(result.key, "the result")
    applier.commit()
    buffers.forget_originals()
    for entry in shared.by_key.values():
        if type(entry.obj) is Placeholder:
            entry.obj._reword(str, "Use it within the function, or save it to a file there.")
    return value, [text[:1].upper() + text[1:] for text in result.notices + applier.notices]


def describe_error(error: BaseException) -> dict[int, Raised]:
    """Describes an error and then those that led to it, by their ids, for an `Outcome`."""
    from tblib import Traceback  # Late, as few calls fail.

    rows: dict[int, Raised] = {}
    chain: list[BaseException | None] = [error]
    for item in chain:  # The chain grows.
        if item is not None and id(item) not in rows:
            frames = item.__traceback__
            chain += [item.__cause__, item.__context__]
            rows[id(item)] = Raised(
                item,
                tuple((cls.__module__, cls.__name__) for cls in type(item).__mro__[:-1]),
                _text(item),
                Traceback(frames).as_dict() if frames else None,
                [definitions.source_of(frame.f_code.co_filename) for frame, _ in walk_tb(frames)],
                id(item.__cause__),
                id(item.__context__),
                item.__suppress_context__,
            )
    return rows


def unpack_error(unpacked: Unpacked, function: Any) -> BaseException:
    """Returns the error that `function` has raised, or an imitation if it cannot be built here."""
    from tblib import Traceback

    rows: dict[int, Raised] = unpack_result(unpacked, function)[0]
    chain = {key: _error_of(row) for key, row in rows.items()}
    for row, error in zip(rows.values(), chain.values(), strict=True):
        if row.traceback:
            error.__traceback__ = Traceback.from_dict(row.traceback).as_traceback()
        error.__cause__, error.__context__ = chain.get(row.cause), chain.get(row.context)
        error.__suppress_context__ = row.suppress_context
    return next(iter(chain.values()))


def _error_of(row: Raised) -> BaseException:
    """Returns the error if it was built, or else one with its message and its class's name."""
    if isinstance(row.error, BaseException):
        return row.error
    cls = _look_alike(row.ancestry)
    error = cls.__new__(cls)  # A built-in error's `__init__` may want other arguments.
    error.args = (row.text,)
    return error


@functools.cache
def _look_alike(ancestry: tuple[tuple[str, str], ...]) -> type[BaseException]:
    """Returns a class with the name and the ancestors of one that cannot be imported here."""
    (module, name), rest = ancestry[0], ancestry[1:]
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)  # type: ignore[no-any-return]
    base = _look_alike(rest) if rest else Exception
    methods = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
    return type(name, (base,), {"__module__": module, **methods})


def _text(error: BaseException) -> str:
    """Returns an error's message, even if its `__str__` fails."""
    try:
        return str(error)
    except Exception:
        return "<the message could not be made>"


def _home(function: Any) -> dict[str, Any]:
    """Returns the notebook's or script's namespace, even where it is not the module `__main__`."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, types.FunctionType | types.MethodType):
        scope: dict[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        if scope.get("__name__") == "__main__":
            return scope
    return main_namespace()
