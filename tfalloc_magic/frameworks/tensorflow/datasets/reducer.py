"""Carries tf.data Datasets and their iterators.

A Dataset travels as the constructor call that made it, whose arguments are the Datasets before it.
The call is made again when the Dataset is first used, with the seeds that it first drew and its
functions as they were first traced. Then a shuffle gets back its epoch, and a cache its contents.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow.datasets import checkpoints as state
from tfalloc_magic.frameworks.tensorflow.datasets import graph
from tfalloc_magic.frameworks.tensorflow.datasets import map_functions as functions
from tfalloc_magic.frameworks.tensorflow.datasets.recording import (
    CALL,
    POSITION,
    Call,
    record,
    source_data,
)
from tfalloc_magic.frameworks.tensorflow.functions.graphs import internal
from tfalloc_magic.notices import notify
from tfalloc_magic.transfer.records import Label, NotTransferable, Reduction
from tfalloc_magic.transfer.reducers.instances import from_protocol

__all__ = ["describe", "record", "reduce"]

CACHE_LIMIT = 1 << 30
ITERATOR_LIMIT = 1 << 28

_HOME = "tensorflow.python.data.ops.dataset_ops"
_RECIPE = "_tfalloc_recipe"


@dataclass(frozen=True)
class _Recipe:
    """All that is fixed once a Dataset is made, or once its cache is full."""

    call: Call
    summary: str
    seeds: tuple[int, int] | None = None
    digest: list[str] | None = None
    cache: state.Checkpoint | None = None
    notice: str | None = None


def reduce(value: Any) -> Any:
    home = sys.modules.get(_HOME)
    if home is None:
        return NotImplemented
    if isinstance(value, home.DatasetV2):
        return _reduce_dataset(value)
    if isinstance(value, home.iterator_ops.OwnedIterator):
        return _reduce_iterator(value)
    if isinstance(value, home.NumpyIterator):
        return _numpy_iterator, (value._iterator, value._dataset)
    if isinstance(value, home.options_lib.Options):
        return _options, (value._to_proto().SerializeToString(deterministic=True),)
    return NotImplemented


def describe(value: Any) -> str | None:
    """A few words for a placeholder, without building the value."""
    home = sys.modules.get(_HOME)
    if home is None or not isinstance(value, home.DatasetV2):
        return None
    waiting = lazy.waiting_arguments(value)
    return waiting[0].summary if waiting else f"Dataset of {value.element_spec}"


def _options(data: bytes) -> Any:
    options = sys.modules["tensorflow"].data.Options()
    options._from_proto(type(options._to_proto()).FromString(data))
    return options


def _reduce_dataset(dataset: Any) -> Any:
    attributes = lazy.public_attributes(dataset)
    if loaded := _loaded(dataset, attributes):
        return loaded
    if sys.modules["tensorflow"].is_symbolic_tensor(dataset._variant_tensor):
        raise NotTransferable("it belongs to a graph: make it again in the cell that uses it")
    recipe = _recipe_of(dataset)
    if recipe.call.maker is graph.rebuild:
        shell, _, *rest = lazy.reduction(dataset, _build, (recipe, None), attributes)
        return shell, (sys.modules[_HOME]._VariantDataset,), *rest
    epoch = None
    try:
        if state.has_epochs(dataset):
            epoch = state.read_epoch(dataset)
        elif _may_hold_unique_data(dataset) and recipe.cache is None and recipe.notice is None:
            recipe = vars(dataset)[_RECIPE] = _with_cache(dataset, recipe)
    except (LookupError, _op_error()):
        recipe = dataclasses.replace(recipe, notice=_ORDER_LOST)
    return lazy.reduction(dataset, _build, (recipe, epoch), attributes)


_ORDER_LOST = (
    "A shuffled Dataset starts its sequence of orders again, as this TensorFlow does not tell "
    "where it was. Use `keep` to continue it."
)


def _recipe_of(dataset: Any) -> _Recipe:
    if _RECIPE not in vars(dataset):
        vars(dataset)[_RECIPE] = _new_recipe(dataset)
    recipe: _Recipe = vars(dataset)[_RECIPE]
    return recipe


def _new_recipe(dataset: Any) -> _Recipe:
    summary = describe(dataset) or ""
    call = vars(dataset).get(CALL)
    if call is None or _wraps_a_variant(call):
        data, notice = graph.serialize(dataset)
        arguments = data, dataset.element_spec, notice
        return _Recipe(Call(arguments, {}, graph.rebuild, prepared=True), summary)
    call = dataclasses.replace(call, args=source_data(dataset, call))
    if not call.prepared:
        call = functions.prepare(dataset, call)
    seeds = state.seeds_of(dataset)
    if seeds == (0, 0) and vars(dataset).get("_reshuffle_each_iteration") is False:
        # A split by `take` and `skip` relies on this one order.
        seeds = state.drawn_seeds(dataset)
    digest = functions.digest(dataset) if functions.is_retraced(call) else None
    return _Recipe(call, summary, seeds, digest)


def _wraps_a_variant(call: Call) -> bool:
    tf = sys.modules["tensorflow"]
    return any(
        isinstance(argument, tf.Tensor) and not argument.dtype.is_numpy_compatible
        for argument in functions.arguments_of(call)
    )


def _may_hold_unique_data(dataset: Any) -> bool:
    """Whether it is an in-memory cache that would not be filled with the same elements again."""
    if type(dataset).__name__ != "CacheDataset" or dataset._filename.numpy():
        return False
    return any(map(_varies, state.upstream(dataset)))


def _varies(dataset: Any) -> bool:
    """Whether this step may give something else on its next iteration."""
    if CALL not in vars(dataset) and _RECIPE not in vars(dataset):
        return False
    recipe = _recipe_of(dataset)
    if state.reshuffles(dataset) or recipe.seeds == (0, 0):
        return True
    return bool(recipe.digest or recipe.call.maker) or any(
        trace.random or any(at == "handle" for _, at in trace.captures)
        for trace in _traces(recipe.call)
    )


def _traces(call: Call) -> list[Any]:
    return [one.trace for one in functions.arguments_of(call) if isinstance(one, functions.StandIn)]


def _with_cache(dataset: Any, recipe: _Recipe) -> _Recipe:
    try:
        return dataclasses.replace(recipe, cache=state.read_cache(dataset, CACHE_LIMIT))
    except state.TooLarge:
        notice = (
            "A Dataset's in-memory cache was too large to travel. It is filled again, and what is "
            "random before it is drawn again. Use `keep`, or `.cache(filename)`."
        )
        return dataclasses.replace(recipe, notice=notice)


def _build(dataset: Any, recipe: _Recipe, epoch: state.Epoch | None) -> None:
    record()
    _build_sources(recipe.call)
    call = recipe.call
    if call.maker is not None:
        made = call.maker(*call.args, **call.kwargs)
        call = vars(made).get(f"{CALL}_inner") or vars(made)[CALL]
    runs_user_code = recipe.digest or not type(dataset).__module__.startswith("tensorflow.")
    tracing = functions.globals_as_seen(call.seen) if runs_user_code else functions.as_graphs()
    with tracing, _pinned(recipe.seeds):
        type(dataset).__init__(dataset, *call.args, **call.kwargs)
    if recipe.digest:
        functions.check(dataset, recipe.digest)
    if recipe.notice:
        notify(recipe.notice)
    _set_state(dataset, recipe, epoch)


@lazy.updater_for(_build)
def _set_state(dataset: Any, recipe: _Recipe, epoch: state.Epoch | None) -> None:
    vars(dataset)[_RECIPE] = dataclasses.replace(recipe, notice=None)
    try:
        if epoch is not None:
            state.write_epoch(dataset, epoch)
        if recipe.cache is not None:
            state.write_cache(dataset, recipe.cache)
    except (LookupError, _op_error()):
        notify(
            "A Dataset's shuffle or cache starts anew, since this TensorFlow cannot read the "
            "state that the other one wrote."
        )


def _build_sources(call: Call) -> None:
    """Builds the earliest first, as recursion would not reach the start of a long pipeline."""
    stack = _waiting_sources(call)
    while stack:
        waiting = lazy.waiting_arguments(stack[-1])
        if waiting and (sources := _waiting_sources(waiting[0].call)):
            stack.extend(sources)
        else:
            lazy.build_now(stack.pop())


def _waiting_sources(call: Call) -> list[Any]:
    kind = sys.modules[_HOME].DatasetV2
    given = functions.arguments_of(call)
    return [one for one in given if isinstance(one, kind) and lazy.waiting_arguments(one)]


@contextlib.contextmanager
def _pinned(seeds: tuple[int, int] | None) -> Iterator[None]:
    """Makes a constructor draw these seeds. No argument can: it would be mixed with the global."""
    tf, module = sys.modules["tensorflow"], internal("python.data.util.random_seed")
    draw = module.get_seed
    if seeds is not None:
        module.get_seed = lambda _: tuple(tf.constant(seed, tf.int64) for seed in seeds)
    try:
        yield
    finally:
        module.get_seed = draw


def _numpy_iterator(iterator: Any, dataset: Any) -> Any:
    made = object.__new__(sys.modules[_HOME].NumpyIterator)
    made._iterator, made._dataset = iterator, dataset
    return made


def _reduce_iterator(iterator: Any) -> Any:
    if loaded := _loaded(iterator, {}):
        return loaded
    dataset, position = vars(iterator).get("_dataset"), vars(iterator).get(POSITION, 0)
    advice = "make it again in the cell that uses it, or use `keep`"
    if dataset is None:
        raise NotTransferable(f"this iterator was made in a tf.function: {advice}")
    try:
        checkpoint = state.save(iterator, ITERATOR_LIMIT)
    except (state.TooLarge, _op_error()):
        checkpoint = None
        if position is None:
            raise NotTransferable(f"this iterator's position is not known: {advice}") from None
    return lazy.reduction(iterator, _build_iterator, (dataset, checkpoint, position), {})


def _build_iterator(
    iterator: Any, dataset: Any, checkpoint: state.Checkpoint | None, position: int | None
) -> None:
    steps = state.upstream(dataset)
    with state.epochs_untouched(dataset):
        type(iterator).__init__(iterator, dataset)
        if checkpoint is not None:
            try:
                state.load(iterator, checkpoint)
            except _op_error():
                checkpoint = None
        if checkpoint is None:
            with functions.globals_as_seen([]), contextlib.suppress(StopIteration):
                for _ in range(position or 0):
                    next(iterator)
    vars(iterator)[POSITION] = position
    if checkpoint is None and (position is None or any(map(_varies, steps))):
        notify(
            f"An iterator could not be saved, so it started again and skipped {position or 0} "
            "elements. If its Dataset is random, what follows differs. Use `keep` to continue it."
        )
    elif any(
        trace.seeded
        for step in steps
        if _RECIPE in vars(step)
        for trace in _traces(_recipe_of(step).call)
    ):
        notify(
            "An iterator goes on from where it was, but the seeded random ops in its Dataset's "
            "functions start their sequence again. Use `keep` to continue them."
        )


@lazy.updater_for(_build_iterator)
def _move_iterator(
    iterator: Any, dataset: Any, checkpoint: state.Checkpoint | None, position: int | None
) -> None:
    """Keeps its resource where that is possible, since a traced function may have captured it."""
    if checkpoint is not None:
        with state.epochs_untouched(dataset), contextlib.suppress(_op_error()):
            state.load(iterator, checkpoint)
            vars(iterator)[POSITION] = position
            return
    _build_iterator(iterator, dataset, None, position)


def _op_error() -> Any:
    return sys.modules["tensorflow"].errors.OpError


def _loaded(value: Any, attributes: dict[str, Any]) -> Any:
    plan = lazy.reduce_pending(value, attributes)
    return plan and lazy.as_tuple(plan)


def reduce_dataset_object(value: Any) -> Reduction | None:
    """Returns the labelled reduction of a value that this package handles, and otherwise None."""
    if (parts := reduce(value)) is NotImplemented:
        return None
    kind, _, detail = (describe(value) or lazy.real_class(value).__name__).partition(" ")
    return from_protocol(parts)._replace(label=Label(kind, detail))
