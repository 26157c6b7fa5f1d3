"""Ends a worker quickly, without losing what it has written.

Python's own shutdown takes most of a second with TensorFlow loaded. A worker instead flushes what
is open, runs the exit handlers that were registered in it, and calls `os._exit`.
"""

import atexit
import gc
import io
import logging
import sys
import weakref
from collections.abc import Collection
from contextlib import suppress

from tfalloc_magic.system.imports import package_of

PENDING_CLASS = "_tfalloc_class"
"""An attribute of the classes of values that were transferred, and have not been built yet."""

# Writers are known by the name of a class that they inherit from. These write their last block or
# their index only when closed, which Python's exit does as it frees them. The inner come first.
_COMPLETED_BY_CLOSE = (
    "BaseStream",  # gzip, bz2 and lzma
    "_ZipWriteFile",
    "ZipFile",
    "Shelf",
    "TFRecordWriter",
)
_WRITERS = {
    *_COMPLETED_BY_CLOSE,
    "_BufferedIOBase",
    "SummaryWriter",  # tf.summary and PyTorch. tf.summary.flush() covers only the default one.
    "EventFileWriter",
    "EventFileWriterV2",
    "FileIO",  # tf.io.gfile.GFile
}

_begun = False


def forget_inherited_handlers() -> None:
    """Drops the template's exit handlers, which are not this worker's to run."""
    atexit._clear()
    # Finalizers stay unrun, as they do while a kernel lives: a later cell may need the folder of
    # a TemporaryDirectory.
    weakref.finalize._registered_with_atexit = True  # type: ignore[attr-defined]


def forget_handlers_of(packages: Collection[str]) -> None:
    """Drops the exit handlers of these packages."""

    class Matcher:  # `atexit` lists no handlers, but it compares each with one to unregister.
        def __eq__(self, handler: object) -> bool:
            function = getattr(handler, "func", handler)
            return package_of(getattr(function, "__module__", None)) in packages

    atexit.unregister(Matcher())  # type: ignore[arg-type]


def has_begun() -> bool:
    """Returns whether the exit handlers have been started."""
    return _begun


def run_exit_handlers() -> None:
    """Does what Python does at exit for files, logs and `atexit`."""
    global _begun
    _begun = True
    # Multiprocessing's handler would wait for an idle pool, which ends with the worker anyway.
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        atexit.unregister(multiprocessing._exit_function)
    if atexit._ncallbacks():
        flush_writers()  # A handler may never return, as when it waits for a lock.
        atexit._run_exitfuncs()
    writers = _find_writers()
    _call("flush", writers)
    logging.shutdown()
    for name in _COMPLETED_BY_CLOSE:
        if archives := [writer for writer in writers if name in _class_names(type(writer))]:
            _call("flush", writers)  # What wraps them, and then what they wrap.
            _call("close", archives)
            _call("flush", writers)
    if multiprocessing:  # The rest of its handler, which frees named semaphores in /dev/shm.
        multiprocessing._run_finalizers(0)


def flush_writers() -> None:
    """Flushes every open writer."""
    _call("flush", _find_writers())


def _call(method: str, writers: list[object]) -> None:
    for writer in writers:
        with suppress(Exception):  # Closed, or read-only.
            getattr(writer, method)()


def _find_writers() -> list[object]:
    """Returns the writers. The template's objects are frozen, so only the worker's are seen."""
    kinds: dict[type, bool] = {}
    writers = []
    for candidate in gc.get_objects():
        kind = type(candidate)
        if kind not in kinds:
            # A writer that was transferred and not used here would open a file for nothing.
            kinds[kind] = _is_writer(kind) and PENDING_CLASS not in vars(kind)
        if kinds[kind]:
            writers.append(candidate)
    return writers


def _is_writer(kind: type) -> bool:
    return any(
        base is io.TextIOWrapper
        or base.__name__ in _WRITERS
        or (base.__name__ == "File" and str(base.__module__).startswith("h5py"))
        for base in type.mro(kind)
    )


def _class_names(kind: type) -> set[str]:
    return {base.__name__ for base in type.mro(kind)}
