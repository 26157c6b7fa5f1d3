"""Transfers tensors and tf.Variables, as their values."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow._compat import objects as compat
from tfalloc_magic.frameworks.tensorflow.reducers.variable_ids import exported_id, imported_id
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.records import (
    ARRAY,
    FROZEN,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.transfer.reducers import arrays


def _to_array(tensor: Any) -> Any:
    if tensor.dtype in (tf.resource, tf.variant):
        raise NotTransferable(f"a {tensor.dtype.name} tensor is a handle into its process")
    # NumPy's own type for a scalar string would drop its trailing zero bytes.
    return np.asarray(compat.tensor_values(tensor), object if tensor.dtype == tf.string else None)


def to_tensor(array: Any) -> Any:
    """Returns a tensor of the array's values. An array of objects holds strings."""
    return tf.constant(np.asarray(array), tf.string if array.dtype == object else None)


def reduce_tensor(tensor: Any) -> Reduction:
    """Returns the reduction of an eager tensor, with the mask that Keras may have put on it."""
    if tf.is_symbolic_tensor(tensor):
        if tensor.graph.building_function:
            raise AlreadyClosed("it was a symbolic tensor of a finished trace")
        raise NotTransferable("a symbolic tensor belongs to its graph")
    attributes = {key: value for key, value in vars(tensor).items() if key == compat.KERAS_MASK}
    return arrays.reduce_tensor(_to_array(tensor), attributes, FROZEN)


def _replicas(variable: Any) -> Any:
    """Returns the copies that a distributed variable has on its devices, or the variable alone."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def reduce(variable: Any) -> Reduction | None:
    """Returns the reduction of a tf.Variable."""
    if not isinstance(variable, tf.Variable) or compat.wraps_a_variable(variable):
        return None
    if not tf.executing_eagerly() or compat.is_of_a_graph(variable):
        raise NotTransferable("a variable of a graph has a value only in its Session")
    primary = _replicas(variable)[0]
    strategy = None if primary is variable else variable.distribute_strategy
    shape = None if variable.shape.rank is None else variable.shape.as_list()
    options = shape, variable.synchronization.name, variable.aggregation.name
    # Without a GPU, the CPU was nobody's choice.
    on_cpu = "CPU" in variable.device and not strategy and tf.config.list_logical_devices("GPU")
    args = _to_array(variable.read_value()).view(), options, bool(on_cpu), strategy
    label = Label("Variable", f"{variable.name!r} {variable.shape} {variable.dtype.name}", False)
    return Reduction(_make, args, _fill, _state_of(primary), ARRAY, label)


def _state_of(variable: Any) -> tuple[dict[str, Any], str | None]:
    """Returns a variable's properties with the attributes that were added to it, and its id."""
    attributes = {
        name: value
        for name, value in vars(variable).items()
        if not name.startswith("_") or name == compat.KERAS_INITIALIZED
    }
    unique_id = None
    with optional("it may lose its name, its constraint or being trainable", notify):
        attributes.update((read.name, read(variable)) for read in compat.VARIABLE_PROPERTIES)
    with optional("an optimizer will not recognise it in another worker", notify):
        unique_id = exported_id(compat.UNIQUE_ID(variable))
    return attributes, unique_id


def _make(values: Any, options: tuple[Any, str, str], on_cpu: bool, strategy: Any) -> Any:
    shape, synchronization, aggregation = options
    place = tf.device("/CPU:0") if on_cpu else contextlib.nullcontext()
    with strategy.scope() if strategy else place:
        return tf.Variable(
            to_tensor(values),
            trainable=False,  # Until it is filled.
            shape=tf.TensorShape(shape),
            synchronization=tf.VariableSynchronization[synchronization],
            aggregation=tf.VariableAggregation[aggregation],
        )


def _fill(variable: Any, state: tuple[dict[str, Any], str | None]) -> None:
    attributes, unique_id = state
    replicas = _replicas(variable)
    for replica in replicas:
        vars(replica).update(attributes)
    if unique_id:
        compat.UNIQUE_ID.set(replicas[0], imported_id(unique_id))
