"""Registers the frameworks with the transfer layer, and prepares each kind of process for it.

This module is imported when the extension loads. The late imports keep NumPy and the codec out of
that, and TensorFlow out of any process that has not imported it.
"""

from tfalloc_magic.frameworks import cupy, jax, torch
from tfalloc_magic.frameworks.tensorflow import plugin as tensorflow
from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.transfer import plugins


def register() -> None:
    """Tells the transfer layer about every framework. Call it before any value is transferred."""
    for framework in (tensorflow, torch, jax, cupy):
        plugins.register(framework.PLUGIN)


def prepare_kernel() -> None:
    """Registers the frameworks, and patches TensorFlow for transfer as soon as it is imported."""
    register()
    if is_imported("tensorflow"):
        tensorflow.install_patches()
    else:
        after_import("tensorflow", "transfer", tensorflow.install_patches)


def prepare_template() -> None:
    """Does what `prepare_kernel` does, and imports what each worker would have to import."""
    from tfalloc_magic.transfer.sync import calls, link  # noqa: F401

    prepare_kernel()
    tensorflow.preload()


def prepare_spare() -> None:
    """Reads the process state while the worker waits: a fork copies each page on first use."""
    from tfalloc_magic.transfer.state import process_state

    process_state.capture_for_call()
