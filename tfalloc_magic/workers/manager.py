"""The notebook's one cell worker: who may use it now, and how it ends when it has been kept.

Between cells a kept worker belongs to a `Watch` thread. That thread never touches the notebook's
variables: what it collects waits here until the main thread calls `settle`.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.errors import TfallocError
from tfalloc_magic.ipython.relay import Relay
from tfalloc_magic.settings import Settings
from tfalloc_magic.workers import exit_reasons
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.interrupts import Interrupts, deferred
from tfalloc_magic.workers.request import Attendance, Stopped
from tfalloc_magic.workers.session import Resident, Watch


class Keeper:
    def __init__(self, shell: Any) -> None:
        self.resident: Resident | None = None
        self._shell = shell
        self._turn = threading.RLock()
        self._depth = 0
        self._watch: Watch | None = None
        self._parked: tuple[Resident, Message] | None = None
        self._news: list[str] = []

    @contextmanager
    def turn(self) -> Iterator[Interrupts]:
        """Takes the worker from its watch, with interrupts counted and not raised."""
        with self._turn, Interrupts().counting() as interrupts:
            self._depth += 1
            try:
                if self._watch:
                    self._watch.stop()
                    self._watch = None
                yield interrupts
            finally:
                self._depth -= 1
                if self.resident and not self._depth:
                    self._watch = Watch(self.resident, self._relay(Interrupts()), self._ended)

    def _relay(self, interrupts: Interrupts) -> Relay:
        return Relay(self._shell, Settings(), interrupts, self.to_worker)

    @contextmanager
    def guarding(self, attendance: Attendance) -> Iterator[None]:
        """If the block fails, the worker goes, and the error says what went with it."""
        resident = self.resident
        assert resident is not None
        try:
            yield
        except BaseException as error:
            if attendance.refused and resident.cells:
                raise  # A kept worker is still well, and may hold the only copy of some values.
            losses = resident.losses()
            self.drop()
            traceback.clear_frames(error.__traceback__)  # They may hold large values.
            if isinstance(error, TfallocError | Stopped):
                raise type(error)(f"{error}\n{losses}") from None
            raise

    def drop(self) -> None:
        resident, self.resident = self.resident, None
        if resident:
            resident.link.let_go()
            resident.handle.close()

    def bring_back(
        self, attendance: Attendance, final: bool, only: tuple[str, ...] | None = None
    ) -> list[str]:
        """Updates the notebook from the worker. If this is `final`, the worker is gone after it."""
        resident = self.resident
        assert resident is not None
        with self.guarding(attendance):
            notices = resident.commit(resident.collect(attendance, final, only))
        if final:
            self.resident = None
            attendance.dismiss()
        return notices

    def sync(self, final: bool) -> bool:
        """`bring_back` between cells. Says whether there was a worker."""
        with self.turn() as interrupts:
            self.settle(tell=True)
            if not self.resident:
                return False
            relay = self._relay(interrupts)
            attendance = Attendance(self.resident.handle, relay, interrupts)
            for text in self.bring_back(attendance, final):
                relay.notice(text)
            return True

    def refresh(self) -> None:
        """Makes the notebook's variables current, and leaves the worker running."""
        if self.resident and self.resident.unreturned:
            self.sync(final=False)

    def set_idle(self, idle: float | None) -> None:
        with self.turn():
            if self.resident and idle is not None:
                self.resident.idle = idle

    def _ended(self, event: Message | None) -> bool:
        """On the watch's thread."""
        resident = self.resident
        assert resident is not None
        if event and event.kind == "exit":
            self._died(exit_reasons.explain(event, resident.handle.plan, ""))
            return True
        interrupts = Interrupts()
        attendance = Attendance(resident.handle, self._relay(interrupts), interrupts)
        try:
            busy = Message("ask", {"about": "tasks"})
            if event is None and attendance.request(busy, "answer").data["answer"]:
                resident.idle = max(resident.idle, 1)
                return False
            self._parked = (resident, resident.collect(attendance, final=True))
        except (TfallocError, OSError) as error:
            if attendance.refused:
                self._news[:] = [f"The idle worker was not released: {error}"]
                resident.idle = max(resident.idle, 60)
                return False
            self._died(str(error))
            return True
        attendance.dismiss()
        self.resident = None
        return True

    def _died(self, reason: str) -> None:
        assert self.resident is not None
        self._news.append(f"{reason} {self.resident.losses()}")
        self.drop()

    def settle(self, tell: bool) -> None:
        """Takes in what was parked while the notebook was idle, and if asked, gives the news."""
        with deferred():
            parked, self._parked = self._parked, None
            if parked:
                resident, values = parked
                try:
                    self._news += resident.commit(values)
                except (TfallocError, OSError) as error:
                    self._news.append(f"{error} {resident.losses()}")
        while tell and self._news:
            self._relay(Interrupts()).notice(self._news.pop(0))

    def ask(self, question: Message) -> Any:
        """The answer of the kept worker. None if there is none, or if it is at work."""
        if not self._turn.acquire(timeout=0.2):
            return None
        try:
            if self._depth:
                return None
            with self.turn() as interrupts:
                if not self.resident:
                    return None
                relay = self._relay(interrupts)
                attendance = Attendance(self.resident.handle, relay, interrupts)
                try:
                    with self.guarding(attendance):
                        answer = attendance.request(question, "answer").data["answer"]
                except (TfallocError, Stopped) as error:
                    self._news.append(str(error))
                    return None
                relay.close()
                if attendance.release_asked:
                    self.sync(final=True)
                return answer
        finally:
            self._turn.release()

    def to_worker(self, message: Message) -> None:
        """A widget's message. The browser waits for the output that it causes, and so do we."""
        with self._turn:
            self.ask(message)
