"""The private names behind TensorFlow's process state: seeds, options and summary writers.

Most have a public getter, but one that lists the devices or starts the context.
"""

import sys
from typing import Any

from tfalloc_magic.private_names import Attribute, Member

_CONTEXT = "tensorflow.python.eager.context"
_OPS = "tensorflow.python.framework.ops"
_SUMMARIES = "tensorflow.python.ops.summary_ops_v2"
_DEBUG_MODE = "tensorflow.python.data.ops.debug_mode"

GET_CONTEXT = Member(_CONTEXT, "context")
EXECUTION_MODE = Member(_CONTEXT, "default_execution_mode")
HANDLE = Attribute("Context", "_context_handle")
"""None until the context has started."""
LOGS_PLACEMENT = Attribute("Context", "_log_device_placement")
SOFT_PLACEMENT = Attribute("Context", "_soft_device_placement")
JIT = Attribute("Context", "_optimizer_jit")
OPTIMIZER_OPTIONS = Attribute("Context", "_optimizer_experimental_options")
LOGICAL_DEVICES = Attribute("Context", "_virtual_device_map")

IS_DETERMINISTIC = Member("tensorflow.python.framework.config", "is_op_determinism_enabled")
SET_DETERMINISTIC = Member("tensorflow.python.util._pywrap_determinism", "enable")
DATA_DEBUG_MODE = Member(_DEBUG_MODE, "DEBUG_MODE")
SET_DATA_DEBUG_MODE = Member(_DEBUG_MODE, "toggle_debug_mode")
AUTOGRAPH_VERBOSITY = Member("tensorflow.python.autograph.utils.ag_logging", "verbosity_level")
NUMPY_SLICING = Member(_OPS, "_numpy_style_slicing")
CONVERSION_MODE = Member(_OPS, "get_dtype_conversion_mode")
SET_CONVERSION_MODE = Member(_OPS, "set_dtype_conversion_mode")
PREFERS_FLOAT32 = Member("tensorflow.python.ops.numpy_ops.np_dtypes", "is_prefer_float32")
NUMERICS_STATE = Member("tensorflow.python.debug.lib.check_numerics_callback", "_state")
NUMERICS_CALLBACK = Attribute("check_numerics_callback._state", "check_numerics_callback")

SEED = Attribute("Context", "_seed")
SET_SEED = Attribute("Context", "_set_global_seed")
SEED_STREAM = Attribute("Context", "_rng")
"""The `random.Random` that gives seeds to eager ops. It exists once a seed has been set."""
GET_OP_SEED = Member("tensorflow.python.framework.random_seed", "get_seed")
OPS_PACKAGE = "tensorflow.python.ops."
GLOBAL_GENERATOR = Member("tensorflow.python.ops.stateful_random_ops", "global_generator")

FILE_WRITER = Member(_SUMMARIES, "_ResourceSummaryWriter")
FILE_WRITER_INIT = Member(_SUMMARIES, "_ResourceSummaryWriter.__init__")
WRITER_IS_CLOSED = Attribute("_ResourceSummaryWriter", "_closed")
SUMMARY_STATE = Member(_SUMMARIES, "_summary_state")
DEFAULT_WRITER = Attribute("_SummaryState", "writer")


def tf() -> Any:
    """Returns TensorFlow, to a module that the kernel loads too and so cannot import it."""
    return sys.modules["tensorflow"]


def context() -> Any:
    """Returns TensorFlow's eager context, without starting it."""
    return GET_CONTEXT()()


def checks_numerics() -> bool:
    """Returns whether `tf.debugging.enable_check_numerics` is in force on this thread."""
    NUMERICS_CALLBACK.check_used_by(NUMERICS_STATE.owner()[0])
    return hasattr(NUMERICS_STATE(), NUMERICS_CALLBACK.name)
