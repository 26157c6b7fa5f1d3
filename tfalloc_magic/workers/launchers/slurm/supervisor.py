"""Runs srun, and cancels its job if the kernel dies."""

import os
import subprocess
from typing import NoReturn

from tfalloc_magic.workers.launchers.slurm import folder
from tfalloc_magic.workers.process import descendants
from tfalloc_magic.workers.process.supervisor import supervise

_GRACE = 20.0


def main(owner: int, command: list[str], folders: list[str]) -> NoReturn:
    """Exits with srun's status. If the `owner` has died, it first removes that one's folders."""
    descendants.become_subreaper()
    srun = subprocess.Popen(command)
    # On SIGTERM, srun withdraws a queued job and kills a running one.
    code = supervise(owner, srun.pid, _GRACE)
    if os.getppid() != owner:
        for path in folders:
            folder.remove(path)
    os._exit(code)
