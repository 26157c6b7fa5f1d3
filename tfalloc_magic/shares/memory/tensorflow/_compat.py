"""The private names by which TensorFlow lists its devices, starts them, and runs a step."""

from tfalloc_magic.system.private_names import Attribute, Member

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

# A step of training, and the failure of an op.
CALL_TRACE = Member(
    "tensorflow.python.eager.polymorphic_function.concrete_function", "ConcreteFunction._call_flat"
)
READ_ONLY_INPUTS = Member(
    "tensorflow.python.framework.auto_control_deps_utils",
    "get_read_only_resource_input_indices_graph",
)
RAISE_STATUS = Member("tensorflow.python.framework.ops", "raise_from_not_ok_status")
"""What each generated op calls if it fails. If that returns, the op is run again, the slow way."""
EXECUTE = Member("tensorflow.python.eager.execute", "execute")
OP_DEFINITION = Member("tensorflow.python.framework.op_def_registry", "get")
HANDLE_DATA = Member("tensorflow.python.ops.handle_data_util", "get_handle_data")
"""Returns the shape and dtype of a variable, given its handle."""
TENSOR_ID = Member("tensorflow.python.framework.ops", "tensor_id")
"""Returns a number that no other tensor will have, which is not so of `id`."""
COMPILED = b"_XlaMustCompile"
