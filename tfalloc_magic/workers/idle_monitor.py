"""Watches a kept worker between cells."""

import contextvars
import os
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.handle import Handle, Listener

NextCheck = tuple[float, str]
"""The seconds until the next check, and the work that the release is waiting for, if any."""
Act = Callable[[protocol.Message | None], NextCheck | None]


class IdleMonitor:
    """A thread that shows what an idle worker prints, and reports when it should be released.

    One thread serves all of a notebook's workers, and starts before their cells do, since a cell
    may use up the threads that the user is allowed.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._wake: tuple[int, int] | None = None
        """A pipe, while there is a thread. It waits on this beside the worker's descriptors."""
        self._stopping = False
        self._resting = threading.Event()
        self._resting.set()

    def start(self) -> None:
        """Starts the thread, unless it runs. Raises OSError or RuntimeError at a limit."""
        if not self._wake:
            self._wake = os.pipe()
            try:
                threading.Thread(target=self._serve, name="tfalloc-kept", daemon=True).start()
            except RuntimeError:
                self._close_pipe()
                raise

    def close(self) -> None:
        """Ends the thread, which must be watching nothing."""
        if self._wake:
            self._jobs.put(None)
            self._close_pipe()

    def _close_pipe(self) -> None:
        ends, self._wake = self._wake or (), None
        for fd in ends:
            os.close(fd)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                traceback.print_exc()
            del job  # It holds the session.
            self._resting.set()

    def watch(self, handle: Handle, listener: Listener, check: NextCheck, act: Act) -> None:
        """Watches until `stop`, or until `act` returns None in place of the next check.

        `act` gets the event `Exited` or `ReleaseWanted`, or None when the check is due.
        """
        self.start()
        self._resting.clear()
        # ipykernel tells by a context variable under which cell output belongs.
        run = contextvars.copy_context().run
        self._jobs.put(partial(run, self._run, handle, listener, check, act))

    def _run(self, handle: Handle, listener: Listener, check: NextCheck | None, act: Act) -> None:
        while check:
            event = self._wait(handle, listener, *check)
            if event is None and self._stopping:
                return
            check = act(event)

    def _wait(
        self, handle: Handle, listener: Listener, limit: float, waiting_for: str
    ) -> protocol.Message | None:
        """Returns the event to act on, or None when the time is up or the monitor is stopped."""
        assert self._wake
        deadline = time.monotonic() + limit
        release_at = 0 if waiting_for else round(time.time() + limit)
        handle.post(protocol.SetLabel("kept", 0, release_at, waiting_for))
        while not self._stopping and (left := deadline - time.monotonic()) > 0:
            # `poll` takes at most 24 days, and idle=never is longer.
            event = handle.next_event(min(left, 3600), wake=self._wake[0])
            if isinstance(event, protocol.Exited | protocol.ReleaseWanted):
                return event
            if isinstance(event, protocol.Prompt):  # No cell is running that could show it.
                handle.post(protocol.Reply(event.id))
            elif event:
                listener.on_event(event, handle)
        return None

    def stop(self, meanwhile: Callable[[], None]) -> None:
        """Stops watching. It waits for a release under way, and often calls `meanwhile`."""
        if self._wake and not self._resting.is_set():
            self._stopping = True
            os.write(self._wake[1], b".")
            try:
                while not self._resting.wait(0.05):
                    meanwhile()
            finally:
                os.read(self._wake[0], 1)
                self._stopping = False
