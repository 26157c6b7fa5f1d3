"""Gives a notice when a Keras model's functions are traced again, and so take another meaning.

`fit`, `evaluate` and `predict` each trace a function once, which freezes the layers' `trainable`
and the globals that the notebook's code reads, until the next `compile`. A trace does not leave its
process, so the next worker's takes the values of that time. What the first one saw is therefore
noted on the model, and compared.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.patches import Feature, around
from tfalloc_magic.notices import say
from tfalloc_magic.private_names import Member
from tfalloc_magic.transfer import analysis
from tfalloc_magic.transfer.plugins import contained
from tfalloc_magic.transfer.reducers import instances, modules

_FROZEN = "_tfalloc_frozen_by_"
_KINDS = {"train": "fit or train_on_batch", "test": "evaluate", "predict": "predict"}
_FUNCTIONS = {"train": "train_function", "test": "test_function", "predict": "predict_function"}
_STEPS = {"train": "train_step", "test": "test_step", "predict": "predict_step"}
_TRAINABLE = "its layers' `trainable`"
_PLAIN = (type(None), bool, int, float, str)
# The methods that run while Keras traces, and not while it builds or saves.
_TRACED = ("call", "__call__", "update_state", "result", "compute_loss", "compute_metrics")


def _layers(model: Any) -> list[Any]:
    """Returns a model with its layers, and those of the models in it."""
    found = {id(model): model}
    for part in (parts := [model]):  # It grows.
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
            if (function := modules.function_in(member)) and modules.is_notebooks(function):
                yield function


def _frozen_values(model: Any, kind: str) -> dict[str, str]:
    """Returns what a trace would freeze now, by its name in a notice."""
    values = {}
    if kind == "train":
        values[_TRAINABLE] = "".join(str(int(layer.trainable)) for layer in _layers(model))
    functions = list(_notebooks_functions(model, kind))
    for function in functions:  # It grows.
        reads, words = analysis.of_code(function.__code__)
        for name in filter(function.__globals__.__contains__, reads):
            value = function.__globals__[name]
            if (callee := modules.function_in(value)) and modules.is_notebooks(callee):
                functions += [callee] if callee not in functions else []
            elif isinstance(value, _PLAIN):
                values[name] = repr(value)
            elif type(value) is dict or type(value).__module__ in ("__main__", "types", "argparse"):
                # A configuration. Its keys are among the function's constants or attribute names.
                items = value if type(value) is dict else instances.attributes_of(value) or {}
                for key in {*words, *function.__code__.co_consts} & items.keys():
                    if isinstance(items[key], _PLAIN):
                        values[f"{key} of {name}"] = repr(items[key])
    return values


def _making(kind: str, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `make_train_function` or one of its two siblings."""
    is_new = getattr(model, _FUNCTIONS[kind], None) is None
    is_forced = any((*args, *kwargs.values()))
    if (is_new or is_forced) and not model.run_eagerly:
        with contained("A model that is traced again with other values gets no notice"):
            now = _frozen_values(model, kind)
            first = {} if is_forced else dict(vars(model).get(_FROZEN + kind, ()))
            _compare(model, kind, first, now)
            vars(model)[_FROZEN + kind] = tuple(now.items())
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


def _compiling(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    for kind in _KINDS:
        vars(model).pop(_FROZEN + kind, None)
    return original(model, *args, **kwargs)


@functools.cache
def _feature(package: str) -> Feature:
    def method(name: str) -> Member:
        return Member(package, f"Model.{name}")

    return Feature(
        "a model that is traced again with other values gets no notice",
        [
            around(method("compile"), _compiling),
            *(
                around(method(f"make_{_FUNCTIONS[k]}"), functools.partial(_making, k))
                for k in _KINDS
            ),
        ],
    )


def install(package: str) -> None:
    """Patches a package of Keras, which has been imported, unless it runs on PyTorch."""
    if sys.modules[package].backend.backend() in ("tensorflow", "jax"):
        patches.install(_feature(package))
