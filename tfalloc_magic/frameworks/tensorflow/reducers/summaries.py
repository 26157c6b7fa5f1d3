"""Carries summary writers, and which of them is the default.

The next process opens a new events file in the same folder when the writer is first used, and
TensorBoard joins the files. A writer does not keep its folder, so that is noted when it is made.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.transfer.records import AlreadyClosed
from tfalloc_magic.transfer.state.providers import StateProvider

_HOME = "tensorflow.python.ops.summary_ops_v2"
_OPTIONS = "_tfalloc_options"


def watch() -> None:
    kind = sys.modules[_HOME]._ResourceSummaryWriter
    initialise, tf = kind.__init__, sys.modules["tensorflow"]

    @functools.wraps(initialise)
    def __init__(writer: Any, create_fn: Any, init_op_fn: Any, mesh: Any = None) -> None:
        __tracebackhide__ = True
        initialise(writer, create_fn, init_op_fn, mesh)
        if type(writer) is kind and mesh is None and tf.executing_eagerly():
            given = {
                name: tf.constant(value).numpy() for name, value in init_op_fn.keywords.items()
            }
            options = {n: os.fsdecode(v) if type(v) is bytes else int(v) for n, v in given.items()}
            if "://" not in (folder := str(options["logdir"])):
                options["logdir"] = os.path.abspath(folder)
            vars(writer)[_OPTIONS] = options

    kind.__init__ = __init__


def _options_of(writer: Any) -> dict[str, Any] | None:
    waiting = lazy.waiting_arguments(writer)
    options: dict[str, Any] | None = waiting[0] if waiting else vars(writer).get(_OPTIONS)
    return options


def reduce(value: Any) -> Any:
    home = sys.modules.get(_HOME)
    if home is None or not isinstance(value, home.SummaryWriter):
        return NotImplemented
    if vars(value).get("_closed"):
        raise AlreadyClosed("it was a closed summary writer")
    options = _options_of(value)
    return lazy.reduction(value, _build, (options,), {}) if options else NotImplemented


def _build(writer: Any, options: dict[str, Any]) -> None:
    vars(writer).update(vars(sys.modules[_HOME].create_file_writer_v2(**options)))


def _read_default() -> dict[str, Any]:
    state = sys.modules[_HOME]._summary_state
    is_open = state.writer is not None and not vars(state.writer).get("_closed")
    found = {
        "writer": _options_of(state.writer) if is_open else None,
        "step": state.step if type(state.step) is int else None,
    }
    return {key: value for key, value in found.items() if value is not None}


def _write_default(key: str, value: Any) -> None:
    home = sys.modules[_HOME]
    if key == "writer" and value:
        value = lazy.defer(lazy.shell(home._ResourceSummaryWriter), _build, (value,))
    setattr(home._summary_state, key, value)


PROVIDERS = [StateProvider("tf.summary", "tensorflow", _read_default, _write_default)]
