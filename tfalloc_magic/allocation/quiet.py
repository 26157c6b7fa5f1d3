"""Holds TensorFlow to ``loglevel`` where it does not follow its own variable."""

from __future__ import annotations

import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from .environment import LOG_LEVELS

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
    """
    with ExitStack() as stack:
        held = None
        if level != "info":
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


_levels_before: dict[str, int] = {}


def set_python_log(level: str) -> None:
    """Quietens or restores the loggers of TensorFlow's Python side. Call it after the import."""
    threshold = {"error": logging.ERROR, "off": logging.CRITICAL}.get(level)
    if threshold is None:
        while _levels_before:
            name, before = _levels_before.popitem()
            logging.getLogger(name).setLevel(before)
    elif tensorflow := sys.modules.get("tensorflow"):
        for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
            _levels_before.setdefault(logger.name, logger.level)
            logger.setLevel(threshold)
