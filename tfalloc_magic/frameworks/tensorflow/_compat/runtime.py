"""The private names by which TensorFlow lists its devices, starts them, and logs."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.private_names import Attribute, Member

EAGER = "tensorflow.python.eager.context"

CONTEXT = Member(EAGER, "context")
"""Returns the eager context, which it makes if there is none."""
CONTEXT_IF_MADE = Member(EAGER, "context_safe")
CONTEXT_CLASS = Member(EAGER, "Context")
"""The attributes are checked against its code. To make a context for that would be a change:
``enable_eager_execution`` refuses options once there is one."""
PHYSICAL_DEVICES = Attribute("Context", "_physical_devices")
"""None until the devices are listed."""
INITIALIZED = Attribute("Context", "_initialized")
"""Whether the context has started."""

LIST_DEVICES = Member(EAGER, "Context._initialize_physical_devices")
ENSURE_INITIALIZED = Member(EAGER, "Context.ensure_initialized")
CONFIG = Member(EAGER, "Context.config")
"""The property that builds a new ConfigProto from all that was set through ``tf.config``."""
CONFIG_GETTER = Member(EAGER, "Context.config.fget")

# What is behind the functions of tf.config that have these names.
SET_MEMORY_GROWTH = Member(EAGER, "Context.set_memory_growth")
GET_MEMORY_GROWTH = Member(EAGER, "Context.get_memory_growth")
GET_LOGICAL_DEVICES = Member(EAGER, "Context.get_logical_device_configuration")
GET_VISIBLE_DEVICES = Member(EAGER, "Context.get_visible_devices")

SESSION_INIT = Member("tensorflow.python.client.session", "BaseSession.__init__")
SERVER_INIT = Member("tensorflow.python.training.server_lib", "Server.__init__")
LIST_LOCAL = Member("tensorflow.python.client.device_lib", "_pywrap_device_lib.list_devices")
"""What ``list_local_devices`` calls. The user may have imported that by name before any patch."""

_SET_LEVEL = b"14SetMinLogLevelENS0_18LogSeverityAtLeastE\0"


@functools.cache
def abseil_level_setter(folder: str) -> Callable[[int], object] | None:
    """Returns ``absl::SetMinLogLevel`` from the TensorFlow in this folder, or None.

    The symbol has Abseil's release in it, so it is searched for. Without it, a few more lines of
    log show, which is not worth a notice.
    """
    with (
        suppress(OSError, ValueError, AttributeError),
        open(os.path.join(folder, "libtensorflow_framework.so.2"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        # The exported names are near the start of the file.
        if (at := image.find(_SET_LEVEL, 0, 32 << 20)) > 0:
            symbol = image[image.rfind(b"\0", 0, at) + 1 : at + len(_SET_LEVEL) - 1]
            return ctypes.CDLL(file.name, mode=os.RTLD_NOLOAD)[symbol.decode()]
    return None
