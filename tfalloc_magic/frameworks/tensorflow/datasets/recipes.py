"""Transfers a Dataset as the constructor call that made it, whose arguments are the earlier steps.

The call is made again when the Dataset is first used, with the seeds that it first drew and its
functions as they were first traced. Then a shuffle gets back its epoch, and a cache its contents.
"""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tfalloc_magic.frameworks.patches import install
from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat import data as compat
from tfalloc_magic.frameworks.tensorflow.datasets import checkpoints, graph, map_functions
from tfalloc_magic.frameworks.tensorflow.datasets.map_functions import calling_graphs, tracing_again
from tfalloc_magic.frameworks.tensorflow.datasets.recording import (
    CALL,
    FEATURES,
    Call,
    pinned_seeds,
)
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import MissingName
from tfalloc_magic.transfer.records import Label, NotTransferable, Reduction

CACHE_LIMIT = 1 << 30
"""The most bytes of an in-memory cache that are transferred."""

_RECIPE = "_tfalloc_recipe"
_ORDER_LOST = (
    "A shuffled Dataset starts its sequence of orders again, as this TensorFlow does not tell "
    "where it was. Use `keep` to continue it."
)
_STATE_LOST = (
    "A Dataset's shuffle or cache starts anew, since this TensorFlow cannot read the state that "
    "the other one wrote."
)
_CACHE_LOST = (
    "A Dataset's in-memory cache was too large to transfer. It is filled again, and what is "
    "random before it is drawn again. Use `keep`, or `.cache(filename)`."
)


@dataclass(frozen=True)
class _Recipe:
    """All that is fixed once a step is made, or once its cache is full."""

    call: Call
    detail: str
    """What its label shows, which a pending Dataset could tell only by being built."""
    seeds: tuple[int, int] | None = None
    digests: list[str] | None = None
    """What its functions froze, if any of them must be traced again."""
    cache: checkpoints.Checkpoint | None = None
    notice: str | None = None
    """What to tell the user when it is built."""


def reduce_dataset(dataset: Any) -> Reduction:
    """Returns the reduction of one step. The steps before it are values of their own."""
    attributes = lazy.public_attributes(dataset)
    recipe, epoch = lazy.pending_arguments(dataset) or _read(dataset)
    reduction = lazy.reduce(dataset, _build, (recipe, epoch), attributes)
    if recipe.call.factory is graph.rebuild:  # Its own class would need its own arguments.
        reduction = reduction._replace(args=(compat.VARIANT_DATASET(),))
    return reduction._replace(label=Label("Dataset", recipe.detail))


def varies(dataset: Any) -> bool:
    """Returns whether one step may give something else on its next iteration."""
    if CALL not in vars(dataset) and _RECIPE not in vars(dataset):
        return False
    recipe = _recipe_of(dataset)
    if compat.reshuffles(dataset) or recipe.seeds == (0, 0):
        return True
    # Python code may do anything, and a captured variable may be assigned.
    return bool(recipe.digests or recipe.call.factory) or any(
        saved.has_random_ops or any(name == "handle" for _, name in saved.captures)
        for saved in map_functions.graphs_of(recipe.call)
    )


def has_seeded_ops(dataset: Any) -> bool:
    """Returns whether the functions of a step that has been transferred have seeded random ops."""
    recipe = vars(dataset).get(_RECIPE)
    return bool(recipe) and any(one.has_seeded_ops for one in map_functions.graphs_of(recipe.call))


def _read(dataset: Any) -> tuple[_Recipe, checkpoints.Epoch | None]:
    """Returns the recipe of a step that is built, and the epoch if it is a shuffle."""
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        raise NotTransferable("it belongs to a graph: make it again in the cell that uses it")
    recipe = _recipe_of(dataset)
    if recipe.call.factory is graph.rebuild:
        return recipe, None
    try:
        if checkpoints.has_epochs(dataset):
            return recipe, checkpoints.read_epoch(dataset)
        if recipe.cache is None and recipe.notice is None and _has_unique_cache(dataset):
            recipe = replace(recipe, cache=checkpoints.read_cache(dataset, CACHE_LIMIT))
    except checkpoints.TooLarge:
        recipe = replace(recipe, notice=_CACHE_LOST)
    except MissingName as error:
        return replace(recipe, notice=f"{error}, so a shuffle or a cache starts anew."), None
    except (LookupError, tf.errors.OpError):
        return replace(recipe, notice=_ORDER_LOST), None
    vars(dataset)[_RECIPE] = recipe  # A full cache never changes, so it is read only once.
    return recipe, None


def _recipe_of(dataset: Any) -> _Recipe:
    """Returns the step's recipe, which is kept so that an unchanged step encodes the same."""
    if _RECIPE not in vars(dataset):
        vars(dataset)[_RECIPE] = _new_recipe(dataset)
    recipe: _Recipe = vars(dataset)[_RECIPE]
    return recipe


def _new_recipe(dataset: Any) -> _Recipe:
    """Returns a recipe that repeats the step's call if it can, and otherwise loads its graph."""
    detail, call = f"of {dataset.element_spec}", vars(dataset).get(CALL)
    if call and call.factory:
        return _Recipe(call, detail)
    if call and not any(map(_is_handle, map_functions.arguments_of(call))):
        with contextlib.suppress(MissingName):  # The graph says what it loses, if anything.
            if compat.is_source(dataset) and call.args and call.args[0] is None:
                call = replace(call, args=(compat.source_data(dataset), *call.args[1:]))
            call, seeds = map_functions.with_graphs(dataset, call), compat.seeds(dataset)
            if seeds == (0, 0) and compat.keeps_its_order(dataset):
                seeds = checkpoints.drawn_seeds(dataset)  # A split by `take` and `skip` needs them.
            digests = map_functions.digests(dataset) if map_functions.is_retraced(call) else None
            return _Recipe(call, detail, seeds, digests)
    return _Recipe(graph.serialize(dataset), detail)


def _is_handle(argument: Any) -> bool:
    """Returns whether it is a variant or a resource, which means nothing in another process."""
    return isinstance(argument, tf.Tensor) and not argument.dtype.is_numpy_compatible


def _has_unique_cache(dataset: Any) -> bool:
    """Returns whether it is an in-memory cache that would not fill with the same elements again."""
    return compat.caches_in_memory(dataset) and any(map(varies, checkpoints.upstream(dataset)))


def _build(dataset: Any, recipe: _Recipe, epoch: checkpoints.Epoch | None) -> None:
    """Calls the step's constructor again, in place, and restores what the step remembered."""
    install(*FEATURES)  # A value may be built where the extension is not loaded.
    call = recipe.call
    _build_inputs(call)
    if call.factory:
        call = call.factory(*call.args, **call.kwargs)
    runs_user_code = recipe.digests or not type(dataset).__module__.startswith("tensorflow.")
    mode = tracing_again(call.globals) if runs_user_code else calling_graphs()
    pin = pinned_seeds.set(recipe.seeds)
    try:
        with mode:
            type(dataset).__init__(dataset, *call.args, **call.kwargs)
    finally:
        pinned_seeds.reset(pin)
    if recipe.digests:
        map_functions.check_digests(dataset, call, recipe.digests)
    if recipe.notice:
        notify(recipe.notice)
    if recipe.seeds and compat.seeds(dataset) != recipe.seeds:
        notify("A shuffled Dataset has other seeds than it first drew. Use `keep` to hold them.")
    _set_state(dataset, recipe, epoch)


@lazy.updater_for(_build)
def _set_state(dataset: Any, recipe: _Recipe, epoch: checkpoints.Epoch | None) -> None:
    """Restores a shuffle's epoch or a cache's contents."""
    vars(dataset)[_RECIPE] = replace(recipe, notice=None)
    try:
        if epoch is not None:
            checkpoints.write_epoch(dataset, epoch)
        if recipe.cache is not None:
            checkpoints.write_cache(dataset, recipe.cache)
    except (LookupError, MissingName, tf.errors.OpError):
        notify(_STATE_LOST)


def _build_inputs(call: Call) -> None:
    """Builds the earliest step first, as recursion would not reach the start of a long pipeline."""
    stack = _pending_inputs(call)
    while stack:
        pending = lazy.pending_arguments(stack[-1])
        if pending and (inputs := _pending_inputs(pending[0].call)):
            stack.extend(inputs)
        else:
            lazy.build_now(stack.pop())


def _pending_inputs(call: Call) -> list[Any]:
    """Returns the Datasets among a call's arguments that have not been built."""
    datasets = (one for one in map_functions.arguments_of(call) if isinstance(one, tf.data.Dataset))
    return list(filter(lazy.pending_arguments, datasets))
