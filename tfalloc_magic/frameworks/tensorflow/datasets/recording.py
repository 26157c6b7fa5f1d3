"""Notes on each Dataset the constructor call that made it.

The note is taken in `__new__`, so it covers every Dataset class, whoever wrote it, and puts no
frame of ours into the traceback of a call that fails. It lives and dies with its Dataset.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.frameworks.patches import Feature, install
from tfalloc_magic.frameworks.tensorflow.functions.graphs import internal
from tfalloc_magic.frameworks.tensorflow.reducers import summaries
from tfalloc_magic.frameworks.tensorflow.state import op_seeds
from tfalloc_magic.notices import notify

CALL = "_tfalloc_call"
SEED_GENERATOR = "_tfalloc_seed_generator"
POSITION = "_tfalloc_position"
_PLAIN = (bool, int, float, str, bytes, type(None), types.FunctionType)

# Each function that a map function reaches, with the plain globals that it saw.
Seen = list[tuple[types.FunctionType, dict[str, Any]]]


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    maker: Any = None  # A function that returns the Dataset; None for its class's constructor.
    seen: Seen = field(default_factory=list)
    prepared: bool = False  # The traced functions among the arguments have their stand-ins.


def record() -> None:  # SHIM: use features.install
    """Starts recording, once TensorFlow is imported. Does not list devices."""
    install(*FEATURES)
    _install(op_seeds.watch)
    _install(summaries.watch)


@functools.cache
def _install(hook: Callable[[], None]) -> None:
    try:
        hook()
    except (AttributeError, ImportError, KeyError) as error:
        notify(f"This TensorFlow has moved a part that values need to travel exactly: {error}")


def _record_calls() -> None:
    base = internal("python.data.ops.dataset_ops").DatasetV2
    eagerly = sys.modules["tensorflow"].executing_eagerly
    initialise = base.__init__

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        dataset: Any = object.__new__(cls)
        if eagerly():
            seen: Seen = []
            for argument in (*args, *kwargs.values()):
                _note_globals(argument, seen)
            if cls.__name__ not in _SOURCES:
                args, kwargs = _copied(args), _copied(kwargs)
            vars(dataset)[CALL] = Call(args, kwargs, seen=seen)
        return dataset

    @functools.wraps(initialise)
    def __init__(dataset: Any, variant_tensor: Any) -> None:
        __tracebackhide__ = True
        initialise(dataset, variant_tensor)
        if type(dataset).__name__ in _SOURCES and CALL in vars(dataset):
            _forget_data(dataset)

    base.__new__, base.__init__ = staticmethod(__new__), __init__


_SOURCES = ("_TensorDataset", "_TensorSliceDataset", "_ListDataset")


def _forget_data(dataset: Any) -> None:
    """A source has its own copy of the data. The caller's may be changed, or deleted for room."""
    tf = sys.modules["tensorflow"]
    specs = tf.nest.flatten(dataset.element_spec)
    if not any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
        call = vars(dataset)[CALL]
        call.args = (None, *call.args[1:])


def source_data(dataset: Any, call: Call) -> tuple[Any, ...]:
    """The call's arguments, with the data that `_forget_data` dropped."""
    kind = type(dataset).__name__
    if kind not in _SOURCES or call.args[0] is not None:
        return call.args
    structure, nest = internal("python.data.util.structure"), internal("python.data.util.nest")
    spec, tensors = dataset.element_spec, dataset._tensors
    if kind == "_ListDataset":
        step = len(nest.flatten(spec))
        starts = range(0, len(tensors), step)
        data = [nest.pack_sequence_as(spec, tensors[start : start + step]) for start in starts]
    else:
        if kind == "_TensorSliceDataset":
            spec = nest.map_structure(lambda one: one._batch(tensors[0].shape[0]), spec)
        data = structure.from_compatible_tensor_list(spec, tensors)
    return (data, *call.args[1:])


def _copied(value: Any) -> Any:
    """Arguments as they are now: the caller may go on to change a list of file names."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(_copied, value))
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    if kind.__name__ == "ndarray":
        return value.copy()
    if kind.__name__ == "Options" and hasattr(value, "merge"):
        return value.merge(kind())
    return value


def _note_globals(function: Any, seen: Seen) -> None:
    if type(function) is not types.FunctionType or function.__module__ != "__main__":
        return
    if any(function is other for other, _ in seen):
        return
    names: set[str] = set()
    codes = [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes.extend(one for one in code.co_consts if isinstance(one, types.CodeType))
    scope = function.__globals__
    values = {name: scope[name] for name in sorted(names & scope.keys()) if _is_plain(scope[name])}
    seen.append((function, values))
    for value in values.values():
        _note_globals(value, seen)


def _is_plain(value: Any) -> bool:
    """Small and immutable, so that remembering it keeps nothing else alive."""
    if type(value) is tuple:
        return len(value) < 20 and all(map(_is_plain, value))
    return type(value) in _PLAIN and sys.getsizeof(value) < 10_000


def from_generator(*args: Any, **kwargs: Any) -> Any:
    return internal("python.data.ops.from_generator_op")._from_generator(*args, **kwargs)


def _record_generators() -> None:
    """The classes behind `from_generator` are given closures over its locks and iterators."""
    module = internal("python.data.ops.from_generator_op")
    make = module._from_generator

    @functools.wraps(make)
    def _from_generator(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        dataset = make(*args, **kwargs)
        if CALL in vars(dataset):
            inner = vars(dataset)[CALL]
            vars(dataset)[CALL] = Call(_copied(args), kwargs, maker=from_generator, prepared=True)
            vars(dataset)[f"{CALL}_inner"] = inner
        return dataset

    module._from_generator = _from_generator


def _keep_seed_generators() -> None:
    """Hands each shuffle the seed generator that it would make itself, and keeps the handle.

    Its epoch can then be read through a shuffle of one element. Through the real one, that takes
    20 seconds for a buffer of a million.
    """
    ops = internal("python.ops.gen_dataset_ops")
    eagerly, make = sys.modules["tensorflow"].executing_eagerly, ops.shuffle_dataset_v3

    @functools.wraps(make)
    def shuffle_dataset_v3(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not eagerly() or not {"seed", "seed2", "reshuffle_each_iteration"} <= kwargs.keys():
            return make(*args, **kwargs)
        reshuffle = kwargs["reshuffle_each_iteration"] in (None, True)
        handle, _ = ops.anonymous_seed_generator(kwargs["seed"], kwargs["seed2"], reshuffle)
        variant = make(*args, **{**kwargs, "seed_generator": handle})
        setattr(variant, SEED_GENERATOR, handle)
        return variant

    ops.shuffle_dataset_v3 = shuffle_dataset_v3


def _count_steps() -> None:
    """TensorFlow cannot save every iterator. For the others, the position is all there is."""
    kind = internal("python.data.ops.iterator_ops").OwnedIterator
    eagerly, step = sys.modules["tensorflow"].executing_eagerly, kind._next_internal

    @functools.wraps(step)
    def _next_internal(iterator: Any) -> Any:
        __tracebackhide__ = True
        element = step(iterator)
        state = vars(iterator)
        position = state.get(POSITION, 0)
        state[POSITION] = position + 1 if position is not None and eagerly() else None
        return element

    kind._next_internal = _next_internal


FEATURES = tuple(
    Feature("Datasets may not be transferred exactly", (), functools.partial(_install, hook))
    for hook in (_record_calls, _record_generators, _keep_seed_generators, _count_steps)
)
