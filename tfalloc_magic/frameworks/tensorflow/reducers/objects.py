"""Chooses how each of TensorFlow's and Keras's objects travels."""

from __future__ import annotations

import enum
import operator
from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.tensorflow import kinds, lazy
from tfalloc_magic.frameworks.tensorflow.datasets import reducer as datasets
from tfalloc_magic.frameworks.tensorflow.functions import reducer as functions
from tfalloc_magic.frameworks.tensorflow.reducers import keras, summaries, tables, variables
from tfalloc_magic.transfer.records import (
    FROZEN,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
    finish_later,
    per_class,
)
from tfalloc_magic.transfer.reducers import instances

_LOADED = "it is part of a loaded SavedModel, which cannot be saved in memory"
_REFUSED = {
    "GradientTape": "a tape's recording cannot be saved",
    "ForwardAccumulator": "its recording cannot be saved",
    "Graph": "a graph belongs to its process",
    "Operation": "an operation belongs to its graph",
    "BaseSession": "a Session belongs to its process",
    "Context": "it belongs to its process",
    "Interpreter": "a TFLite interpreter cannot be saved",
    "SummaryWriter": "this kind of summary writer holds an open file",
    "_UserObject": _LOADED,
    "_SignatureMap": _LOADED,
    "RevivedLayer": _LOADED,
    "CapturableResource": "it holds a resource of its process",
    "StrategyBase": "this kind of distribution strategy belongs to its process",
}
_SPENT = {"_LoadStatus": "it was the status of a finished restore"}
_WRAPPERS = {"ListWrapper": "_storage", "_DictWrapper": "__wrapped__"}


@per_class
def _lineage(cls: type) -> tuple[str, ...]:
    own = ("tensorflow.", "keras.src.saving", "tf_keras.src.saving")
    return tuple(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith(own))


def reduce(obj: Any) -> Reduction:
    cls = type(obj)
    if kinds.is_tracked_container(cls):  # Most of a model's objects, so they come first.
        plan = instances.reduce_structure(obj)
        return Reduction(plan.make, plan.args, plan.fill, plan.state, NEEDS_FRAMEWORK)
    if issubclass(cls, tf.Tensor):
        return variables.reduce_tensor(obj)
    if kinds.is_small_value(cls) or issubclass(cls, enum.Enum | BaseException):
        # Building these does not start the context, so a kernel with TensorFlow gets them whole.
        error = issubclass(cls, BaseException)
        plan = instances.reduce(obj) if error else instances.reduce_by_protocol(obj)
        label = Label(cls.__name__, str(obj).partition("\n")[0][:200], error)
        return plan._replace(flags=0 if error else FROZEN, label=label)
    plan = _reduce(obj)
    always_true = not hasattr(cls, "__len__") and not hasattr(cls, "__bool__")
    label = plan.label or Label(cls.__name__, "", always_true)
    return plan._replace(flags=plan.flags | NEEDS_FRAMEWORK, label=label)


def _reduce(obj: Any) -> Reduction:
    cls = type(obj)
    lineage = _lineage(cls)
    if lineage[:1] == ("ShouldUseWrapper",):  # It only warns if the value is never used.
        wrapped = object.__getattribute__(obj, "_tf_should_use_wrapped_value")
        return Reduction(operator.getitem, ((wrapped,), 0), flags=FROZEN)
    if lineage[:1] == ("_TupleWrapper",):
        return Reduction(cls, (obj.__wrapped__,))
    if lineage and lineage[0] in _WRAPPERS:
        return Reduction(_make_wrapper, (cls,), _fill_wrapper, getattr(obj, _WRAPPERS[lineage[0]]))
    if not keras.lineage(cls) and (plan := _reduce_special(obj, lineage)):
        return plan
    for name in lineage:
        if name in _SPENT or (name == "GradientTape" and getattr(obj, "_tape", None) is None):
            raise AlreadyClosed(_SPENT.get(name, "it was a tape that had been used up"))
        if name == "BaseSession" and obj._closed:
            raise AlreadyClosed("it was a closed Session")
        if name in _REFUSED:
            raise NotTransferable(_REFUSED[name])
    trackable = "Trackable" in lineage
    if instances.is_transparent(cls) and (
        trackable or keras.lineage(cls) or not instances.has_own_pickling(cls)
    ):
        # A model is of use without its summary writer. TensorFlow's inner parts are not.
        inner = not trackable and cls.__module__.startswith("tensorflow.")
        return _reduce_structure(obj, NEEDS_ALL_PARTS if inner else 0)
    return instances.reduce(obj)._replace(flags=NEEDS_ALL_PARTS)


def _reduce_special(obj: Any, lineage: tuple[str, ...]) -> Reduction | None:
    if variables.is_variable(obj):
        return variables.reduce_variable(obj)
    for reducer in (datasets.reduce, functions.reduce, summaries.reduce, tables.reduce):
        if (parts := reducer(obj)) is not NotImplemented:
            kind = "Dataset" if "DatasetV2" in lineage else lazy.real_kind(obj).__name__
            summary = (datasets.describe(obj) or functions.describe(obj) or kind).partition(" ")
            return instances.from_protocol(parts)._replace(label=Label(summary[0], summary[2]))
    if "StrategyBase" in lineage:
        return _reduce_strategy(obj)
    return None


def _reduce_structure(obj: Any, flags: int) -> Reduction:
    plan = instances.reduce_structure(obj)
    attributes = plan.state[0] if type(plan.state[0]) is dict else {}
    label, exposed = keras.label(obj, attributes), keras.exposed(obj, attributes)
    keras.before_leaving(obj, attributes)
    state = plan.state, functions.method_traces(obj)
    return Reduction(plan.make, plan.args, _fill_structure, state, flags, label, exposed=exposed)


def _fill_structure(obj: Any, state: tuple[Any, Any]) -> None:
    instances.fill_structure(obj, state[0])
    keras.after_arriving(obj, instances.attributes_of(obj) or {})
    if isinstance(obj, tf.train.Checkpoint):
        tf.train.Checkpoint()  # The first in a process starts a clock that `save` reads.
    if state[1]:
        finish_later(lambda: functions.adopt_method_traces(obj, state[1]))


def _make_wrapper(cls: type) -> Any:
    return cls([] if issubclass(cls, list) else {})


def _fill_wrapper(wrapper: Any, contents: Any) -> None:
    """TensorFlow's tracked list or dict looks into its items, so they must be complete first."""
    setattr(wrapper, _WRAPPERS[type(wrapper).__name__], contents)

    def track() -> None:
        if issubclass(type(wrapper), list):
            vars(wrapper).clear()
        type(wrapper).__init__(wrapper, contents)

    finish_later(track)


def _reduce_strategy(strategy: Any) -> Reduction | None:
    cls = type(strategy)
    if cls.__name__.startswith("_DefaultDistributionStrategy"):
        return Reduction(_default_strategy, (), flags=FROZEN)
    if cls in (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy):
        return Reduction(_make_strategy, (cls, strategy.extended.worker_devices), flags=FROZEN)
    return None


def _default_strategy() -> Any:
    return tf.distribute.get_strategy()


def _make_strategy(cls: Any, devices: tuple[str, ...]) -> Any:
    present = [device.name for device in tf.config.list_logical_devices()]
    if missing := [name for name in devices if not name.endswith(tuple(present))]:
        raise NotTransferable(f"its strategy uses {missing[0]}, which this worker was not given")
    logger = tf.get_logger()
    disabled, logger.disabled = logger.disabled, True  # It said which devices when it was made.
    try:
        return cls(list(devices) if cls is tf.distribute.MirroredStrategy else devices[0])
    finally:
        logger.disabled = disabled
