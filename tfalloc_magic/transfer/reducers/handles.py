"""Deals with objects that are tied to their process, such as files, threads and connections.

A few can be opened again. The others are refused with a reason, and without a notice if they are
spent: a `with` block leaves a closed file behind in most notebooks. Whatever has a `close` method
and cannot be transferred, listed here or not, arrives as a closed one. See `Placeholder`.
"""

import io
import os
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfalloc_magic.transfer.records import (
    FROZEN,
    AlreadyClosed,
    NotTransferable,
    Reduction,
    package_of,
    per_class,
)
from tfalloc_magic.transfer.reducers import hdf5, progress_bars, temporary_folders, widgets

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
    "h5py.HLObject": hdf5.reduce,
    "tqdm.tqdm": progress_bars.reduce,
    "threading.Thread": refuse(
        "a thread belongs to its process", lambda obj: obj.ident and not obj.is_alive()
    ),
    "subprocess.Popen": refuse(_CHILD, lambda obj: obj.returncode is not None, "returncode", "pid"),
    "multiprocessing.BaseProcess": refuse(_CHILD, lambda obj: not obj.is_alive(), "exitcode"),
    "multiprocessing.Pool": refuse(
        "a pool belongs to its process", lambda pool: getattr(pool, "_state", "RUN") != "RUN"
    ),
    "multiprocessing._ConnectionBase": refuse(_CONNECTION, lambda obj: obj.closed),
    "socket.socket": refuse(_CONNECTION, lambda obj: obj.fileno() < 0),
    "sqlite3.Connection": refuse(_CONNECTION, fails(lambda obj: obj.total_changes)),
    "sqlite3.Cursor": refuse(_CONNECTION, fails(lambda obj: obj.connection.total_changes)),
    "concurrent.Executor": refuse(
        "an executor belongs to its process",
        lambda obj: any(vars(obj).get(key) for key in ("_shutdown", "_shutdown_thread", "_closed")),
    ),
    "asyncio.AbstractEventLoop": refuse("an event loop belongs to its process"),
    "tempfile.TemporaryDirectory": temporary_folders.reduce,
    "ipywidgets.Widget": widgets.reduce,
    "tfalloc_magic.WidgetHandle": widgets.reduce,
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
