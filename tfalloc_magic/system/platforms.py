"""Tells whether this system has what caps and workers need. Elsewhere, `portable` stands in."""

import os
import sys
from pathlib import Path

from tfalloc_magic.system.notices import say_once

IS_LINUX = sys.platform.startswith("linux") and {"fork", "sched_getaffinity"} <= set(dir(os))
"""Whether Linux's own calls are there, and not only its name."""

LIMITS = (
    "Capping, isolating and suspending need Linux (on Windows, WSL will do). Here the settings "
    "have no effect: cells run in the kernel, and @isolated and Executor use plain processes."
)


def say_limits() -> None:
    """Tells the user, once, what cannot be done on this system."""
    say_once(LIMITS)


def cache_home() -> Path:
    """Returns this package's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tfalloc")
