"""The private names of TensorFlow's tensors, variables, tables and other objects, and of its state.

A class that is given as a string is compared with the names in an object's `lineage`. If the class
is renamed, its instances are treated like those of any other class of TensorFlow's.
"""

import sys
from typing import Any

from tfalloc_magic.isolation.values.records import per_class
from tfalloc_magic.system.private_names import Attribute, Member

_HOMES = ("tensorflow.", "keras.src.saving", "tf_keras.src.saving")


@per_class
def lineage(cls: type) -> dict[str, type]:
    """Returns by name the classes in its MRO that are TensorFlow's, or Keras's for saved models."""
    return {base.__name__: base for base in cls.__mro__ if base.__module__.startswith(_HOMES)}


def _attributes(owner: str, names: str) -> tuple[Attribute, ...]:
    return tuple(Attribute(owner, name) for name in names.split())


API_NAMES = "_tf_api_names"
"""The attribute in which an exported function lists its public names."""
GLOBAL_SEED = Member("tensorflow.python.eager.context", "global_seed")

# Tensors and variables.
KERAS_MASK = "_keras_mask"
UNIQUE_ID = Attribute("Variable", "_unique_id")
VARIABLE_PROPERTIES = _attributes("Variable", "_trainable _constraint _handle_name")
"""TensorFlow has no setters for these, and Keras changes them after it has made the variable."""
KERAS_INITIALIZED = "_keras_initialized"


def tensor_values(tensor: Any) -> Any:
    """Returns what `tensor.numpy()` does, without a copy if possible."""
    return getattr(tensor, "_numpy", tensor.numpy)()


def wraps_a_variable(variable: Any) -> bool:
    """Returns whether the variable only wraps another, as Keras 2's AutoCastVariable does."""
    return "_variable" in vars(variable)


def is_of_a_graph(variable: Any) -> bool:
    """Returns whether the variable was made in graph mode."""
    return bool(getattr(variable, "_in_graph_mode", False))


# Checkpoints.
TRACKABLE = "Trackable"
TUPLE_WRAPPER = "_TupleWrapper"
WRAPPED_CONTENTS = {
    "ListWrapper": Attribute("ListWrapper", "_storage"),
    "_DictWrapper": Attribute("_DictWrapper", "__wrapped__"),
}
"""The attribute in which each of the tracked list and dict holds the plain one."""


def untrack(attributes: dict[str, Any], dropped: tuple[str, ...]) -> None:
    """Removes from a copy of a trackable's attributes the checkpoint's references to `dropped`."""
    by_name = "_self_unconditional_dependency_names"
    in_order = "_self_unconditional_checkpoint_dependencies"
    names = attributes.get(by_name, {})
    if not names.keys().isdisjoint(dropped):
        attributes[by_name] = {name: names[name] for name in names if name not in dropped}
        attributes[in_order] = [one for one in attributes[in_order] if one.name not in dropped]


# Other objects.
SHOULD_USE_WRAPPER = "ShouldUseWrapper"
SHOULD_USE_VALUE = "_tf_should_use_wrapped_value"
DEFAULT_STRATEGY = "_DefaultDistributionStrategy"
RECORDING = Attribute("GradientTape", "_tape")
SESSION_IS_CLOSED = Attribute("BaseSession", "_closed")
RESTORE_STATUS = "_LoadStatus"
_LOADED = "it is part of a loaded SavedModel, which cannot be saved in memory"
NOT_TRANSFERABLE = {
    "GradientTape": "a tape's recording cannot be saved",
    "ForwardAccumulator": "its recording cannot be saved",
    "Graph": "a graph belongs to its process",
    "Operation": "an operation belongs to its graph",
    "BaseSession": "a Session belongs to its process",
    "Context": "it belongs to its process",
    "Interpreter": "a TFLite interpreter cannot be saved",
    "SummaryWriter": "this kind of summary writer holds an open file",
    "_UserObject": _LOADED,
    "_SignatureMap": _LOADED,
    "RevivedLayer": _LOADED,
    "CapturableResource": "it holds a resource of its process",
    "StrategyBase": "this kind of distribution strategy belongs to its process",
}

# Lookup tables and their initializers.
CONSTRUCTOR_ARGUMENTS = {
    owner: _attributes(owner, names)
    for owner, names in {
        "KeyValueTensorInitializer": "_keys _values",
        "TextFileInitializer": "_filename_arg key_dtype _key_index value_dtype _value_index "
        "_vocab_size _delimiter _name _offset",
        "StaticHashTable": "_initializer _default_value _name _is_anonymous",
        "StaticVocabularyTable": "_table _num_oov_buckets key_dtype name",
        "IdTableWithHashBuckets": "_table _num_oov_buckets _hasher_spec name key_dtype",
        "MutableHashTable": "key_dtype value_dtype _default_value _name _checkpoint _is_anonymous",
        "DenseHashTable": "key_dtype value_dtype _default_value _empty_key _deleted_key "
        "_initial_num_buckets _name _checkpoint _is_anonymous",
    }.items()
}
"""Where each class keeps the arguments of its constructor, in their order."""
INNER_TABLE = CONSTRUCTOR_ARGUMENTS["StaticVocabularyTable"][0]
INITIALIZER = CONSTRUCTOR_ARGUMENTS["StaticHashTable"][0]
KEY_DTYPE = Attribute("LookupInterface", "_key_dtype")
TRACK = Attribute("Trackable", "_track_trackable")


# Process state: seeds, options and summary writers. Most of these have a public getter, but that
# getter lists the devices or starts the context.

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
