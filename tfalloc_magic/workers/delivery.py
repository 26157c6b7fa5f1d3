"""Gets a worker's values into the kernel, in steps that neither a limit nor an interrupt can spoil.

kernel                          worker
Collect ──────────────────────> packs what fits
unpacks it  <────────────────── Values      If that fails: Collect again, with the refusal
commits it
Committed, Declined or Exit ──> only now counts the values as delivered, or ends
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.codec.watchdog import PATIENCE, Watchdog
from tfalloc_magic.transfer.wire.buffers import Unpacked, unpack
from tfalloc_magic.transfer.wire.shortages import shortage
from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.interrupts import Interrupts, handling
from tfalloc_magic.workers.request import PendingRequest


class Arrival(NamedTuple):
    """A worker's values in the kernel's own memory. They have changed no variable yet."""

    values: protocol.Values
    unpacked: Unpacked


def collect(request: PendingRequest, message: protocol.Collect) -> Arrival:
    """Asks for the values, and for fewer until the kernel can take them. Any thread may."""
    while True:
        values = request.send(message, protocol.Values)
        try:
            return Arrival(values, unpack(values.payload))
        except TravelError as error:
            if not (cause := shortage(error)):
                raise
            message = replace(message, refusal=f"the kernel {cause}")


@contextmanager
def interruptible(
    interrupts: Interrupts, say: Callable[[str], None], impatient: bool = False
) -> Iterator[Callable[[], bool]]:
    """Lets interrupts cut a commit short, an object at a time. Yields the test for a full stop.

    After the first, or from the start if `impatient`, an object that blocks is abandoned. The
    second stops the commit, unless it ends within a moment anyway.
    """
    said, stop_at = False, float("inf")
    with ExitStack() as stack:

        def start_watchdog() -> None:
            stack.enter_context(handling(signal.SIGALRM, Watchdog().look))
            before = signal.setitimer(signal.ITIMER_REAL, 0.01, PATIENCE)
            stack.callback(signal.setitimer, signal.ITIMER_REAL, *before)

        def on_interrupt() -> None:
            nonlocal said, stop_at
            if said:
                stop_at = min(stop_at, time.monotonic() + PATIENCE)
                return
            said = True
            if not impatient:
                start_watchdog()
            say(
                "The kernel is still rebuilding the values. Interrupt again to stop that, and "
                "have the rest stay parked or in the worker."
            )

        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            if impatient:
                start_watchdog()
            interrupts.on_request = on_interrupt
        try:
            yield lambda: time.monotonic() > stop_at
        finally:
            interrupts.on_request = None
