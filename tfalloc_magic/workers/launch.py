"""From settings to a worker that has its card and is ready for a request."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..settings import Settings
from .attend import Audience
from .handle import Handle
from .interrupts import Interrupts
from .local import launch_here
from .templates import this_front

if TYPE_CHECKING:
    from .slurm.folder import SharedFiles


def launch(
    settings: Settings,
    audience: Audience,
    interrupts: Interrupts,
    shared: Callable[[], SharedFiles] | None = None,
) -> Handle:
    if settings.on == "slurm":
        from .slurm.job import launch_on_slurm

        return launch_on_slurm(settings, audience, interrupts, shared() if shared else None)
    return launch_here(settings, audience, interrupts, this_front())
