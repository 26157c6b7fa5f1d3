"""Reads and sets an iterator's position, a shuffle's epoch and a cache's contents.

All three live in C++, where Keras's `fit` and `repeat` move them unseen. The only access to them is
an iterator's checkpoint, which holds them and, when restored, sets them. A checkpoint is a vector
of variants, called entries here.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import tensorflow as tf

from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as compat
from tfalloc_magic.isolation.frameworks.tensorflow.recording import SEED_GENERATOR

_CPU = "/CPU:0"
_IGNORE_EXTERNAL_STATE = 1  # Or saving fails wherever a function is stateful.
_SLOT_LIMIT = 200_000
"""The most slots of shuffle buffers that an iterator's checkpoint may have to list."""
# Python has no way to open an entry, so it is read from the text that `as_string` gives.
_ENTRY = re.compile(r"metadata: (\S+)(.*)")
_NUMBER = re.compile(r"Tensor<type: int64 shape: \[\] values: (-?\d+)>")
_DRAWS = "epoch_num_random_samples"

Epoch = list[tuple[str, list[int]]]
"""The entries of a shuffle that has not started: "name@@key@@key…" and a number for each key."""


class TooLarge(Exception):
    """A checkpoint would take too much memory or time."""


@dataclass(frozen=True)
class Checkpoint:
    """An iterator's entries, as one array of bytes, so that they are not copied on their way."""

    data: Any


def _save(iterator: Any) -> Any:
    return tf.raw_ops.SerializeIterator(
        resource_handle=compat.ITERATOR_RESOURCE(iterator),
        external_state_policy=_IGNORE_EXTERNAL_STATE,
    )


def _load(iterator: Any, data: bytes) -> None:
    with tf.device(_CPU):
        tf.raw_ops.DeserializeIterator(
            resource_handle=compat.ITERATOR_RESOURCE(iterator),
            serialized=tf.io.parse_tensor(data, tf.variant),
        )


def _encode(entries: Any, limit: int) -> Checkpoint:
    """Serializes entries. It measures them in pieces first, as a protocol buffer holds 2 GiB."""
    total, start, step = 0, 0, 1
    while start < len(entries):
        size = int(tf.strings.length(tf.io.serialize_tensor(entries[start : start + step])))
        total, start = total + size, start + step
        if total > limit:
            raise TooLarge
        step = min(2 * step, 256) if size < 1 << 21 else max(step // 2, 1)
    return Checkpoint(numpy.frombuffer(tf.io.serialize_tensor(entries).numpy(), numpy.uint8))


def save(iterator: Any, limit: int) -> Checkpoint:
    """Returns an iterator's checkpoint, or raises `TooLarge` if it exceeds `limit` bytes."""
    # A checkpoint has an entry for each slot of a shuffle's buffer, even an empty one.
    if sum(map(compat.shuffle_slots, upstream(compat.ITERATOR_DATASET(iterator)))) > _SLOT_LIMIT:
        raise TooLarge
    with tf.device(_CPU):
        return _encode(_save(iterator), limit)


def load(iterator: Any, checkpoint: Checkpoint) -> None:
    """Moves an iterator to where the checkpoint was taken."""
    _load(iterator, checkpoint.data.tobytes())


def _probe(dataset: Any) -> Any:
    """Returns an iterator with no rewritten graph and no thread of its own."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_symbolic_checkpoint = False
    options.experimental_slack = False
    options.experimental_warm_start = False
    return iter(dataset.with_options(options))


def _first_entries(entries: Any) -> Epoch:
    """Returns the names and numbers in an iterator's own entries, which sort before its slots'."""
    texts = tf.strings.as_string(entries[:2]).numpy()
    matches = [_ENTRY.search(text.decode(errors="replace")) for text in texts]
    return [(m[1], [int(number) for number in _NUMBER.findall(m[2])]) for m in matches if m]


def _field(epoch: Epoch, key: str) -> tuple[list[int], int]:
    """Returns the list that holds a key's number, and its index there."""
    for names, numbers in epoch:
        for index, name in enumerate(names.split("@@")[1:]):
            if name.rpartition(":")[2] == key:
                return numbers, index
    raise LookupError(key)


def _small_twin(dataset: Any) -> Any:
    """Returns a shuffle of one element that shares the step's seed generator, or else the step."""
    to_variant = tf.data.experimental.to_variant
    handle = getattr(to_variant(dataset), SEED_GENERATOR, None)
    if handle is None:
        return dataset
    source = tf.data.Dataset.range(1)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=to_variant(source),
        buffer_size=1,
        seed=compat.SEED(dataset),
        seed2=compat.SEED2(dataset),
        seed_generator=handle,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(variant, source.element_spec)


def _start(dataset: Any) -> Epoch:
    """Starts an iteration of a shuffle, and returns its first entries."""
    with tf.device(_CPU):
        return _first_entries(_save(_probe(_small_twin(dataset))))


def drawn_seeds(dataset: Any) -> tuple[int, int]:
    """Returns the seeds that an unseeded shuffle chose for good, when told not to reshuffle."""
    epoch = _start(dataset)
    seed, seed2 = (numbers[at] for numbers, at in (_field(epoch, "seed"), _field(epoch, "seed2")))
    return seed, seed2


def read_epoch(dataset: Any) -> Epoch:
    """Returns how far a shuffle is in its sequence of orders, and leaves it there."""
    epoch = _start(dataset)
    numbers, index = _field(epoch, _DRAWS)
    numbers[index] -= 2  # The probe has itself drawn two seeds.
    # The entries of the buffer's slots are left out, so the buffer must be said to have none.
    epoch = [
        (names, [0] if names.endswith(":buffer@@num_elements") else numbers)
        for names, numbers in epoch
    ]
    write_epoch(dataset, epoch)
    return epoch


def write_epoch(dataset: Any, epoch: Epoch) -> None:
    """Moves a shuffle to this point in its sequence of orders."""
    proto = tf.compat.v1.AttrValue().tensor  # An empty TensorProto, which has no public name.
    proto.dtype = tf.variant.as_datatype_enum
    proto.tensor_shape.dim.add(size=len(epoch))
    for names, numbers in epoch:
        tensors = [tf.make_tensor_proto(number, tf.int64) for number in numbers]
        proto.variant_val.add(
            type_name="tensorflow::Iterator", metadata=names.encode(), tensors=tensors
        )
    with tf.device(_CPU):
        _load(_probe(_small_twin(dataset)), proto.SerializeToString())


def has_epochs(dataset: Any) -> bool:
    """Returns whether a step's next order follows from a seed and the iterations so far."""
    return compat.reshuffles(dataset) and compat.seeds(dataset) != (0, 0)


def upstream(dataset: Any) -> list[Any]:
    """Returns the Dataset and all the steps that it reads from."""
    found, seen = [dataset], {id(dataset)}
    for one in found:
        for source in compat.INPUTS(one)():
            if id(source) not in seen:
                seen.add(id(source))
                found.append(source)
    return found


@contextlib.contextmanager
def epochs_untouched(dataset: Any) -> Iterator[None]:
    """Puts every shuffle back afterwards, for an iterator that the notebook did not ask for."""
    epochs = [(one, read_epoch(one)) for one in upstream(dataset) if has_epochs(one)]
    try:
        yield
    finally:
        for one, epoch in epochs:
            write_epoch(one, epoch)


def read_cache(dataset: Any, limit: int) -> Checkpoint | None:
    """Returns the contents of an in-memory cache, or None unless an iteration has filled it."""
    with epochs_untouched(dataset), tf.device(_CPU):
        try:
            entries = _save(_probe(dataset))
        except tf.errors.OpError:
            return None  # Only an empty cache looks upstream, where a generator cannot be saved.
        if not any("@@cache_completed" in names for names, _ in _first_entries(entries)):
            return None
        return _encode(entries, limit)


def write_cache(dataset: Any, contents: Checkpoint) -> None:
    """Fills an in-memory cache."""
    with epochs_untouched(dataset):
        load(_probe(dataset), contents)
