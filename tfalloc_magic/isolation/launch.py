"""Starts a worker wherever the settings say."""

from tfalloc_magic.isolation.slurm.folder import SharedFiles
from tfalloc_magic.isolation.slurm.job import launch_on_slurm
from tfalloc_magic.isolation.workers.handle import Handle, Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.isolation.workers.local import launch_here
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.frontend import current_frontend


def launch(
    settings: Settings, listener: Listener, interrupts: Interrupts, files: SharedFiles | None = None
) -> Handle:
    """Returns a worker that has its share and is ready for a request."""
    if settings.on == "slurm":
        return launch_on_slurm(settings, listener, interrupts, files)
    handle = launch_here(settings, listener, interrupts, current_frontend())
    handle.prepare_next()
    return handle
