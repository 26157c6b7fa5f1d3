"""The cap's patches to TensorFlow, as features that are each installed, or lost, on their own."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from tfalloc_magic.frameworks.patches import Feature, Patch, around
from tfalloc_magic.frameworks.tensorflow._compat import runtime
from tfalloc_magic.frameworks.tensorflow.cap.devices import devices, physical_gpus, tell
from tfalloc_magic.frameworks.tensorflow.cap.log_level import filtered_native_log
from tfalloc_magic.shares.process import this_process


def _shaped_config(original: Any) -> property:
    """Replaces ``Context.config``, which the context starts with and ``tf.config`` reports from."""

    @functools.wraps(original.fget)
    def config(context: Any) -> Any:
        result = original.fget(context)
        devices.shape(result)
        return result

    return property(config)


def _unshaped_config(context: Any) -> Any:
    """Returns the context's ConfigProto as the user's code has set it."""
    return inspect.unwrap(runtime.CONFIG_GETTER())(context)


def _start_context(original: Any) -> Callable[[Any], None]:
    """Replaces ``ensure_initialized``. Many ops call it, so it returns at once after the start."""
    initialized = runtime.INITIALIZED.name

    @functools.wraps(original)
    def ensure_initialized(context: Any) -> None:
        if not getattr(context, initialized):
            devices.start(_unshaped_config(context))
            original(context)

    return ensure_initialized


def _list_devices(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets the share settle the mask before CUDA first reads it."""
    if runtime.PHYSICAL_DEVICES(context) is None:
        tell(this_process.hold.before_listing())
        if this_process.plan and not this_process.plan.on_gpu:
            with filtered_native_log(this_process.loglevel, on_cpu=True):
                return original(context, *args, **kwargs)
    return original(context, *args, **kwargs)


def _starting_config(own: Any) -> Any:
    """Returns a shaped copy of the caller's own ConfigProto, or else of the context's."""
    config = _unshaped_config(runtime.CONTEXT()()) if own is None else copy.deepcopy(own)
    devices.start(config)
    return config


def _init_with_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a Session or a Server a shaped ConfigProto."""
    call = inspect.signature(original).bind(*args, **kwargs)
    own = call.arguments.get("config")
    # A Session with a target uses another process's devices. TensorFlow reports a wrong type.
    if not call.arguments.get("target") and (own is None or hasattr(own, "gpu_options")):
        config = _starting_config(own)
        if this_process.plan:
            call.arguments["config"] = config
    return original(*call.args, **call.kwargs)


def _list_local_devices(original: Any, serialized: bytes | None) -> Any:
    """Gives ``list_local_devices`` a shaped ConfigProto: despite its name, it makes the devices."""
    proto = sys.modules["tensorflow"].compat.v1.ConfigProto
    config = _starting_config(None if serialized is None else proto.FromString(serialized))
    return original(config.SerializeToString() if this_process.plan else serialized)


def _set_memory_growth(original: Any, context: Any, device: Any, enable: bool) -> None:
    """Leaves growth to the plan. The call would fail once a worker's inputs start the context."""
    if device not in physical_gpus() or this_process.plan is None:  # The listing may make a plan.
        original(context, device, enable)
    elif bool(enable) != this_process.plan.growth:
        setting = "on" if enable else "off"
        tell(f"set_memory_growth({enable}) is ignored; write growth={setting}.")


def _get_memory_growth(original: Any, context: Any, device: Any) -> Any:
    """Reports the plan's growth."""
    result, plan = original(context, device), this_process.plan
    return plan.growth if plan and device.device_type == "GPU" else result


def _get_logical_devices(original: Any, context: Any, device: Any) -> Any:
    """Reports the cap, as if it had been set in the usual way."""
    result, gpus, plan = original(context, device), physical_gpus(), this_process.plan
    if plan and plan.share and device in gpus:
        options = context.config.gpu_options
        numbers = options.visible_device_list.split(",")
        for number, virtual in zip(numbers, options.experimental.virtual_devices, strict=False):
            if number == str(gpus.index(device)):
                kind = sys.modules["tensorflow"].config.LogicalDeviceConfiguration
                return [kind(memory_limit=limit) for limit in virtual.memory_limit_mb]
    return result


def _get_visible_devices(original: Any, context: Any, device_type: str | None = None) -> Any:
    """Leaves out the GPUs that are outside a plan which came too late to mask them."""
    result, gpus = original(context, device_type), physical_gpus()
    if this_process.hold.positions is None:
        return result
    numbers = context.config.gpu_options.visible_device_list.split(",")
    return [d for d in result if d not in gpus or str(gpus.index(d)) in numbers]


def _feature(loss: str, check: Callable[[], object], *patches: Patch) -> Feature:
    """Makes a feature that %unload_ext removes only if no share needs it, now or later."""
    return Feature(loss, patches, check, removable=lambda: not this_process.binds_frameworks())


def _check_start() -> None:
    runtime.INITIALIZED.check_used_by(runtime.CONTEXT_CLASS())
    runtime.CONFIG_GETTER()


def _other_start(what: str, patch: Patch) -> Feature:
    """Makes the feature for a way to start TensorFlow other than by the eager context."""
    loss = f"the cap may not hold if {what} starts TensorFlow"
    return _feature(loss, lambda: (runtime.CONTEXT(), runtime.CONFIG_GETTER()), patch)


FEATURES = (
    _feature(
        "the cap and threads may not hold",
        runtime.CONFIG_GETTER,
        Patch(runtime.CONFIG, _shaped_config),
    ),
    _feature(
        "the share is not reserved when TensorFlow starts, and may not hold",
        _check_start,
        Patch(runtime.ENSURE_INITIALIZED, _start_context),
    ),
    _feature(
        "the choice of GPU may not hold if the code sets CUDA_VISIBLE_DEVICES",
        lambda: runtime.PHYSICAL_DEVICES.check_used_by(runtime.CONTEXT_CLASS()),
        around(runtime.LIST_DEVICES, _list_devices),
    ),
    _other_start("a Session", around(runtime.SESSION_INIT, _init_with_config, "target", "config")),
    _other_start("a Server", around(runtime.SERVER_INIT, _init_with_config, "config")),
    _other_start(
        "gpu_device_name() or list_local_devices()", around(runtime.LIST_LOCAL, _list_local_devices)
    ),
    _feature(
        "set_memory_growth() may fail; write growth= instead",
        lambda: None,
        around(runtime.SET_MEMORY_GROWTH, _set_memory_growth, "dev", "enable"),
        around(runtime.GET_MEMORY_GROWTH, _get_memory_growth, "dev"),
    ),
    _feature(
        "tf.config does not report the cap and the choice of GPU",
        runtime.CONFIG,
        around(runtime.GET_LOGICAL_DEVICES, _get_logical_devices, "dev"),
        around(runtime.GET_VISIBLE_DEVICES, _get_visible_devices, "device_type"),
    ),
)
