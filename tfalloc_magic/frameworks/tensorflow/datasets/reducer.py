"""Chooses how each of tf.data's objects is transferred, and transfers iterators and Options.

An iterator goes as its Dataset and a checkpoint. Where TensorFlow cannot save one, as over a Python
generator, a new iterator skips as many elements as the old one had given.
"""

import contextlib
from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat import data as compat
from tfalloc_magic.frameworks.tensorflow.datasets import checkpoints, recipes
from tfalloc_magic.frameworks.tensorflow.datasets.checkpoints import Checkpoint
from tfalloc_magic.frameworks.tensorflow.datasets.recording import positions
from tfalloc_magic.frameworks.tensorflow.functions.graphs import without_side_effects
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer.records import NotTransferable, Reduction

ITERATOR_LIMIT = 1 << 28
"""The most bytes of an iterator's checkpoint that are transferred."""

_ADVICE = "make it again in the cell that uses it, or use `keep`"


def reduce_dataset_object(value: Any) -> Reduction | None:
    """Returns the reduction of a Dataset, an iterator or Options, and None for any other value."""
    if isinstance(value, tf.data.Dataset):
        return recipes.reduce_dataset(value)
    if isinstance(value, tf.data.Iterator) and isinstance(value, compat.ITERATOR()):
        return lazy.reduce_pending(value, {}) or _reduce_iterator(value)
    if isinstance(value, tf.data.NumpyIterator):
        parts = compat.INNER_ITERATOR(value), compat.ITERATOR_DATASET(value)
        return Reduction(_make_numpy_iterator, parts)
    if isinstance(value, tf.data.Options):
        data = compat.TO_PROTO(value)().SerializeToString(deterministic=True)
        return Reduction(_make_options, (data,))
    return None


def _make_options(data: bytes) -> Any:
    """Returns the Options that a serialized protocol buffer describes."""
    options = tf.data.Options()
    compat.FROM_PROTO(options)(compat.TO_PROTO(options)().FromString(data))
    return options


def _make_numpy_iterator(iterator: Any, dataset: Any) -> Any:
    """Returns a NumpyIterator around `iterator`. Its constructor would start a new one."""
    wrapper = object.__new__(tf.data.NumpyIterator)
    setattr(wrapper, compat.INNER_ITERATOR.name, iterator)
    setattr(wrapper, compat.ITERATOR_DATASET.name, dataset)
    return wrapper


def _reduce_iterator(iterator: Any) -> Reduction:
    """Reduces an iterator to its Dataset, its checkpoint and its position."""
    compat.ITERATOR_DATASET.check_used_by(compat.ITERATOR())
    dataset, position = vars(iterator).get(compat.ITERATOR_DATASET.name), positions.get(iterator)
    if dataset is None:
        raise NotTransferable(f"this iterator was made in a tf.function: {_ADVICE}")
    try:
        checkpoint = checkpoints.save(iterator, ITERATOR_LIMIT)
    except (checkpoints.TooLarge, tf.errors.OpError):
        checkpoint = None
        if position is None:
            raise NotTransferable(f"this iterator's position is not known: {_ADVICE}") from None
    return lazy.reduce(iterator, _build_iterator, (dataset, checkpoint, position), {})


def _build_iterator(
    iterator: Any, dataset: Any, checkpoint: Checkpoint | None, position: int | None
) -> None:
    """Starts the iterator again, in place, and moves it to where it was."""
    steps = checkpoints.upstream(dataset)
    with checkpoints.epochs_untouched(dataset):
        type(iterator).__init__(iterator, dataset)
        restored = _restore(iterator, checkpoint)
        if not restored:
            _skip(iterator, position or 0)
    _set_position(iterator, position)
    if not restored and (position is None or any(map(recipes.varies, steps))):
        notify(
            f"An iterator could not be saved, so it started again and skipped {position or 0} "
            "elements. If its Dataset is random, what follows differs. Use `keep` to continue it."
        )
    elif any(map(recipes.has_seeded_ops, steps)):
        notify(
            "An iterator goes on from where it was, but the seeded random ops in its Dataset's "
            "functions start their sequence again. Use `keep` to continue them."
        )


@lazy.updater_for(_build_iterator)
def _move_iterator(
    iterator: Any, dataset: Any, checkpoint: Checkpoint | None, position: int | None
) -> None:
    """Moves a live iterator. It keeps its resource if it can, as a trace may have captured that."""
    with checkpoints.epochs_untouched(dataset):
        restored = _restore(iterator, checkpoint)
    if restored:
        _set_position(iterator, position)
    else:
        _build_iterator(iterator, dataset, None, position)


def _skip(iterator: Any, count: int) -> None:
    """Drops elements. tf.data runs Python code in its own threads, which may use pending values."""
    with without_side_effects(), lazy.letting_others_build(), contextlib.suppress(StopIteration):
        for _ in range(count):
            next(iterator)


def _restore(iterator: Any, checkpoint: Checkpoint | None) -> bool:
    """Loads a checkpoint, and returns whether there was one that this TensorFlow could read."""
    with contextlib.suppress(MissingName, tf.errors.OpError):
        if checkpoint:
            checkpoints.load(iterator, checkpoint)
            return True
    return False


def _set_position(iterator: Any, position: int | None) -> None:
    """Sets the count of an iterator's steps, unless they are not being counted."""
    if positions.pop(iterator, None) is not None and position is not None:
        positions[iterator] = position
