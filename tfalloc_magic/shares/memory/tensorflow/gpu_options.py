"""Rewrites the GPU part of a ConfigProto so that it keeps to a plan, whoever wrote it.

The cap is a logical device's ``memory_limit``: ``per_process_gpu_memory_fraction`` and odd limits
are lost without a word once the allocator has grown.
"""

import os
from collections.abc import Sequence
from typing import Any

from tfalloc_magic.shares.plan import GRANULE, Grant, Plan
from tfalloc_magic.system.units import MIB, format_size

_STEP = GRANULE // MIB


def allocator_warning(plan: Plan, config: Any = None) -> str | None:
    """Returns a warning if the user has chosen an allocator that ignores the plan's cap."""
    allocator = os.environ.get("TF_GPU_ALLOCATOR", "")
    if allocator in ("cuda_malloc", "cuda_malloc_async", "memory_guard"):
        cause, cure = f"TF_GPU_ALLOCATOR={allocator}", "Unset it"
    elif os.environ.get("TF_CUDA_MALLOC_ASYNC", "").lower() in ("1", "true"):
        cause, cure = "TF_CUDA_MALLOC_ASYNC", "Unset it"
    elif config is not None and config.gpu_options.experimental.use_cuda_malloc_async:
        cause, cure = "use_cuda_malloc_async", "Turn it off"
    else:
        return None
    if not plan.share:
        return None
    return (
        f"{cause} selects an allocator that ignores the cap, so this process can exceed its share "
        f"of {format_size(plan.share)}. {cure} before TensorFlow starts."
    )


def rewrite(config: Any, plan: Plan, positions: Sequence[int]) -> list[str]:
    """Confines `config` to the plan's GPUs and cap, and returns what the user should be told.

    What the user's code has chosen stays where it fits within the plan: fewer GPUs, their order,
    smaller limits, several logical devices. `positions` has TensorFlow's number for each of the
    plan's GPUs.
    """
    options, notices = config.gpu_options, []
    grants = dict(zip(positions, plan.grants, strict=False))
    words = options.visible_device_list.split(",") if options.visible_device_list else []
    asked = [int(word) for word in words if word.strip().isdigit()]
    own_devices = dict(zip(asked or positions, options.experimental.virtual_devices, strict=False))
    # The order is the user's, unless the list is just TensorFlow's default.
    order = positions if asked == sorted(asked) else asked
    visible = [position for position in order if position in grants and position in asked]
    if asked and not visible and grants:
        notices.append(
            f"The code selects GPU {options.visible_device_list} of TensorFlow's list, which is "
            f"outside the settings. In force: {plan.describe(note=False)}"
        )
    visible = visible or list(grants)
    if not own_devices and "GPU" in config.device_count:
        visible = visible[: config.device_count["GPU"]]

    devices = []
    for position in visible:
        device = type(options.experimental).VirtualDevices()
        if position in own_devices:
            device.CopyFrom(own_devices[position])
        if (limit := plan.limit_mib(grants[position])) is not None:
            own = list(device.memory_limit_mb) or _from_fraction(options, grants[position])
            device.memory_limit_mb[:] = _within(own, limit)
            if sum(own) > limit:
                notices.append(
                    f"The code asks for {sum(own):.0f} MiB on {grants[position].label}, but the "
                    f"share leaves TensorFlow {limit} MiB. It gets that; frac= or mem= raises it."
                )
        devices.append(device)

    options.visible_device_list = ",".join(map(str, visible))
    config.device_count["GPU"] = sum(len(device.memory_limit_mb) or 1 for device in devices)
    del options.experimental.virtual_devices[:]
    if any(device.memory_limit_mb for device in devices):
        options.experimental.virtual_devices.extend(devices)
        options.per_process_gpu_memory_fraction = 0  # TensorFlow refuses to have both.
    if plan.share:
        options.experimental.use_unified_memory = plan.unified
    return notices


def own_limit(config: Any, total: int) -> int:
    """Returns the bytes to which the user's code has limited TensorFlow, or 0 for no limit."""
    options = config.gpu_options
    limits = [
        mib for device in options.experimental.virtual_devices for mib in device.memory_limit_mb
    ]
    return int(sum(limits) * MIB or options.per_process_gpu_memory_fraction * total)


def _from_fraction(options: Any, grant: Grant) -> list[float]:
    """Returns the limit in MiB that ``per_process_gpu_memory_fraction`` asks for, if any."""
    size = options.per_process_gpu_memory_fraction * (grant.total or 0) / MIB
    return [size] if size > 0 else []


def _within(limits: list[float], most: int) -> list[int]:
    """Returns the user's limits in whole granules, scaled down to fit `most`, or else `most`."""
    scale = min(1.0, most / sum(limits)) if sum(limits) > 0 else 1.0
    return [max(_STEP, int(limit * scale) // _STEP * _STEP) for limit in limits] or [most]


def copy_devices(source: Any, config: Any) -> None:
    """Gives `config` the devices that the process has already made. They cannot be made again."""
    options, made = config.gpu_options, source.gpu_options
    options.visible_device_list = made.visible_device_list
    options.per_process_gpu_memory_fraction = made.per_process_gpu_memory_fraction
    options.experimental.use_unified_memory = made.experimental.use_unified_memory
    del options.experimental.virtual_devices[:]
    options.experimental.virtual_devices.extend(made.experimental.virtual_devices)
    config.device_count["GPU"] = source.device_count["GPU"]
