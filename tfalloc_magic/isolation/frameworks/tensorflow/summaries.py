"""Transfers summary writers, and which of them is the default.

The next process opens a new events file in the same folder when the writer is first used, and
TensorBoard joins the files. A writer does not keep its folder, so that is noted when it is made.
"""

import contextlib
import os
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow import lazy
from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat.runtime import tf
from tfalloc_magic.isolation.frameworks.tensorflow.state import Entry, provider
from tfalloc_magic.isolation.values.records import AlreadyClosed, Reduction
from tfalloc_magic.system.patches import Feature, around

_OPTIONS = "_tfalloc_options"
Options = dict[str, Any]
"""The arguments of `tf.summary.create_file_writer`, as plain values."""


def _init_and_note_options(init: Any, writer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Initialises a file writer, and notes on it the options that it was made with."""
    __tracebackhide__ = True
    init(writer, *args, **kwargs)
    # If the arguments are not as expected, the writer works and is only not transferable.
    with contextlib.suppress(Exception):
        is_plain = type(writer) is compat.FILE_WRITER() and kwargs.get("mesh") is None
        if is_plain and tf().executing_eagerly():
            given = {n: tf().constant(v).numpy() for n, v in kwargs["init_op_fn"].keywords.items()}
            options = {n: os.fsdecode(v) if type(v) is bytes else int(v) for n, v in given.items()}
            if "://" not in (folder := str(options["logdir"])):  # The working folder may change.
                options["logdir"] = os.path.abspath(folder)
            vars(writer)[_OPTIONS] = options


FEATURE = Feature(
    "summary writers stay in the process that made them",
    [around(compat.FILE_WRITER_INIT, _init_and_note_options, "init_op_fn")],
    check=compat.FILE_WRITER,
)


def _options_of(writer: Any) -> Any:
    """Returns the options of an open writer, if they are known. Raises for a closed one."""
    if pending := lazy.pending_arguments(writer):
        return pending[0]
    if vars(writer).get(compat.WRITER_IS_CLOSED.name):
        raise AlreadyClosed("it was a closed summary writer")
    if _OPTIONS in vars(writer):
        compat.WRITER_IS_CLOSED(writer)  # Without it, a closed writer would be opened again.
    return vars(writer).get(_OPTIONS)


def reduce(value: Any) -> Reduction | None:
    """Returns the reduction of a summary writer whose options are known."""
    if isinstance(value, tf().summary.SummaryWriter) and (options := _options_of(value)):
        return lazy.reduce(value, _build, (options,), {})
    return None


def _build(writer: Any, options: Options) -> None:
    vars(writer).update(vars(tf().summary.create_file_writer(**options)))


def _get_default_writer() -> Any:
    writer = compat.DEFAULT_WRITER(compat.SUMMARY_STATE())
    with contextlib.suppress(AlreadyClosed):
        return None if writer is None else _options_of(writer)
    return None


def _set_default_writer(options: Options | None) -> None:
    writer = options and lazy.create(compat.FILE_WRITER(), _build, (options,))
    compat.DEFAULT_WRITER.set(compat.SUMMARY_STATE(), writer)


def _get_default_step() -> int | None:
    """Returns the default step if it is a number. A variable cannot be part of process state."""
    step = tf().summary.experimental.get_step()
    return step if type(step) is int else None


_DEFAULTS = {
    "writer": Entry(_get_default_writer, _set_default_writer),
    "step": Entry(_get_default_step, lambda step: tf().summary.experimental.set_step(step)),
}
PROVIDERS = [provider("tf.summary", "tensorflow", lambda: _DEFAULTS)]
