"""Transfers the functions among a Dataset's arguments: those of `map`, `filter` and the rest.

Each goes as the graph that it was first traced to. One whose graph cannot be saved is traced again
under the globals that it first saw, and a digest tells whether it froze the same values.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow._compat import data as compat
from tfalloc_magic.frameworks.tensorflow.datasets.recording import Call, Globals
from tfalloc_magic.frameworks.tensorflow.functions import graphs
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import optional


@dataclass(eq=False)
class GraphFunction:
    """Takes a function's place when its Dataset is made again, and calls its first trace."""

    graph: graphs.SavedGraph
    input_spec: Any
    output_spec: Any

    autograph_info__ = None  # Tells AutoGraph to leave it alone.

    def __call__(self, *args: Any) -> Any:
        # tf.data unpacks an element that is a tuple, and passes any other as one argument.
        element = args if type(self.input_spec) is tuple else args[0]
        outputs = self.graph.call(compat.TO_TENSORS()(self.input_spec, element))
        return compat.FROM_TENSORS()(self.output_spec, outputs)


def with_graphs(dataset: Any, call: Call) -> Call:
    """Returns the call with a `GraphFunction` for each function whose graph can be saved."""
    retraced: list[Any] = []

    def replace(argument: Any) -> Any:
        if functions := _reducer_functions(argument):
            return type(argument)(*map(replace, functions))
        wrapper = next((one for one in wrappers if compat.wraps(one, argument)), None)
        if wrapper is None:
            return argument
        wrappers.remove(wrapper)  # A function that is given twice is traced twice.
        compat.TO_TENSORS(), compat.FROM_TENSORS()  # Without these, its graph could not be called.
        # The legacy functions of TensorFlow 1 have no graph.
        if hasattr(wrapper.function, "graph") and (graph := graphs.save(wrapper.function)):
            return GraphFunction(graph, compat.INPUT_STRUCTURE(wrapper), wrapper.output_structure)
        retraced.append(argument)
        return argument

    with optional(graphs.RETRACED, notify):
        wrappers = _wrappers(dataset) if any(map(callable, arguments_of(call))) else []
        args = tuple(map(replace, call.args))
        kwargs = {name: replace(argument) for name, argument in call.kwargs.items()}
        return Call(args, kwargs, call.globals if retraced else ())
    return call


def arguments_of(call: Call) -> list[Any]:
    """Returns a call's arguments, and the functions inside them."""
    given = [*call.args, *call.kwargs.values()]
    return given + [function for one in given for function in _reducer_functions(one)]


def graphs_of(call: Call) -> list[graphs.SavedGraph]:
    """Returns the graphs that have replaced a call's functions."""
    return [one.graph for one in arguments_of(call) if isinstance(one, GraphFunction)]


def is_retraced(call: Call) -> bool:
    """Returns whether calling the constructor again traces any of the user's Python functions."""
    return call.factory is None and any(
        callable(one) and not isinstance(one, GraphFunction | type) for one in arguments_of(call)
    )


def digests(dataset: Any) -> list[str]:
    """Returns a digest of what each of a step's functions froze."""
    with optional(graphs.RETRACED, notify):
        return [graphs.constants_digest(wrapper.function) for wrapper in _wrappers(dataset)]
    return [""]


def check_digests(dataset: Any, call: Call, expected: list[str]) -> None:
    """Gives a notice if a step's functions froze other values when they were traced again."""
    if digests(dataset) != expected:
        functions = filter(callable, arguments_of(call))
        names = [getattr(one, "__name__", "function") for one in functions]
        notify(
            f"A Dataset had to trace {' and '.join(names)} again, and froze other values than it "
            "first did. Make the Dataset in the cell that uses it, or use `keep`."
        )


@contextlib.contextmanager
def tracing_again(recorded: Globals) -> Iterator[None]:
    """Gives functions their recorded globals, and hides their side effects, until the block ends.

    What a graph later calls through `tf.py_function` sees the live globals, as it did at first.
    """
    missing = object()
    live = [
        (function.__globals__, name, function.__globals__.get(name, missing))
        for function, values in recorded
        for name in values
    ]
    try:
        for function, values in recorded:
            function.__globals__.update(values)
        with graphs.without_side_effects():
            yield
    finally:
        for scope, name, value in live:
            if value is missing:
                scope.pop(name, None)
            else:
                scope[name] = value


@contextlib.contextmanager
def calling_graphs() -> Iterator[None]:
    """Turns off the debugging modes, as a `GraphFunction` has no Python code to step through."""
    with contextlib.ExitStack() as restore:
        restore.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(False)
        with optional("a transferred Dataset may fail in tf.data's debug mode"):
            restore.callback(compat.DEBUG_MODE.set, compat.DEBUG_MODE())
            compat.DEBUG_MODE.set(False)
        yield


def _wrappers(dataset: Any) -> list[Any]:
    """Returns the objects in which a step keeps the traces of its functions."""
    cls = compat.WRAPPER()
    return [value for value in vars(dataset).values() if type(value) is cls]


def _reducer_functions(argument: Any) -> list[Any]:
    """Returns the three functions in the argument of `group_by_reducer`, and none for any other."""
    if type(argument) is tf.data.experimental.Reducer:
        return [argument.init_func, argument.reduce_func, argument.finalize_func]
    return []
