"""Runs srun, and cancels its job if the kernel dies."""

import os
import shutil
import subprocess
from typing import NoReturn

from tfalloc_magic.isolation.workers.process import supervisor

_GRACE = 20.0


def main(owner: int, command: list[str], folders: list[str]) -> NoReturn:
    """Exits with srun's status. If the `owner` has died, first removes the owner's `folders`."""
    supervisor.become_subreaper()
    srun = subprocess.Popen(command)
    # On SIGTERM, srun withdraws a queued job and kills a running one.
    code = supervisor.supervise(owner, srun.pid, _GRACE)
    if os.getppid() != owner:
        for path in folders:
            shutil.rmtree(path, ignore_errors=True)
    os._exit(code)
