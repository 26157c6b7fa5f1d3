"""Patches tf.data to record what a Dataset and its iterators do not remember.

The main record is the constructor call that made each Dataset. It is taken in `__new__`, so it
covers every Dataset class, whoever wrote it, and puts no frame of ours into the traceback of a call
that fails. The record is an attribute of its Dataset: in a table of ours, a record whose arguments
lead back to the Dataset would keep both alive.

Importing this module does not import TensorFlow, and installing `FEATURES` lists no devices.
"""

import inspect
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as compat
from tfalloc_magic.system.patches import Feature, Patch, around
from tfalloc_magic.system.private_names import MissingName

CALL = "_tfalloc_call"
"""The attribute of a Dataset that holds its `Call`."""
SEED_GENERATOR = "_tfalloc_seed_generator"
"""The attribute of a shuffle's variant tensor that holds its seed generator."""
_PLAIN = (bool, int, float, str, bytes, type(None), types.FunctionType)

positions: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""How many elements each iterator has given, if that is known."""
pinned_seeds: ContextVar[tuple[int, int] | None] = ContextVar("pinned_seeds", default=None)
"""The seeds for a constructor to draw. An argument would be mixed with the global seed."""

Globals = Sequence[tuple[types.FunctionType, dict[str, Any]]]
"""Each notebook function that some arguments reach, with the plain globals that it named."""


@dataclass
class Call:
    """The call that made a Dataset."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    globals: Globals = ()
    factory: Callable[..., "Call"] | None = None
    """Turns the arguments into the constructor's. None if they are the constructor's already."""


def _eagerly() -> Any:
    return sys.modules["tensorflow"].executing_eagerly()


def _recording_new(original: Any) -> Any:
    """Returns a `__new__` that records its arguments."""
    if original is not object.__new__:  # A `__new__` of TensorFlow's would be bypassed.
        raise MissingName(compat.DATASET_NEW)
    base = compat.DATASET_NEW.owner()[0]

    def __new__(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (inherited := super(base, cls).__new__) is not original:  # A mixin has its own.
            return inherited(cls, *args, **kwargs)
        dataset = original(cls)
        # A subclass's own `__new__` does not pass the arguments on.
        if _eagerly() and cls.__new__ is __new__:
            found = _globals_of([*args, *kwargs.values()])
            if not compat.is_source(dataset):
                args, kwargs = _snapshot(args), _snapshot(kwargs)
            vars(dataset)[CALL] = Call(args, kwargs, found)
        return dataset

    # `inspect` takes a class's signature from its `__new__`, if it has one.
    vars(__new__)["__signature__"] = inspect.signature(base.__init__)
    return staticmethod(__new__)


def _release_data(initialise: Any, dataset: Any, /, *args: Any, **kwargs: Any) -> None:
    """Drops a source's data from its call: the caller may change it, or delete it to make room."""
    __tracebackhide__ = True
    initialise(dataset, *args, **kwargs)
    if (call := vars(dataset).get(CALL)) and call.args and compat.is_source(dataset):
        tf = sys.modules["tensorflow"]
        # Datasets among the data stay, as only their variant tensors could be read back.
        specs = tf.nest.flatten(dataset.element_spec)
        if not any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
            call.args = (None, *call.args[1:])


def _snapshot(value: Any) -> Any:
    """Returns arguments as they are now: the caller may go on to change a list of file names."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls(map(_snapshot, value))
    if cls is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if cls.__name__ == "ndarray":
        return value.copy()
    if cls.__name__ == "Options" and hasattr(value, "merge"):
        return value.merge(cls())
    return value


def _globals_of(values: list[Any]) -> Globals:
    """Returns the plain globals that the notebook's functions among `values` name, in any depth."""
    found: dict[types.FunctionType, dict[str, Any]] = {}
    for value in values:  # Both lists grow as they are read.
        if type(value) is types.FunctionType and value.__module__ == "__main__":
            if value in found:
                continue
            codes, scope = [value.__code__], value.__globals__
            for code in codes:
                codes.extend(one for one in code.co_consts if isinstance(one, types.CodeType))
            names = sorted({name for code in codes for name in code.co_names} & scope.keys())
            found[value] = {name: scope[name] for name in names if _is_plain(scope[name])}
            values.extend(found[value].values())
    return list(found.items())


def _is_plain(value: Any) -> bool:
    """Returns whether a value is small and immutable, so that keeping it keeps nothing else."""
    if type(value) is tuple:
        return len(value) < 20 and all(map(_is_plain, value))
    return type(value) in _PLAIN and sys.getsizeof(value) < 10_000


def _record_generator(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Records `from_generator` as one call, since its steps hold closures over its locks."""
    __tracebackhide__ = True
    dataset = make(*args, **kwargs)
    if CALL in vars(dataset):
        vars(dataset)[CALL] = Call(_snapshot(args), kwargs, factory=_from_generator)
    return dataset


def _from_generator(*args: Any, **kwargs: Any) -> Any:
    """Calls `from_generator` without the patch, and returns the call that made its last step."""
    if call := vars(inspect.unwrap(compat.FROM_GENERATOR())(*args, **kwargs)).get(CALL):
        return call
    raise MissingName(compat.DATASET_NEW)


_SHUFFLE_PARAMETERS = ("seed", "seed2", "reshuffle_each_iteration", "seed_generator")


def _keep_seed_generator(shuffle: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hands a shuffle the seed generator that it would make itself, and keeps the handle.

    Its epoch can then be read through a shuffle of one element. Through the real one, that takes
    20 seconds for a buffer of a million.
    """
    __tracebackhide__ = True
    if not _eagerly() or not kwargs.keys() >= {*_SHUFFLE_PARAMETERS}:
        return shuffle(*args, **kwargs)
    reshuffle = kwargs["reshuffle_each_iteration"] in (None, True)  # None is the op's default.
    handle, _ = compat.NEW_SEED_GENERATOR()(kwargs["seed"], kwargs["seed2"], reshuffle)
    variant = shuffle(*args, **{**kwargs, "seed_generator": handle})
    setattr(variant, SEED_GENERATOR, handle)
    return variant


def _draw_seeds(get_seed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the pinned seeds while a Dataset is made again, and otherwise TensorFlow's."""
    __tracebackhide__ = True
    if seeds := pinned_seeds.get():
        tf = sys.modules["tensorflow"]
        return tuple(tf.constant(seed, tf.int64) for seed in seeds)
    return get_seed(*args, **kwargs)


def _start_count(create: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Starts counting a new iterator's steps, as TensorFlow cannot save every iterator."""
    __tracebackhide__ = True
    positions[iterator] = 0
    return create(iterator, *args, **kwargs)


def _count_step(step: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Counts one step. After one in a trace the position is unknown, since a graph runs unseen."""
    __tracebackhide__ = True
    element = step(iterator, *args, **kwargs)
    if not _eagerly():
        positions.pop(iterator, None)
    elif iterator in positions:
        positions[iterator] += 1
    return element


def _forget_positions() -> bool:
    """Makes it safe to stop counting, after which the positions would go stale."""
    positions.clear()
    return True


FEATURES = (
    Feature(
        "Datasets are transferred as graphs, without their Python code, epochs and caches",
        [Patch(compat.DATASET_NEW, _recording_new), around(compat.DATASET_INIT, _release_data)],
        # After `del cls.__new__`, CPython passes the arguments to `object.__new__`, which raises.
        removable=lambda: False,
    ),
    Feature(
        "Datasets from `from_generator` may not be transferred",
        [around(compat.FROM_GENERATOR, _record_generator)],
        removable=lambda: False,  # The generator's inner steps would still be recorded.
    ),
    Feature(
        "transferring a shuffled Dataset with a large buffer is slow",
        [around(compat.SHUFFLE_OP, _keep_seed_generator, *_SHUFFLE_PARAMETERS)],
        check=compat.NEW_SEED_GENERATOR,
    ),
    Feature(
        "a shuffled Dataset may get other seeds in each worker",
        [around(compat.GET_SEED, _draw_seeds)],
    ),
    Feature(
        "an iterator that TensorFlow cannot save is not transferred",
        [around(compat.CREATE_ITERATOR, _start_count), around(compat.NEXT_ELEMENT, _count_step)],
        removable=_forget_positions,
    ),
)
