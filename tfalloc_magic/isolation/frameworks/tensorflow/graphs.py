"""Saves a traced function as a graph that another process can call.

Tracing the Python function again would repeat its side effects, and would see today's globals and
attributes where the first trace froze those of its day. So the graph is transferred, as it is in a
SavedModel and by the same private loader. The variables and tables that it captured go beside it as
themselves, so they stay shared with the notebook.

The kernel loads this module, so it must not import TensorFlow.
"""

import contextlib
import hashlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as compat
from tfalloc_magic.isolation.state import process_state
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.private_names import optional

RETRACED = "functions are traced again in each worker, and may freeze other values there"
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}

Capture = tuple[Any, str | None]
"""A captured tensor and None, or the owner of a captured handle and the attribute that holds it."""


@dataclass(frozen=True)
class SavedGraph:
    """A traced function, with all the functions that it calls."""

    library: bytes
    signature: bytes
    """The function's inputs and outputs, as a SavedModel describes them to the loader."""
    name: str
    inputs: tuple[str, ...]
    """The names of the arguments' placeholders."""
    captures: tuple[Capture, ...]
    needs_custom_gradient: bool
    """Such a gradient is a Python function, which the graph does not hold."""
    has_random_ops: bool
    has_seeded_ops: bool
    """Such an op keeps its place in its sequence in C++, which ends with the process."""

    def call(self, arguments: list[Any]) -> list[Any]:
        """Calls the graph with flat tensors, from within a new trace."""
        tf = sys.modules["tensorflow"]
        library = _new_library().FromString(self.library)
        signature = compat.SAVED_OBJECTS().FromString(self.signature)
        with tf.init_scope():
            function = compat.LOAD_LIBRARY()(library, signature)[self.name]
            captured = [getattr(owner, name) if name else owner for owner, name in self.captures]
        for owner, _ in self.captures:
            if isinstance(owner, tf.Variable):  # The call lets a tape watch the variable.
                compat.VARIABLE_ACCESSED()(owner)
        flat = [*arguments, *captured]
        for outer, inner in zip(flat, function.inputs, strict=True):
            if outer.dtype == tf.resource:  # A gradient needs the shape and dtype behind a handle.
                compat.COPY_HANDLE_DATA()(outer, inner)
        outputs = compat.CALL_FLAT(function)(flat, [])
        return [output for output in tf.nest.flatten(outputs) if tf.is_tensor(output)]


def save(concrete: Any) -> SavedGraph | None:
    """Returns a concrete function's graph, or None if the function must be traced again.

    That is so if the graph calls back into Python, or captured something that has no owner.
    """
    with optional(RETRACED, notify), compat.relying_on("FuncGraph"):
        compat.check_loader(concrete)
        graph = concrete.graph
        # A capture by reference is a Python callable that is asked for its value at each call.
        if graph.function_captures.by_ref_internal or not (library := _library(concrete)):
            return None
        nodes = nodes_of(library)
        if any(node.op in _PYTHON_OPS for node in nodes) or (captures := _captures(graph)) is None:
            return None
        by_name = {function.signature.name: function for function in library.function}
        needs_custom_gradient = _needs_custom_gradient(library.function[0], by_name)
        for node in filter(_has_custom_gradient, nodes):
            del node.attr[compat.GRADIENT_KEY]
        draws = [node.attr for node in nodes if "seed2" in node.attr]
        return SavedGraph(
            library.SerializeToString(deterministic=True),
            _signature(concrete),
            concrete.function_def.signature.name,
            tuple(tensor.name for tensor in graph.inputs[: len(graph.inputs) - len(captures)]),
            captures,
            needs_custom_gradient,
            bool(draws) or any(node.op.startswith(("Shuffle", "Random")) for node in nodes),
            any(draw["seed"].i or draw["seed2"].i for draw in draws),
        )
    return None


def constants_digest(concrete: Any) -> str:
    """Returns a digest that differs between two traces that froze other values; "" if unknown."""
    with optional(RETRACED, notify), compat.relying_on("FuncGraph"):
        if library := _library(concrete):
            constants = {
                node.attr["value"].SerializeToString(deterministic=True)
                for node in nodes_of(library)
                if node.op == "Const"
            }
            return hashlib.sha256(b"".join(sorted(constants))).hexdigest()
    return ""


@contextlib.contextmanager
def without_side_effects() -> Iterator[None]:
    """Hides what a repeated trace prints and draws, since the first trace has done both."""
    with process_state.streams_untouched(), contextlib.redirect_stdout(io.StringIO()):
        yield


def nodes_of(library: Any) -> list[Any]:
    """Returns the nodes of all the functions in a library."""
    return [node for function in library.function for node in function.node_def]


def references(nodes: Any) -> list[Any]:
    """Returns the attribute values by which these nodes name the functions that they call."""
    values = (value for node in nodes for value in node.attr.values())
    return [one for value in values for one in (value.func, *value.list.func) if one.name]


def _has_custom_gradient(node: Any) -> bool:
    # A call has the attribute too, but the loader makes its gradient again.
    return compat.GRADIENT_KEY in node.attr and node.op not in _CALL_OPS


def _needs_custom_gradient(function: Any, library: dict[str, Any]) -> bool:
    """Returns whether a custom gradient lies on the way to a result. An optimizer's does not."""
    nodes = {node.name: node for node in function.node_def}
    pending = list(function.ret.values())
    while pending:
        if node := nodes.pop(pending.pop().partition(":")[0], None):
            called = (library[one.name] for one in references([node]))
            inner = (_needs_custom_gradient(one, library) for one in called)
            if _has_custom_gradient(node) or any(inner):
                return True
            pending.extend(node.input)
    return False


def _signature(concrete: Any) -> bytes:
    """Returns the inputs and outputs as flat specs: whoever calls the graph knows the structure."""
    encode, spec = compat.ENCODE_STRUCTURE(), sys.modules["tensorflow"].TensorSpec
    graph, signature = concrete.graph, concrete.function_def.signature
    # Taking a gradient appends to a graph's outputs, but not to those of its function.
    inputs, outputs = (
        [spec(tensor.shape, tensor.dtype) for tensor in tensors]
        for tensors in (graph.inputs, graph.outputs[: len(signature.output_arg)])
    )
    saved = compat.SAVED_OBJECTS()()
    function = saved.concrete_functions[signature.name]
    function.canonicalized_input_signature.CopyFrom(encode((tuple(inputs), {})))
    function.output_signature.CopyFrom(encode(outputs))
    return bytes(saved.SerializeToString(deterministic=True))


def _new_library() -> Any:
    """Returns an empty FunctionDefLibrary, whose class has no public name."""
    return sys.modules["tensorflow"].compat.v1.GraphDef().library


def _library(concrete: Any) -> Any:
    """Returns the function and all that it calls, or None if they exceed a protocol buffer's 2 GiB.

    The graph's own library would do, but making it copies every node once more.
    """
    library, find, seen = _new_library(), compat.INNER_FUNCTION(concrete.graph), set[str]()
    try:
        library.function.append(concrete.function_def)
        library.function[0].attr.pop(compat.DATA_FUNCTION_KEY, None)
        pending = [library.function[0]]
        while pending:
            for name in {one.name for one in references(pending.pop().node_def)} - seen:
                seen.add(name)
                inner = find(name)
                library.function.append(
                    inner.definition if inner else compat.CONTEXT()().get_function_def(name)
                )
                pending.append(library.function[-1])
    except ValueError:
        return None
    return library


def _captures(graph: Any) -> tuple[Capture, ...] | None:
    """Returns what the graph captured, or None if any of it cannot be transferred."""
    tensors = list(graph.external_captures)
    if any(map(sys.modules["tensorflow"].is_symbolic_tensor, tensors)):
        return None
    found: dict[int, Capture] = {id(t): (t, None) for t in tensors if t.dtype.is_numpy_compatible}
    with contextlib.suppress(AssertionError):  # Raised if one of the variables has been deleted.
        # The `handle` of a distributed variable depends on the replica, and may raise.
        variables = [one for one in graph.variables if hasattr(one, compat.VARIABLE_HANDLE)]
        found |= {id(one.handle): (one, "handle") for one in variables}
    if unknown := [tensor for tensor in tensors if id(tensor) not in found]:
        found = {**compat.find_owners(unknown), **found}
    if any(id(tensor) not in found for tensor in tensors):
        return None
    return tuple(found[id(tensor)] for tensor in tensors)
