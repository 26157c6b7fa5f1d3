"""Keras objects travel as their structure. This corrects the parts that are tied to a process.

Keras's own saving would lose layers shared between models, and the state of a lone optimizer or
metric. What it keys by `id()` is in private attributes. Each is handled only where it exists,
which covers Keras 2 and Keras 3.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from tfalloc_magic.frameworks.tensorflow.reducers.variables import exported_id, imported_id
from tfalloc_magic.notices import notify
from tfalloc_magic.transfer.records import Label, finish_later, per_class

Attributes = dict[str, Any]

# Traced again on the next fit, evaluate or predict.
_TRACED = ("train_function", "test_function", "predict_function", "train_tf_function")
_TABLES = "<tables keyed by variable>"
_OPTIMIZERS = {"BaseOptimizer", "_BaseOptimizer", "OptimizerV2"}
_KEYED_BY_VARIABLE = ("_exclude_from_weight_decay", "_index_dict", "_slots")


@per_class
def lineage(cls: type) -> frozenset[str]:
    """The names of the Keras classes that it derives from."""
    own = (parent for parent in cls.__mro__ if parent.__module__.startswith(("keras", "tf_keras")))
    return frozenset(parent.__name__ for parent in own)


def before_leaving(obj: Any, attributes: Attributes) -> None:
    """Edits a copy of the object's attributes."""
    kinds = lineage(type(obj))
    if "Model" in kinds:
        _drop_traces(attributes)
        if "train_tf_function" in attributes and obj.train_function is not None:
            _note_seeded_ops(obj)
    if "Function" in kinds and "_nodes" in attributes:  # Keras 3: "<id of operation>_ib-<index>"
        operations = {str(id(operation)): operation for operation in attributes["_operations"]}
        keys = sorted(key.partition("_ib-")[::2] for key in attributes["_nodes"])
        attributes["_nodes"] = [(operations[op], index) for op, index in keys if op in operations]
    if "Tracker" in kinds:
        attributes["stored_ids"] = None
    if "_loss_ids" in attributes:
        attributes["_loss_ids"] = set()
    if "_tensor_usage_count" in attributes:  # Keras 2
        attributes["_tensor_usage_count"] = None
    if "index_generator" in attributes and "Iterator" in kinds:
        attributes["index_generator"] = None
    if "TensorBoard" in kinds:  # It opens its writers when it needs them.
        attributes.update(_writers={}, _prev_summary_state=[])
    if kinds & _OPTIMIZERS:
        tables = _tables_by_variable(attributes)
        _rekey(attributes, tables, exported_id)
        _untrack(attributes, tables)
        attributes[_TABLES] = tables


def after_arriving(obj: Any, attributes: Attributes) -> None:
    """Edits the object's own attributes. Those that it holds may not be complete yet."""
    kinds = lineage(type(obj))
    if "Function" in kinds and "_nodes" in attributes:
        attributes["_nodes"] = {f"{id(op)}_ib-{index}" for op, index in attributes["_nodes"]}
    if "Tracker" in kinds:
        finish_later(functools.partial(_index_tracker, obj))
    if "_loss_ids" in attributes:
        finish_later(lambda: attributes["_loss_ids"].update(map(id, attributes["_losses"])))
    if "index_generator" in attributes and "Iterator" in kinds:
        attributes["index_generator"] = _resumed_indices(obj)
    if "Node" in kinds and "flat_input_ids" in attributes:
        finish_later(functools.partial(_index_node, obj))
    if "_tensor_usage_count" in attributes:
        finish_later(functools.partial(_count_tensors, obj))
    if kinds & _OPTIMIZERS:
        _rekey(attributes, attributes.pop(_TABLES), imported_id)


def _drop_traces(attributes: Attributes) -> None:
    traced = {id(attributes[name]) for name in _TRACED if attributes.get(name) is not None}
    attributes.update({name: None for name in _TRACED if name in attributes})
    _untrack(attributes, _TRACED)
    if traced and (counts := attributes.get("_obj_reference_counts_dict")):  # Keras 2
        attributes["_obj_reference_counts_dict"] = kept = type(counts)()
        kept.update((value, count) for value, count in counts.items() if id(value) not in traced)


def _draws(layer: Attributes) -> bool:
    return any(layer.get(name) for name in ("rate", "stddev", "dropout", "recurrent_dropout"))


def _note_seeded_ops(model: Any) -> None:
    """Keras 2 keeps a layer's random stream inside the traced op, where it cannot be read."""
    layers = [layer for layer in model._flatten_layers() if _draws(vars(layer))]
    generators = (vars(layer).get("_random_generator") for layer in layers)
    in_op = any(getattr(one, "_rng_type", None) == "legacy_stateful" for one in generators)
    if in_op and context.global_seed() is not None:
        notify(
            "its seeded random layers, such as Dropout, start their sequence again in each worker. "
            "Use `keep`, or call keras.backend.experimental.enable_tf_random_generator() first"
        )


def _untrack(attributes: Attributes, dropped: tuple[str, ...]) -> None:
    """A checkpoint must not refer to attributes that have been dropped or replaced."""
    names = attributes.get("_self_unconditional_dependency_names", {})
    if not names.keys().isdisjoint(dropped):
        references = attributes["_self_unconditional_checkpoint_dependencies"]
        attributes.update(
            _self_unconditional_dependency_names={n: names[n] for n in names if n not in dropped},
            _self_unconditional_checkpoint_dependencies=[
                reference for reference in references if reference.name not in dropped
            ],
        )


def _tables_by_variable(attributes: Attributes) -> tuple[str, ...]:
    """Each optimizer has its own, so they are found by the keys of the one that all have."""
    keys = {*attributes.get("_trainable_variables_indices", ()), *attributes.get("_index_dict", ())}
    return tuple(
        name
        for name, table in attributes.items()
        if name in _KEYED_BY_VARIABLE
        or (isinstance(table, dict | set) and any(type(k) is str and k in keys for k in table))
    )


def _rekey(attributes: Attributes, tables: tuple[str, ...], convert: Callable[[Any], Any]) -> None:
    for name in tables:
        table = attributes.get(name)
        if isinstance(table, dict):
            attributes[name] = {convert(key): value for key, value in table.items()}
        elif isinstance(table, set | list):
            attributes[name] = (set if isinstance(table, set) else list)(map(convert, table))


def _resumed_indices(images: Any) -> Iterator[Any]:
    """An image iterator's place is in its attributes, but a new generator would reset them."""
    indices, vars(images)["reset"] = images._flow_index(), lambda: None
    try:
        first = next(indices)
    finally:
        del vars(images)["reset"]
    yield first
    yield from indices


def _index_tracker(tracker: Any) -> None:
    tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}


def _index_node(node: Any) -> None:
    """Keras 2 runs a functional model by the ids of its symbolic tensors."""
    node._keras_inputs_ids_and_indices = [
        (str(id(node._flat_arguments[index])), index)
        for _, index in node._keras_inputs_ids_and_indices
    ]
    node.flat_input_ids = [str(id(tensor)) for tensor in node._keras_inputs]
    node.flat_output_ids = [str(id(tensor)) for tensor in tf.nest.flatten(node.outputs)]


def _count_tensors(model: Any) -> None:
    tf.__internal__.tracking.no_automatic_dependency_tracking(
        type(model)._compute_tensor_usage_count
    )(model)


def label(obj: Any, attributes: Attributes) -> Label | None:
    kinds, kind = lineage(type(obj)), type(obj).__name__
    name = attributes.get("name") or attributes.get("_name")
    if "Variable" in kinds:
        path = attributes.get("_path") or attributes.get("path") or name
        return Label(kind, f"{path!r} {attributes.get('_shape')} {attributes.get('_dtype')}", False)
    if "Model" in kinds:
        with contextlib.suppress(Exception):  # It has not been built.
            return Label(kind, f"{name!r} with {obj.count_params():,} parameters")
    return Label(kind, repr(name)) if kinds and isinstance(name, str) else None


def exposed(obj: Any, attributes: Attributes) -> Attributes | None:
    if "History" not in lineage(type(obj)):
        return None
    return {key: attributes[key] for key in ("history", "epoch", "params") if key in attributes}
