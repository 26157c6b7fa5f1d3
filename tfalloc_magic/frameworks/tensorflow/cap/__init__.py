"""Holds TensorFlow to this process's share. Importing it does not import TensorFlow."""

from tfalloc_magic.frameworks.tensorflow.cap.framework import (
    list_devices_quietly,
    prepare_fork_server,
    register,
)

__all__ = ["list_devices_quietly", "prepare_fork_server", "register"]
