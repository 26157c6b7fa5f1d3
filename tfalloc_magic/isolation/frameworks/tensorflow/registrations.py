"""Transfers the notebook's code that is registered with TensorFlow or Keras.

No variable need hold such code, so it is sent beside the variables. Keras's registry of classes and
functions can be read. TensorFlow's tables of dispatch are native and cannot, so the calls that fill
them are recorded, and repeated in each worker.
"""

import functools
import sys
from typing import Any
from uuid import uuid4

from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.isolation.state import mentions, setup_cells
from tfalloc_magic.isolation.values import left_behind, loader, modules
from tfalloc_magic.isolation.values.records import Placeholder, StandIn
from tfalloc_magic.system.imports import is_imported
from tfalloc_magic.system.patches import Feature, around
from tfalloc_magic.system.private_names import Member, optional

_PREFIX = "a registration with TensorFlow, "
_DECORATORS = (
    "experimental.dispatch_for_api",
    "experimental.dispatch_for_unary_elementwise_apis",
    "experimental.dispatch_for_binary_elementwise_apis",
    "experimental.dispatch_for_binary_elementwise_assert_apis",
)
_FUNCTIONS = ("experimental.unregister_dispatch_for", "register_tensor_conversion_function")

_calls: dict[str, list[Any]] = {}
"""Each call, in order: the function's path, its arguments, and any function that it decorated."""
_made_here: set[str] = set()


def _record(path: str, args: Any, kwargs: Any, *decorated: Any) -> None:
    """Records a call with the notebook's code. A module or a set-up cell repeats its own."""
    functions = filter(None, map(modules.function_in, (*args, *kwargs.values(), *decorated)))
    if not setup_cells.is_running() and any(f.__module__ == "__main__" for f in functions):
        key = _PREFIX + uuid4().hex[:8]
        _calls[key] = [path, args, dict(kwargs), *decorated]
        _made_here.add(key)


def _calling(path: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    _record(path, args, kwargs)
    return result


def _decorating(path: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    decorator = original(*args, **kwargs)

    def decorate(function: Any) -> Any:
        __tracebackhide__ = True
        # The result may be a wrapper, and is what `unregister_dispatch_for` will be given.
        registered = decorator(function)
        _record(path, args, kwargs, registered)
        return registered

    return decorate


FEATURE = Feature(
    "dispatch that the notebook registers stays in its process",
    [
        around(Member("tensorflow", path), functools.partial(wrapper, path))
        for paths, wrapper in ((_DECORATORS, _decorating), (_FUNCTIONS, _calling))
        for path in paths
    ],
)


def _repeat(calls: dict[str, list[Any]]) -> None:
    """Remembers these calls, and makes those whose arguments this process has."""
    _calls.update(calls)
    for key, call in calls.items() if is_imported("tensorflow") else ():
        parts = (part for part, _ in loader.reachable([call], modules.main_namespace()))
        has_stand_in = any(issubclass(type(part), StandIn | Placeholder) for part in parts)
        if key in _made_here or has_stand_in:
            continue
        _made_here.add(key)
        path, args, kwargs, *decorated = call
        function = modules.find("tensorflow", path)
        try:
            with setup_cells.running():  # The call must not be recorded again.
                result = function(*args, **kwargs)
                for target in decorated:
                    result(target)
        except Exception as error:
            left_behind.report(
                f"The notebook's call of tf.{path} could not be repeated here ({error}). "
                f"{left_behind.SETUP_ADVICE}"
            )


# Keras's registry, and the two functions that the plugin calls.

_known: dict[str, Any] = {}
"""What was registered here or in another process. A kernel without Keras only hands it on."""
_last_seen: dict[str, Any] = {}


def collect() -> dict[str, Any]:
    """Returns the registered objects by name, for `register` in another process."""
    for package in filter(is_imported, compat.PACKAGES):
        for name, value in sys.modules[package].utils.get_custom_objects().items():
            # A library's own entries come with its import, so one counts only if code names it.
            is_notebooks = getattr(value, "__module__", None) == "__main__" or mentions.spells(name)
            if is_notebooks and _last_seen.get(name) is not value:  # Registered here since.
                _last_seen[name] = _known[name] = value
    return _known | _calls


def register(objects: dict[str, Any]) -> None:
    """Remembers these objects, and registers with Keras those that have been built here."""
    calls = {key: call for key, call in objects.items() if key.startswith(_PREFIX)}
    _repeat(calls)
    objects = {name: value for name, value in objects.items() if name not in calls}
    if not objects:
        return
    collect()  # What was registered here earlier must not look newer than these.
    _known.update(objects)
    built = {k: v for k, v in objects.items() if not issubclass(type(v), StandIn | Placeholder)}
    for package in filter(is_imported, compat.PACKAGES):
        sys.modules[package].utils.get_custom_objects().update(built)
        names = compat.CUSTOM_NAMES if compat.is_keras_3(package) else compat.CUSTOM_NAMES_2
        with optional("a model is saved without the registered names of its classes"):
            # Only `register_keras_serializable` fills this table, with names such as "mine>Block".
            names.of(package)().update({v: name for name, v in built.items() if ">" in name})
