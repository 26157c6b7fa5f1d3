"""Transfers a file, group or dataset of h5py that is open for reading, by opening it again."""

import os
import weakref
from importlib import import_module
from typing import Any

from tfalloc_magic.transfer.records import AlreadyClosed, NotTransferable, Reduction

_PLACE = "_tfalloc_place"  # A closed object no longer says where it was.
_files: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def reduce(obj: Any) -> Reduction:
    """Reduces an object to the path of its file and its name there, and to whether it is open."""
    if not obj and _PLACE not in vars(obj):
        raise AlreadyClosed("it was a closed HDF5 file")
    if _PLACE not in vars(obj):
        file = obj.file
        if file.mode != "r":  # HDF5 locks it, and keeps parts of it in the process's memory.
            raise NotTransferable("only one process can have an HDF5 file open for writing")
        if not (obj.name and file.driver == "sec2" and os.path.isfile(file.filename)):
            raise NotTransferable("its HDF5 file cannot be opened again")
        is_file = isinstance(obj, type(file))
        vars(obj)[_PLACE] = os.path.abspath(file.filename), None if is_file else obj.name
    return Reduction(_open, vars(obj)[_PLACE], _close_unless, bool(obj))


def _open(path: str, name: str | None) -> Any:
    file = _files.get(path)
    # Closing a file closes only what was taken from that very object, so its parts share it.
    if not file or (name is None and _PLACE in vars(file)):
        file = _files[path] = import_module("h5py").File(path, "r")
    obj = file if name is None else file[name]
    if obj is not file:
        vars(obj)["_tfalloc_file"] = file
    vars(obj)[_PLACE] = path, name
    return obj


def _close_unless(obj: Any, is_open: bool) -> None:
    """Closes what the other process has closed, or the file would stay locked against writers."""
    if obj and not is_open:
        (obj.close if hasattr(obj, "close") else obj.id.close)()
