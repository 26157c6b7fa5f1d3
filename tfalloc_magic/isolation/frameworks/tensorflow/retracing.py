"""Gives a notice when a Keras model's functions are traced again, and so take another meaning.

`fit`, `evaluate` and `predict` each trace a function once, which freezes the layers' `trainable`
and the globals that the notebook's code reads, until the next `compile`. A trace does not leave its
process, so the next worker's trace takes the values of that time. A *note* of what the first trace
saw therefore goes with the model, and the next worker compares.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.isolation.activity import is_users
from tfalloc_magic.isolation.frameworks.tensorflow._compat.keras import COMPILE_CONFIG
from tfalloc_magic.isolation.values import analysis, instances, modules
from tfalloc_magic.isolation.values.plugins import contained
from tfalloc_magic.system import patches
from tfalloc_magic.system.notices import say
from tfalloc_magic.system.patches import Feature, around
from tfalloc_magic.system.private_names import Member

_KINDS = {"train": "fit or train_on_batch", "test": "evaluate", "predict": "predict"}
_FUNCTIONS = {"train": "train_function", "test": "test_function", "predict": "predict_function"}
_STEPS = {"train": "train_step", "test": "test_step", "predict": "predict_step"}
_TRAINABLE = "its layers' `trainable`"
_PLAIN = (type(None), bool, int, float, str)
# The methods that run while Keras traces, and not while it builds or saves.
_TRACED = ("call", "__call__", "update_state", "result", "compute_loss", "compute_metrics")

Notes = dict[str, dict[str, str]]
"""For each of `_KINDS`, the values that its trace froze, by their names in a notice."""
# By the id of a `_holder`. As an attribute, a note would show in `vars(model)`.
_made_here: dict[int, Notes] = {}
_arrived: dict[int, Notes] = {}


def _holder(model: Any) -> Any:
    """Returns an object that `compile` replaces, so that compiling drops the model's notes."""
    config = vars(model).get(COMPILE_CONFIG)
    return model if config is None else config


def _notes(table: dict[int, Notes], model: Any) -> Notes:
    """Returns the model's notes in one of the two tables."""
    holder = _holder(model)
    if id(holder) not in table:
        weakref.finalize(holder, table.pop, id(holder), None)
    return table.setdefault(id(holder), {})


def export_notes(model: Any) -> tuple[Any, ...]:
    """Returns the notes of the traces that the model leaves behind, for `import_notes`."""
    notes = _notes(_made_here, model).items()
    live = {kind: note for kind, note in notes if vars(model).get(_FUNCTIONS[kind]) is not None}
    both = _notes(_arrived, model) | live
    return tuple((kind, tuple(both[kind].items())) for kind in sorted(both))


def import_notes(model: Any, exported: tuple[Any, ...]) -> None:
    """Keeps the notes of a model that has arrived, until it is traced."""
    notes = _notes(_arrived, model)
    notes.clear()
    notes.update((kind, dict(note)) for kind, note in exported)


def _layers(model: Any) -> list[Any]:
    """Returns a model with its layers, and those of the models in it."""
    found = {id(model): model}
    for part in (parts := [model]):  # The list grows as it is read.
        parts += [
            found.setdefault(id(x), x) for x in getattr(part, "layers", ()) if id(x) not in found
        ]
    return parts


def _notebooks_functions(model: Any, kind: str) -> Iterator[Any]:
    """Yields the notebook's code that a trace of this kind starts from."""
    parts = _layers(model)
    if kind != "predict":
        loss = getattr(model, "loss", None)
        losses = list(loss.values()) if isinstance(loss, dict) else loss
        parts += losses if isinstance(losses, list | tuple) else [loss]
    for part in parts:
        own = instances.attributes_of(part) or {}
        members = [getattr(type(part), name, None) for name in (*_TRACED, _STEPS[kind])]
        for member in (part, *members, *(value for value in own.values() if callable(value))):
            if (function := modules.function_in(member)) and is_users(function.__globals__):
                yield function


def _frozen_values(model: Any, kind: str) -> dict[str, str]:
    """Returns what a trace would freeze now, by its name in a notice."""
    values = {}
    if kind == "train":
        values[_TRAINABLE] = "".join(str(int(layer.trainable)) for layer in _layers(model))
    functions = list(_notebooks_functions(model, kind))
    for function in functions:  # The list grows as it is read.
        reads, words = analysis.of_code(function.__code__)
        for name in filter(function.__globals__.__contains__, reads):
            value = function.__globals__[name]
            if (callee := modules.function_in(value)) and is_users(callee.__globals__):
                functions += [callee] if callee not in functions else []
            elif isinstance(value, _PLAIN):
                values[name] = repr(value)
            elif _is_configuration(value):
                # Its keys are among the function's constants or attribute names.
                items = value if type(value) is dict else instances.attributes_of(value) or {}
                for key in {*words, *function.__code__.co_consts} & items.keys():
                    if isinstance(items[key], _PLAIN):
                        values[f"{key} of {name}"] = repr(items[key])
    for layer in _layers(model):
        if call := modules.function_in(getattr(type(layer), "call", None)):
            own = vars(layer)  # None stands for what `build`, within the first trace, will set.
            for key in (own.keys() - {"built"}) & {*analysis.of_code(call.__code__)[1]}:
                if isinstance(own[key], _PLAIN[1:]) and not key.startswith("_"):
                    values[f"{key} of {layer.name}"] = repr(own[key])
    return values


def _is_configuration(value: Any) -> bool:
    """Tells whether a value may hold the user's settings, as items or as attributes."""
    home = type(value).__module__
    is_of_module = modules.is_users(value) or modules.is_users(sys.modules.get(home))
    return type(value) is dict or home in ("__main__", "types", "argparse") or is_of_module


def _making(kind: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `make_train_function` or one of its two siblings."""
    __tracebackhide__ = True
    is_new = getattr(model, _FUNCTIONS[kind], None) is None
    is_forced = any((*args, *kwargs.values()))
    if (is_new or is_forced) and not model.run_eagerly:
        with contained("A model that is traced again with other values gets no notice"):
            now = _notes(_made_here, model)[kind] = _frozen_values(model, kind)
            if (first := _notes(_arrived, model).pop(kind, None)) and not is_forced:
                _compare(model, kind, first, now)
    return original(model, *args, **kwargs)


def _compare(model: Any, kind: str, first: dict[str, str], now: dict[str, str]) -> None:
    if len(first.get(_TRAINABLE, "")) != len(now.get(_TRAINABLE, "")):
        first.pop(_TRAINABLE, None)  # The first trace was what built the model.
    if changed := [name for name in first if now.get(name, first[name]) != first[name]]:
        say(
            f"The model {model.name!r} is traced again in this worker, and so sees the change in "
            f"{', '.join(changed)} since its first {_KINDS[kind]}. In one process it would go on "
            "with the first values until `compile`. For that, use `keep`, or `suspend` in place "
            "of isolation."
        )


@functools.cache
def _feature(package: str) -> Feature:
    makers = {kind: Member(package, f"Model.make_{_FUNCTIONS[kind]}") for kind in _KINDS}
    return Feature(
        "a model that is traced again with other values gets no notice",
        [around(maker, functools.partial(_making, kind)) for kind, maker in makers.items()],
    )


def install(package: str) -> None:
    """Patches a package of Keras, which has been imported, unless it runs on PyTorch."""
    if sys.modules[package].backend.backend() in ("tensorflow", "jax"):
        patches.install(_feature(package))
