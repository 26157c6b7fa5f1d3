"""Watches a kept worker between cells."""

import os
import threading
import time
from collections.abc import Callable

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.channel import channel_pair
from tfalloc_magic.workers.handle import Handle, Listener


class IdleMonitor:
    """A thread that shows what an idle worker prints, and reports when it should be released.

    It calls `act` with the event `Exited` or `ReleaseWanted`, or with None after `limit` seconds.
    `act` returns the next limit, or None if the worker is gone.
    """

    def __init__(
        self,
        handle: Handle,
        listener: Listener,
        limit: float,
        act: Callable[[protocol.Message | None], float | None],
    ) -> None:
        self._handle, self._listener, self._act = handle, listener, act
        # Closing one end wakes the thread, which waits on the other beside the worker's.
        self._stopper, self._wake_fd = channel_pair()
        self._thread = threading.Thread(
            target=self._run, args=[limit], name="tfalloc-kept", daemon=True
        )
        self._thread.start()

    def _run(self, limit: float | None) -> None:
        try:
            while limit is not None:
                event = self._wait(limit)
                if event is None and self._stopper.ended:
                    return
                limit = self._act(event)
        finally:
            os.close(self._wake_fd)

    def _wait(self, limit: float) -> protocol.Message | None:
        """Returns the event to act on, or None when the time is up or the monitor is stopped."""
        deadline = time.monotonic() + limit
        self._handle.post(protocol.SetLabel("kept", release_at=round(time.time() + limit)))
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
