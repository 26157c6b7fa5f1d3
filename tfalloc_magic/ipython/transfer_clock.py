"""Times a cell's transfers, shows a long one's progress, and says when the cell lost its time."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.units import format_duration

_PERIOD = 1.0
"""Seconds until a transfer is shown, and between two updates."""
_WORTH_SAYING = 2.0
_CULPRITS_PART = 0.05
"""Below this part of the transfers, a variable is not the cause: an import usually is. It is low
because a variable's seconds count only one sending, and no rebuilding."""


class TransferClock:
    """The transfers of one cell. `show` gets a line about the one under way, on another thread."""

    def __init__(self, show: Callable[[list[str]], None]) -> None:
        self.seconds = 0.0
        self._show = show
        self._began: float | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()

    def start(self, describe: Callable[[], str]) -> None:
        """Notes that a transfer begins. A thread shows it, as the kernel's own is busy with it."""
        self.stop()
        self._began, self._ended = time.monotonic(), threading.Event()
        arguments = describe, self._began, self._ended
        thread = threading.Thread(None, self._follow, "tfalloc-transfer", arguments, daemon=True)
        with suppress(RuntimeError):  # The user is out of threads.
            thread.start()
            self._thread = thread

    def _follow(self, describe: Callable[[], str], began: float, ended: threading.Event) -> None:
        while not ended.wait(_PERIOD):
            self._show([describe(), format_duration(round(time.monotonic() - began))])

    def stop(self) -> None:
        """Notes that the transfer has ended, if there is one."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        if self._began is not None:
            self.seconds += time.monotonic() - self._began
        self._began = self._thread = None


def lost_time(
    total: float, transfer: float, tracing: float, costliest: tuple[float, str], is_kept: bool
) -> str:
    """Returns the remark for a cell that spent most of its time on those two, or else "".

    `costliest` has the seconds that the slowest variable took to send, and its name.
    """
    if is_kept:  # Its traces stay.
        tracing = 0
    if transfer + tracing <= max(_WORTH_SAYING, total / 2):
        return ""
    parts = []
    if transfer >= tracing / 4:
        seconds, variable = costliest
        mostly = f" (mostly {variable})" if seconds > transfer * _CULPRITS_PART else ""
        parts.append(f"{format_duration(transfer)} went to transfer{mostly}")
    if tracing >= transfer / 4:
        parts.append(f"{format_duration(tracing)} went to tracing, which each new worker repeats")
    if is_kept:
        remedy = "a kept worker needs each value only once, and out= limits what comes back"
    else:
        remedy = "keep avoids that, and so does an ordinary cell with suspend"
    return f"{' and '.join(parts)}: {remedy}"
