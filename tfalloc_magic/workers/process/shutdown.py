"""Ends a worker quickly, without losing what it has written.

Python's own shutdown takes most of a second with TensorFlow loaded. A worker instead flushes what
is open, runs the exit handlers that were registered in it, and calls `os._exit`.
"""

import atexit
import gc
import io
import logging
import weakref
from contextlib import suppress

from tfalloc_magic.frameworks.tensorflow.lazy import real_class

# Writers with buffers of their own, by the name of a class that they inherit from.
_WRITERS = {
    "SummaryWriter",  # tf.summary and PyTorch. tf.summary.flush() covers only the default one.
    "EventFileWriter",
    "EventFileWriterV2",
    "TFRecordWriter",
    "FileIO",  # tf.io.gfile.GFile
}


def forget_inherited_handlers() -> None:
    """Drops the template's exit handlers, which are not this worker's to run."""
    atexit._clear()
    # Finalizers stay unrun, as they do while a kernel lives: a later cell may need the folder of
    # a TemporaryDirectory.
    weakref.finalize._registered_with_atexit = True  # type: ignore[attr-defined]


def flush_writers() -> None:
    """Flushes every open writer. The template's objects are frozen, so it sees only our own."""
    kinds: dict[type, bool] = {}
    for candidate in gc.get_objects():
        kind = type(candidate)
        if kind not in kinds:
            # One that was transferred and was not used here would open a file for nothing.
            kinds[kind] = _is_writer(kind) and real_class(candidate) is kind
        if kinds[kind]:
            with suppress(Exception):  # Closed, or read-only.
                candidate.flush()


def _is_writer(kind: type) -> bool:
    return any(
        base is io.TextIOWrapper
        or base.__name__ in {"_BufferedIOBase", *_WRITERS}
        or (base.__name__ == "File" and str(base.__module__).startswith("h5py"))
        for base in type.mro(kind)
    )


def run_exit_handlers() -> None:
    """Does what Python does at exit for files, logs and `atexit`."""
    atexit._run_exitfuncs()
    flush_writers()
    logging.shutdown()
