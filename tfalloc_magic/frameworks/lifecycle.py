"""Lists the frameworks, and calls them at each stage in the life of a kernel or worker.

This module is imported when the extension loads, so it imports neither NumPy nor any framework.
"""

from collections.abc import Callable

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.cupy import cap as cupy_cap
from tfalloc_magic.frameworks.cupy import plugin as cupy
from tfalloc_magic.frameworks.jax import cap as jax_cap
from tfalloc_magic.frameworks.jax import plugin as jax
from tfalloc_magic.frameworks.jax import pytrees
from tfalloc_magic.frameworks.tensorflow import cap
from tfalloc_magic.frameworks.tensorflow import plugin as tensorflow
from tfalloc_magic.frameworks.torch import cap as torch_cap
from tfalloc_magic.frameworks.torch import compiled
from tfalloc_magic.frameworks.torch import plugin as torch
from tfalloc_magic.imports import after_import, is_imported
from tfalloc_magic.shares import frameworks
from tfalloc_magic.transfer import plugins


def register() -> None:
    """Tells `shares` and `transfer` about every framework. Each entry point calls it first."""
    cap.register()
    frameworks.registered.update([torch_cap.FRAMEWORK, jax_cap.FRAMEWORK, cupy_cap.FRAMEWORK])
    for framework in (tensorflow, torch, jax, cupy):
        plugins.register(framework.PLUGIN)


def prepare_caller() -> None:
    """Registers the frameworks, and records what PyTorch and JAX could not be asked for later."""
    register()
    _when_imported("torch", lambda: patches.install(compiled.FEATURE))
    _when_imported("jax", lambda: patches.install(pytrees.FEATURE))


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
    prepare_kernel()
    tensorflow.preload()
    cap.prepare_fork_server()
