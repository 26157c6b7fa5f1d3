"""Describes TensorFlow and Keras to the transfer layer.

This module is imported when the extension loads, and in processes without TensorFlow. So it
imports the modules that do the work only when they are needed. That also confines a fault in one
of them to the values, or the state, that it serves.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow import kinds
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.isolation.values.plugins import Plugin, StateProvider, contained
from tfalloc_magic.isolation.values.records import NotTransferable, Reduction, finish_later
from tfalloc_magic.shares.environment import worker_environment
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import after_import

_REGISTERED_LOST = "Keras's registered classes and functions are not transferred"
_TRACES_LOST = "tf.function methods will be traced again in each process"


def install_patches() -> None:
    """Has TensorFlow, which must be imported, record what its values need to be transferred."""
    with contained("Datasets, op seeds and summary writers may not be transferred exactly"):
        from tfalloc_magic.isolation.frameworks.tensorflow import (
            randomness,
            recording,
            registrations,
            retracing,
            summaries,
        )

        patches.install(*recording.FEATURES, randomness.FEATURE)
        patches.install(summaries.FEATURE, registrations.FEATURE)
        for package in keras_compat.PACKAGES:
            after_import(package, "retracing", partial(retracing.install, package))


def preload() -> None:
    """Imports in a template what each worker would. Faults are reported where they matter."""
    with suppress(Exception):
        from tfalloc_magic.isolation.frameworks.tensorflow import registrations  # noqa: F401

        list(_providers())
        if "tensorflow" in sys.modules:
            from tfalloc_magic.isolation.frameworks.tensorflow import objects  # noqa: F401


def _reduce(obj: Any) -> Reduction | None:
    if keras_compat.package_of(type(obj)) == "keras" and keras_compat.has_other_backend():
        from tfalloc_magic.isolation.frameworks.tensorflow import keras_objects

        return keras_objects.reduce_on_other_backend(obj)
    if "tensorflow" not in sys.modules:
        return None
    try:
        from tfalloc_magic.isolation.frameworks.tensorflow import objects
    except Exception as error:
        raise NotTransferable(f"the support for TensorFlow failed to load ({error})") from error
    return objects.reduce(obj)


# By the id of an instance: what its tf.function methods have traced, while they are parked.
_parked_traces: dict[int, Any] = {}


def _add_method_traces(obj: Any, reduction: Reduction) -> Reduction:
    """Adds what the tf.function methods of a user's object have traced for that object."""
    traces = None
    if "tensorflow" in sys.modules:
        with contained(_TRACES_LOST):
            from tfalloc_magic.isolation.frameworks.tensorflow import functions

            traces = functions.method_traces(obj)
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
        from tfalloc_magic.isolation.frameworks.tensorflow import functions

        functions.restore_method_traces(obj, traces)
        return
    if id(obj) not in _parked_traces:
        weakref.finalize(obj, _parked_traces.pop, id(obj), None)
    _parked_traces[id(obj)] = traces


def _use_own_spec(cls: type, reduction: Reduction) -> Reduction:
    """Has the `Spec` of a notebook's ExtensionType arrive as the class that TensorFlow makes.

    TensorFlow makes that class along with the type, and registers it for SavedModels. A second
    class would have the same members, but could not be saved.
    """
    owner, tf = vars(cls).get("value_type"), sys.modules.get("tensorflow")
    if not isinstance(owner, type) or vars(owner).get("Spec") is not cls:
        return reduction
    if not (tf and issubclass(owner, tf.experimental.ExtensionType)):
        return reduction
    class_id = reduction.args[0]
    return reduction._replace(make=_spec_of, args=(owner, class_id))


def _spec_of(owner: Any, class_id: str) -> type:
    from tfalloc_magic.isolation.values import definitions

    return definitions.register(owner.Spec, class_id)


def _to_tensor(array: Any) -> Any:
    """Returns a tensor, or the array where there is no TensorFlow or no tensor of its dtype."""
    try:
        import tensorflow  # noqa: F401
    except ImportError:
        return array
    with contained("Tensors arrive as NumPy arrays"), suppress(TypeError, ValueError):
        from tfalloc_magic.isolation.frameworks.tensorflow import variables

        return variables.to_tensor(array)
    return array


def _assign(old: Any, new: Any) -> None:
    from tfalloc_magic.isolation.frameworks.tensorflow import variables

    variables.assign(old, new)


def _registered_objects() -> dict[str, Any]:
    with contained(_REGISTERED_LOST):
        from tfalloc_magic.isolation.frameworks.tensorflow import registrations

        return registrations.collect()
    return {}


def _register_objects(objects: dict[str, Any]) -> None:
    with contained(_REGISTERED_LOST):
        from tfalloc_magic.isolation.frameworks.tensorflow import registrations

        registrations.register(objects)


def _providers() -> Iterator[StateProvider]:
    with contained("TensorFlow's seeds and options are not transferred"):
        from tfalloc_magic.isolation.frameworks.tensorflow import state, summaries

        yield from (*state.PROVIDERS, *summaries.PROVIDERS)


PLUGIN = Plugin(
    owns=kinds.is_tensorflow_class,
    reduce=_reduce,
    heavy_packages=("tensorflow", "keras", "tf_keras"),
    complete_packages=("keras", "tf_keras"),
    is_small_value=kinds.is_small_value,
    is_container=kinds.is_tracked_container,
    public_name=kinds.public_name,
    extend=_add_method_traces,
    extend_class=_use_own_spec,
    to_tensor=_to_tensor,
    assign=_assign,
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
