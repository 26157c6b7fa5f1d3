"""Connects TensorFlow to this process's share."""

import sys

from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import guard
from tfalloc_magic.shares.environment import log_level
from tfalloc_magic.shares.quiet import filtered_native_log, set_loggers


def register() -> None:
    """Makes this process's share bind TensorFlow. Call it before any use of `this_process`."""


def prepare_fork_server() -> None:
    """Patches and quietens TensorFlow, if it is imported, so that no forked worker has to."""
    if "tensorflow" in sys.modules:
        guard.install()
        set_loggers(log_level(Settings()), asked=False)


def list_devices_quietly() -> None:
    """Has TensorFlow, if it is imported, list its devices, which takes no GPU memory."""
    if tensorflow := sys.modules.get("tensorflow"):
        with filtered_native_log(log_level(Settings())):
            tensorflow.config.list_physical_devices()
