"""Runs beside a process that suspends: makes the driver's calls, and resumes it when it is stuck.

    the process ── this script ── the guardian, which the script forks again if it dies

What a restore needs is kept in a file that all three have, so any guardian can finish the work of
another. If both helpers die, the process starts the script again, unless it is stuck with the GIL.
"""

import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

import psutil

from tfalloc_magic.errors import ShareError, SuspendError
from tfalloc_magic.gpus import sampler
from tfalloc_magic.gpus.checkpoint import Checkpointer, DriverError, State
from tfalloc_magic.gpus.registry import Posting, Reservation
from tfalloc_magic.notices import say
from tfalloc_magic.settings import Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.shares.claims import Claim, RoomRequest
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.suspension import messages, support
from tfalloc_magic.suspension.threads import CannotInspect, Inspector, wake_guarded
from tfalloc_magic.units import GIB, MIB, format_size

_GPU_MARGIN = 64 * MIB
"""A restore asks for this much more than the process held, as it cannot be tried twice."""
_HOST_MARGIN = GIB // 2
_ANSWER_PATIENCE = 2.0
"""Seconds after which a process that does not answer is taken to be stuck, holding the GIL."""


@dataclass
class _Footprint:
    """What a suspended process held and had reserved, by the UUID of each GPU."""

    sizes: dict[str, int]
    request: messages.Suspend


def main(pid: int, socket: int, file: int) -> NoReturn:
    """Keeps a guardian running for process `pid` until that ends."""
    while os.getppid() == pid:
        if not (child := os.fork()):
            with suppress(EOFError, psutil.NoSuchProcess):
                Guardian(pid, messages.Connection(socket), file).serve()
            os._exit(0)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) >= 0:  # Only a kill may not recur.
            break
    os._exit(0)


class Guardian:
    """Serves one process until its socket closes, which raises EOFError."""

    def __init__(self, pid: int, connection: messages.Connection, file: int) -> None:
        self._pid, self._connection, self._file = pid, connection, file
        self._driver = Checkpointer(pid)
        self._footprint: _Footprint | None = None
        """Set from just before the suspension until the restore."""
        self._postings: list[Posting] = []
        self._claim: Claim | None = None
        self._inspector: Inspector | None = None
        self._answer_due: float | None = None
        self._busy = False

    def serve(self) -> NoReturn:
        """Answers requests and, while the process is suspended, watches its threads."""
        self._take_over()
        pause = 0.0
        while True:
            self._connection.wait(pause if self._footprint else None)
            while message := self._connection.receive():
                self._handle(message)
            began = time.process_time()
            if self._footprint and self._is_stuck():
                self._resume(YEAR, say, self._is_wanted_no_more)
            # There may be hundreds of threads, yet an idle process must cost next to nothing.
            cost = min(time.process_time() - began, 0.01)
            pause = max(0.02, 10 * cost) if self._busy else max(0.5, 500 * cost)

    def _take_over(self) -> None:
        """Carries on where a guardian that died has left off."""
        if not (data := os.pread(self._file, 1 << 16, 0)):
            return
        self._remember(pickle.loads(data))
        assert self._footprint is not None
        if self._driver.state() in (State.CHECKPOINTED, State.FAILED):
            self._announce(self._footprint)
        else:
            self._finish_resume(0.0, [])

    def _remember(self, footprint: _Footprint | None) -> None:
        self._footprint, self._inspector, self._answer_due = footprint, None, None
        if footprint:
            os.pwrite(self._file, pickle.dumps(footprint), 0)
        else:
            os.ftruncate(self._file, 0)
        while self._postings:
            self._postings.pop().withdraw()

    def _handle(self, message: object) -> None:
        match message:
            case messages.Suspend() if not self._footprint:
                self._suspend(message)
            case messages.Resume(patience) if self._footprint:
                self._resume(patience, self._tell_waiting, self._is_cancelled)
            case messages.Threads() if self._footprint:
                self._inspector, self._answer_due = Inspector(self._pid, message), None
            case messages.Busy(busy):
                self._busy = busy
            case messages.Reserved() if self._claim:
                self._claim.release()

    def _suspend(self, request: messages.Suspend) -> None:
        before, resident = sampler.cards(), psutil.Process(self._pid).memory_info().rss
        if reason := support.why_not(before, request.shares, self._pid):
            return self._connection.send(messages.Refused(reason, lasting=True))
        cards = [card for card in before.cards if card.uuid in request.shares]
        own = {c.uuid: p.memory for c in cards for p in c.processes if p.pid == self._pid}
        # In a container the driver may not say whose memory it is. Then all of it may be ours.
        sizes = {card.uuid: own.get(card.uuid) or card.used or 0 for card in cards}
        if (size := sum(sizes.values())) + _HOST_MARGIN > (free := host_memory_free()):
            reason = (
                f"its {format_size(size)} of GPU memory would not fit in the {format_size(free)} "
                "of host memory that is free."
            )
            return self._connection.send(messages.Refused(reason))
        self._remember(_Footprint(sizes, request))
        try:
            self._driver.do("Lock")
            self._driver.do("Checkpoint")
        except DriverError as error:
            # A Lock that timed out found the GPU at work. A Checkpoint would fail again.
            if locked := self._driver.state() == State.LOCKED:
                self._driver.do("Unlock")
            self._remember(None)
            return self._connection.send(messages.Refused(f"the driver's {error}.", locked))
        # What the process has grown by bounds the sizes that the driver did not give.
        grown = max(0, psutil.Process(self._pid).memory_info().rss - resident)
        after = {card.uuid: card.used or 0 for card in sampler.cards().cards}
        for uuid in sizes.keys() - {uuid for uuid, size in own.items() if size}:
            sizes[uuid] = min(sizes[uuid], max(grown, sizes[uuid] - after.get(uuid, 0)))
        self._remember(footprint := _Footprint(sizes, request))
        return self._announce(footprint)

    def _announce(self, footprint: _Footprint) -> None:
        """Tells the monitor and the process itself that it is suspended."""
        self._postings = [
            Posting(Reservation(self._pid, uuid, size, "suspended", footprint.request.owner))
            for uuid, size in _needs(footprint).items()
        ]
        self._connection.send(messages.Suspended(sum(footprint.sizes.values())))
        self._answer_due = time.monotonic() + _ANSWER_PATIENCE

    def _is_stuck(self) -> bool:
        if self._answer_due is not None:
            return time.monotonic() > self._answer_due
        try:
            return bool(self._inspector and self._inspector.has_stuck_thread())
        except CannotInspect:
            # Then any request may need the GPU, and so may a process that has stopped answering.
            self._connection.send(messages.Ping())
            self._answer_due = time.monotonic() + _ANSWER_PATIENCE
            time.sleep(0.5)
            return self._busy

    def _tell_waiting(self, text: str) -> None:
        self._connection.send(messages.Waiting(text))

    def _is_cancelled(self) -> bool:
        while message := self._connection.receive():
            if isinstance(message, messages.Cancel):
                return True
            if not isinstance(message, messages.Resume):
                self._handle(message)
        return False

    def _is_wanted_no_more(self) -> bool:
        """Returns whether the process has turned out not to be stuck, as when it was only slow."""
        self._is_cancelled()
        return not self._is_stuck()

    def _resume(
        self, patience: float, on_wait: Callable[[str], None], cancelled: Callable[[], bool]
    ) -> None:
        """Reserves the room, which includes a last look at the free memory, and restores."""
        assert self._footprint is not None
        footprint, began = self._footprint, time.monotonic()
        request = RoomRequest(
            Settings(wait=patience), footprint.request.owner, pid=self._pid, needs=_needs(footprint)
        )
        try:
            self._claim = request.wait(on_wait, cancelled)
        except KeyboardInterrupt:  # It was cancelled.
            return None
        except ShareError as error:
            time.sleep(0.2)  # A stuck thread would have us ask again at once.
            return self._connection.send(messages.Refused(str(error)))
        try:
            self._driver.do("Restore")
        except SuspendError as error:
            self._claim.release()
            self._remember(None)
            return self._connection.send(messages.Lost(str(error)))
        shares = footprint.request.shares
        # The process posts these while ours are up, and no two postings can have the same name.
        kept = [replace(r, mark=r.mark + 1) for r in self._claim.reservations() if shares[r.uuid]]
        return self._finish_resume(time.monotonic() - began, kept)

    def _finish_resume(self, seconds: float, reservations: list[Reservation]) -> None:
        # The word comes first, so that it is there by the time that a stuck cell ends.
        self._connection.send(messages.Resumed(seconds, reservations))
        if self._driver.state() == State.LOCKED:
            self._driver.do("Unlock")
        inspector = self._inspector
        self._remember(None)
        for pause in (0, 0.02, 0.1):  # A thread may have been just about to sleep.
            time.sleep(pause)
            wake_guarded(self._pid)
        # That is a real crash. If the thread holds the GIL, the process cannot remove the guard.
        if inspector and inspector.keeps_faulting():
            say("Segmentation fault. It has nothing to do with the suspension.")
            os.kill(self._pid, signal.SIGABRT)


def _needs(footprint: _Footprint) -> dict[str, int]:
    """Returns the room that the process needs on each GPU: its share, or more than it held."""
    shares = footprint.request.shares
    return {uuid: max(shares[uuid], size + _GPU_MARGIN) for uuid, size in footprint.sizes.items()}
