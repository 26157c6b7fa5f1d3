"""Transfers lookup tables and their initializers, as their constructor's arguments and contents.

A subclass's own constructor may take anything, so it is always TensorFlow's that is called.
"""

from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat import objects as compat
from tfalloc_magic.transfer.records import Reduction

_INITIALIZERS = (tf.lookup.KeyValueTensorInitializer, tf.lookup.TextFileInitializer)
_MUTABLE = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


def reduce(value: Any) -> Reduction | None:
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
    return Reduction(_empty, (type(value),), _fill, state)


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


def _fill(table: Any, state: tuple[Any, tuple[Any, ...], Any, dict[str, Any]]) -> None:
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
