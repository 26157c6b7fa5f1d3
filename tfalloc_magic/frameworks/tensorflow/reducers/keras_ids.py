"""Repairs the tables in which Keras knows objects by an id that holds only in one process.

Before a table is touched, the code of its class is checked for the table's name. If a release
has renamed or dropped it, each value concerned gets a notice: unrepaired, a model may track a layer
twice or update the wrong variable.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tfalloc_magic.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.frameworks.tensorflow._compat.keras import KerasMember
from tfalloc_magic.frameworks.tensorflow._compat.objects import untrack
from tfalloc_magic.frameworks.tensorflow.reducers.variable_ids import (
    address_exporter,
    exported_id,
    imported_id,
)
from tfalloc_magic.private_names import Attribute, MissingName
from tfalloc_magic.transfer.records import finish_later, per_class

Attributes = dict[str, Any]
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
def repairs_for(cls: type) -> tuple[list[Repair], list[str]]:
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
    export = address_exporter(attributes.get(compat.TRAINED_VARIABLES, ()))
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
