"""Deals with objects that are tied to their process, such as files, threads and connections.

A few can be opened again. The others are refused with a reason, and without a notice if they are
spent: a `with` block leaves a closed file behind in most notebooks. Whatever has a `close` method
and cannot be transferred, listed in `_REDUCERS` or not, arrives as a closed `Placeholder`.
"""

import copy
import functools
import gc
import io
import os
import sys
import tempfile
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from tfalloc_magic.errors import TravelError
from tfalloc_magic.isolation.values import widgets
from tfalloc_magic.isolation.values.records import (
    FROZEN,
    OWNED,
    AlreadyClosed,
    NotTransferable,
    Reduction,
    per_class,
)
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.patches import Feature, Patch
from tfalloc_magic.system.private_names import Attribute, Member

# A file, group or dataset of h5py that is open for reading is opened again.

_HDF5_PLACE = "_tfalloc_place"  # A closed object no longer says where it was.
_hdf5_files: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _reduce_hdf5(obj: Any) -> Reduction:
    """Reduces an object to the path of its file and its name there, and to whether it is open."""
    if not obj and _HDF5_PLACE not in vars(obj):
        raise AlreadyClosed("it was a closed HDF5 file")
    if _HDF5_PLACE not in vars(obj):
        file = obj.file
        if file.mode != "r":  # HDF5 locks it, and keeps parts of it in the process's memory.
            raise NotTransferable("only one process can have an HDF5 file open for writing")
        if not (obj.name and file.driver == "sec2" and os.path.isfile(file.filename)):
            raise NotTransferable("its HDF5 file cannot be opened again")
        is_file = isinstance(obj, type(file))
        vars(obj)[_HDF5_PLACE] = os.path.abspath(file.filename), None if is_file else obj.name
    return Reduction(_open_hdf5, vars(obj)[_HDF5_PLACE], _close_hdf5_unless, bool(obj))


def _open_hdf5(path: str, name: str | None) -> Any:
    file = _hdf5_files.get(path)
    # Closing a file closes only what was taken from that very object, so its parts share it.
    if not file or (name is None and _HDF5_PLACE in vars(file)):
        file = _hdf5_files[path] = import_module("h5py").File(path, "r")
    obj = file if name is None else file[name]
    if obj is not file:
        vars(obj)["_tfalloc_file"] = file
    vars(obj)[_HDF5_PLACE] = path, name
    return obj


def _close_hdf5_unless(obj: Any, is_open: bool) -> None:
    """Closes what the other process has closed, or the file would stay locked against writers."""
    if obj and not is_open:
        (obj.close if hasattr(obj, "close") else obj.id.close)()


# tqdm's bars, which callbacks such as `TqdmCallback` keep between cells. The other process makes a
# bar with the same options and count, which draws nothing until it is used.

# Other bars draw in a window or post to a service, and a subclass may take other arguments.
_BAR_MODULES = ("tqdm.std", "tqdm.asyncio", "tqdm.notebook", "tqdm.auto")
_BAR_OPTIONS = (
    "leave", "ncols", "nrows", "mininterval", "maxinterval", "ascii", "unit", "unit_divisor",
    "smoothing", "bar_format", "colour",
)  # fmt: skip
_PROGRESS = ("n", "total", "initial", "desc", "postfix", "unit_scale", "start_t", "iterable")
_SOON = 1e-9
"""A delay that keeps a bar from being drawn as it is made, and is too short to do anything else."""


class _AbsentIterator(Iterator[Any]):
    """What a closed bar loops over, in place of the iterator that it had."""

    def __next__(self) -> Any:
        raise TravelError("This bar's iterator stayed in another process. Make a new bar.")


def _reduce_bar(bar: Any) -> Reduction:
    """Reduces a bar to its options and its progress."""
    if type(bar).__module__ not in _BAR_MODULES:
        refusal = AlreadyClosed if bar.disable else NotTransferable
        raise refusal("this kind of progress bar belongs to its process", n=bar.n)
    progress = {name: getattr(bar, name) for name in _PROGRESS if hasattr(bar, name)}
    if bar.disable:
        if isinstance(bar.iterable, Iterator):  # Its loop has ended, so it is worth no notice.
            del progress["iterable"]
        return Reduction(_make_bar, (type(bar),), _fill_bar, (None, progress))
    options = {name: getattr(bar, name) for name in _BAR_OPTIONS}
    options["file"] = sys.stdout if bar.fp == sys.stdout else None
    return Reduction(_make_bar, (type(bar),), _fill_bar, (options, progress))


def _make_bar(cls: Any) -> Any:
    """Returns a closed bar, which `_fill_bar` may open. So closing one is a change of its state."""
    bar = cls(disable=True)
    bar.iterable = _AbsentIterator()
    return bar


def _fill_bar(bar: Any, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
    """Sets a bar's progress, and opens or closes it. A closed bar has no options."""
    options, progress = state
    if options and bar.disable:
        bar.__init__(total=progress["total"], delay=_SOON, **options)
    vars(bar).update(progress)
    if not bar.disable:
        # tqdm takes such a bar for one that it has never drawn, and so closes it in silence.
        bar.last_print_t, bar.last_print_n = bar.start_t - 1, bar.n
    if not options:
        bar.close()


# A `TemporaryDirectory` is deleted by one process, once nothing uses it. Every process gets an
# object for the folder, but only the owner's has a live finalizer. A worker that returns a folder
# of its own hands it over. The kernel has whatever a kept worker has, so it is the last user.

_FINALIZER = Attribute("tempfile.TemporaryDirectory", "_finalizer")
_by_path: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
"""This process's object for each folder. A call may return the one that it was given."""


def _reduce_folder(folder: Any) -> Reduction:
    """Reduces a folder's object to its attributes. It is flagged if this process owns it."""
    flags = OWNED if _FINALIZER(folder).alive else 0
    _by_path[folder.name] = folder
    attributes = {name: value for name, value in vars(folder).items() if name != _FINALIZER.name}
    return Reduction(_make_folder, (type(folder), folder.name), _fill_folder, attributes, flags)


def _make_folder(cls: Any, path: Any) -> Any:
    """Returns an object for a folder that exists. It does not own the folder."""
    folder: Any = _by_path.get(path)
    if folder is None:
        folder = _by_path[path] = object.__new__(cls)
        folder._delete = True  # A sender before Python 3.12 has no such option.
        setattr(folder, _FINALIZER.name, weakref.finalize(folder, lambda: None))
        hand_over_folder(folder)
    return folder


def _fill_folder(folder: Any, attributes: dict[str, Any]) -> None:
    vars(folder).update(attributes)


def hand_over_folder(folder: Any) -> None:
    """Keeps this process from deleting the folder, unless its code calls `cleanup`."""
    _FINALIZER(folder).detach()


def take_over_folder(folder: Any) -> None:
    """Has the folder deleted when this object is collected, or else when this process exits."""
    if folder._delete and not _FINALIZER(folder).alive:
        # A finalizer must not refer to its own object.
        _FINALIZER.set(folder, weakref.finalize(folder, copy.copy(folder).cleanup))


def delete_own_folders() -> None:
    """Deletes the folders that a worker still owns. `gc.freeze` hides the template's."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), tempfile.TemporaryDirectory):
            with suppress(Exception):  # Nothing may keep the worker from ending.
                _FINALIZER(candidate)()  # One that has been handed over does nothing.


# When a process ends, its tracker destroys each block of shared memory that it has opened. So a
# worker tracks only the blocks that it has created, and only until it hands one over.

TRACKER = "multiprocessing.resource_tracker"
_own_blocks: set[str] = set()


def _tracking(original: Callable[[str, str], None]) -> Callable[[str, str], None]:
    """Wraps `register` or `unregister`."""

    @functools.wraps(original)
    def track(name: str, kind: str) -> None:
        if kind != "shared_memory":
            original(name, kind)
        elif sys._getframe(1).f_locals.get("create"):
            _own_blocks.add(name)
            original(name, kind)
        elif original.__name__ == "unregister" and name in _own_blocks:
            _own_blocks.remove(name)
            original(name, kind)

    return track


SPARING_BLOCKS = Feature(
    "a worker that opens a block of shared memory may destroy it",
    [Patch(Member(TRACKER, name), _tracking) for name in ("register", "unregister")],
)


def _hand_over_block(block: Any) -> None:
    """Leaves a block to the process that is about to open it. Pickle does the rest."""
    if (name := f"/{block.name}") in _own_blocks:
        sys.modules[TRACKER].unregister(name, "shared_memory")


# Refusals, and the table of all handles

Reducer = Callable[[Any], Reduction | None]
OPEN_FILE = "an open file belongs to its process"
_PLAIN = (type(None), bool, int, float, str)


def can_close(obj: Any) -> bool:
    """Tells whether an object is a file, a connection or the like. A generator is a computation."""
    cls = type(obj)
    return hasattr(cls, "close") and cls not in (types.GeneratorType, types.CoroutineType)


def refuse(why: str, is_spent: Callable[[Any], object] = lambda obj: False, *kept: str) -> Reducer:
    """Returns a reducer that refuses every object. Its placeholder has the attributes `kept`."""

    def reducer(obj: Any) -> None:
        found = {name: getattr(obj, name) for name in kept if hasattr(obj, name)}
        attributes = {name: value for name, value in found.items() if type(value) in _PLAIN}
        raise (AlreadyClosed if is_spent(obj) else NotTransferable)(why, **attributes)

    return reducer


def _reduce_file(file: Any) -> None:
    """Refuses a file, unless it is an open one in memory, which pickles."""
    if file.closed or type(file) not in (io.BytesIO, io.StringIO):
        why = "it was a closed file" if file.closed else OPEN_FILE
        refuse(why, lambda file: file.closed, "name", "mode")(file)


def _refuse_view_of_file(obj: Any) -> None:
    """Refuses a reader or writer, which counts as closed with its file."""
    raise AlreadyClosed("it worked on a file of its process", closed=True)


def _reduce_generator(generator: Any) -> Reduction:
    """Refuses a generator, unless it has finished."""
    if generator.gi_frame is not None:
        raise NotTransferable("a running generator cannot be saved")
    return Reduction(_spent_generator, (), flags=FROZEN)


def _spent_generator() -> Any:
    generator = (None for _ in "")
    generator.close()
    return generator


def _reduce_npz(archive: Any) -> Reduction:
    """Reduces what `np.load` returns for an archive to the name of its file."""
    if archive.zip is None:
        raise AlreadyClosed("it was a closed file")
    if not archive.zip.filename or not os.path.isfile(archive.zip.filename):
        raise NotTransferable("its file cannot be opened again")
    path = os.path.abspath(archive.zip.filename)
    return Reduction(np.load, (path, None, archive.allow_pickle), flags=FROZEN)


def _always(obj: Any) -> bool:
    return True


def fails(probe: Callable[[Any], object]) -> Callable[[Any], bool]:
    """Returns a test for an object that tells whether it is closed only by refusing to work."""

    def is_closed(obj: Any) -> bool:
        try:
            probe(obj)
        except Exception:
            return True
        return False

    return is_closed


def _reduce_image(image: Any) -> None:
    """Refuses a PIL image whose pixels can no longer be read. Others pickle."""
    if image.fp is None and fails(lambda image: image.load())(image):
        raise AlreadyClosed("its file was closed before it was read")


_CONNECTION = "a connection belongs to its process"
_CHILD = "a child process belongs to its parent"
# By top-level package and class name, so that no library has to be imported.
_REDUCERS: dict[str, Reducer] = {
    "generator": _reduce_generator,
    "coroutine": refuse("a coroutine cannot be saved", lambda obj: obj.cr_frame is None),
    "traceback": refuse("a traceback belongs to its process", _always),
    "_io._IOBase": _reduce_file,
    "tempfile._TemporaryFileWrapper": _reduce_file,
    "_csv.reader": _refuse_view_of_file,
    "_csv.writer": _refuse_view_of_file,
    "csv.DictWriter": _refuse_view_of_file,
    "posix.ScandirIterator": _refuse_view_of_file,
    "PIL.ImageFile": _reduce_image,
    "numpy.NpzFile": _reduce_npz,
    "h5py.HLObject": _reduce_hdf5,
    "tqdm.tqdm": _reduce_bar,
    "threading.Thread": refuse(
        "a thread belongs to its process", lambda obj: obj.ident and not obj.is_alive()
    ),
    "subprocess.Popen": refuse(_CHILD, lambda obj: obj.returncode is not None, "returncode", "pid"),
    "multiprocessing.BaseProcess": refuse(_CHILD, lambda obj: not obj.is_alive(), "exitcode"),
    "multiprocessing.Pool": refuse(
        "a pool belongs to its process", lambda pool: getattr(pool, "_state", "RUN") != "RUN"
    ),
    "multiprocessing.SharedMemory": _hand_over_block,
    "multiprocessing._ConnectionBase": refuse(_CONNECTION, lambda obj: obj.closed),
    "socket.socket": refuse(_CONNECTION, lambda obj: obj.fileno() < 0),
    "sqlite3.Connection": refuse(_CONNECTION, fails(lambda obj: obj.total_changes)),
    "sqlite3.Cursor": refuse(_CONNECTION, fails(lambda obj: obj.connection.total_changes)),
    "concurrent.Executor": refuse(
        "an executor belongs to its process",
        lambda obj: any(vars(obj).get(key) for key in ("_shutdown", "_shutdown_thread", "_closed")),
    ),
    "asyncio.AbstractEventLoop": refuse("an event loop belongs to its process"),
    "tempfile.TemporaryDirectory": _reduce_folder,
    "ipywidgets.Widget": widgets.reduce,
    "tfalloc_magic.Widget": widgets.reduce,
    "ipykernel.Kernel": refuse("it is a kernel"),
}


@per_class
def _reducer_for(cls: type) -> Reducer | None:
    """Returns the reducer for the nearest ancestor of a class that has one."""
    names = (f"{package_of(c.__module__)}.{c.__name__}" for c in cls.__mro__)
    known = (name.removeprefix("builtins.") for name in names)
    return next((_REDUCERS[name] for name in known if name in _REDUCERS), None)


def reduce(obj: Any) -> Reduction | None:
    """Reduces or refuses an object that is tied to its process. Returns None for any other."""
    reducer = _reducer_for(type(obj))
    return reducer(obj) if reducer else None
