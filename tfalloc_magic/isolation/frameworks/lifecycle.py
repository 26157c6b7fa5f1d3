"""Lists the frameworks, and calls them at each stage in the life of a kernel or worker.

This module is imported when the extension loads, so it imports neither NumPy nor any framework.
"""

from tfalloc_magic.isolation.frameworks import cupy, jax, torch
from tfalloc_magic.isolation.frameworks.tensorflow import plugin as tensorflow
from tfalloc_magic.isolation.values import plugins
from tfalloc_magic.shares import memory
from tfalloc_magic.shares.memory import tensorflow as cap
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import after_import


def register() -> None:
    """Tells `shares` and `values` about every framework."""
    memory.register()
    for framework in (tensorflow, torch, jax, cupy):
        plugins.register(framework.PLUGIN)


def prepare_caller() -> None:
    """Registers the frameworks, and records what PyTorch and JAX could not be asked for later."""
    register()
    after_import("torch", "transfer", lambda: patches.install(torch.FEATURE))
    after_import("jax", "transfer", lambda: patches.install(jax.FEATURE))


def prepare_kernel() -> None:
    """Does what `prepare_caller` does, and patches TensorFlow for transfer too."""
    prepare_caller()
    after_import("tensorflow", "transfer", tensorflow.install_patches)


def prepare_template() -> None:
    """Patches the frameworks that are imported, as every worker would. It starts no CUDA."""
    # Late, since only a template needs these, and `handles` loads NumPy.
    from tfalloc_magic.isolation.frameworks.tensorflow import xla_cache
    from tfalloc_magic.isolation.values import handles

    prepare_kernel()
    after_import(handles.TRACKER, "transfer", lambda: patches.install(handles.SPARING_BLOCKS))
    tensorflow.preload()
    after_import("tensorflow", "xla", lambda: patches.install(xla_cache.REPEATABLE_NAMES))
    cap.prepare_fork_server()
