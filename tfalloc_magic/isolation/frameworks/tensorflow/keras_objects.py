"""Transfers Keras's objects as their structure, and corrects the parts that are tied to a process.

Keras's own saving would lose layers shared between models, and the state of a lone optimizer or
metric. This module needs no TensorFlow: on JAX or PyTorch, the tensors inside an object are left to
that backend's plugin.
"""

import contextlib
import enum
import gc
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tfalloc_magic.isolation.frameworks.tensorflow import kinds, retracing
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat.keras import KerasMember, lineage
from tfalloc_magic.isolation.frameworks.tensorflow._compat.runtime import GLOBAL_SEED, untrack
from tfalloc_magic.isolation.values import instances, stand_ins
from tfalloc_magic.isolation.values.records import (
    NEEDS_ALL_PARTS,
    NEEDS_FRAMEWORK,
    Label,
    Reduction,
    finish_later,
    per_class,
)
from tfalloc_magic.system.notices import notify, say_once
from tfalloc_magic.system.private_names import Attribute, MissingName, optional

Attributes = dict[str, Any]
_TRACES = ("train_function", "test_function", "predict_function", compat.TRACE_2)
_NOTES = "<what the traces froze>"
_INNER = ("tensorflow.", "keras.", "tf_keras.")
_RANDOMNESS = ("rate", "stddev", "dropout", "recurrent_dropout")


def reduce_on_other_backend(obj: Any) -> Reduction | None:
    """Returns the reduction of an object of Keras 3 that runs on JAX or PyTorch."""
    cls = type(obj)
    if issubclass(cls, enum.Enum | BaseException):
        return None
    if not instances.is_transparent(cls):
        return kinds.parked(cls, instances.reduce(obj)._replace(flags=NEEDS_ALL_PARTS))
    if kinds.is_tracked_container(cls):
        return instances.reduce_structure(obj)._replace(flags=NEEDS_FRAMEWORK)
    return kinds.parked(cls, reduce_structure(obj))


def reduce_structure(obj: Any) -> Reduction:
    """Reduces an object to its attributes, with the corrections that it needs if it is Keras's."""
    plan = instances.reduce_structure(obj)
    attributes = plan.state[0] if type(plan.state[0]) is dict else {}
    label, exposed = _label(obj, attributes), _exposed(obj, attributes)
    _export(obj, attributes)
    return plan._replace(fill=fill_structure, label=label, exposed=exposed)


def fill_structure(obj: Any, structure: Any) -> None:
    """Gives an object the state of its `reduce_structure`."""
    instances.fill_structure(obj, structure)
    _restore(obj, instances.attributes_of(obj) or {})


def _export(obj: Any, attributes: Attributes) -> None:
    """Edits a copy of the object's attributes, so that another process can use them."""
    bases = lineage(type(obj))
    if "Model" in bases:
        if compat.TRACE_2 in attributes and obj.train_function is not None:
            _note_seeded_ops_2(obj)
        attributes[_NOTES] = retracing.export_notes(obj)
        _drop_traces(attributes)
    if "Iterator" in bases and "index_generator" in attributes:
        compat.IMAGE_INDICES(obj)  # The next process will need this method.
        attributes["index_generator"] = None
    if "TensorBoard" in bases:  # The callback opens its writers when it needs them.
        attributes.update((name, empty()) for name, empty in compat.TENSORBOARD_WRITERS.items())
    repairs, obstacles = _repairs_for(type(obj))
    for repair in repairs:
        repair.export(attributes)
    for obstacle in obstacles:
        notify(f"{obstacle}, so it may go wrong in another worker. Use `keep`")


def _restore(obj: Any, attributes: Attributes) -> None:
    """Undoes `_export` in the attributes of an object that has arrived."""
    if _NOTES in attributes:
        retracing.import_notes(obj, attributes.pop(_NOTES))
    if "Iterator" in lineage(type(obj)) and "index_generator" in attributes:
        attributes["index_generator"] = _resumed_indices(obj)
    repairs, obstacles = _repairs_for(type(obj))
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

    The iterator's attributes hold its place, but Keras's generator begins by resetting them.
    """
    indices, vars(images)["reset"] = compat.IMAGE_INDICES(images)(), lambda: None
    try:
        first = next(indices)
    finally:
        del vars(images)["reset"]
    yield first
    yield from indices


def _label(obj: Any, attributes: Attributes) -> Label | None:
    """Returns what an object that the user may hold shows while it is parked."""
    cls, heading = type(obj), _heading(obj, attributes)
    if not heading and ("Callback" in lineage(cls) or not cls.__module__.startswith(_INNER)):
        heading = kinds.plain_label(cls)
    return heading and heading._replace(summary=stand_ins.summarise(obj, attributes))


def _heading(obj: Any, attributes: Attributes) -> Label | None:
    """Returns the words that describe a named Keras object."""
    bases, kind = lineage(type(obj)), type(obj).__name__
    name = compat.for_label(attributes, "name")
    if "Variable" in bases:
        path, shape, dtype = (compat.for_label(attributes, n) for n in ("path", "shape", "dtype"))
        return Label(kind, f"{path or name!r} {shape} {dtype}", False)
    if "Model" in bases:
        with contextlib.suppress(Exception):  # The model has not been built.
            return Label(kind, f"{name!r} with {obj.count_params():,} parameters")
    return Label(kind, repr(name)) if bases and isinstance(name, str) else None


def _exposed(obj: Any, attributes: Attributes) -> Attributes | None:
    """Returns what a callback has gathered, which the kernel can read while that is parked."""
    if "Callback" not in lineage(type(obj)):
        return None
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("_") and type(value) in (list, dict, np.ndarray)
    }


# The ids by which optimizers know variables. On TensorFlow an id is a name that counts a process's
# variables. On other backends it is `id()`.


@cache
def _process_mark(pid: int) -> str:
    """Returns a suffix that no other process has. The `pid` gives each fork its own."""
    return f"@{uuid.uuid4().hex[:12]}"


def exported_id(key: Any) -> Any:
    """Makes the id of a tf.Variable unique beyond its own process."""
    return key + _process_mark(os.getpid()) if type(key) is str and "@" not in key else key


def imported_id(key: Any) -> Any:
    """Undoes `exported_id` for a variable that is back in the process which made it."""
    return key.removesuffix(_process_mark(os.getpid())) if type(key) is str else key


def _address_exporter(variables: Iterable[Any]) -> Callable[[int], Any]:
    """Returns what replaces an `id()` with its variable, which is likely to be one of these."""
    known = {id(variable): variable for variable in variables}

    def export(address: int) -> Any:
        if address not in known:  # As one that was excluded from weight decay before the first fit.
            kind = sys.modules["keras"].Variable
            known.update((id(one), one) for one in gc.get_objects() if issubclass(type(one), kind))
        return known.get(address)

    return export


# The tables in which Keras knows objects by an id that holds only in one process. Before a table is
# touched, the code of its class is checked for the table's name. If a release has renamed or
# dropped the table, each value concerned gets a notice: unrepaired, a model may track a layer twice
# or update the wrong variable.

_TABLES = "<tables keyed by variable>"


class Repair(NamedTuple):
    """How to transfer one table of the instances of the class `owner`."""

    owner: KerasMember
    names: tuple[Attribute, ...]
    """The table, then the other attributes that the repair uses."""
    export: Callable[[Attributes], None]
    """Edits a copy of the attributes, so that they hold no id of this process."""
    restore: Callable[[Any], None]
    """Edits an object that has arrived. Those that it holds may not be complete yet."""


@per_class
def _repairs_for(cls: type) -> tuple[list[Repair], list[str]]:
    """Returns the repairs that instances of `cls` need, and what prevents any others."""
    repairs: list[Repair] = []
    obstacles: list[str] = []
    if not (package := compat.package_of(cls)):
        return repairs, obstacles
    for repair in _repairs_of(package):
        try:
            if _is_subclass(cls, repair.owner, package):
                for attribute in repair.names:
                    attribute.check_used_by(*repair.owner.of(package)().__mro__)
                repairs.append(repair)
        except MissingName as missing:
            obstacles.append(str(missing))
    return repairs, obstacles


def _repairs_of(package: str) -> tuple[Repair, ...]:
    """Returns all the repairs for the generation of Keras, and the backend, that are imported."""
    if not compat.is_keras_3(package):
        return _KERAS_2
    elsewhere = compat.has_other_backend()
    return *_KERAS_3, _OPTIMIZER_ELSEWHERE if elsewhere else _OPTIMIZER_ON_TENSORFLOW


def _is_subclass(cls: type, owner: KerasMember, package: str) -> bool:
    """Tests for a private class. If that has gone, raises for the classes that may hold one."""
    try:
        return issubclass(cls, owner.of(package)())
    except MissingName:
        if compat.lineage(cls) & {"Layer", "Metric", "Optimizer"}:
            raise
        return False


def _export_node_keys(attributes: Attributes) -> None:
    """Replaces each key, made of an operation's id and an index, with the operation and index."""
    operations = {str(id(one)): one for one in attributes[compat.OPERATIONS.name]}
    name = compat.NODE_KEYS.name
    keys = sorted(key.partition(compat.NODE_KEY_SEPARATOR)[::2] for key in attributes[name])
    attributes[name] = [(operations[one], index) for one, index in keys if one in operations]


def _restore_node_keys(function: Any) -> None:
    attributes, name = vars(function), compat.NODE_KEYS.name
    attributes[name] = {f"{id(op)}{compat.NODE_KEY_SEPARATOR}{i}" for op, i in attributes[name]}


def _index_tracker(tracker: Any) -> None:
    stores = compat.STORES(tracker).items()
    compat.STORED_IDS.set(tracker, {name: set(map(id, store)) for name, (_, store) in stores})


def _index_losses(layer: Any) -> None:
    vars(layer)[compat.LOSS_IDS.name] = set(map(id, compat.LOSSES(layer)))


def _index_node_2(node: Any) -> None:
    """Renews the ids of symbolic tensors, by which Keras 2 runs a functional model."""
    arguments = compat.ARGUMENTS_2(node)
    inputs = [(str(id(arguments[index])), index) for _, index in compat.IDS_AND_INDICES_2(node)]
    compat.IDS_AND_INDICES_2.set(node, inputs)
    compat.INPUT_IDS_2.set(node, [key for key, _ in inputs])
    outputs = sys.modules["tensorflow"].nest.flatten(node.outputs)
    compat.OUTPUT_IDS_2.set(node, [str(id(tensor)) for tensor in outputs])


def _count_tensors_2(model: Any) -> None:
    """Has Keras 2 count the uses of each symbolic tensor, without tracking the new table."""
    compat.WITHOUT_TRACKING_2()(compat.COUNT_USAGE_2(type(model)))(model)


def _tables(index: Attribute, attributes: Attributes, key_type: type) -> tuple[str, ...]:
    """Returns the names of `index` and of the optimizer's other tables that have variables' ids.

    Each kind of optimizer has tables of its own, so they are found by the keys of `index`.
    """
    keys = set(attributes.get(index.name, ()))
    return tuple(
        name
        for name, table in attributes.items()
        if name in (index.name, compat.EXCLUDED_FROM_DECAY.name)
        or (isinstance(table, dict | set) and any(type(k) is key_type and k in keys for k in table))
    )


def _export_optimizer(index: Attribute, attributes: Attributes) -> None:
    tables = _tables(index, attributes, str)
    _rekey(attributes, tables, exported_id)
    untrack(attributes, tables)
    attributes[_TABLES] = tables


def _restore_optimizer(optimizer: Any) -> None:
    _rekey(vars(optimizer), vars(optimizer).pop(_TABLES), imported_id)


def _export_addresses(attributes: Attributes) -> None:
    """Replaces each `id()` in an optimizer's tables with the variable itself.

    A variable cannot be a key, so the tables become lists of pairs.
    """
    export = _address_exporter(attributes.get(compat.TRAINED_VARIABLES, ()))
    tables = {}
    for name in _tables(compat.VARIABLE_INDICES, attributes, int):
        table, attributes[name] = attributes[name], None
        is_dict = isinstance(table, dict)
        tables[name] = is_dict, [(export(key), is_dict and table[key]) for key in table]
    attributes[_TABLES] = tables


def _restore_addresses(optimizer: Any) -> None:
    for name, (is_dict, pairs) in vars(optimizer).pop(_TABLES).items():
        table = {id(variable): value for variable, value in pairs if variable is not None}
        vars(optimizer)[name] = table if is_dict else set(table)


def _rekey(attributes: Attributes, tables: tuple[str, ...], convert: Callable[[Any], Any]) -> None:
    """Replaces each of the tables with a plain one whose keys are converted."""
    for name in tables:
        table = attributes[name]
        if isinstance(table, dict):
            attributes[name] = {convert(key): value for key, value in table.items()}
        elif isinstance(table, set | list):
            attributes[name] = (set if isinstance(table, set) else list)(map(convert, table))


def _rebuilding(owner: KerasMember, rebuild: Callable[[Any], None], *names: Attribute) -> Repair:
    """Returns the repair of a table that is left out, and made anew once all has arrived."""

    def export(attributes: Attributes) -> None:
        if names[0].name in attributes:  # A Sequential of Keras 2 has none until it is built.
            attributes[names[0].name] = None

    def restore(obj: Any) -> None:
        if names[0].name in vars(obj):
            finish_later(partial(rebuild, obj))

    return Repair(owner, names, export, restore)


def _optimizer(module: str, index: Attribute, *others: Attribute) -> Repair:
    owner = KerasMember(module, "Optimizer")
    return Repair(owner, (index, *others), partial(_export_optimizer, index), _restore_optimizer)


_KERAS_3 = (
    Repair(
        compat.FUNCTION,
        (compat.NODE_KEYS, compat.OPERATIONS),
        _export_node_keys,
        _restore_node_keys,
    ),
    _rebuilding(compat.TRACKER, _index_tracker, compat.STORED_IDS, compat.STORES),
    _rebuilding(KerasMember("layers", "Layer"), _index_losses, compat.LOSS_IDS, compat.LOSSES),
)
_OPTIMIZER_ON_TENSORFLOW = _optimizer(
    "optimizers", compat.VARIABLE_INDICES, compat.EXCLUDED_FROM_DECAY
)
_OPTIMIZER_ELSEWHERE = _OPTIMIZER_ON_TENSORFLOW._replace(
    export=_export_addresses, restore=_restore_addresses
)
_NODE_NAMES_2 = (
    compat.INPUT_IDS_2,
    compat.OUTPUT_IDS_2,
    compat.IDS_AND_INDICES_2,
    compat.ARGUMENTS_2,
)
_KERAS_2 = (
    _rebuilding(compat.NODE_2, _index_node_2, *_NODE_NAMES_2),
    _rebuilding(compat.FUNCTIONAL_2, _count_tensors_2, compat.USAGE_COUNTS_2),
    _optimizer("optimizers", compat.VARIABLE_INDICES_2, compat.EXCLUDED_FROM_DECAY),
    _optimizer("optimizers.legacy", compat.SLOTS_2),
)
