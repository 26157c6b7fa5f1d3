"""One worker that runs a notebook's cells, and the books on what it holds."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.sync.link import KernelLink
from tfalloc_magic.workers.channel import Message, channel_pair
from tfalloc_magic.workers.handle import WORKER_SETTINGS, Handle
from tfalloc_magic.workers.request import Attendance, Audience


class Resident:
    def __init__(self, handle: Handle, settings: Settings, namespace: dict[str, Any]) -> None:
        self.handle = handle
        self.link = KernelLink(namespace, python=handle.python)
        self.unreturned: list[str] = []
        """The cells that have run since values last came back."""
        self.cells = 0
        self.has_everything = False
        self.idle = 0.0
        self._make_up = settings.pick(WORKER_SETTINGS)

    def suits(self, settings: Settings) -> bool:
        return settings.pick(WORKER_SETTINGS) == self._make_up

    def label(self, role: str, cell: int = 0, release_at: float = 0) -> None:
        details = {"role": role, "cell": cell, "release_at": round(release_at)}
        self.handle.post(Message("label", details))

    def collect(
        self, attendance: Attendance, final: bool, only: tuple[str, ...] | None = None
    ) -> Message:
        """Fetches what has changed. The last time, the worker then exits."""
        values = attendance.request(Message("collect", {"only": only, "final": final}), "values")
        if final:
            self.handle.post(Message("exit"))
        return values

    def commit(self, values: Message) -> list[str]:
        """Puts collected values in the notebook, and returns the notices."""
        notices = self.link.receive(values.parcel())
        self.unreturned.clear()
        if threads := values.data["threads"]:
            notices.append(
                f"Threads that were still running ended with the worker: {', '.join(threads)}. "
                "Join them in the cell, or use keep."
            )
        return notices

    def losses(self) -> str:
        """What the worker's death has cost."""
        if self.cells == 0:
            return "The variables are as they were before the cell."
        lost, reverted = self.link.unreturned(self.unreturned)
        sentences = []
        if lost:
            sentences.append(f"Lost with the kept worker: {', '.join(lost)}.")
        if reverted:
            sentences.append(f"Back at their last parked state: {', '.join(reverted)}.")
        return " ".join(sentences) or "The variables are at their last parked state."


class Watch:
    """The thread that owns a kept worker between cells.

    It relays what the worker prints meanwhile, and calls `ended` with the `exit` or `release`
    event, or with None when the worker has been idle for long enough. `ended` says whether
    the worker is gone.
    """

    def __init__(
        self, resident: Resident, audience: Audience, ended: Callable[[Message | None], bool]
    ) -> None:
        self._resident, self._audience, self._ended = resident, audience, ended
        self._bell, self._alarm = channel_pair()
        self._thread = threading.Thread(target=self._run, name="tfalloc-kept", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            while (event := self._wait()) is not _STOPPED and not self._ended(event):
                pass
        finally:
            os.close(self._alarm)

    def _wait(self) -> Message | None:
        resident = self._resident
        deadline = time.monotonic() + resident.idle
        resident.label("kept", release_at=time.time() + resident.idle)
        while not self._bell.ended:
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            event = resident.handle.next_event(min(left, 3600), wake=self._alarm)
            if event is None:
                continue
            if event.kind in ("exit", "release"):
                return event
            if event.kind == "input":  # No cell is running that could show the question.
                Audience().hear(event, resident.handle)
            else:
                self._audience.hear(event, resident.handle)
        return _STOPPED

    def stop(self) -> None:
        """If a release is under way, this waits for it."""
        self._bell.close()
        self._thread.join()


_STOPPED = Message("stopped")
