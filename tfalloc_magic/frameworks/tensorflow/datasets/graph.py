"""Transfers a Dataset whose constructor call is unknown as its serialized graph.

Those are the Datasets made before the extension was loaded, returned by a tf.function, or taken
from a Dataset of Datasets.
"""

import uuid
from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow._compat import data as compat
from tfalloc_magic.frameworks.tensorflow.datasets.recording import Call
from tfalloc_magic.frameworks.tensorflow.functions.graphs import nodes_of, references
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


def serialize(dataset: Any) -> Call:
    """Returns a call that makes the whole pipeline from its graph, and says what that loses."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        data = compat.SERIALIZED_GRAPH(dataset)(external_state_policy=policy).numpy()
    except tf.errors.OpError as error:
        reason = error.message.splitlines()[0]
        raise NotTransferable(f"TensorFlow cannot serialize it ({reason}): {_ADVICE}") from None
    graph = tf.compat.v1.GraphDef.FromString(data)
    if any("PyFunc" in node.op for node in _nodes(graph)):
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
    notice = f"A Dataset was transferred as a graph, so {' and '.join(losses)}: {_ADVICE}."
    data = graph.SerializeToString(deterministic=True)
    return Call((data, dataset.element_spec, notice if losses else None), {}, factory=rebuild)


def rebuild(data: bytes, element_spec: Any, notice: str | None) -> Call:
    """Loads a graph, and returns the arguments of the class that wraps a variant tensor."""
    graph = tf.compat.v1.GraphDef.FromString(data)
    _make_names_unique(graph)
    if notice:
        notify(notice)
    with tf.device("/CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return Call((variant, element_spec), {})


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *nodes_of(graph.library)]


def _make_names_unique(graph: Any) -> None:
    """Renames functions and resources, which each process numbers from the same start."""
    suffix, nodes = f"_{uuid.uuid4().hex[:8]}", _nodes(graph)
    for named in [*references(nodes), *(one.signature for one in graph.library.function)]:
        named.name += suffix
    for node in nodes:
        if "shared_name" in node.attr and node.attr["shared_name"].s:
            node.attr["shared_name"].s += suffix.encode()
