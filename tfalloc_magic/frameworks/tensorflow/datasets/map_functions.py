"""The functions among a Dataset's arguments: those of `map`, `filter`, `scan` and the rest."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.frameworks.tensorflow.datasets.recording import Call, Seen
from tfalloc_magic.frameworks.tensorflow.functions import graphs
from tfalloc_magic.frameworks.tensorflow.functions.graphs import Trace, internal
from tfalloc_magic.notices import notify

_REDUCER_PARTS = ("_init_func", "_reduce_func", "_finalize_func")


class StandIn:
    """Takes a function's place when its Dataset is made again, and calls its first trace."""

    autograph_info__ = None  # Tells AutoGraph to leave it alone.

    def __init__(self, trace: Trace, takes: Any, gives: Any) -> None:
        self.trace, self.takes, self.gives = trace, takes, gives

    def __call__(self, *args: Any) -> Any:
        structure = internal("python.data.util.structure")
        given = args if type(self.takes) is tuple else args[0]
        outputs = self.trace.call(structure.to_tensor_list(self.takes, given))
        return structure.from_compatible_tensor_list(self.gives, outputs)


def prepare(dataset: Any, call: Call) -> Call:
    """The call with stand-ins. A function that has none keeps what its trace needs instead."""
    wrappers = _wrappers(dataset)
    retraced = []

    def replace(argument: Any) -> Any:
        if type(argument).__name__ == "Reducer":
            argument = copy.copy(argument)
            vars(argument).update({at: replace(vars(argument)[at]) for at in _REDUCER_PARTS})
            return argument
        wrapper = next((one for one in wrappers if _wraps(one, argument)), None)
        if wrapper is None:
            return argument
        wrappers.remove(wrapper)
        trace = graphs.freeze(wrapper.function) if hasattr(wrapper.function, "graph") else None
        if trace is None:
            retraced.append(argument)
            return argument
        return StandIn(trace, wrapper._input_structure, wrapper.output_structure)

    args = tuple(map(replace, call.args))
    kwargs = {name: replace(argument) for name, argument in call.kwargs.items()}
    return Call(args, kwargs, call.maker, call.seen if retraced else [], prepared=True)


def _wrappers(dataset: Any) -> list[Any]:
    kind = internal("python.data.ops.structured_function").StructuredFunctionWrapper
    return [value for value in vars(dataset).values() if type(value) is kind]


def _wraps(wrapper: Any, argument: Any) -> bool:
    if wrapper._func is argument:
        return True
    # `group_by_window` traces closures of its own, which only convert what the user's return.
    if getattr(wrapper._func, "__name__", "") in ("key_func_wrapper", "window_size_func_wrapper"):
        return any(cell.cell_contents is argument for cell in wrapper._func.__closure__)
    return False


def arguments_of(call: Call) -> list[Any]:
    given = [*call.args, *call.kwargs.values()]
    reducers = [one for one in given if type(one).__name__ == "Reducer"]
    return given + [vars(one)[at] for one in reducers for at in _REDUCER_PARTS]


def is_retraced(call: Call) -> bool:
    """Whether making the Dataset again runs any Python function."""
    return call.maker is None and any(
        callable(one) and not isinstance(one, StandIn | type) for one in arguments_of(call)
    )


def digest(dataset: Any) -> list[str]:
    return [graphs.constants_digest(wrapper.function) for wrapper in _wrappers(dataset)]


def check(dataset: Any, expected: list[str]) -> None:
    if digest(dataset) != expected:
        names = [getattr(one._func, "__name__", "function") for one in _wrappers(dataset)]
        notify(
            f"A Dataset had to trace {' and '.join(names)} again, and froze other values than it "
            "first did. Make the Dataset in the cell that uses it, or use `keep`."
        )


@contextlib.contextmanager
def globals_as_seen(seen: Seen) -> Iterator[None]:
    """Only for the trace: what a graph calls through `tf.py_function` sees the live globals."""
    missing = object()
    live = [
        (function.__globals__, name, function.__globals__.get(name, missing))
        for function, values in seen
        for name in values
    ]
    try:
        for function, values in seen:
            function.__globals__.update(values)
        with graphs.quietly():
            yield
    finally:
        for scope, name, value in live:
            if value is missing:
                scope.pop(name, None)
            else:
                scope[name] = value


@contextlib.contextmanager
def as_graphs() -> Iterator[None]:
    """A stand-in has no Python to step through, and no reason to warn that it runs as a graph."""
    tf, debug = sys.modules["tensorflow"], internal("python.data.ops.debug_mode")
    eager, debugging = tf.config.functions_run_eagerly(), debug.DEBUG_MODE
    tf.config.run_functions_eagerly(False)
    debug.toggle_debug_mode(False)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(eager)
        debug.toggle_debug_mode(debugging)
