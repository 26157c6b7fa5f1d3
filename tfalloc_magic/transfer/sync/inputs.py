"""The steps that sending a cell and sending a call have in common."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tfalloc_magic.transfer.plugins import PLUGINS
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state import process_state
from tfalloc_magic.transfer.state.providers import State
from tfalloc_magic.transfer.sync.applier import ChangeApplier
from tfalloc_magic.transfer.sync.messages import Inputs, Keys
from tfalloc_magic.transfer.sync.scanner import ChangeScanner
from tfalloc_magic.transfer.sync.shared_objects import Entry

NOT_SENT = "could not go to the worker"
NOT_RETURNED = "did not come back"


def keys_of(entries: Mapping[str, Entry]) -> Keys:
    """Returns the form in which a message names these objects."""
    return {name: entry.key for name, entry in entries.items()}


def visit_registered(scanner: ChangeScanner) -> dict[str, Entry]:
    """Visits the user's objects that frameworks know by name, and returns their entries."""
    return {
        name: scanner.visit(value)
        for plugin in PLUGINS
        for name, value in plugin.registered_objects().items()
    }


def new_keys(entries: Mapping[str, Entry]) -> Keys:
    """Returns the keys of those objects that the other end does not have yet."""
    return {name: entry.key for name, entry in entries.items() if not entry.shared}


def load_registered(applier: ChangeApplier, keys: Keys) -> None:
    """Builds the objects that `visit_registered` found, and hands them to the frameworks."""
    if objects := applier.values(keys):
        for plugin in PLUGINS:
            plugin.register_objects(objects)


def describe(
    scanner: ChangeScanner, variables: dict[str, Entry], registered: dict[str, Entry], state: State
) -> Inputs:
    """Returns the message for the variables and registered objects that a scanner has visited."""
    keys = keys_of(_in_building_order(scanner, variables))
    submodules = modules.submodules_used(scanner.modules, scanner.words)
    return Inputs(keys, new_keys(registered), submodules, state)


def _in_building_order(scanner: ChangeScanner, variables: dict[str, Entry]) -> dict[str, Entry]:
    """Puts each variable after those that the code within it reads.

    Building a value may run that code, such as a `__setstate__` or a Dataset's functions.
    """
    # Those that need nothing come first, so that they are in time even where reads form a cycle.
    ranks = {entry: 0 for entry in variables.values() if not any(scanner.needs_of(entry))}
    roots, seen = set(variables.values()), set(ranks)
    stack = [(entry, False) for entry in reversed(variables.values())]
    while stack and len(ranks) < len(roots) - 1:  # The last needs no search.
        entry, is_complete = stack.pop()
        if is_complete:
            ranks[entry] = len(ranks)
        elif entry not in seen:
            seen.add(entry)
            if entry in roots:
                stack.append((entry, True))
            parts, reads = scanner.needs_of(entry)
            stack += [(part, False) for part in parts]
            stack += [(variables[name], False) for name in reads if name in variables]
    return dict(sorted(variables.items(), key=lambda item: ranks.get(item[1], len(ranks))))


def load(
    applier: ChangeApplier,
    inputs: Inputs,
    bind: Callable[[str, Any], None],
    unread: Collection[str] = (),
) -> None:
    """Restores the process state in a worker, then builds each variable and passes it to `bind`."""
    process_state.restore(inputs.state)
    modules.import_quietly(inputs.submodules)
    for name, key in inputs.variables.items():
        bind(name, applier.value(key, "" if name in unread else name))
    load_registered(applier, inputs.registered)
