"""The fallback for a Dataset whose constructor call is unknown: its serialized graph.

Those are the Datasets made before the extension was loaded, returned by a tf.function, or taken
from a Dataset of Datasets.
"""

from __future__ import annotations

import sys
import uuid
from typing import Any

from tfalloc_magic.frameworks.tensorflow.functions.graphs import internal
from tfalloc_magic.notices import notify
from tfalloc_magic.transfer.records import NotTransferable

_ADVICE = "make it after `%load_ext tfalloc_magic` and outside tf.function, or use `keep`"
# The op that stands for "a new one" in each place where a graph names a resource of its process.
_FRESH = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "ShuffleAndRepeatDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}


def serialize(dataset: Any) -> tuple[bytes, str | None]:
    """The graph, and the notice to give when it is used."""
    tf = sys.modules["tensorflow"]
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        data = dataset._as_serialized_graph(external_state_policy=policy).numpy()
    except tf.errors.OpError as error:
        reason = error.message.splitlines()[0]
        raise NotTransferable(f"TensorFlow cannot serialize it ({reason}): {_ADVICE}") from None
    graph = tf.compat.v1.GraphDef.FromString(data)
    ops = {node.op for node in _nodes(graph)}
    if any("PyFunc" in op for op in ops):
        raise NotTransferable(f"it calls Python code that was not recorded: {_ADVICE}")
    by_name = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op in _FRESH and (handle := by_name[node.input[-1]]).op == "Const":
            handle.op = _FRESH[node.op]
            handle.ClearField("attr")
    resource = tf.resource.as_datatype_enum
    if any(n.op == "Const" and n.attr["dtype"].type == resource for n in graph.node):
        raise NotTransferable(f"it uses a resource of its process: {_ADVICE}")
    losses = []
    if any(node.op in _FRESH and node.op != "CacheDatasetV2" for node in graph.node):
        losses.append("its shuffled order starts anew")
    if any(node.op == "VarHandleOp" or node.op.startswith("Mutable") for node in graph.node):
        losses.append("it has its own copy of the variables and tables that it reads")
    notice = f"A Dataset travelled as a graph, so {' and '.join(losses)}: {_ADVICE}."
    return graph.SerializeToString(deterministic=True), notice if losses else None


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for one in graph.library.function for node in one.node_def)]


def rebuild(data: bytes, element_spec: Any, notice: str | None) -> Any:
    tf = sys.modules["tensorflow"]
    graph = tf.compat.v1.GraphDef.FromString(data)
    _rename(graph)
    if notice:
        notify(notice)
    with tf.device("/CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return internal("python.data.ops.dataset_ops")._VariantDataset(variant, element_spec)


def _rename(graph: Any) -> None:
    """Functions and resources are numbered in each process, so this one may have the same names."""
    suffix = f"_{uuid.uuid4().hex[:8]}"
    for function in graph.library.function:
        function.signature.name += suffix
    for node in _nodes(graph):
        for name, value in node.attr.items():
            if name == "shared_name" and value.s:
                value.s += suffix.encode()
            for reference in (value.func, *value.list.func):
                if reference.name:
                    reference.name += suffix
