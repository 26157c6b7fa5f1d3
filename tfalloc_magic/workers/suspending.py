"""Passes `suspend=`, `%tfalloc suspend` and `%tfalloc resume` on to a kept worker."""

import os
from typing import Literal

from tfalloc_magic.settings import Settings
from tfalloc_magic.settings.readers import YEAR
from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.manager import WorkerManager
from tfalloc_magic.workers.request import PendingRequest
from tfalloc_magic.workers.session import DEFAULT_IDLE, WorkerSession


def apply_settings(session: WorkerSession, request: PendingRequest, settings: Settings) -> None:
    """Has a worker that stays follow the settings while it is idle.

    One that will suspend needs no release, so it gets one only if `idle` asks for that.
    """
    if session.alive and settings.suspend is not None:
        works = session.ask(request, protocol.SetSuspend(settings, os.getpid()))
        if settings.idle is None:
            session.idle_limit = YEAR if works else DEFAULT_IDLE


def update(manager: WorkerManager, settings: Settings) -> None:
    """Gives the kept worker, if there is one, the settings that a `%tfalloc` line has changed."""

    def apply(session: WorkerSession, request: PendingRequest) -> list[str]:
        apply_settings(session, request, settings)
        return []

    manager.between_cells(apply)


def act(
    manager: WorkerManager, action: Literal["suspend", "resume"], settings: Settings
) -> str | None:
    """Suspends or resumes the kept worker now. Returns the line to show, if there is a worker."""
    lines = []

    def ask(session: WorkerSession, request: PendingRequest) -> list[str]:
        lines.append(session.ask(request, protocol.SetSuspend(settings, os.getpid(), action)))
        return []

    manager.between_cells(ask)
    return lines[0] if lines else None
