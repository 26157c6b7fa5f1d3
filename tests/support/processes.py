"""Looking at the processes that a test's kernel has started."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tfalloc_magic.gpus import registry

PID = "__import__('os').getpid()"
"""An expression for the id of whichever process runs a cell."""


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def waiting_for(pid):
    """Returns the work that keeps this idle worker from its release, as the monitor is told it."""
    return max(
        (label.waiting_for for label in registry.read(registry.Label) if label.pid == pid),
        default="",
    )


class Helpers(NamedTuple):
    """The three generations of processes below a kernel or script. Spares count as workers."""

    supervisors: list[psutil.Process]
    templates: list[psutil.Process]
    workers: list[psutil.Process]

    @property
    def all(self):
        return [*self.supervisors, *self.templates, *self.workers]


def helpers(owner):
    """Returns the live processes that work for the kernel or script with this pid."""

    def below(parents):
        found = []
        for parent in parents:
            with suppress(psutil.NoSuchProcess):
                found += [child for child in parent.children() if alive(child.pid)]
        return found

    supervisors = below([psutil.Process(owner)])
    templates = below(supervisors)
    return Helpers(supervisors, templates, below(templates))


def descriptors_like_ours(pid):
    """Counts a process's sockets, pipes and memory files.

    That leaves out IPython's history and event loops, which it opens and closes as it likes.
    """
    links = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return sum(any(kind in link for kind in ("socket:", "pipe:", "memfd:")) for link in links)


@contextmanager
def limited(pid, resource, value):
    """Lowers a process's soft limit for the block, as `ulimit` would have."""
    process = psutil.Process(pid)
    before = process.rlimit(resource)
    process.rlimit(resource, (value, before[1]))
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(resource, before)


def drop_garbage(kernel):
    """Frees what IPython's last traceback and any cycle hold, so that none of it goes later."""
    kernel.fails("1 / 0")
    kernel.ok("__import__('gc').collect();")


def short_of_memory(pid, room):
    """Leaves a process this many bytes under its `ulimit -v`, for the block."""
    return limited(pid, psutil.RLIMIT_AS, psutil.Process(pid).memory_info().vms + room)
