"""Finds the descendant processes that are at work."""

import os
import re
from collections.abc import Iterator

from tfalloc_magic.activity import origins, procfs
from tfalloc_magic.activity.finding import Finding

_OURS = re.compile(rb"/tfalloc_magic/boot\.py\0")
# multiprocessing and loky start these by a private call, so their origin is not noted.
_PYTHONS_HELPERS = re.compile(rb"\.(resource_tracker|forkserver) import main")


def find() -> Iterator[Finding]:
    """Yields the descendants that are work or may be. What is below one that is work is left out.

    A child of unknown origin is work: a shell's `nohup … &` leaves such orphans to a worker.
    """
    if not procfs.has_children():
        return
    children, own_command = procfs.child_finder(), procfs.read("self", "cmdline")
    pending = [(pid, False) for pid in children(os.getpid())]
    for pid, below_helper in pending:
        stat, command = procfs.stat(pid), procfs.read(pid, "cmdline")
        is_fork = command == own_command  # So a worker's fork has a command of ours.
        if not stat or stat.state == "Z" or (_OURS.search(command) and not is_fork):
            continue
        phrase = f"process {pid} ({'forked' if is_fork else _program(pid)})"
        if (is_work := origins.is_users_process(pid, stat)) is None:
            is_work = not (below_helper or _PYTHONS_HELPERS.search(command))
        if not is_work:  # The user's may be below it, as below multiprocessing's fork server.
            pending += [(child, True) for child in children(pid)]
        yield Finding(phrase, if_busy=None if is_work else str(pid))


def _program(pid: int) -> str:
    """Returns only the name: arguments may be secret, and all users can read the registry."""
    return procfs.read(pid, "comm").decode(errors="replace").strip()
