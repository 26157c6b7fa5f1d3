"""Chooses how each of TensorFlow's and Keras's objects is transferred."""

import enum
import operator
from typing import Any

import tensorflow as tf

from tfalloc_magic.isolation.frameworks.tensorflow import (
    datasets,
    functions,
    keras_objects,
    kinds,
    randomness,
    summaries,
    variables,
)
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as compat
from tfalloc_magic.isolation.values import handles, instances
from tfalloc_magic.isolation.values.records import (
    FROZEN,
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
    finish_later,
)


def reduce(obj: Any) -> Reduction:
    """Returns the reduction of an instance of a TensorFlow or Keras class, or of a subclass."""
    cls = type(obj)
    if kinds.is_tracked_container(cls):  # Most of a model's objects, so they come first.
        plan = instances.reduce_structure(obj)
        return Reduction(plan.make, plan.args, plan.fill, plan.state, NEEDS_FRAMEWORK)
    if issubclass(cls, tf.Tensor):
        return variables.reduce_tensor(obj)
    if issubclass(cls, tf.io.TFRecordWriter):
        handles.refuse(handles.OPEN_FILE, handles.fails(lambda writer: writer.flush()))(obj)
    if kinds.is_small_value(cls) or issubclass(cls, enum.Enum | BaseException):
        # Building these does not start the context, so a kernel with TensorFlow gets them whole.
        error = issubclass(cls, BaseException)
        plan = instances.reduce(obj) if error else instances.reduce_by_protocol(obj)
        label = Label(cls.__name__, str(obj).partition("\n")[0][:200], error)
        return plan._replace(flags=0 if error else FROZEN, label=label)
    return kinds.parked(cls, _reduce_wrapper(obj) or _reduce_special(obj) or _reduce_instance(obj))


def _reduce_wrapper(obj: Any) -> Reduction | None:
    """Returns the reduction of a proxy. Proxies come first, since they mislead `isinstance`."""
    cls = type(obj)
    name = next(iter(compat.lineage(cls)), None)
    if name == compat.SHOULD_USE_WRAPPER:  # The wrapper only warns of an unused value.
        wrapped = object.__getattribute__(obj, compat.SHOULD_USE_VALUE)
        return Reduction(operator.getitem, ((wrapped,), 0), flags=FROZEN)
    if name == compat.TUPLE_WRAPPER:
        return Reduction(cls, (obj.__wrapped__,))
    if name in compat.WRAPPED_CONTENTS:
        return Reduction(_make_wrapper, (cls,), _fill_wrapper, compat.WRAPPED_CONTENTS[name](obj))
    return None


def _make_wrapper(cls: type) -> Any:
    return cls([] if issubclass(cls, list) else {})


def _fill_wrapper(wrapper: Any, contents: Any) -> None:
    """Fills TensorFlow's tracked list or dict. Tracking looks into the items, so it is last."""
    compat.WRAPPED_CONTENTS[type(wrapper).__name__].set(wrapper, contents)

    def track() -> None:
        if issubclass(type(wrapper), list):
            vars(wrapper).clear()
        type(wrapper).__init__(wrapper, contents)

    finish_later(track)


def _reduce_special(obj: Any) -> Reduction | None:
    """Returns the reduction of an object that stands for something in TensorFlow's runtime."""
    if keras_compat.lineage(type(obj)):
        return None
    return (
        variables.reduce_variable(obj)
        or datasets.reduce(obj)
        or functions.reduce(obj)
        or summaries.reduce(obj)
        or randomness.reduce_generator(obj)
        or variables.reduce_table(obj)
        or _reduce_strategy(obj)
    )


def _reduce_strategy(strategy: Any) -> Reduction | None:
    """Returns the reduction of a distribution strategy that stays on one machine."""
    cls = type(strategy)
    if cls.__name__.startswith(compat.DEFAULT_STRATEGY):
        return Reduction(_default_strategy, (), flags=FROZEN)
    if cls in (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy):
        return Reduction(_make_strategy, (cls, strategy.extended.worker_devices), flags=FROZEN)
    return None


def _default_strategy() -> Any:
    return tf.distribute.get_strategy()


def _make_strategy(cls: Any, devices: tuple[str, ...]) -> Any:
    """Makes the strategy again, if this process has its devices."""
    present = [device.name for device in tf.config.list_logical_devices()]
    if missing := [name for name in devices if not name.endswith(tuple(present))]:
        raise NotTransferable(f"its strategy uses {missing[0]}, which this worker was not given")
    logger = tf.get_logger()
    disabled, logger.disabled = logger.disabled, True  # The strategy has logged its devices once.
    try:
        return cls(list(devices) if cls is tf.distribute.MirroredStrategy else devices[0])
    finally:
        logger.disabled = disabled


def _check_transferable(obj: Any) -> None:
    """Raises for an object that belongs to its process. A spent one is dropped without a notice."""
    for name in compat.lineage(type(obj)):
        if name == compat.RESTORE_STATUS:
            raise AlreadyClosed("it was the status of a finished restore")
        if name == compat.RECORDING.owner and compat.RECORDING(obj) is None:
            raise AlreadyClosed("it was a tape that had been used up")
        if name == compat.SESSION_IS_CLOSED.owner and compat.SESSION_IS_CLOSED(obj):
            raise AlreadyClosed("it was a closed Session")
        if name in compat.NOT_TRANSFERABLE:
            raise NotTransferable(compat.NOT_TRANSFERABLE[name])


def _reduce_instance(obj: Any) -> Reduction:
    """Reduces any other object: as its attributes if possible, or else as it pickles itself."""
    _check_transferable(obj)
    cls = type(obj)
    trackable = compat.TRACKABLE in compat.lineage(cls)
    # The own pickling of a model or a module would lose the objects that it shares with others.
    by_structure = trackable or keras_compat.lineage(cls) or not instances.has_own_pickling(cls)
    if not (by_structure and instances.is_transparent(cls)):
        return instances.reduce(obj)._replace(flags=NEEDS_ALL_PARTS)
    # A model is of use without its summary writer. TensorFlow's inner objects need every part.
    flags = NEEDS_ALL_PARTS if not trackable and cls.__module__.startswith("tensorflow.") else 0
    plan = keras_objects.reduce_structure(obj)
    state = plan.state, functions.method_traces(obj)
    return plan._replace(fill=_fill_instance, state=state, flags=flags)


def _fill_instance(obj: Any, state: tuple[Any, Any]) -> None:
    structure, traces = state
    keras_objects.fill_structure(obj, structure)
    if isinstance(obj, tf.train.Checkpoint):
        tf.train.Checkpoint()  # The first in a process starts a clock that `save` reads.
    if traces:
        finish_later(lambda: functions.restore_method_traces(obj, traces))
