"""Lists the frameworks, and calls them at each stage in the life of a kernel or worker.

This module is imported when the extension loads, so it imports neither NumPy nor any framework.
"""

from tfalloc_magic.frameworks import cupy, jax, torch
from tfalloc_magic.frameworks.tensorflow import cap
from tfalloc_magic.frameworks.tensorflow import plugin as tensorflow
from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.transfer import plugins


def register() -> None:
    """Tells `shares` and `transfer` about every framework. Each entry point calls it first."""
    cap.register()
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
    """Patches the frameworks that are imported, as every worker would. It starts no CUDA."""
    prepare_kernel()
    tensorflow.preload()
    cap.prepare_fork_server()
