"""Holds TensorFlow to this process's share. Importing this does not import TensorFlow.

framework    registers with `shares`, and installs the cap when TensorFlow is imported
hooks        the patches, one feature for each way in which TensorFlow can start
devices      what the patches call: it reads the share, and shapes each ConfigProto
gpu_options  rewrites the GPU part of a ConfigProto
log_level    applies ``loglevel``
"""

from tfalloc_magic.frameworks.tensorflow.cap.framework import (
    list_devices_quietly,
    prepare_fork_server,
    register,
)

__all__ = ["list_devices_quietly", "prepare_fork_server", "register"]
