"""What a Dataset remembers between iterations: a shuffle's epoch, and a cache's contents.

Both live in C++, where Keras's `fit` and `repeat` move them unseen. The one window on them is an
iterator's checkpoint, which holds them and, when restored, sets them.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy

from tfalloc_magic.frameworks.tensorflow.datasets.recording import SEED_GENERATOR
from tfalloc_magic.frameworks.tensorflow.functions.graphs import internal

_IGNORE_EXTERNAL_STATE = 1
_SLOT_LIMIT = 200_000
_ENTRY = re.compile(r"metadata: (\S+)(.*)")
_NUMBER = re.compile(r"Tensor<type: int64 shape: \[\] values: (-?\d+)>")
_DRAWS = "epoch_num_random_samples"

# The checkpoint of an iterator that has not started: "name@@key@@key…" and a number for each key.
Epoch = list[tuple[str, list[int]]]


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    data: Any  # One array of bytes, so that it is not copied on its way.


def _save(iterator: Any) -> Any:
    return sys.modules["tensorflow"].raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )


def _load(iterator: Any, entries: Any) -> None:
    sys.modules["tensorflow"].raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource, serialized=entries
    )


def _on_cpu() -> Any:
    return sys.modules["tensorflow"].device("/CPU:0")


def _encode(entries: Any, limit: int) -> Checkpoint:
    """Sizes the entries up in pieces first: a protocol buffer holds 2 GiB at most."""
    tf = sys.modules["tensorflow"]
    total, start, step = 0, 0, 1
    while start < len(entries):
        size = int(tf.strings.length(tf.io.serialize_tensor(entries[start : start + step])))
        total, start = total + size, start + step
        if total > limit:
            raise TooLarge
        step = min(2 * step, 256) if size < 1 << 21 else max(step // 2, 1)
    return Checkpoint(numpy.frombuffer(tf.io.serialize_tensor(entries).numpy(), numpy.uint8))


def _check_buffers(dataset: Any) -> None:
    """A checkpoint has an entry for each slot of a shuffle's buffer, even an empty one."""
    shuffles = [one for one in upstream(dataset) if seeds_of(one) is not None]
    if sum(int(vars(one).get("_buffer_size", 0)) for one in shuffles) > _SLOT_LIMIT:
        raise TooLarge


def save(iterator: Any, limit: int) -> Checkpoint:
    _check_buffers(iterator._dataset)
    with _on_cpu():
        return _encode(_save(iterator), limit)


def load(iterator: Any, checkpoint: Checkpoint) -> None:
    tf = sys.modules["tensorflow"]
    with _on_cpu():
        _load(iterator, tf.io.parse_tensor(checkpoint.data.tobytes(), tf.variant))


def _probe(dataset: Any) -> Any:
    """An iterator with no rewritten graph and no thread of its own."""
    options = sys.modules["tensorflow"].data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_symbolic_checkpoint = False
    options.experimental_slack = False
    options.experimental_warm_start = False
    return iter(dataset.with_options(options))


def _first_entries(entries: Any) -> list[tuple[str, list[int]]]:
    """Entries are sorted by name: an iterator's own come before those of its buffer's slots."""
    texts = sys.modules["tensorflow"].strings.as_string(entries[:2]).numpy()
    matches = [_ENTRY.search(text.decode(errors="replace")) for text in texts]
    return [(m[1], [int(number) for number in _NUMBER.findall(m[2])]) for m in matches if m]


def _field(epoch: Epoch, key: str) -> tuple[list[int], int]:
    for names, numbers in epoch:
        for index, name in enumerate(names.split("@@")[1:]):
            if name.rpartition(":")[2] == key:
                return numbers, index
    raise LookupError(key)


def _small_twin(dataset: Any) -> Any:
    """A shuffle of one element that shares the Dataset's seed generator, where that is known."""
    tf = sys.modules["tensorflow"]
    handle = getattr(dataset._variant_tensor, SEED_GENERATOR, None)
    if handle is None:
        return dataset
    source = tf.data.Dataset.range(1)
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=source._variant_tensor,
        buffer_size=1,
        seed=dataset._seed,
        seed2=dataset._seed2,
        seed_generator=handle,
        output_types=[tf.int64],
        output_shapes=[[]],
    )
    return tf.data.experimental.from_variant(variant, source.element_spec)


def _start(dataset: Any) -> Epoch:
    with _on_cpu():
        return _first_entries(_save(_probe(_small_twin(dataset))))


def drawn_seeds(dataset: Any) -> tuple[int, int]:
    """The seeds that an unseeded shuffle chose for good, when told not to reshuffle."""
    epoch = _start(dataset)
    seed, seed2 = (numbers[at] for numbers, at in (_field(epoch, "seed"), _field(epoch, "seed2")))
    return seed, seed2


def read_epoch(dataset: Any) -> Epoch:
    epoch = _start(dataset)
    numbers, index = _field(epoch, _DRAWS)
    numbers[index] -= 2  # The probe has itself drawn two seeds.
    epoch = [
        (names, [0] if names.endswith(":buffer@@num_elements") else numbers)
        for names, numbers in epoch
    ]
    write_epoch(dataset, epoch)
    return epoch


def write_epoch(dataset: Any, epoch: Epoch) -> None:
    tf = sys.modules["tensorflow"]
    proto = internal("core.framework.tensor_pb2").TensorProto(dtype=tf.variant.as_datatype_enum)
    proto.tensor_shape.dim.add(size=len(epoch))
    for names, numbers in epoch:
        tensors = [tf.make_tensor_proto(number, tf.int64) for number in numbers]
        proto.variant_val.add(
            type_name="tensorflow::Iterator", metadata=names.encode(), tensors=tensors
        )
    with _on_cpu():
        entries = tf.io.parse_tensor(proto.SerializeToString(), tf.variant)
        _load(_probe(_small_twin(dataset)), entries)


def seeds_of(dataset: Any) -> tuple[int, int] | None:
    """(0, 0) stands for unseeded; None for a Dataset that draws nothing."""
    state = vars(dataset)
    return (int(state["_seed"]), int(state["_seed2"])) if "_seed2" in state else None


def reshuffles(dataset: Any) -> bool:
    state = vars(dataset)
    return bool(state.get("_reshuffle_each_iteration") or state.get("_rerandomize"))


def has_epochs(dataset: Any) -> bool:
    """Whether the next order follows from a seed and the number of iterations so far."""
    return reshuffles(dataset) and seeds_of(dataset) != (0, 0)


def upstream(dataset: Any) -> list[Any]:
    """The Dataset and all that it reads from."""
    found, seen = [dataset], {id(dataset)}
    for one in found:
        for source in one._inputs():
            if id(source) not in seen:
                seen.add(id(source))
                found.append(source)
    return found


@contextlib.contextmanager
def epochs_untouched(dataset: Any) -> Iterator[None]:
    """For making an iterator that the notebook did not ask for."""
    epochs = [(one, read_epoch(one)) for one in upstream(dataset) if has_epochs(one)]
    try:
        yield
    finally:
        for one, epoch in epochs:
            write_epoch(one, epoch)


def read_cache(dataset: Any, limit: int) -> Checkpoint | None:
    """The contents of an in-memory cache; None unless an iteration has filled it."""
    with epochs_untouched(dataset), _on_cpu():
        try:
            entries = _save(_probe(dataset))
        except sys.modules["tensorflow"].errors.OpError:
            return None  # Only an empty cache looks upstream, where a generator cannot be saved.
        if not any("@@cache_completed" in names for names, _ in _first_entries(entries)):
            return None
        return _encode(entries, limit)


def write_cache(dataset: Any, contents: Checkpoint) -> None:
    with epochs_untouched(dataset):
        load(_probe(dataset), contents)
