"""Calls the frameworks at each stage of a process's life."""

import sys
from contextlib import suppress
from importlib import import_module

from tfalloc_magic.frameworks import transfer_support
from tfalloc_magic.frameworks.tensorflow import cap, xla_cache


def register() -> None:
    """Tells `shares` and `transfer` of the frameworks. It imports none of those."""
    cap.register()
    transfer_support.register()


def prepare_kernel() -> None:
    register()
    transfer_support.prepare_kernel()


def preload() -> None:
    """If this fails, cells still run, and one that imports TensorFlow sees the error itself."""
    register()
    try:
        tensorflow = import_module("tensorflow")
        tensorflow.keras.layers  # noqa: B018  The first use of this attribute imports Keras.
    except Exception:
        if "tensorflow" not in sys.modules:
            for name in [name for name in sys.modules if name.startswith("tensorflow.")]:
                del sys.modules[name]
    for name in ("tensorflow.keras", "tensorflow.compat.v1"):
        with suppress(Exception):
            import_module(name)
    transfer_support.prepare_template()
    cap.prepare_fork_server()


warm_spare = transfer_support.prepare_spare
use_hardware = xla_cache.use
list_devices = cap.list_devices_quietly
