"""One trace of a tf.function: the arguments it was made for, and its graph if that can travel."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.frameworks.tensorflow.functions import graphs
from tfalloc_magic.frameworks.tensorflow.functions.graphs import Trace, internal

_MARK = "_tfalloc_trace"


@dataclass(frozen=True)
class Traced:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    trace: Trace | None
    digest: str
    platform: tuple[str, bool]

    def usable_here(self) -> bool:
        """Keras chooses kernels while it traces: a graph made on a GPU may not run without one."""
        trace = self.trace
        return trace is not None and not trace.custom_gradients and self.platform == _platform()

    def stand_in(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the Python function's place while TensorFlow traces the same arguments again."""
        assert self.trace is not None
        graph = sys.modules["tensorflow"].compat.v1.get_default_graph()
        outputs = self.trace.call([graph.get_tensor_by_name(name) for name in self.trace.inputs])
        result = internal("core.function.trace_type").from_value(self.result)
        types = internal("core.function.polymorphism.function_type")
        return types.FunctionType([], return_annotation=result).pack_output(outputs)

    def mark(self, concrete: Any) -> None:
        """Lets the first graph travel on, so that it is not wrapped once more by every worker."""
        vars(concrete)[_MARK] = self.trace, self.digest, self.platform


def _platform() -> tuple[str, bool]:
    tf = sys.modules["tensorflow"]
    return tf.__version__, bool(tf.config.list_logical_devices("GPU"))


def all_of(function: Any) -> list[Traced]:
    # A function that makes variables is traced twice for its first arguments: the second counts.
    latest = {
        tuple(concrete.function_type.parameters.values()): concrete
        for concrete in function._function_cache.values()
    }
    return [traced for traced in map(one_of, latest.values()) if traced is not None]


def one_of(concrete: Any) -> Traced | None:
    """None if no call could match this trace again, as when an argument has been deleted."""
    args, kwargs = [], {}
    try:
        for name, parameter in concrete.function_type.parameters.items():
            if parameter.kind == inspect.Parameter.KEYWORD_ONLY:
                kwargs[name] = _example(parameter.type_constraint)
            else:
                args.append(_example(parameter.type_constraint))
    except LookupError:
        return None
    if _MARK not in vars(concrete):
        trace = graphs.freeze(concrete)
        vars(concrete)[_MARK] = trace, graphs.constants_digest(concrete), _platform()
    trace, digest, platform = vars(concrete)[_MARK]
    try:
        result = _example(concrete.function_type.output)
    except LookupError:
        trace = result = None
    return Traced(tuple(args), kwargs, result, trace, digest, platform)


def _example(kind: Any) -> Any:
    """A value, with specs for its tensors, whose trace type is `kind`."""
    if isinstance(kind, sys.modules["tensorflow"].TypeSpec):
        return kind
    name = type(kind).__name__
    if name == "Literal":
        return kind.value
    if name == "Weakref" and (value := kind._ref()) is not None:
        return value
    if name == "Tuple":
        return tuple(map(_example, kind.components))
    if name == "List":
        return list(_example(kind.components_tuple))
    if name == "Dict":
        items = {key: _example(value) for key, value in kind.mapping.items()}
        container = kind._placeholder_type
        return container(items) if container.__name__ == "OrderedDict" else items
    if name == "NamedTuple":
        return kind._placeholder_type(*_example(kind.attributes))
    if name == "Attrs":
        return kind._placeholder_type(*_example(kind.named_attributes.attributes))
    raise LookupError(name)
