"""Owns a notebook's one cell worker: starts it, and lets one thread at a time use it."""

import atexit
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from tfalloc_magic.errors import TfallocError, TravelError, WorkerError
from tfalloc_magic.isolation.cells import release_notices
from tfalloc_magic.isolation.cells.session import IdleMonitor, State, WorkerSession, idle_limit
from tfalloc_magic.isolation.launch import launch
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.console import Console
from tfalloc_magic.isolation.workers.handle import Listener, PendingRequest, Stopped
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.limits import nproc_warning, thread_failure_advice
from tfalloc_magic.shares.process import this_process

P = ParamSpec("P")
T = TypeVar("T")
_Action = Callable[Concatenate[WorkerSession, PendingRequest, P], T]
"""A method of the session, which is given a new request."""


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
            request = PendingRequest(kept.handle, listener, interrupts)
            suits = (any_held and kept.held) or kept.resize(request, settings)
            if not suits:
                kept.release(request, release_notices.OTHER_SETTINGS)
                self.refuse_if_held("This cell has not run: it asks for other settings")
            elif kept.unreturned and settings.outputs is not None:
                kept.fetch(request)  # Or `out=` would leave out earlier cells' values.
        if settings.keep and not self.session:
            self._start_monitor()
        session = self.session or self._start(settings, listener, interrupts)
        session.idle_limit, session.wait = idle_limit(settings), settings.wait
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

    def release(self, give_up: bool = False) -> bool | None:
        """Brings the kept worker's values back. Returns whether it ended, or None if there is none.

        A held worker stays, except, with `give_up`, for values that the user was warned of.
        """
        return self.with_kept(WorkerSession.release, release_notices.REQUESTED, None, give_up)

    def close(self) -> None:
        """Ends the idle monitor. There must be no worker."""
        with self.using():
            self._monitor.close()

    def refresh(self) -> None:
        """Brings the notebook's variables up to date, and leaves the worker running."""
        if self.session and self.session.unreturned:
            self.with_kept(WorkerSession.fetch)

    def free_deleted(self) -> None:
        """Frees at both ends what an ordinary cell has deleted, if the kept worker has it too."""
        if self.session and not self.session.held and (names := self.session.link.dropped()):
            self.with_kept(WorkerSession.free_deleted, names)

    def with_kept(self, action: _Action[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Shows the news, and has the kept worker serve `action`. Returns None if there is none."""
        with self.using() as interrupts:
            self.report(interrupts)
            if not (session := self.session):
                return None
            if interrupts.requested:  # During an idle release.
                raise Stopped("The worker is as it was.")
            session.wait = this_process.in_force().wait
            request = PendingRequest(session.handle, self._new_listener(interrupts), interrupts)
            return action(session, request, *args, **kwargs)

    def shut_down(self) -> None:
        """Lets the kept worker flush its files and run its exit handlers, as the kernel ends."""
        if os.getpid() != self._pid or not self._latest:
            return
        if self._latest.state in (State.BUSY, State.RELEASING):
            # A subshell's cell or an idle release has the worker, and nobody wants the values.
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
        return self.if_idle(WorkerSession.ask, question)

    def if_idle(self, inquiry: _Action[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Returns what `inquiry` learns from the kept worker, or None as `ask` does."""
        if not self._lock.acquire(timeout=0.2):
            return None
        with ExitStack() as stack:
            stack.callback(self._lock.release)
            if self._in_use:
                return None
            interrupts = stack.enter_context(self.using())
            if not (session := self.session):
                return None
            listener = self._new_listener(interrupts)
            request = PendingRequest(session.handle, listener, interrupts)
            try:
                answer = inquiry(session, request, *args, **kwargs)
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
