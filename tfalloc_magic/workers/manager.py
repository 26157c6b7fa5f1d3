"""Owns a notebook's one cell worker: starts it, and lets one thread at a time use it."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.errors import TfallocError, TravelError, WorkerError
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.limits import nproc_warning, thread_failure_advice
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.workers import protocol, release_notices
from tfalloc_magic.workers.console import Console
from tfalloc_magic.workers.handle import Listener
from tfalloc_magic.workers.idle_monitor import IdleMonitor
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.launch import launch
from tfalloc_magic.workers.request import PendingRequest, Stopped
from tfalloc_magic.workers.session import DEFAULT_IDLE, State, WorkerSession


class WorkerManager:
    """Keeps the latest `WorkerSession` of a namespace. `new_listener` serves it between cells."""

    def __init__(
        self, namespace: dict[str, Any], new_listener: Callable[[Interrupts], Console]
    ) -> None:
        self._namespace, self._new_listener = namespace, new_listener
        self._latest: WorkerSession | None = None
        self._monitor = IdleMonitor()
        self._lock = threading.RLock()
        self._in_use = False
        self._warned_of_nproc = False
        self._pid = os.getpid()
        atexit.register(self.shut_down)

    @property
    def session(self) -> WorkerSession | None:
        """The session whose worker is alive, if there is one."""
        return self._latest if self._latest and self._latest.alive else None

    @contextmanager
    def using(self) -> Iterator[Interrupts]:
        """Gives this thread the worker for the block, in which interrupts are only counted.

        Blocks may nest, as when a cell runs `%tfalloc`. A worker that is left is then idle.
        """
        with self._lock, Interrupts().counting() as interrupts:
            nested, self._in_use = self._in_use, True
            try:
                if self._latest:
                    self._latest.wake(self._monitor, interrupts, self._show_news)
                yield interrupts
            finally:
                self._in_use = nested
                if self.session and not nested:
                    self._watch(self.session)

    def _watch(self, session: WorkerSession) -> None:
        try:
            session.watch(self._monitor, self._new_listener(Interrupts()))
        except (OSError, RuntimeError) as error:
            # Only a held worker is idle without `keep`, and no timer releases that one anyway.
            if not session.held:
                self._say(f"No timer will release the worker ({error}). `%tfalloc release` does.")

    def _say(self, text: str) -> None:
        self._new_listener(Interrupts()).notice(text)

    def session_for(
        self, settings: Settings, listener: Listener, interrupts: Interrupts, any_held: bool = False
    ) -> WorkerSession:
        """Returns the kept session if it suits a cell with these settings, or else a new one.

        With `any_held`, a held worker serves whatever its settings are.
        """
        if kept := self.session:
            request, notices = PendingRequest(kept.handle, listener, interrupts), []
            suits = kept.suits(settings) or (any_held and bool(kept.held))
            if not suits:
                notices = kept.release(request, release_notices.OTHER_SETTINGS)
            elif kept.unreturned and settings.outputs is not None:
                notices = kept.fetch(request)  # Or `out=` would hold back earlier cells' values.
            for text in notices:
                listener.notice(text)
            if not suits:
                self.refuse_if_held("This cell has not run: it asks for other settings")
        if settings.keep and not self.session:
            self._start_monitor()
        session = self.session or self._start(settings, listener, interrupts)
        session.idle_limit = DEFAULT_IDLE if settings.idle is None else settings.idle
        return session

    def refuse_if_held(self, consequence: str) -> None:
        """Raises an error if a release has left the worker alive."""
        if session := self.session:
            names = release_notices.listed(session.held)
            raise TravelError(f"{consequence}, and the worker is still held for {names}.")

    def _start_monitor(self) -> None:
        try:
            self._monitor.start()
        except RuntimeError as error:
            advice = thread_failure_advice(str(error)) or error
            raise WorkerError(
                f"The cell has not run: a kept worker needs a timer. {advice}"
            ) from None

    def _start(
        self, settings: Settings, listener: Listener, interrupts: Interrupts
    ) -> WorkerSession:
        handle = launch(settings, listener, interrupts)
        self._latest = WorkerSession(handle, settings, self._namespace)
        if handle.plan.note and this_process.is_news(handle.plan.note):
            listener.notice(handle.plan.note if handle.plan.on_gpu else handle.plan.describe())
        if not self._warned_of_nproc and (warning := nproc_warning()):
            self._warned_of_nproc = True
            listener.notice(warning)
        return self._latest

    def release(self, give_up: bool = False) -> bool:
        """Brings the kept worker's values back and ends it. Returns whether there was one.

        It stays if it is held, except, with `give_up`, for values that the user was warned of.
        """
        occasion = release_notices.REQUESTED
        return self.between_cells(lambda s, request: s.release(request, occasion, give_up=give_up))

    def close(self) -> None:
        """Ends the idle monitor. There must be no worker."""
        with self.using():
            self._monitor.close()

    def refresh(self) -> None:
        """Brings the notebook's variables up to date, and leaves the worker running."""
        if self.session and self.session.unreturned:
            self.between_cells(WorkerSession.fetch)

    def between_cells(self, action: Callable[[WorkerSession, PendingRequest], list[str]]) -> bool:
        """Does `action` with the kept worker, and shows its notices. Returns if there was one."""
        with self.using() as interrupts:
            self.report(interrupts)
            if not (session := self.session):
                return False
            if interrupts.requested:  # While it waited for an idle release.
                raise Stopped("The worker is as it was.")
            listener = self._new_listener(interrupts)
            for text in action(session, PendingRequest(session.handle, listener, interrupts)):
                listener.notice(text)
            return True

    def preview_release(self) -> str:
        """Returns what a release would end or lose, and changes nothing."""
        answer = "No worker is kept."

        def preview(session: WorkerSession, request: PendingRequest) -> list[str]:
            nonlocal answer
            answer = session.preview_release(request)
            return []

        self.between_cells(preview)
        return answer

    def shut_down(self) -> None:
        """Lets the kept worker flush its files and run its exit handlers, as the kernel ends."""
        if os.getpid() != self._pid or not self._latest:
            return
        if self._latest.state in (State.BUSY, State.RELEASING):
            # A subshell's cell or an idle release has it, and nobody is left to want the values.
            self._latest.handle.signal(signal.SIGHUP)
        with self.using() as interrupts:
            if session := self.session:
                session.handle.post(protocol.Exit(owner_ends=True))
                listener = self._new_listener(interrupts)
                try:
                    PendingRequest(session.handle, listener, interrupts).await_exit()
                finally:
                    session.close()

    def set_idle_limit(self, seconds: float | None) -> None:
        """Starts the idle timer again, with a new limit if one is given."""
        with self.using():
            if self.session and seconds is not None:
                self.session.idle_limit = seconds

    def commit_released(self, interrupts: Interrupts | None = None) -> None:
        """Puts the values of an idle release in the notebook."""
        if self._latest:
            self._latest.commit_released(interrupts or Interrupts(), self._say)

    def report(self, interrupts: Interrupts | None = None) -> None:
        """Does `commit_released`, and shows what has happened since the last cell."""
        self.commit_released(interrupts)
        self._show_news()

    def _show_news(self) -> None:
        while self._latest and self._latest.news:
            self._say(self._latest.news.pop(0))

    def ask(self, question: protocol.Message) -> Any:
        """Returns the kept worker's answer, or None if there is no worker or it is at work."""
        return self.if_idle(lambda session, request: session.ask(request, question))

    def if_idle(self, inquiry: Callable[[WorkerSession, PendingRequest], Any]) -> Any:
        """Returns what `inquiry` learns from the kept worker, or None as `ask` does."""
        if not self._lock.acquire(timeout=0.2):
            return None
        try:
            return None if self._in_use else self._inquire(inquiry)
        finally:
            self._lock.release()

    def _inquire(self, inquiry: Callable[[WorkerSession, PendingRequest], Any]) -> Any:
        with self.using() as interrupts:
            if not (session := self.session):
                return None
            request = PendingRequest(
                session.handle, listener := self._new_listener(interrupts), interrupts
            )
            try:
                answer = inquiry(session, request)
            except (TfallocError, Stopped) as error:
                session.news.append(str(error))
                return None
            listener.close()
            if request.release_wanted:
                self.release()
            return answer

    def forward(self, event: protocol.CommEvent) -> None:
        """Passes on a widget's message. The browser waits for its output, so this waits too."""
        with self._lock:
            self.ask(event)
