"""Describes TensorFlow and Keras to the transfer layer.

This module is imported when the extension loads, and in processes without TensorFlow. So it
imports the modules that do the work only when they are needed. That also confines a fault in one
of them to the values, or the state, that it serves.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tfalloc_magic.frameworks.tensorflow import kinds
from tfalloc_magic.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.shares.environment import worker_environment
from tfalloc_magic.transfer.plugins import Plugin, StateProvider, contained
from tfalloc_magic.transfer.records import NotTransferable, Reduction, finish_later

_REGISTERED_LOST = "Keras's registered classes and functions are not transferred"
_TRACES_LOST = "tf.function methods will be traced again in each process"


def install_patches() -> None:
    """Has TensorFlow, which must be imported, record what its values need to be transferred."""
    with contained("Datasets, op seeds and summary writers may not be transferred exactly"):
        from tfalloc_magic.frameworks.tensorflow import features

        features.install()


def preload() -> None:
    """Imports in a template what each worker would. Faults are reported where they matter."""
    with suppress(Exception):
        from tfalloc_magic.frameworks.tensorflow import custom_objects  # noqa: F401

        list(_providers())
        if "tensorflow" in sys.modules:
            from tfalloc_magic.frameworks.tensorflow.reducers import objects  # noqa: F401


def _reduce(obj: Any) -> Reduction | None:
    if keras_compat.package_of(type(obj)) == "keras" and keras_compat.has_other_backend():
        from tfalloc_magic.frameworks.tensorflow.reducers import keras_backends

        return keras_backends.reduce(obj)
    if "tensorflow" not in sys.modules:
        return None
    try:
        from tfalloc_magic.frameworks.tensorflow.reducers import objects
    except Exception as error:
        raise NotTransferable(f"the support for TensorFlow failed to load ({error})") from error
    if issubclass(type(obj), sys.modules["tensorflow"].io.TFRecordWriter):
        from tfalloc_magic.transfer.reducers import handles

        handles.refuse(handles.OPEN_FILE, handles.fails(lambda writer: writer.flush()))(obj)
    return objects.reduce(obj)


def _public_name(obj: Any) -> tuple[str, str] | None:
    # `tf.keras` is a lazy loader that picks Keras 2 or 3, and cannot be imported by its own name.
    if obj is getattr(sys.modules.get("tensorflow"), "__dict__", {}).get("keras"):
        return "tensorflow", "keras"
    return None if issubclass(type(obj), type(sys)) else kinds.public_name(obj)


# By the id of an instance: what its tf.function methods have traced, while they are parked.
_parked_traces: dict[int, Any] = {}


def _add_method_traces(obj: Any, reduction: Reduction) -> Reduction:
    """Adds what the tf.function methods of a user's object have traced for that object."""
    traces = None
    if "tensorflow" in sys.modules:
        with contained(_TRACES_LOST):
            from tfalloc_magic.frameworks.tensorflow.functions import reducer

            traces = reducer.method_traces(obj)
    traces = traces or _parked_traces.get(id(obj))
    if not traces or reduction.fill is None:
        return reduction
    state = reduction.fill, reduction.state, traces
    return reduction._replace(fill=_fill_with_traces, state=state)


def _fill_with_traces(obj: Any, state: tuple[Any, Any, Any]) -> None:
    fill, own_state, traces = state
    fill(obj, own_state)
    finish_later(lambda: _restore_traces(obj, traces))


def _restore_traces(obj: Any, traces: Any) -> None:
    """Gives the traces to the object's methods, or keeps them for the next worker."""
    if all(kinds.is_tensorflow_class(type(vars(owner).get(name))) for owner, name, _ in traces):
        from tfalloc_magic.frameworks.tensorflow.functions import reducer

        reducer.restore_method_traces(obj, traces)
        return
    if id(obj) not in _parked_traces:
        weakref.finalize(obj, _parked_traces.pop, id(obj), None)
    _parked_traces[id(obj)] = traces


def _extend_class(cls: type, reduction: Reduction) -> Reduction:
    from tfalloc_magic.frameworks.tensorflow import extension_types

    return extension_types.use_own_spec(cls, reduction)


def _to_tensor(array: Any) -> Any:
    """Returns a tensor, or the array where there is no TensorFlow or no tensor of its dtype."""
    try:
        import tensorflow  # noqa: F401
    except ImportError:
        return array
    with contained("Tensors arrive as NumPy arrays"), suppress(TypeError, ValueError):
        from tfalloc_magic.frameworks.tensorflow.reducers import variables

        return variables.to_tensor(array)
    return array


def _registered_objects() -> dict[str, Any]:
    with contained(_REGISTERED_LOST):
        from tfalloc_magic.frameworks.tensorflow import custom_objects

        return custom_objects.collect()
    return {}


def _register_objects(objects: dict[str, Any]) -> None:
    with contained(_REGISTERED_LOST):
        from tfalloc_magic.frameworks.tensorflow import custom_objects

        custom_objects.register(objects)


def _providers() -> Iterator[StateProvider]:
    with contained("TensorFlow's seeds and options are not transferred"):
        from tfalloc_magic.frameworks.tensorflow.reducers import summaries
        from tfalloc_magic.frameworks.tensorflow.state import keras, options

        yield from (*options.PROVIDERS, *keras.PROVIDERS, *summaries.PROVIDERS)


PLUGIN = Plugin(
    owns=kinds.is_tensorflow_class,
    reduce=_reduce,
    heavy_packages=("tensorflow", "keras", "tf_keras"),
    complete_packages=("keras", "tf_keras"),
    is_small_value=kinds.is_small_value,
    is_container=kinds.is_tracked_container,
    public_name=_public_name,
    extend=_add_method_traces,
    extend_class=_extend_class,
    to_tensor=_to_tensor,
    assign=lambda variable, value: variable.assign(value),
    registered_objects=_registered_objects,
    register_objects=_register_objects,
    providers=_providers,
    # The first four say how a process uses its GPU. Importing TensorFlow sets the others.
    own_variables=(
        "TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR", "TF_XLA_FLAGS", "XLA_FLAGS",
        "TF2_BEHAVIOR", "TPU_ML_PLATFORM",
    ),
    environment=worker_environment,
)  # fmt: skip
