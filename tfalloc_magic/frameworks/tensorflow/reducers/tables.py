"""Carries lookup tables and `tf.random.Generator`, by their contents.

Tables keep their constructor's arguments only in private attributes, which are read here.
"""

from __future__ import annotations

import sys
import uuid
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy

_TOKEN = "_tfalloc_token"


def reduce(value: Any) -> Any:
    lookup = sys.modules.get("tensorflow.python.ops.lookup_ops")
    if lookup is None:
        return NotImplemented
    if isinstance(value, _random_ops().Generator):
        added = lazy.public_attributes(value) or None
        return _generator, (lazy.real_kind(value), *_describe(value)), added
    if isinstance(value, lookup.KeyValueTensorInitializer):
        return _construct, (
            type(value),
            lookup.KeyValueTensorInitializer,
            value._keys,
            value._values,
        )
    if isinstance(value, lookup.TextFileInitializer):
        columns = value.key_dtype, value._key_index, value.value_dtype, value._value_index
        rest = value._vocab_size, value._delimiter, value._name, value._offset
        kinds = type(value), lookup.TextFileInitializer
        return _construct, (*kinds, value._filename_arg, *columns, *rest)
    if not isinstance(value, lookup.LookupInterface):
        return NotImplemented
    for kind, describe in (
        (lookup.StaticHashTable, _static),
        (lookup.StaticVocabularyTable, _vocabulary),
        (lookup.IdTableWithHashBuckets, _buckets),
        (lookup.MutableHashTable, _mutable),
        (lookup.DenseHashTable, _dense),
    ):
        if isinstance(value, kind):
            contents = value.export() if describe in (_mutable, _dense) else None
            state = kind, describe(value), contents, lazy.public_attributes(value)
            return _empty, (type(value),), state, None, None, _fill
    return NotImplemented


def _empty(kind: Any) -> Any:
    return object.__new__(kind)


def _construct(kind: Any, base: Any, *arguments: Any) -> Any:
    """A subclass's own constructor may take anything, so TensorFlow's is called."""
    value = _empty(kind)
    base.__init__(value, *arguments)
    return value


def _fill(table: Any, state: tuple[Any, tuple[Any, ...], Any, dict[str, Any]]) -> None:
    """A table that returns to where it lives keeps its resource, which traces have captured."""
    base, arguments, contents, attributes = state
    if not vars(table):
        vocabulary = base.__name__ == "StaticVocabularyTable"
        (_init_vocabulary if vocabulary else base.__init__)(table, *arguments)
    vars(table).update(attributes)
    if contents is not None:
        sys.modules["tensorflow"].raw_ops.LookupTableImportV2(
            table_handle=table.resource_handle, keys=contents[0], values=contents[1]
        )


def _static(table: Any) -> tuple[Any, ...]:
    tf = sys.modules["tensorflow"]
    initializer = table._initializer
    if not isinstance(initializer, tf.lookup.KeyValueTensorInitializer) and table.size():
        # The file or dataset that filled it may have changed since.
        initializer = tf.lookup.KeyValueTensorInitializer(*table.export())
    return initializer, table._default_value, table._name, table._is_anonymous


def _vocabulary(table: Any) -> tuple[Any, ...]:
    return table._table, table._num_oov_buckets, table.key_dtype, table.name


def _init_vocabulary(table: Any, inner: Any, buckets: int, key_dtype: Any, name: str) -> None:
    """Keeps the inner table itself, which traced functions refer to."""
    sys.modules["tensorflow"].lookup.StaticVocabularyTable.__init__(
        table, None, buckets, None, name
    )
    table._table, table._key_dtype = inner, key_dtype
    if inner is not None:
        table._initializer = table._track_trackable(inner._initializer, "_initializer")


def _buckets(table: Any) -> tuple[Any, ...]:
    return table._table, table._num_oov_buckets, table._hasher_spec, table.name, table.key_dtype


def _mutable(table: Any) -> tuple[Any, ...]:
    arguments = table.key_dtype, table.value_dtype, table._default_value, table._name
    return *arguments, table._checkpoint, table._is_anonymous


def _dense(table: Any) -> tuple[Any, ...]:
    arguments = table.key_dtype, table.value_dtype, table._default_value, table._empty_key
    rest = table._deleted_key, table._initial_num_buckets, table._name, table._checkpoint
    return *arguments, *rest, table._is_anonymous


def _random_ops() -> Any:
    return sys.modules["tensorflow.python.ops.stateful_random_ops"]


def _describe(generator: Any) -> tuple[str, int, Any]:
    """The token tells, in another process, that a variable's generator is the global one."""
    token = vars(generator).setdefault(_TOKEN, uuid.uuid4().hex)
    return token, int(generator.algorithm), generator.state


def _generator(kind: Any, token: str, algorithm: int, state: Any) -> Any:
    generator = _random_ops().global_generator
    if generator is None or vars(generator).get(_TOKEN) != token:
        generator = object.__new__(kind)
        vars(generator)[_TOKEN] = token
    elif (waiting := lazy.waiting_arguments(generator)) is None:
        return generator
    else:  # The global one has moved on in cells that did not name this variable.
        state.assign(waiting[1])
        lazy.defer(generator, _build_generator, (algorithm, state))
        lazy.build_now(generator)
        return generator
    _build_generator(generator, algorithm, state)
    return generator


def _build_generator(generator: Any, algorithm: int, state: Any) -> None:
    _random_ops().Generator.__init__(generator, state=state, alg=algorithm)


def describe_global_generator() -> tuple[str, int, list[int]] | None:
    """What `tf.random.get_global_generator()` returns, as plain values; None before it is used."""
    generator = _random_ops().global_generator
    if generator is None:
        return None
    if (waiting := lazy.waiting_arguments(generator)) is not None:
        return vars(generator)[_TOKEN], *waiting
    token, algorithm, state = _describe(generator)
    return token, algorithm, state.numpy().tolist()


def install_global_generator(description: tuple[str, int, list[int]] | None) -> None:
    """Does not start the context."""
    ops, generator = _random_ops(), None
    if description is not None:
        token, algorithm, state = description
        generator = ops.global_generator
        if generator is None or vars(generator).get(_TOKEN) != token:
            generator = lazy.shell(ops.Generator)
            vars(generator)[_TOKEN] = token
        elif lazy.waiting_arguments(generator) is None:
            generator.reset(state)
            return
        lazy.defer(generator, _build_generator, (algorithm, state))
    ops.global_generator = generator
