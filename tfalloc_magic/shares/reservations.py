"""Reserves shares for the processes that this one starts."""

import os
from collections.abc import Callable

from tfalloc_magic.settings import Settings
from tfalloc_magic.shares.claims import Claim as Claim
from tfalloc_magic.shares.claims import ShareRequest
from tfalloc_magic.shares.process import this_process


def claim_for_worker(
    settings: Settings, *, on_wait: Callable[[str], None], cancelled: Callable[[], bool]
) -> Claim:
    """Reserves a share for a worker, which may use this process's hold and its place in the queue.

    It is thread-safe. It raises KeyboardInterrupt once `cancelled` returns true.
    """
    request = ShareRequest(settings, owner=os.getpid(), place=this_process.hold.ticket)
    return request.wait(on_wait, cancelled)
