"""Transfers a `TemporaryDirectory`, so that one process deletes it, once nothing uses it.

Every process gets an object for the same folder, but only the owner's has a live finalizer. A
worker that returns a folder of its own hands it over. The kernel holds whatever a kept worker
still has, so its object is the last to go.
"""

import copy
import gc
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from tfalloc_magic.private_names import Attribute
from tfalloc_magic.transfer.records import OWNED, Reduction

_FINALIZER = Attribute("tempfile.TemporaryDirectory", "_finalizer")
_by_path: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
"""This process's object for each folder. A call may return the one that it was given."""


def reduce(folder: Any) -> Reduction:
    """Reduces a folder's object to its attributes. It is flagged if this process owns it."""
    flags = OWNED if _FINALIZER(folder).alive else 0
    _by_path[folder.name] = folder
    attributes = {name: value for name, value in vars(folder).items() if name != _FINALIZER.name}
    return Reduction(_make, (type(folder), folder.name), _fill, attributes, flags)


def _make(cls: Any, path: Any) -> Any:
    """Returns an object for a folder that exists. It does not own the folder."""
    folder: Any = _by_path.get(path)
    if folder is None:
        folder = _by_path[path] = object.__new__(cls)
        folder._delete = True  # A sender before Python 3.12 has no such option.
        setattr(folder, _FINALIZER.name, weakref.finalize(folder, lambda: None))
        hand_over(folder)
    return folder


def _fill(folder: Any, attributes: dict[str, Any]) -> None:
    vars(folder).update(attributes)


def hand_over(folder: Any) -> None:
    """Keeps this process from deleting the folder, unless its code calls `cleanup`."""
    _FINALIZER(folder).detach()


def take_over(folder: Any) -> None:
    """Has the folder deleted when this object is collected, or else when this process exits."""
    if folder._delete and not _FINALIZER(folder).alive:
        # A finalizer must not refer to its own object.
        _FINALIZER.set(folder, weakref.finalize(folder, copy.copy(folder).cleanup))


def delete_own() -> None:
    """Deletes the folders that a worker still owns. The template's are frozen, and so not seen."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), tempfile.TemporaryDirectory):
            with suppress(Exception):  # Nothing may keep the worker from ending.
                _FINALIZER(candidate)()  # One that has been handed over does nothing.
