"""Objects that are tied to their process: which are spent, which can be opened again, and why
the others stay behind."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tfalloc_magic.transfer.records import (
    FROZEN,
    AlreadyClosed,
    NotTransferable,
    Reduction,
    per_class,
)

Rule = Callable[[Any], Reduction | None]
_PLAIN = (type(None), bool, int, float, str)


def _stays(why: str, is_spent: Callable[[Any], object] = lambda obj: False, *kept: str) -> Rule:
    """`kept` are the attributes that its placeholder still has."""

    def rule(obj: Any) -> None:
        found = {name: getattr(obj, name) for name in kept if hasattr(obj, name)}
        attributes = {name: value for name, value in found.items() if type(value) in _PLAIN}
        raise (AlreadyClosed if is_spent(obj) else NotTransferable)(why, **attributes)

    return rule


def _file(file: Any) -> None:
    if file.closed or type(file) not in (io.BytesIO, io.StringIO):
        why = "it was a closed file" if file.closed else "an open file belongs to its process"
        _stays(why, lambda file: file.closed, "closed", "name")(file)


def _generator(generator: Any) -> Reduction:
    if generator.gi_frame is not None:
        raise NotTransferable("a running generator cannot be saved")
    return Reduction(_spent_generator, (), flags=FROZEN)


def _spent_generator() -> Any:
    generator = (None for _ in "")
    generator.close()
    return generator


def _npz(archive: Any) -> Reduction:
    if archive.zip is None:
        raise AlreadyClosed("it was a closed file")
    if not archive.zip.filename or not os.path.isfile(archive.zip.filename):
        raise NotTransferable("its file cannot be opened again")
    path = os.path.abspath(archive.zip.filename)
    return Reduction(np.load, (path, None, archive.allow_pickle), flags=FROZEN)


def _always(obj: Any) -> bool:
    return True


def _fails(probe: Callable[[Any], object]) -> Callable[[Any], bool]:
    """For an object that tells whether it is closed only by refusing to work."""

    def is_closed(obj: Any) -> bool:
        try:
            probe(obj)
        except Exception:
            return True
        return False

    return is_closed


def _image(image: Any) -> None:
    if image.fp is None and _fails(lambda image: image.load())(image):
        raise AlreadyClosed("its file was closed before it was read")


_CONNECTION = "a connection belongs to its process"
_CHILD = "a child process belongs to its parent"
_OF_A_FILE = _stays("it worked on a file of its process", _always)
_RULES: dict[str, Rule] = {
    "generator": _generator,
    "coroutine": _stays("a coroutine cannot be saved", lambda obj: obj.cr_frame is None),
    "traceback": _stays("a traceback belongs to its process", _always),
    "_io._IOBase": _file,
    "tempfile._TemporaryFileWrapper": _file,
    "_csv.reader": _OF_A_FILE,
    "_csv.writer": _OF_A_FILE,
    "posix.ScandirIterator": _OF_A_FILE,
    "PIL.ImageFile": _image,
    "tensorflow.TFRecordWriter": _stays(
        "an open file belongs to its process", _fails(lambda writer: writer.flush())
    ),
    "numpy.NpzFile": _npz,
    "h5py.HLObject": _stays("an open HDF5 file belongs to its process", lambda obj: not obj),
    "tqdm.tqdm": _stays("a progress bar belongs to its process", lambda bar: bar.disable, "n"),
    "threading.Thread": _stays(
        "a thread belongs to its process", lambda obj: obj.ident and not obj.is_alive()
    ),
    "subprocess.Popen": _stays(_CHILD, lambda obj: obj.returncode is not None, "returncode", "pid"),
    "multiprocessing.BaseProcess": _stays(_CHILD, lambda obj: not obj.is_alive(), "exitcode"),
    "multiprocessing.Pool": _stays(
        "a pool belongs to its process", lambda pool: getattr(pool, "_state", "RUN") != "RUN"
    ),
    "multiprocessing._ConnectionBase": _stays(_CONNECTION, lambda obj: obj.closed),
    "socket.socket": _stays(_CONNECTION, lambda obj: obj.fileno() < 0),
    "sqlite3.Connection": _stays(_CONNECTION, _fails(lambda obj: obj.total_changes)),
    "sqlite3.Cursor": _stays(_CONNECTION, _fails(lambda obj: obj.connection.total_changes)),
    "concurrent.Executor": _stays(
        "an executor belongs to its process",
        lambda obj: any(vars(obj).get(key) for key in ("_shutdown", "_shutdown_thread", "_closed")),
    ),
    "asyncio.AbstractEventLoop": _stays("an event loop belongs to its process"),
    "tempfile.TemporaryDirectory": _stays(
        "the folder is deleted by the process that made it",
        lambda folder: not os.path.exists(folder.name),
        "name",
    ),
    "ipywidgets.Widget": _stays(
        "a widget belongs to the process that made it", lambda obj: obj.comm is None, "value"
    ),
    "ipykernel.Kernel": _stays("it is a kernel"),
}


@per_class
def _rule(cls: type) -> Rule | None:
    names = (f"{str(c.__module__).partition('.')[0]}.{c.__name__}" for c in cls.__mro__)
    known = (name.removeprefix("builtins.") for name in names)
    return next((_RULES[name] for name in known if name in _RULES), None)


def reduce(obj: Any) -> Reduction | None:
    """None for any other object."""
    rule = _rule(type(obj))
    return rule(obj) if rule else None
