"""The private names of PyTorch."""

from tfalloc_magic.private_names import Attribute, Member

# The start of CUDA. Python looks each of these up at every call, whoever makes it.
COUNT_DEVICES = Member("torch", "_C._cuda_getDeviceCount")
INITIALIZE = Member("torch", "_C._cuda_init")
SET_FRACTION = Member("torch", "_C._cuda_setMemoryFraction")
WHEN_INITIALIZED = Member("torch.cuda", "_lazy_call")
PENDING_SEEDS = Member("torch.cuda", "_lazy_seed_tracker.get_calls")

DEVICE_CONTEXT = Member("torch", "_GLOBAL_DEVICE_CONTEXT")

# Values.
INSTALL_STEP_HOOKS = Attribute("Optimizer", "_patch_step_function")
COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `Module.compile` keeps its result."""
GRADIENT_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
"""The attributes that hold a tensor's hooks, each with the method that adds one."""
