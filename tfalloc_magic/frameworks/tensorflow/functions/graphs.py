"""A traced function as a graph that another process can call.

Tracing the Python function again would repeat its side effects, and would see today's globals and
attributes where the first trace froze those of its day. So the graph travels, as it does in a
SavedModel and by the same private loader, and the variables and tables that it captured travel
beside it as themselves.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.transfer.state import providers

_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}
# Where a variable, a table, an iterator and a Dataset keep the tensor that a graph captures.
_HANDLES = ("_handle", "_resource_handle_value", "_iterator_resource", "_variant_tensor_attr")


def internal(name: str) -> Any:
    return importlib.import_module(f"tensorflow.{name}")


@dataclass(frozen=True)
class Trace:
    library: bytes
    signature: bytes  # As a SavedModel describes a function to the loader.
    name: str
    inputs: tuple[str, ...]  # The names of the arguments' placeholders.
    captures: tuple[tuple[Any, str | None], ...]  # A tensor, or an owner and its attribute.
    custom_gradients: bool  # Those are Python functions, which the graph does not hold.
    random: bool
    seeded: bool

    def call(self, arguments: list[Any]) -> list[Any]:
        """Calls the graph with flat tensors, from within a new trace."""
        tf = sys.modules["tensorflow"]
        library = internal("core.framework.function_pb2").FunctionDefLibrary.FromString(
            self.library
        )
        described = _saved_objects().FromString(self.signature)
        with tf.init_scope():
            loader = internal("python.saved_model.function_deserialization")
            function = loader.load_function_def_library(library, described)[self.name]
            captured = [owner if at is None else getattr(owner, at) for owner, at in self.captures]
        for owner, _ in self.captures:
            if isinstance(owner, tf.Variable):  # This is what lets a tape watch it.
                internal("python.ops.resource_variable_ops").variable_accessed(owner)
        flat = [*arguments, *captured]
        for outer, inner in zip(flat, function.inputs, strict=True):
            if outer.dtype == tf.resource:
                internal("python.ops.handle_data_util").copy_handle_data(outer, inner)
        outputs = function._call_flat(flat, [])
        return [output for output in tf.nest.flatten(outputs) if tf.is_tensor(output)]


def freeze(concrete: Any) -> Trace | None:
    """None if the graph calls back into Python, or captured something that has no owner."""
    graph = concrete.graph
    if graph.function_captures.by_ref_internal:
        return None
    try:
        library = _library(concrete)
    except ValueError:  # Its constants exceed the 2 GiB of a protocol buffer.
        return None
    nodes = [node for function in library.function for node in function.node_def]
    if any(node.op in _PYTHON_OPS for node in nodes):
        return None
    captures = _owners(graph)
    if captures is None:
        return None
    by_name = {function.signature.name: function for function in library.function}
    custom_gradients = _needs_custom_gradient(library.function[0], by_name)
    for node in filter(_has_custom_gradient, nodes):
        del node.attr["_gradient_op_type"]
    draws = [node.attr for node in nodes if "seed2" in node.attr]
    return Trace(
        library=library.SerializeToString(deterministic=True),
        signature=_signature(concrete),
        name=concrete.function_def.signature.name,
        inputs=tuple(tensor.name for tensor in graph.inputs[: len(graph.inputs) - len(captures)]),
        captures=captures,
        custom_gradients=custom_gradients,
        random=bool(draws) or any(node.op.startswith(("Shuffle", "Random")) for node in nodes),
        seeded=any(draw["seed"].i or draw["seed2"].i for draw in draws),
    )


def _has_custom_gradient(node: Any) -> bool:
    return "_gradient_op_type" in node.attr and node.op not in _CALL_OPS


def _needs_custom_gradient(function: Any, library: dict[str, Any]) -> bool:
    """Whether one lies on the way to a result. Every optimizer has one, which leads to none."""
    nodes = {node.name: node for node in function.node_def}
    pending = list(function.ret.values())
    while pending:
        node = nodes.pop(pending.pop().partition(":")[0], None)
        if node is not None:
            inner = (_needs_custom_gradient(library[name], library) for name in _called([node]))
            if _has_custom_gradient(node) or any(inner):
                return True
            pending.extend(node.input)
    return False


def _saved_objects() -> Any:
    return internal("core.protobuf.saved_object_graph_pb2").SavedObjectGraph


def _signature(concrete: Any) -> bytes:
    """Flat, since the callers of `Trace.call` know the structure."""
    encode = internal("python.saved_model.nested_structure_coder").encode_structure
    graph, signature = concrete.graph, concrete.function_def.signature
    # Taking a gradient appends to a graph's outputs, but not to those of its function.
    inputs, outputs = (
        [sys.modules["tensorflow"].TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
        for tensors in (graph.inputs, graph.outputs[: len(signature.output_arg)])
    )
    described = _saved_objects()()
    function = described.concrete_functions[signature.name]
    function.canonicalized_input_signature.CopyFrom(encode((tuple(inputs), {})))
    function.output_signature.CopyFrom(encode(outputs))
    return bytes(described.SerializeToString(deterministic=True))


def _library(concrete: Any) -> Any:
    library = internal("core.framework.function_pb2").FunctionDefLibrary()
    library.function.append(concrete.function_def)
    library.function[0].attr.pop("_tf_data_function", None)
    # The graph's own library would do, but making it copies every node once more.
    pending = [library.function[0]]
    seen: set[str] = set()
    context = internal("python.eager.context").context()
    while pending:
        for name in _called(pending.pop().node_def) - seen:
            seen.add(name)
            inner = concrete.graph._get_function(name)
            library.function.append(inner.definition if inner else context.get_function_def(name))
            pending.append(library.function[-1])
    return library


def _called(nodes: Any) -> set[str]:
    return {
        reference.name
        for node in nodes
        for value in node.attr.values()
        for reference in (value.func, *value.list.func)
        if reference.name
    }


def _owners(graph: Any) -> tuple[tuple[Any, str | None], ...] | None:
    tf = sys.modules["tensorflow"]
    tensors = list(graph.external_captures)
    if any(tf.is_symbolic_tensor(tensor) for tensor in tensors):
        return None
    found = {id(tensor): (tensor, None) for tensor in tensors if tensor.dtype.is_numpy_compatible}
    owners: dict[int, tuple[Any, str | None]] = dict(found)
    with contextlib.suppress(AssertionError):  # Raised if one of the variables has been deleted.
        owners |= {id(v.handle): (v, "handle") for v in graph.variables if hasattr(v, "_handle")}
    if unknown := [tensor for tensor in tensors if id(tensor) not in owners]:
        owners = _search(unknown) | owners
    if any(id(tensor) not in owners for tensor in tensors):
        return None
    return tuple(owners[id(tensor)] for tensor in tensors)


def _search(handles: list[Any]) -> dict[int, tuple[Any, str | None]]:
    """A graph keeps no link from a captured handle to its table or Dataset; the collector does."""
    trackable = internal("python.trackable.base").Trackable
    referrers = gc.get_referrers(*handles)
    attributes = [r for r in referrers if type(r) is dict and any(at in r for at in _HANDLES)]
    if attributes:
        referrers += gc.get_referrers(*attributes)
    return {
        id(vars(owner)[at]): (owner, at)
        for owner in referrers
        if issubclass(type(owner), trackable) and type(owner).__name__ != "_UnreadVariable"
        for at in _HANDLES
        if at in vars(owner) and type(owner).__name__ != "_VariantTracker"
    }


def constants_digest(concrete: Any) -> str:
    """Differs between two traces of one function that froze different values."""
    try:
        functions = _library(concrete).function
    except ValueError:
        return ""
    constants = {
        node.attr["value"].SerializeToString(deterministic=True)
        for function in functions
        for node in function.node_def
        if node.op == "Const"
    }
    return hashlib.sha256(b"".join(sorted(constants))).hexdigest()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For tracing a function again: what it prints and draws, it has printed and drawn before."""
    with providers.streams_untouched(), contextlib.redirect_stdout(io.StringIO()):
        yield
