"""The steps that sending a cell and sending a call have in common."""

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any

from tfalloc_magic.isolation.state import (
    carried,
    libraries,
    mentions,
    notebook_imports,
    process_state,
    setup_cells,
)
from tfalloc_magic.isolation.state.process_state import State
from tfalloc_magic.isolation.transfer.applier import ChangeApplier
from tfalloc_magic.isolation.transfer.messages import Inputs, Keys
from tfalloc_magic.isolation.transfer.scanner import ChangeScanner
from tfalloc_magic.isolation.transfer.shared_objects import Entry
from tfalloc_magic.isolation.values import analysis, hashing, modules, users_modules
from tfalloc_magic.isolation.values.analysis import read_through_functions
from tfalloc_magic.isolation.values.plugins import PLUGINS
from tfalloc_magic.system.imports import package_of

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


def visit_carried(
    scanner: ChangeScanner, namespace: dict[str, Any], imports: Collection[str]
) -> dict[str, Entry]:
    """Visits what the code that has been visited needs besides variables, and returns its entries.

    The variables that set-up cells and patches read are added to the scanner's `reads`.
    """
    for cell in setup_cells.cells:
        scanner.reads.update(cell.names_used())
    named = {*imports, *analysis.imports_among(scanner.words)}
    packages = scanner.packages(named)
    first = notebook_imports.guests_of(packages)
    packages |= set(map(package_of, first))
    objects = carried.settings(namespace, lambda: not all(map(modules.is_always_there, packages)))
    objects |= carried.users_modules(named)
    if any(map(carried.is_users_package, packages)):
        # One of the user's modules may import another as it runs, and nothing tells which.
        objects |= carried.users_modules(carried.known_to(namespace))
    return {name: scanner.visit(value) for name, value in objects.items()}


def visit_carried_back(scanner: ChangeScanner, namespace: dict[str, Any]) -> dict[str, Entry]:
    """Visits what a worker's cells may have changed besides variables, and returns its entries."""
    objects = carried.settings(namespace, lambda: True)
    named = {*mentions.imports(), *analysis.imports_among(scanner.words), *scanner.modules}
    objects |= carried.users_modules(named & sys.modules.keys())
    return {name: scanner.visit(value) for name, value in objects.items()}


def new_keys(entries: Mapping[str, Entry]) -> Keys:
    """Returns the keys of those objects that the other end does not have yet."""
    return {name: entry.key for name, entry in entries.items() if not entry.shared}


def load_registered(applier: ChangeApplier, keys: Keys, namespace: dict[str, Any]) -> None:
    """Builds the objects that go beside the variables, and puts them in force."""
    ours = {name: key for name, key in keys.items() if name.startswith(carried.KINDS)}
    if objects := applier.values({name: key for name, key in keys.items() if name not in ours}):
        for plugin in PLUGINS:
            plugin.register_objects(objects)
    carried.apply({name: applier.value(key) for name, key in ours.items()}, namespace)


def describe(
    scanner: ChangeScanner,
    variables: dict[str, Entry],
    registered: dict[str, Entry],
    state: State,
    imports: Collection[str] = (),
) -> Inputs:
    """Returns the message for the variables and registered objects that a scanner has visited."""
    keys = keys_of(in_building_order(scanner, variables))
    imports = {*imports, *analysis.imports_among(scanner.words)}
    first = modules.submodules_used(scanner.modules, scanner.words)
    first += notebook_imports.guests_of(scanner.packages(imports))
    if (unnamed := libraries.libraries_needed(state)) and scanner.may_use_framework(imports):
        first += unnamed
    users = carried.users_modules(carried.known_to(modules.main_namespace()))
    names = [key.removeprefix(carried.MODULE) for key in users]
    return Inputs(keys, new_keys(registered), first, state, list(setup_cells.cells), names)


def in_building_order(scanner: ChangeScanner, variables: dict[str, Entry]) -> dict[str, Entry]:
    """Puts each variable after those that the code within it reads.

    Building a value may run that code, such as a `__setstate__` or a Dataset's functions.
    """
    # Variables that need nothing come first, to be in time even where reads form a cycle.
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
    namespace: dict[str, Any],
    bind: Callable[[str, Any], None],
    unread: Collection[str] = (),
) -> None:
    """Gives a worker its state, runs the set-up cells, and passes each variable to `bind`."""
    waiting = dict(inputs.variables)

    def build(names: Collection[str]) -> None:
        for name in [name for name in waiting if name in names]:
            bind(name, applier.value(waiting.pop(name), "" if name in unread else name))

    hashing.follow(inputs.hash_sample)
    process_state.restore(inputs.state)
    setup_cells.put_in_force(inputs.setup_cells)
    users_modules.in_kernel.update(inputs.users_modules)
    has_work = waiting or inputs.registered or inputs.modules or setup_cells.pending()
    with process_state.undoing_changes() if has_work else nullcontext():
        with notebook_imports.muted(sys.stdout):
            modules.import_quietly(inputs.modules)
        for cell in setup_cells.pending():
            # Other variables may hold what the cell makes, so only the cell's inputs come first.
            needed = analysis.of_source(cell.source).reads - set(cell.own)
            while needed & waiting.keys():
                build(needed)
                needed = read_through_functions(needed, namespace) - set(cell.own)
            applier.notices += filter(None, [setup_cells.repeat(cell, namespace, bind)])
        build(inputs.variables)
        load_registered(applier, inputs.registered, namespace)
