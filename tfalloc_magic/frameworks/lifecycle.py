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

_TRANSFER_PATCHES: dict[str, Callable[[], None]] = {
    "tensorflow": tensorflow.install_patches,
    "torch": lambda: patches.install(compiled.FEATURE),
    "jax": lambda: patches.install(pytrees.FEATURE),
}


def register() -> None:
    """Tells `shares` and `transfer` about every framework. Each entry point calls it first."""
    cap.register()
    frameworks.registered.update([torch_cap.FRAMEWORK, jax_cap.FRAMEWORK, cupy_cap.FRAMEWORK])
    for framework in (tensorflow, torch, jax, cupy):
        plugins.register(framework.PLUGIN)


def prepare_kernel() -> None:
    """Registers the frameworks, and patches each for transfer as soon as it is imported."""
    register()
    for name, install in _TRANSFER_PATCHES.items():
        if is_imported(name):
            install()
        else:
            after_import(name, "transfer", install)


def prepare_template() -> None:
    """Patches the frameworks that are imported, as every worker would. It starts no CUDA."""
    prepare_kernel()
    tensorflow.preload()
    cap.prepare_fork_server()
