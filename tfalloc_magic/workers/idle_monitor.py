"""Watches a kept worker between cells."""

import os
import threading
import time
from collections.abc import Callable

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.channel import channel_pair
from tfalloc_magic.workers.handle import Handle, Listener

NextCheck = tuple[float, str]
"""The seconds until the next check, and the work that the release is waiting for, if any."""


class IdleMonitor:
    """A thread that shows what an idle worker prints, and reports when it should be released.

    It calls `act` with the event `Exited` or `ReleaseWanted`, or with None after `limit` seconds.
    `act` returns the next check, or None if the worker is gone.
    """

    def __init__(
        self,
        handle: Handle,
        listener: Listener,
        limit: float,
        act: Callable[[protocol.Message | None], NextCheck | None],
    ) -> None:
        self._handle, self._listener, self._act = handle, listener, act
        # Closing one end wakes the thread, which waits on the other beside the worker's.
        self._stopper, self._wake_fd = channel_pair()
        self._thread = threading.Thread(
            target=self._run, args=[(limit, "")], name="tfalloc-kept", daemon=True
        )
        self._thread.start()

    def _run(self, check: NextCheck | None) -> None:
        try:
            while check:
                event = self._wait(*check)
                if event is None and self._stopper.ended:
                    return
                check = self._act(event)
        finally:
            os.close(self._wake_fd)

    def _wait(self, limit: float, waiting_for: str) -> protocol.Message | None:
        """Returns the event to act on, or None when the time is up or the monitor is stopped."""
        deadline = time.monotonic() + limit
        release_at = 0 if waiting_for else round(time.time() + limit)
        self._handle.post(protocol.SetLabel("kept", 0, release_at, waiting_for))
        while not self._stopper.ended and (left := deadline - time.monotonic()) > 0:
            # `poll` takes at most 24 days, and idle=never is longer.
            event = self._handle.next_event(min(left, 3600), wake=self._wake_fd)
            if isinstance(event, protocol.Exited | protocol.ReleaseWanted):
                return event
            if isinstance(event, protocol.Prompt):  # No cell is running that could show it.
                self._handle.post(protocol.Reply(event.id))
            elif event:
                self._listener.on_event(event, self._handle)
        return None

    def stop(self) -> None:
        """Ends the thread. If a release is under way, this waits for it."""
        self._stopper.close()
        self._thread.join()
