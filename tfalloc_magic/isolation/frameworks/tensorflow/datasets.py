"""Transfers tf.data's Datasets, iterators and Options.

A Dataset is one *step* of a pipeline. It goes as a *recipe*: the constructor call that made it (see
`recording`), whose arguments are the earlier steps. The call is made again when the Dataset is
first used, with the seeds that it first drew and its functions as they were first traced. Then a
shuffle gets back its epoch, and a cache its contents.
"""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tfalloc_magic.isolation.frameworks.tensorflow import checkpoints, graphs, lazy, recording
from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as compat
from tfalloc_magic.isolation.frameworks.tensorflow.recording import CALL, Call, Globals, positions
from tfalloc_magic.isolation.values.records import Label, NotTransferable, Reduction
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.patches import install
from tfalloc_magic.system.private_names import MissingName, optional


def reduce(value: Any) -> Reduction | None:
    """Returns the reduction of a Dataset, an iterator or Options, and None for any other value."""
    if isinstance(value, tf.data.Dataset):
        return _reduce_dataset(value)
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


# Recipes.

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
    """What the step's label shows, which a pending Dataset could tell only by being built."""
    seeds: tuple[int, int] | None = None
    digests: list[str] | None = None
    """What the step's functions froze, if any of them must be traced again."""
    cache: checkpoints.Checkpoint | None = None
    notice: str | None = None
    """What to tell the user when the step is built."""


def _reduce_dataset(dataset: Any) -> Reduction:
    """Returns the reduction of one step. The steps before it are values of their own."""
    attributes = lazy.public_attributes(dataset)
    recipe, epoch = lazy.pending_arguments(dataset) or _read(dataset)
    reduction = lazy.reduce(dataset, _build, (recipe, epoch), attributes)
    if recipe.call.factory is _load_graph:  # The step's class needs other arguments.
        reduction = reduction._replace(args=(compat.VARIANT_DATASET(),))
    return reduction._replace(label=Label("Dataset", recipe.detail))


def _varies(dataset: Any) -> bool:
    """Returns whether one step may give something else on its next iteration."""
    if CALL not in vars(dataset) and _RECIPE not in vars(dataset):
        return False
    recipe = _recipe_of(dataset)
    if compat.reshuffles(dataset) or recipe.seeds == (0, 0):
        return True
    # Python code may do anything, and a captured variable may be assigned.
    return bool(recipe.digests or recipe.call.factory) or any(
        saved.has_random_ops or any(name == "handle" for _, name in saved.captures)
        for saved in _graphs_of(recipe.call)
    )


def _has_seeded_ops(dataset: Any) -> bool:
    """Returns whether the functions of a step that has been transferred have seeded random ops."""
    recipe = vars(dataset).get(_RECIPE)
    return bool(recipe) and any(one.has_seeded_ops for one in _graphs_of(recipe.call))


def _read(dataset: Any) -> tuple[_Recipe, checkpoints.Epoch | None]:
    """Returns the recipe of a step that is built, and the epoch if it is a shuffle."""
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        raise NotTransferable("it belongs to a graph: make it again in the cell that uses it")
    recipe = _recipe_of(dataset)
    if recipe.call.factory is _load_graph:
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
    if call and not any(map(_is_handle, _arguments_of(call))):
        with contextlib.suppress(MissingName):  # The graph says what it loses, if anything.
            if compat.is_source(dataset) and call.args and call.args[0] is None:
                call = replace(call, args=(compat.source_data(dataset), *call.args[1:]))
            call, seeds = _with_graphs(dataset, call), compat.seeds(dataset)
            if seeds == (0, 0) and compat.keeps_its_order(dataset):
                seeds = checkpoints.drawn_seeds(dataset)  # A split by `take` and `skip` needs them.
            digests = _digests_of(dataset) if _is_retraced(call) else None
            return _Recipe(call, detail, seeds, digests)
    return _Recipe(_call_from_graph(dataset), detail)


def _is_handle(argument: Any) -> bool:
    """Returns whether the argument is a variant or resource, which only this process can use."""
    return isinstance(argument, tf.Tensor) and not argument.dtype.is_numpy_compatible


def _has_unique_cache(dataset: Any) -> bool:
    """Returns whether the step is an in-memory cache that would fill with other elements."""
    return compat.caches_in_memory(dataset) and any(map(_varies, checkpoints.upstream(dataset)))


def _build(dataset: Any, recipe: _Recipe, epoch: checkpoints.Epoch | None) -> None:
    """Calls the step's constructor again, in place, and restores what the step remembered."""
    install(*recording.FEATURES)  # A value may be built where the extension is not loaded.
    call = recipe.call
    _build_inputs(call)
    if call.factory:
        call = call.factory(*call.args, **call.kwargs)
    runs_user_code = recipe.digests or not type(dataset).__module__.startswith("tensorflow.")
    mode = _tracing_again(call.globals) if runs_user_code else _calling_graphs()
    pin = recording.pinned_seeds.set(recipe.seeds)
    try:
        with mode:
            type(dataset).__init__(dataset, *call.args, **call.kwargs)
    finally:
        recording.pinned_seeds.reset(pin)
    if recipe.digests:
        _check_digests(dataset, call, recipe.digests)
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
    datasets = (one for one in _arguments_of(call) if isinstance(one, tf.data.Dataset))
    return list(filter(lazy.pending_arguments, datasets))


# The functions of `map`, `filter` and the rest go as the graphs that they were first traced to. A
# function whose graph cannot be saved is traced again under the globals that it first saw, and a
# digest tells whether it froze the same values.


@dataclass(eq=False)
class GraphFunction:
    """Takes a function's place when its Dataset is made again, and calls its first trace."""

    graph: graphs.SavedGraph
    input_spec: Any
    output_spec: Any

    autograph_info__ = None  # Tells AutoGraph to leave it alone.

    def __call__(self, *args: Any) -> Any:
        # tf.data unpacks an element that is a tuple, and passes any other as one argument.
        element = args if type(self.input_spec) is tuple else args[0]
        outputs = self.graph.call(compat.TO_TENSORS()(self.input_spec, element))
        return compat.FROM_TENSORS()(self.output_spec, outputs)


def _with_graphs(dataset: Any, call: Call) -> Call:
    """Returns the call with a `GraphFunction` for each function whose graph can be saved."""
    retraced: list[Any] = []

    def as_graph(argument: Any) -> Any:
        if functions := _reducer_functions(argument):
            return type(argument)(*map(as_graph, functions))
        wrapper = next((one for one in wrappers if compat.wraps(one, argument)), None)
        if wrapper is None:
            return argument
        wrappers.remove(wrapper)  # A function that is given twice is traced twice.
        compat.TO_TENSORS(), compat.FROM_TENSORS()  # Without these, its graph could not be called.
        # The legacy functions of TensorFlow 1 have no graph.
        if hasattr(wrapper.function, "graph") and (graph := graphs.save(wrapper.function)):
            return GraphFunction(graph, compat.INPUT_STRUCTURE(wrapper), wrapper.output_structure)
        retraced.append(argument)
        return argument

    with optional(graphs.RETRACED, notify):
        wrappers = _wrappers(dataset) if any(map(callable, _arguments_of(call))) else []
        args = tuple(map(as_graph, call.args))
        kwargs = {name: as_graph(argument) for name, argument in call.kwargs.items()}
        return Call(args, kwargs, call.globals if retraced else ())
    return call


def _arguments_of(call: Call) -> list[Any]:
    """Returns a call's arguments, and the functions inside them."""
    given = [*call.args, *call.kwargs.values()]
    return given + [function for one in given for function in _reducer_functions(one)]


def _graphs_of(call: Call) -> list[graphs.SavedGraph]:
    """Returns the graphs that have replaced a call's functions."""
    return [one.graph for one in _arguments_of(call) if isinstance(one, GraphFunction)]


def _is_retraced(call: Call) -> bool:
    """Returns whether calling the constructor again traces any of the user's Python functions."""
    return call.factory is None and any(
        callable(one) and not isinstance(one, GraphFunction | type) for one in _arguments_of(call)
    )


def _digests_of(dataset: Any) -> list[str]:
    """Returns a digest of what each of a step's functions froze."""
    with optional(graphs.RETRACED, notify):
        return [graphs.constants_digest(wrapper.function) for wrapper in _wrappers(dataset)]
    return [""]


def _check_digests(dataset: Any, call: Call, expected: list[str]) -> None:
    """Gives a notice if a step's functions froze other values when they were traced again."""
    if _digests_of(dataset) != expected:
        functions = filter(callable, _arguments_of(call))
        names = [getattr(one, "__name__", "function") for one in functions]
        notify(
            f"A Dataset had to trace {' and '.join(names)} again, and froze other values than it "
            "first did. Make the Dataset in the cell that uses it, or use `keep`."
        )


@contextlib.contextmanager
def _tracing_again(recorded: Globals) -> Iterator[None]:
    """Gives functions their recorded globals, and hides their side effects, until the block ends.

    What a graph later calls through `tf.py_function` sees the live globals, as it did at first.
    """
    with contextlib.ExitStack() as restore:
        for function, values in recorded:
            scope = function.__globals__
            restore.callback(scope.update, {name: scope[name] for name in values if name in scope})
            for name in values.keys() - scope.keys():
                restore.callback(scope.pop, name, None)
            scope.update(values)
        with graphs.without_side_effects():
            yield


@contextlib.contextmanager
def _calling_graphs() -> Iterator[None]:
    """Turns off the debugging modes, as a `GraphFunction` has no Python code to step through."""
    with contextlib.ExitStack() as restore:
        restore.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(False)
        with optional("a transferred Dataset may fail in tf.data's debug mode"):
            restore.callback(compat.DEBUG_MODE.set, compat.DEBUG_MODE())
            compat.DEBUG_MODE.set(False)
        yield


def _wrappers(dataset: Any) -> list[Any]:
    """Returns the objects in which a step keeps the traces of its functions."""
    cls = compat.WRAPPER()
    return [value for value in vars(dataset).values() if type(value) is cls]


def _reducer_functions(argument: Any) -> list[Any]:
    """Returns the three functions in the argument of `group_by_reducer`, and none for any other."""
    if type(argument) is tf.data.experimental.Reducer:
        return [argument.init_func, argument.reduce_func, argument.finalize_func]
    return []


# Datasets whose call is unknown go as their serialized graph. Those are the Datasets made before
# the extension was loaded, returned by a tf.function, or taken from a Dataset of Datasets.

_GRAPH_ADVICE = "make it after `%load_ext tfalloc_magic` and outside tf.function, or use `keep`"
# The op that stands for "a new one" in each place where a graph names a resource of its process.
_FRESH = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "ShuffleAndRepeatDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}


def _call_from_graph(dataset: Any) -> Call:
    """Returns a call that makes the whole pipeline from its graph, and says what that loses."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        data = compat.SERIALIZED_GRAPH(dataset)(external_state_policy=policy).numpy()
    except tf.errors.OpError as error:
        reason = error.message.splitlines()[0]
        raise NotTransferable(
            f"TensorFlow cannot serialize it ({reason}): {_GRAPH_ADVICE}"
        ) from None
    graph = tf.compat.v1.GraphDef.FromString(data)
    if any("PyFunc" in node.op for node in _nodes(graph)):
        raise NotTransferable(f"it calls Python code that was not recorded: {_GRAPH_ADVICE}")
    by_name = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op in _FRESH and (handle := by_name[node.input[-1]]).op == "Const":
            handle.op = _FRESH[node.op]
            handle.ClearField("attr")
    resource = tf.resource.as_datatype_enum
    if any(n.op == "Const" and n.attr["dtype"].type == resource for n in graph.node):
        raise NotTransferable(f"it uses a resource of its process: {_GRAPH_ADVICE}")
    losses = []
    if any(node.op in _FRESH and node.op != "CacheDatasetV2" for node in graph.node):
        losses.append("its shuffled order starts anew")
    if any(node.op == "VarHandleOp" or node.op.startswith("Mutable") for node in graph.node):
        losses.append("it has its own copy of the variables and tables that it reads")
    notice = f"A Dataset was transferred as a graph, so {' and '.join(losses)}: {_GRAPH_ADVICE}."
    data = graph.SerializeToString(deterministic=True)
    return Call((data, dataset.element_spec, notice if losses else None), {}, factory=_load_graph)


def _load_graph(data: bytes, element_spec: Any, notice: str | None) -> Call:
    """Loads a graph, and returns the arguments of the class that wraps a variant tensor."""
    graph = tf.compat.v1.GraphDef.FromString(data)
    _make_names_unique(graph)
    if notice:
        notify(notice)
    with tf.device("/CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return Call((variant, element_spec), {})


def _nodes(graph: Any) -> list[Any]:
    return [*graph.node, *graphs.nodes_of(graph.library)]


def _make_names_unique(graph: Any) -> None:
    """Renames functions and resources, which each process numbers from the same start."""
    suffix, nodes = f"_{uuid.uuid4().hex[:8]}", _nodes(graph)
    for named in [*graphs.references(nodes), *(one.signature for one in graph.library.function)]:
        named.name += suffix
    for node in nodes:
        if "shared_name" in node.attr and node.attr["shared_name"].s:
            node.attr["shared_name"].s += suffix.encode()


# An iterator goes as its Dataset and a checkpoint. Where TensorFlow cannot save one, as over a
# Python generator, a new iterator skips as many elements as the old one had given.

ITERATOR_LIMIT = 1 << 28
"""The most bytes of an iterator's checkpoint that are transferred."""

_ITERATOR_ADVICE = "make it again in the cell that uses it, or use `keep`"


def _reduce_iterator(iterator: Any) -> Reduction:
    """Reduces an iterator to its Dataset, its checkpoint and its position."""
    compat.ITERATOR_DATASET.check_used_by(compat.ITERATOR())
    dataset, position = vars(iterator).get(compat.ITERATOR_DATASET.name), positions.get(iterator)
    if dataset is None:
        raise NotTransferable(f"this iterator was made in a tf.function: {_ITERATOR_ADVICE}")
    try:
        checkpoint = checkpoints.save(iterator, ITERATOR_LIMIT)
    except (checkpoints.TooLarge, tf.errors.OpError):
        checkpoint = None
        if position is None:
            raise NotTransferable(
                f"this iterator's position is not known: {_ITERATOR_ADVICE}"
            ) from None
    return lazy.reduce(iterator, _build_iterator, (dataset, checkpoint, position), {})


def _build_iterator(
    iterator: Any, dataset: Any, checkpoint: checkpoints.Checkpoint | None, position: int | None
) -> None:
    """Starts the iterator again, in place, and moves it to where it was."""
    steps = checkpoints.upstream(dataset)
    with checkpoints.epochs_untouched(dataset):
        type(iterator).__init__(iterator, dataset)
        restored = _restore(iterator, checkpoint)
        if not restored:
            _skip(iterator, position or 0)
    _set_position(iterator, position)
    if not restored and (position is None or any(map(_varies, steps))):
        notify(
            f"An iterator could not be saved, so it started again and skipped {position or 0} "
            "elements. If its Dataset is random, what follows differs. Use `keep` to continue it."
        )
    elif any(map(_has_seeded_ops, steps)):
        notify(
            "An iterator goes on from where it was, but the seeded random ops in its Dataset's "
            "functions start their sequence again. Use `keep` to continue them."
        )


@lazy.updater_for(_build_iterator)
def _move_iterator(
    iterator: Any, dataset: Any, checkpoint: checkpoints.Checkpoint | None, position: int | None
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
    with graphs.without_side_effects(), lazy.letting_others_build():
        for _ in range(count):
            next(iterator, None)


def _restore(iterator: Any, checkpoint: checkpoints.Checkpoint | None) -> bool:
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
