"""Holds TensorFlow to this process's share. Importing this does not import TensorFlow.

hooks      the patches, one feature for each way in which TensorFlow can start
devices    what the patches call: it reads the share, and shapes each ConfigProto
tensors    measures tensors and variables
pool       the allocator that gives memory back, and whose limit can change
steps      keeps a model whole if a step runs out of memory
log_level  applies ``loglevel``
_compat    the private names in Python; `native` has those in compiled code
"""

from tfalloc_magic.shares.memory.tensorflow.devices import devices as FRAMEWORK
from tfalloc_magic.shares.memory.tensorflow.hooks import (
    install_cap,
    list_devices_quietly,
    prepare_fork_server,
)

__all__ = ["FRAMEWORK", "install_cap", "list_devices_quietly", "prepare_fork_server"]
