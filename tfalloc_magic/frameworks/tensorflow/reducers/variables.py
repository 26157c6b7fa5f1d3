"""Tensors and tf.Variables travel as their values."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from typing import Any

import numpy as np
import tensorflow as tf

from tfalloc_magic.transfer.records import (
    ARRAY,
    FROZEN,
    NEEDS_FRAMEWORK,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.transfer.reducers import arrays

# TensorFlow has no setters for these, and Keras changes them after it has made the variable.
_CARRIED = ("_trainable", "_constraint", "_handle_name", "_keras_initialized")


def _values(tensor: Any) -> Any:
    if tensor.dtype in (tf.resource, tf.variant):
        raise NotTransferable(f"a {tensor.dtype.name} tensor is a handle into its process")
    # `numpy()` is the same and a copy.
    values = tensor._numpy() if hasattr(tensor, "_numpy") else tensor.numpy()
    return np.asarray(values, object if tensor.dtype == tf.string else None)


def reduce_tensor(tensor: Any) -> Reduction:
    if tf.is_symbolic_tensor(tensor):
        if tensor.graph.building_function:
            raise AlreadyClosed("it was a symbolic tensor of a finished trace")
        raise NotTransferable("a symbolic tensor belongs to its graph")
    attributes = {key: value for key, value in vars(tensor).items() if key == "_keras_mask"}
    return arrays.reduce_tensor(_values(tensor), attributes, FROZEN)


def to_tensor(array: Any) -> Any:
    dtype = tf.string if array.dtype == object else None
    return tf.constant(np.asarray(array), dtype)


@functools.cache
def _process_mark(pid: int) -> str:
    return f"@{uuid.uuid4().hex[:12]}"


def exported_id(key: Any) -> Any:
    """Optimizers know a variable by its `_unique_id`, which is unique only in one process."""
    return key + _process_mark(os.getpid()) if type(key) is str and "@" not in key else key


def imported_id(key: Any) -> Any:
    return key.removesuffix(_process_mark(os.getpid())) if type(key) is str else key


def is_variable(obj: Any) -> bool:
    """Keras 2's AutoCastVariable is not one: it wraps one."""
    return isinstance(obj, tf.Variable) and "_variable" not in vars(obj)


def reduce_variable(variable: Any) -> Reduction:
    if not tf.executing_eagerly() or getattr(variable, "_in_graph_mode", False):
        raise NotTransferable("a variable of a graph has a value only in its Session")
    strategy = variable.distribute_strategy if hasattr(variable, "_primary") else None
    options = {
        "shape": None if variable.shape.rank is None else variable.shape.as_list(),
        "synchronization": variable.synchronization.name,
        "aggregation": variable.aggregation.name,
    }
    # Without a GPU, the CPU was nobody's choice.
    on_cpu = "CPU" in variable.device and not strategy and tf.config.list_logical_devices("GPU")
    inner = variable._primary if strategy else variable
    args = _values(variable.read_value()).view(), options, bool(on_cpu), strategy
    attributes = {k: v for k, v in vars(inner).items() if k in _CARRIED or not k.startswith("_")}
    label = Label("Variable", f"{variable.name!r} {variable.shape} {variable.dtype.name}", False)
    state = attributes, exported_id(inner._unique_id)
    return Reduction(_make_variable, args, _fill_variable, state, NEEDS_FRAMEWORK | ARRAY, label)


def _make_variable(values: Any, options: dict[str, Any], on_cpu: bool, strategy: Any) -> Any:
    place = tf.device("/CPU:0") if on_cpu else contextlib.nullcontext()
    with strategy.scope() if strategy else place:
        return tf.Variable(
            to_tensor(values),
            trainable=False,
            shape=tf.TensorShape(options["shape"]),
            synchronization=tf.VariableSynchronization[options["synchronization"]],
            aggregation=tf.VariableAggregation[options["aggregation"]],
        )


def _fill_variable(variable: Any, state: tuple[dict[str, Any], str]) -> None:
    attributes, unique_id = state
    parts = variable.values if hasattr(variable, "_primary") else [variable]
    for part in parts:
        vars(part).update(attributes)
    parts[0]._unique_id = imported_id(unique_id)
