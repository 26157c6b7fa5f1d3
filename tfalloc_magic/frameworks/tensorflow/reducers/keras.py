"""Corrects the parts of a Keras object that are tied to its process.

Keras objects are transferred as their structure. Keras's own saving would lose layers shared
between models, and the state of a lone optimizer or metric.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfalloc_magic.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.frameworks.tensorflow._compat.keras import lineage
from tfalloc_magic.frameworks.tensorflow._compat.objects import GLOBAL_SEED, untrack
from tfalloc_magic.frameworks.tensorflow.reducers.keras_ids import Attributes, repairs_for
from tfalloc_magic.notices import notify, say_once
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.records import Label
from tfalloc_magic.transfer.reducers import parked_summary

_TRACES = ("train_function", "test_function", "predict_function", compat.TRACE_2)
_INNER = ("tensorflow.", "keras.", "tf_keras.")
_RANDOMNESS = ("rate", "stddev", "dropout", "recurrent_dropout")


def export(obj: Any, attributes: Attributes) -> None:
    """Edits a copy of the object's attributes, so that another process can use them."""
    kinds = lineage(type(obj))
    if "Model" in kinds:
        if compat.TRACE_2 in attributes and obj.train_function is not None:
            _note_seeded_ops_2(obj)
        _drop_traces(attributes)
    if "Iterator" in kinds and "index_generator" in attributes:
        compat.IMAGE_INDICES(obj)  # The next process will need it.
        attributes["index_generator"] = None
    if "TensorBoard" in kinds:  # It opens its writers when it needs them.
        attributes.update((name, empty()) for name, empty in compat.TENSORBOARD_WRITERS.items())
    repairs, obstacles = repairs_for(type(obj))
    for repair in repairs:
        repair.export(attributes)
    for obstacle in obstacles:
        notify(f"{obstacle}, so it may go wrong in another worker. Use `keep`")


def restore(obj: Any, attributes: Attributes) -> None:
    """Undoes `export` in the attributes of an object that has arrived."""
    if "Iterator" in lineage(type(obj)) and "index_generator" in attributes:
        attributes["index_generator"] = _resumed_indices(obj)
    repairs, obstacles = repairs_for(type(obj))
    for repair in repairs:
        repair.restore(obj)
    for obstacle in obstacles:  # The sender may have had another version, and said nothing.
        say_once(f"{obstacle}, so Keras objects from another worker may go wrong.")


def _drop_traces(attributes: Attributes) -> None:
    """Drops a model's traced functions. Its next fit, evaluate or predict traces them again."""
    traces = {id(attributes[name]) for name in _TRACES if attributes.get(name) is not None}
    attributes.update({name: None for name in _TRACES if name in attributes})
    untrack(attributes, _TRACES)
    # Keras 2 counts the attributes that refer to each value, and so holds the values once more.
    if traces and (counts := attributes.get(compat.REFERENCE_COUNTS_2)):
        attributes[compat.REFERENCE_COUNTS_2] = kept = type(counts)()
        kept.update((value, count) for value, count in counts.items() if id(value) not in traces)


def _note_seeded_ops_2(model: Any) -> None:
    """Gives a notice if Keras 2 keeps a layer's random stream in a traced op, out of reach."""
    with optional("its seeded random layers may start their sequence again", notify):
        in_op = any(
            compat.keeps_stream_in_op_2(layer)
            for layer in compat.LAYERS_2(model)()
            if any(map(vars(layer).get, _RANDOMNESS))
        )
        if in_op and GLOBAL_SEED()() is not None:
            notify(
                "its seeded random layers, such as Dropout, start their sequence again in each "
                "worker. Use `keep`, or call "
                "keras.backend.experimental.enable_tf_random_generator() first"
            )


def _resumed_indices(images: Any) -> Iterator[Any]:
    """Yields an image iterator's indices from where it was.

    Its place is in its attributes, but Keras's generator begins by resetting them.
    """
    indices, vars(images)["reset"] = compat.IMAGE_INDICES(images)(), lambda: None
    try:
        first = next(indices)
    finally:
        del vars(images)["reset"]
    yield first
    yield from indices


def label(obj: Any, attributes: Attributes) -> Label | None:
    """Returns what an object that the user may hold shows while it is parked."""
    cls, heading = type(obj), _heading(obj, attributes)
    if not heading and ("Callback" in lineage(cls) or not cls.__module__.startswith(_INNER)):
        heading = Label(cls.__name__, "", not (hasattr(cls, "__len__") or hasattr(cls, "__bool__")))
    return heading and heading._replace(summary=parked_summary.summarise(obj, attributes))


def _heading(obj: Any, attributes: Attributes) -> Label | None:
    """Returns the words that describe a named Keras object."""
    kinds, kind = lineage(type(obj)), type(obj).__name__
    name = compat.for_label(attributes, "name")
    if "Variable" in kinds:
        path, shape, dtype = (compat.for_label(attributes, n) for n in ("path", "shape", "dtype"))
        return Label(kind, f"{path or name!r} {shape} {dtype}", False)
    if "Model" in kinds:
        with contextlib.suppress(Exception):  # It has not been built.
            return Label(kind, f"{name!r} with {obj.count_params():,} parameters")
    return Label(kind, repr(name)) if kinds and isinstance(name, str) else None


def exposed(obj: Any, attributes: Attributes) -> Attributes | None:
    """Returns what a callback has gathered, which the kernel can read while that is parked."""
    if "Callback" not in lineage(type(obj)):
        return None
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("_") and type(value) in (list, dict, np.ndarray)
    }
