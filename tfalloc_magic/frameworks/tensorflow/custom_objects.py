"""Transfers the notebook's classes and functions that are registered with Keras or TensorFlow.

They are values, with an identity to keep, so they are not process state. No variable need hold
them, so they are sent beside the variables.
"""

import sys
from typing import Any

from tfalloc_magic.frameworks.tensorflow import registrations
from tfalloc_magic.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.imports import is_imported
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.codec.placeholder import Placeholder
from tfalloc_magic.transfer.records import StandIn

_known: dict[str, Any] = {}
"""What was registered here or in another process. A kernel without Keras only hands it on."""
_last_seen: dict[str, Any] = {}


def collect() -> dict[str, Any]:
    """Returns the registered objects by name, for `register` in another process."""
    for package in filter(is_imported, compat.PACKAGES):
        for name, value in sys.modules[package].utils.get_custom_objects().items():
            is_notebooks = getattr(value, "__module__", None) == "__main__"
            if is_notebooks and _last_seen.get(name) is not value:  # Registered here since.
                _last_seen[name] = _known[name] = value
    return _known | registrations.collect()


def register(objects: dict[str, Any]) -> None:
    """Remembers these objects, and registers with Keras those that have been built here."""
    calls = {key: call for key, call in objects.items() if key.startswith(registrations.PREFIX)}
    registrations.repeat(calls)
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
            names.of(package)().update({value: name for name, value in built.items()})
