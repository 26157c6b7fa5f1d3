"""Holds TensorFlow to ``loglevel`` where it does not follow its own variable."""

import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tfalloc_magic.boot import boot_command
from tfalloc_magic.shares.environment import LOG_LEVELS
from tfalloc_magic.shares.memory.tensorflow import native
from tfalloc_magic.system.private_names import MissingName
from tfalloc_magic.system.syscalls import new_fd

# The start of a native log line, in TensorFlow's old format or in Abseil's.
_SEVERITY = re.compile(rb"(?:\d{4}-\d\d-\d\d [\d:.]+: )?([IWE])(?:\d{4} | \S+:\d+\])")
_BANNER = b"WARNING: All log messages before absl::InitializeLog"
# Lines that continue a log line, and are shown or dropped with it.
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

_FAILED_ALLOCATION = "cudamallocasync_allocator|RESOURCE_EXHAUSTED|InitializeLog"

_redirecting = threading.Lock()


def _passing(lines: Iterable[bytes], level: str, on_cpu: bool) -> Iterator[bytes]:
    """Yields the lines to show: log lines at or above the level, and all that is not log."""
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
                held = stack.enter_context(open(new_fd(), "w+b"))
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


def drop_histograms() -> None:
    """Filters out of TensorFlow's log what its pool allocator writes at each failed allocation.

    That is a hundred lines at level ERROR, even for the harmless failures of autotuning. The filter
    is a process, since a thread would need the GIL, and would lose the last words of a crash.
    """
    with suppress(OSError, subprocess.SubprocessError, MissingName):
        output, entrance = os.pipe()
        with open(output, "rb"), open(entrance, "wb"):
            subprocess.run(
                boot_command(sys.executable, "system.log_filter", {"pattern": _FAILED_ALLOCATION}),
                stdin=output,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Jupyter interrupts the kernel's process group.
                check=True,
            )
            native.send_log_to(os.dup(entrance))


def _set_abseil_log(level: str) -> None:
    """Sets Abseil's level, in the releases whose lines there ignore TensorFlow's variable.

    XLA has a copy of Abseil that exports no setter, so its few start-up lines remain.
    """
    tensorflow = sys.modules.get("tensorflow")
    release = tuple(map(int, re.findall(r"\d+", getattr(tensorflow, "__version__", ""))[:2]))
    if not (tensorflow and tensorflow.__file__ and (2, 15) <= release < (2, 22)):
        return
    if setter := native.abseil_level_setter():
        setter(LOG_LEVELS.index(level))


_levels_before: dict[str, int] = {}
"""The level that each Python logger had before `set_loggers` changed it."""


def set_loggers(level: str, given: bool) -> None:
    """Quietens or restores the loggers that the variable misses. Call it after the import.

    Python's loggers follow only a level that was `given` with ``loglevel``: the user's own
    variable leaves them alone, as it does anywhere else.
    """
    _set_abseil_log(level)
    threshold = {"error": logging.ERROR, "off": logging.CRITICAL}.get(level)
    if threshold is None or not given:
        while _levels_before:
            name, before = _levels_before.popitem()
            logging.getLogger(name).setLevel(before)
    elif tensorflow := sys.modules.get("tensorflow"):
        for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
            _levels_before.setdefault(logger.name, logger.level)
            logger.setLevel(threshold)
