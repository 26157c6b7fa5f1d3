"""Transfers what holds data in TensorFlow's runtime: tensors, variables and lookup tables."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfalloc_magic.isolation.frameworks.tensorflow import lazy
from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as compat
from tfalloc_magic.isolation.frameworks.tensorflow.keras_objects import exported_id, imported_id
from tfalloc_magic.isolation.values import arrays
from tfalloc_magic.isolation.values.records import (
    ARRAY,
    FROZEN,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.private_names import optional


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


def assign(old: Any, new: Any) -> None:
    """Gives each replica of a variable the value of another variable's."""
    for replica, value in zip(_replicas(old), _replicas(new), strict=True):
        replica.assign(value)


def reduce_variable(variable: Any) -> Reduction | None:
    """Returns the reduction of a tf.Variable."""
    if not isinstance(variable, tf.Variable) or compat.wraps_a_variable(variable):
        return None
    if not tf.executing_eagerly() or compat.is_of_a_graph(variable):
        raise NotTransferable("a variable of a graph has a value only in its Session")
    primary = _replicas(variable)[0]
    strategy = getattr(variable, "distribute_strategy", None)
    shape = None if variable.shape.rank is None else variable.shape.as_list()
    options = shape, variable.synchronization.name, variable.aggregation.name
    # Without a GPU, the CPU was nobody's choice.
    on_cpu = "CPU" in variable.device and not strategy and tf.config.list_logical_devices("GPU")
    # Replicas may differ, as a metric's do. Reading the whole variable would add them up.
    values = tuple(_to_array(replica.read_value()).view() for replica in _replicas(variable))
    args = values, options, bool(on_cpu), strategy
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
        variable = tf.Variable(
            to_tensor(values[0]),
            trainable=False,  # Until it is filled.
            shape=tf.TensorShape(shape),
            synchronization=tf.VariableSynchronization[synchronization],
            aggregation=tf.VariableAggregation[aggregation],
        )
    for replica, value in zip(_replicas(variable)[1:], values[1:], strict=True):
        replica.assign(to_tensor(value))
    return variable


def _fill(variable: Any, state: tuple[dict[str, Any], str | None]) -> None:
    attributes, unique_id = state
    replicas = _replicas(variable)
    for replica in replicas:
        vars(replica).update(attributes)
    if unique_id:
        compat.UNIQUE_ID.set(replicas[0], imported_id(unique_id))


# A lookup table or an initializer goes as its constructor's arguments and its contents. A
# subclass's own constructor may take anything, so it is always TensorFlow's that is called.

_INITIALIZERS = (tf.lookup.KeyValueTensorInitializer, tf.lookup.TextFileInitializer)
_MUTABLE = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


def reduce_table(value: Any) -> Reduction | None:
    """Returns the reduction of a table or an initializer."""
    lineage = compat.lineage(type(value))
    name = next((name for name in lineage if name in compat.CONSTRUCTOR_ARGUMENTS), None)
    if name is None:
        return None
    base, arguments = lineage[name], [read(value) for read in compat.CONSTRUCTOR_ARGUMENTS[name]]
    if base in _INITIALIZERS:
        return Reduction(_construct, (type(value), base, *arguments))
    if base is tf.lookup.StaticHashTable:
        arguments[0] = _fixed_initializer(value, arguments[0])
    contents = value.export() if base in _MUTABLE else None
    state = base, tuple(arguments), contents, lazy.public_attributes(value)
    return Reduction(_empty, (type(value),), _fill_table, state)


def _fixed_initializer(table: Any, initializer: Any) -> Any:
    """Returns an initializer with the table's contents: its file or dataset may have changed."""
    if isinstance(initializer, tf.lookup.KeyValueTensorInitializer) or not table.size():
        return initializer
    return tf.lookup.KeyValueTensorInitializer(*table.export())


def _empty(cls: Any) -> Any:
    return object.__new__(cls)


def _construct(cls: Any, base: Any, *arguments: Any) -> Any:
    initializer = _empty(cls)
    base.__init__(initializer, *arguments)
    return initializer


def _fill_table(table: Any, state: tuple[Any, tuple[Any, ...], Any, dict[str, Any]]) -> None:
    """Initialises a new table, and gives it its contents.

    A table that returns to where it lives keeps its resource, which traces have captured.
    """
    base, arguments, contents, attributes = state
    if not vars(table):
        is_vocabulary = base is tf.lookup.StaticVocabularyTable
        (_init_vocabulary if is_vocabulary else base.__init__)(table, *arguments)
    vars(table).update(attributes)
    if contents is not None:
        keys, values = contents
        tf.raw_ops.LookupTableImportV2(table_handle=table.resource_handle, keys=keys, values=values)


def _init_vocabulary(table: Any, inner: Any, buckets: int, key_dtype: Any, name: str) -> None:
    """Initialises a vocabulary around its own inner table, which traced functions refer to."""
    tf.lookup.StaticVocabularyTable.__init__(table, None, buckets, None, name)
    compat.INNER_TABLE.set(table, inner)
    compat.KEY_DTYPE.set(table, key_dtype)
    if inner is not None:
        name = compat.INITIALIZER.name
        setattr(table, name, compat.TRACK(table)(compat.INITIALIZER(inner), name))
