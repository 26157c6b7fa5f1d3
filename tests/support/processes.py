"""Looking at the processes that a test's kernel has started."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def helpers(owner):
    """The wardens, templates and workers (with spares) of a kernel or script, as psutil objects."""

    def below(parents):
        found = []
        for parent in parents:
            with suppress(psutil.NoSuchProcess):
                found += [child for child in parent.children() if alive(child.pid)]
        return found

    wardens = below([psutil.Process(owner)])
    templates = below(wardens)
    return wardens, templates, below(templates)


def descriptors_like_ours(pid):
    """Leaves out IPython's history and event loops, which it opens and closes as it likes."""
    links = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    return sum(any(kind in link for kind in ("socket:", "pipe:", "memfd:")) for link in links)
