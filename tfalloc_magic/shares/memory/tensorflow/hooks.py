"""Patches TensorFlow to follow the share. Each feature is installed, or lost, on its own."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.settings import Settings
from tfalloc_magic.shares import environment
from tfalloc_magic.shares.memory.tensorflow import _compat, steps
from tfalloc_magic.shares.memory.tensorflow.devices import devices, physical_gpus, tell
from tfalloc_magic.shares.memory.tensorflow.log_level import filtered_native_log, set_loggers
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import around_import, is_imported
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.patches import Feature, Patch, around
from tfalloc_magic.system.private_names import MissingName
from tfalloc_magic.system.units import MIB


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
    return inspect.unwrap(_compat.CONFIG_GETTER())(context)


def _start_context(original: Any) -> Callable[[Any], None]:
    """Replaces ``ensure_initialized``. Many ops call it, so it returns at once after the start."""
    initialized = _compat.INITIALIZED.name

    @functools.wraps(original)
    def ensure_initialized(context: Any) -> None:
        if not getattr(context, initialized):
            devices.start(_unshaped_config(context))
            original(context)

    return ensure_initialized


def _list_devices(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets the share settle the mask before CUDA first reads it."""
    if _compat.PHYSICAL_DEVICES(context) is None:
        tell(this_process.hold.before_listing())
        if this_process.plan and not this_process.plan.on_gpu:
            with filtered_native_log(this_process.loglevel, on_cpu=True):
                return original(context, *args, **kwargs)
    return original(context, *args, **kwargs)


def _starting_config(own: Any) -> Any:
    """Returns a shaped copy of the caller's own ConfigProto, or else of the context's."""
    config = _unshaped_config(_compat.CONTEXT()()) if own is None else copy.deepcopy(own)
    devices.start(config)
    return config


def _init_with_config(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a Session or a Server a shaped ConfigProto."""
    try:
        call = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        return original(*args, **kwargs)  # It raises in its own words.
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


def _set_memory_growth(original: Any, context: Any, dev: Any, enable: bool) -> None:
    """Leaves growth to the plan. The call would fail once a worker's inputs start the context."""
    if dev not in physical_gpus() or this_process.plan is None:  # The listing may make a plan.
        original(context, dev, enable)
    elif bool(enable) != this_process.plan.growth:
        setting = "on" if enable else "off"
        tell(f"set_memory_growth({enable}) is ignored; write growth={setting}.")


def _get_memory_growth(original: Any, context: Any, dev: Any) -> Any:
    """Reports the plan's growth."""
    result, plan = original(context, dev), this_process.plan
    return plan.growth if plan and dev.device_type == "GPU" else result


def _get_logical_devices(original: Any, context: Any, dev: Any) -> Any:
    """Reports the cap, as if it had been set in the usual way."""
    result, gpus, plan = original(context, dev), physical_gpus(), this_process.plan
    if plan and plan.share and dev in gpus:
        options = context.config.gpu_options
        numbers = options.visible_device_list.split(",")
        for number, virtual in zip(numbers, options.experimental.virtual_devices, strict=False):
            if number == str(gpus.index(dev)):
                kind = sys.modules["tensorflow"].config.LogicalDeviceConfiguration
                limits = [devices.limit // MIB] if devices.can_trim() else virtual.memory_limit_mb
                return [kind(memory_limit=limit) for limit in limits]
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
    _compat.INITIALIZED.check_used_by(_compat.CONTEXT_CLASS())
    _compat.CONFIG_GETTER()


def _other_start(what: str, patch: Patch) -> Feature:
    """Makes the feature for a way to start TensorFlow other than by the eager context."""
    loss = f"the cap may not hold if {what} starts TensorFlow"
    return _feature(loss, lambda: (_compat.CONTEXT(), _compat.CONFIG_GETTER()), patch)


FEATURES = (
    _feature(
        "the cap and threads may not hold",
        _compat.CONFIG_GETTER,
        Patch(_compat.CONFIG, _shaped_config),
    ),
    _feature(
        "the share is not reserved when TensorFlow starts, and may not hold",
        _check_start,
        Patch(_compat.ENSURE_INITIALIZED, _start_context),
    ),
    _feature(
        "the choice of GPU may not hold if the code sets CUDA_VISIBLE_DEVICES",
        lambda: _compat.PHYSICAL_DEVICES.check_used_by(_compat.CONTEXT_CLASS()),
        around(_compat.LIST_DEVICES, _list_devices),
    ),
    _other_start("a Session", around(_compat.SESSION_INIT, _init_with_config, "target", "config")),
    _other_start("a Server", around(_compat.SERVER_INIT, _init_with_config, "config")),
    _other_start(
        "gpu_device_name() or list_local_devices()", around(_compat.LIST_LOCAL, _list_local_devices)
    ),
    _feature(
        "set_memory_growth() may fail; write growth= instead",
        lambda: None,
        around(_compat.SET_MEMORY_GROWTH, _set_memory_growth, "dev", "enable"),
        around(_compat.GET_MEMORY_GROWTH, _get_memory_growth, "dev"),
    ),
    _feature(
        "tf.config does not report the cap and the choice of GPU",
        _compat.CONFIG,
        around(_compat.GET_LOGICAL_DEVICES, _get_logical_devices, "dev"),
        around(_compat.GET_VISIBLE_DEVICES, _get_visible_devices, "device_type"),
    ),
    _feature(
        "a compiled step that runs out of memory may destroy its model",
        lambda: (_compat.READ_ONLY_INPUTS(), _compat.HANDLE_DATA(), _compat.TENSOR_ID()),
        around(_compat.CALL_TRACE, steps.call_step, "tensor_inputs", "captured_inputs"),
    ),
    _feature(
        "memory that is freed after a resize may not count until the next cell",
        _compat.OP_DEFINITION,
        around(_compat.RAISE_STATUS, steps.raise_or_retry),
        around(_compat.EXECUTE, steps.execute_op, "op_name"),
    ),
)


def install_cap() -> None:
    """Makes TensorFlow follow this process's settings, now or when it is imported."""
    if "tensorflow" not in sys.modules:
        around_import("tensorflow", "cap", _quiet_import)
        return
    if this_process.binds_frameworks():
        _patch()
    set_loggers(this_process.loglevel, this_process.loglevel_given)


@contextmanager
def _quiet_import() -> Iterator[None]:
    """Filters the log of the user's own import, and then installs the cap."""
    with filtered_native_log(this_process.loglevel):
        yield
    install_cap()


def _patch() -> None:
    """Installs the features that are not in place. It lists no devices."""
    if is_imported(_compat.EAGER):
        patches.install(*FEATURES)
    elif this_process.plan is None or this_process.plan.on_gpu:  # One notice does for them all.
        say_once(f"{MissingName(_compat.EAGER)}, so the cap and threads may not hold.")


def prepare_fork_server() -> None:
    """Patches and quietens TensorFlow, if it is imported, so that no forked worker has to."""
    if "tensorflow" in sys.modules:
        _patch()
        set_loggers(environment.log_level(Settings()), given=False)


def list_devices_quietly() -> None:
    """Has TensorFlow, if it is imported, list its devices, which takes no GPU memory."""
    if tensorflow := sys.modules.get("tensorflow"):
        with filtered_native_log(environment.log_level(Settings())):
            tensorflow.config.list_physical_devices()
