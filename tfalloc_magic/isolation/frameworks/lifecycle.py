"""Lists the frameworks, and calls them at each stage in the life of a kernel or worker.

This module is imported when the extension loads, so it imports neither NumPy nor any framework.
"""

from collections.abc import Callable

from tfalloc_magic.isolation.frameworks import cupy, jax, torch
from tfalloc_magic.isolation.frameworks.tensorflow import plugin as tensorflow
from tfalloc_magic.isolation.values import plugins
from tfalloc_magic.shares import memory
from tfalloc_magic.shares.memory import tensorflow as cap
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import after_import, is_imported


def register() -> None:
    """Tells `shares` and `values` about every framework."""
    memory.register()
    for framework in (tensorflow, torch, jax, cupy):
        plugins.register(framework.PLUGIN)


def prepare_caller() -> None:
    """Registers the frameworks, and records what PyTorch and JAX could not be asked for later."""
    register()
    _when_imported("torch", lambda: patches.install(torch.FEATURE))
    _when_imported("jax", lambda: patches.install(jax.FEATURE))


def prepare_kernel() -> None:
    """Does what `prepare_caller` does, and patches TensorFlow for transfer too."""
    prepare_caller()
    _when_imported("tensorflow", tensorflow.install_patches)


def _when_imported(module: str, install: Callable[[], None]) -> None:
    if is_imported(module):
        install()
    else:
        after_import(module, "transfer", install)


def prepare_template() -> None:
    """Patches the frameworks that are imported, as every worker would. It starts no CUDA."""
    from tfalloc_magic.isolation.values import handles  # It loads NumPy.

    prepare_kernel()
    _when_imported(handles.TRACKER, lambda: patches.install(handles.SPARING_BLOCKS))
    tensorflow.preload()
    cap.prepare_fork_server()
