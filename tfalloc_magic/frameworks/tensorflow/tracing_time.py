"""Measures how long a worker spends on tracing and compiling, which the next one does again."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.patches import Feature, around
from tfalloc_magic.frameworks.tensorflow._compat.keras import PACKAGES
from tfalloc_magic.frameworks.tensorflow._compat.tracing import CREATE_TRACE, RUN_FUNCTION
from tfalloc_magic.imports import is_imported

_seconds = 0.0
_outermost = threading.Lock()  # Traces nest, and those of several threads overlap.


def _timed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    global _seconds
    __tracebackhide__ = True
    if not _outermost.acquire(blocking=False):
        return original(*args, **kwargs)
    began = time.monotonic()
    try:
        return original(*args, **kwargs)
    finally:
        _seconds += time.monotonic() - began
        _outermost.release()


def _timed_if_first_step(
    original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Counts the whole first call of one of Keras's functions, as XLA compiles only then.

    That call is one batch. The first call of the user's own function may be all of the real work.
    """
    __tracebackhide__ = True
    home = str(getattr(function.python_function, "__module__", "")).partition(".")[0]
    if home in PACKAGES and not function.experimental_get_tracing_count():
        return _timed(original, function, *args, **kwargs)
    return original(function, *args, **kwargs)


FEATURE = Feature(
    "a cell's last line does not say how long tracing took",
    [around(CREATE_TRACE, _timed), around(RUN_FUNCTION, _timed_if_first_step)],
)


def install() -> None:
    """Starts measuring, if this process has TensorFlow."""
    if is_imported("tensorflow"):
        patches.install(FEATURE)


def take() -> float:
    """Returns the seconds since the last call that went to tracing and compiling."""
    global _seconds
    seconds, _seconds = _seconds, 0.0
    return seconds
