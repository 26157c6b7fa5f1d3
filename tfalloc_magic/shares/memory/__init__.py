"""Holds each framework's GPU memory to this process's share. Importing this imports none."""

from tfalloc_magic.shares import frameworks
from tfalloc_magic.shares.memory import cupy, jax, tensorflow, torch


def register() -> None:
    """Makes this process's share bind every framework. Each entry point calls it first."""
    frameworks.registered[tensorflow.FRAMEWORK] = tensorflow.install_cap
    for framework in (torch.FRAMEWORK, jax.FRAMEWORK, cupy.FRAMEWORK):
        frameworks.registered[framework] = framework.install_cap
