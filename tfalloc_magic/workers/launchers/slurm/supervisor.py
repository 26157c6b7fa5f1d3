"""Runs srun, and cancels its job if the kernel dies."""

from __future__ import annotations

import os
import subprocess
from typing import Any, NoReturn

from tfalloc_magic.workers.launchers.slurm import folder
from tfalloc_magic.workers.process import descendants, supervisor

_GRACE = 20.0


def main(options: dict[str, Any]) -> NoReturn:
    descendants.adopt_orphans()
    srun = subprocess.Popen(options["command"])
    # On SIGTERM, srun withdraws a queued job and kills a running one.
    code = supervisor.watch(options["owner"], srun.pid, _GRACE)
    if os.getppid() != options["owner"]:
        for path in options["folders"]:
            folder.remove(path)
    os._exit(code)
