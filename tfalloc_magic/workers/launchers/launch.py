"""From settings to a worker that has its GPU and is ready for a request."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tfalloc_magic.settings import Settings
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.local import launch_here
from tfalloc_magic.workers.launchers.templates import this_front
from tfalloc_magic.workers.request import Audience

if TYPE_CHECKING:
    from tfalloc_magic.workers.launchers.slurm.folder import SharedFiles


def launch(
    settings: Settings,
    audience: Audience,
    interrupts: Interrupts,
    shared: Callable[[], SharedFiles] | None = None,
) -> Handle:
    if settings.on == "slurm":
        from tfalloc_magic.workers.launchers.slurm.job import launch_on_slurm

        return launch_on_slurm(settings, audience, interrupts, shared() if shared else None)
    return launch_here(settings, audience, interrupts, this_front())
