"""Passes `suspend=` on to a kept worker."""

from tfalloc_magic.settings import Settings
from tfalloc_magic.workers.request import PendingRequest
from tfalloc_magic.workers.session import WorkerSession


def apply_settings(session: WorkerSession, request: PendingRequest, settings: Settings) -> None:
    """Has a worker that stays follow the settings while it is idle."""
