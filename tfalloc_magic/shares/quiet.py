"""Holds TensorFlow to ``loglevel`` where it does not follow its own variable."""

from __future__ import annotations

import ctypes
import functools
import logging
import mmap
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tfalloc_magic.shares.environment import LOG_LEVELS

_SEVERITY = re.compile(rb"(?:\d{4}-\d\d-\d\d [\d:.]+: )?([IWE])(?:\d{4} | \S+:\d+\])")
_BANNER = b"WARNING: All log messages before absl::InitializeLog"
_SECOND_LINE = re.compile(
    rb"To enable the following instructions|Skipping registering GPU|Your kernel may have been"
    rb"|=== Source Location Trace|\S+\.(cc|h):\d+$|$"
)
_NO_GPU = re.compile(rb"failed call to cuInit|Cannot dlopen some GPU libraries")
# Printed by some releases at every import, as errors, and harmless.
_HARMLESS = re.compile(
    rb"Unable to register cu\w+ factory|computation placer already registered"
    rb"|Could not find TensorRT"
)
_SET_LEVEL = b"14SetMinLogLevelENS0_18LogSeverityAtLeastE\0"

_redirecting = threading.Lock()


def _passing(lines: Iterable[bytes], level: str, on_cpu: bool) -> Iterator[bytes]:
    shows = True
    for line in lines:
        if line.startswith(_BANNER) or _HARMLESS.search(line) or (on_cpu and _NO_GPU.search(line)):
            shows = False
        elif severity := _SEVERITY.match(line):
            shows = b"IWE".index(severity[1]) >= LOG_LEVELS.index(level)
        elif not _SECOND_LINE.match(line):
            shows = True
        if shows:
            yield line


@contextmanager
def filtered_native_log(level: str, *, on_cpu: bool = False) -> Iterator[None]:
    """Holds back descriptor 2, then passes on what is not a log line below the level.

    `on_cpu` also drops the complaint that there is no GPU. After an exception nothing is dropped.
    After a crash all is lost, so keep the block to what needs it.
    """
    with ExitStack() as stack:
        held = None
        if level != "info" and _redirecting.acquire(blocking=False):
            stack.callback(_redirecting.release)
            with suppress(OSError):  # With no room or no descriptor 2, the banner shows.
                original = os.dup(2)
                stack.callback(os.close, original)
                if hasattr(os, "memfd_create"):
                    held = stack.enter_context(open(os.memfd_create("log"), "w+b"))
                else:
                    held = stack.enter_context(tempfile.TemporaryFile())
        if held is None:
            yield
            return
        failed = True
        try:
            os.dup2(held.fileno(), 2)
            yield
            failed = False
        finally:
            os.dup2(original, 2)
            held.seek(0)
            with suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.writelines(held if failed else _passing(held, level, on_cpu))


@functools.cache
def _abseil_setter(folder: str) -> Callable[[int], object] | None:
    """``absl::SetMinLogLevel``, whose symbol has Abseil's release in it."""
    with (
        suppress(OSError, ValueError, AttributeError),
        open(os.path.join(folder, "libtensorflow_framework.so.2"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        # The exported names are near the start of the file.
        if (at := image.find(_SET_LEVEL, 0, 32 << 20)) > 0:
            symbol = image[image.rfind(b"\0", 0, at) + 1 : at + len(_SET_LEVEL) - 1]
            return ctypes.CDLL(file.name, mode=os.RTLD_NOLOAD)[symbol.decode()]
    return None


def _set_abseil_log(level: str) -> None:
    """While moving its log to Abseil, TensorFlow wrote lines there that ignore its variable.

    XLA has a copy of Abseil that exports no setter, so its few start-up lines remain.
    """
    tensorflow = sys.modules.get("tensorflow")
    release = tuple(map(int, re.findall(r"\d+", getattr(tensorflow, "__version__", ""))[:2]))
    if not (tensorflow and tensorflow.__file__ and (2, 15) <= release < (2, 22)):
        return
    if setter := _abseil_setter(os.path.dirname(tensorflow.__file__)):
        setter(LOG_LEVELS.index(level))


_levels_before: dict[str, int] = {}


def set_loggers(level: str, asked: bool) -> None:
    """Quietens or restores the loggers that the variable misses. Call it after the import.

    Python's loggers follow only a level that was `asked` for with ``loglevel``: the user's own
    variable leaves them alone, as it does anywhere else.
    """
    _set_abseil_log(level)
    threshold = {"error": logging.ERROR, "off": logging.CRITICAL}.get(level)
    if threshold is None or not asked:
        while _levels_before:
            name, before = _levels_before.popitem()
            logging.getLogger(name).setLevel(before)
    elif tensorflow := sys.modules.get("tensorflow"):
        for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
            _levels_before.setdefault(logger.name, logger.level)
            logger.setLevel(threshold)
