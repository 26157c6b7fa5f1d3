"""Reads and writes TensorFlow's seeds and options, without listing devices or starting it."""

from collections.abc import Callable
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.tensorflow._compat import state as compat
from tfalloc_magic.frameworks.tensorflow._compat.state import context, tf
from tfalloc_magic.frameworks.tensorflow.state import generators, op_seeds
from tfalloc_magic.frameworks.tensorflow.state.entries import Entry, provider, switch

_Seeds = tuple[int | None, Any, list[op_seeds.Use]]
"""The global seed, the state of the stream that it started, and the op seeds used since."""


def _get_seeds() -> _Seeds | None:
    # A worker inherits its patches from the fork server, whose notices the user does not see.
    patches.report_failures()
    seed, used = compat.SEED(context()), op_seeds.used()
    if seed is None:
        return (None, None, used) if used else None
    # Each eager random op that has no seed of its own takes one from this stream.
    return int(seed), compat.SEED_STREAM(context()).getstate(), used


def _set_seeds(seeds: _Seeds | None) -> None:
    seed, stream, used = seeds or (None, None, [])
    if compat.SEED(context()) != seed:  # Setting it drops the op kernels, with their counters.
        compat.SET_SEED(context())(seed)
    if stream is not None:
        compat.SEED_STREAM(context()).setstate(stream)
    op_seeds.set_used(used)


def _get_numpy_behaviour() -> tuple[bool, str] | None:
    if not compat.NUMPY_SLICING():
        return None
    return compat.PREFERS_FLOAT32()(), compat.CONVERSION_MODE()().name.lower()


def _set_numpy_behaviour(value: tuple[bool, str] | None) -> None:
    if value is not None:  # TensorFlow cannot turn it off again.
        tf().experimental.numpy.experimental_enable_numpy_behavior(value[0])
        compat.SET_CONVERSION_MODE()(value[1])  # Given to the call above, it logs a warning.


def _cpu() -> Any:
    return tf().config.PhysicalDevice("/physical_device:CPU:0", "CPU")


def _split_cpu(count: int | None) -> None:
    """Splits the CPU into logical devices, as a notebook does to try a distribution strategy."""
    if compat.HANDLE(context()) is not None:
        raise RuntimeError("TensorFlow has already started")
    devices = compat.LOGICAL_DEVICES(context())
    devices.pop(_cpu(), None)
    if count:
        devices[_cpu()] = [tf().config.LogicalDeviceConfiguration()] * count


def _get_gpu_parts() -> dict[str, list[tuple[Any, ...]]] | None:
    """Returns the logical devices into which the notebook has split each GPU."""
    devices = compat.LOGICAL_DEVICES(context()).items()
    parts = {gpu.name: list(map(tuple, split)) for gpu, split in devices if gpu != _cpu()}
    return parts or None


def _split_gpus(parts: dict[str, list[tuple[Any, ...]]] | None) -> None:
    """Splits the GPUs again. The cap scales their limits down to this process's share."""
    if compat.HANDLE(context()) is not None:
        raise RuntimeError("TensorFlow has already started")
    config, devices = tf().config, compat.LOGICAL_DEVICES(context())
    for gpu in devices.keys() - {_cpu()}:
        del devices[gpu]
    for name, split in (parts or {}).items():
        gpu = config.PhysicalDevice(name, "GPU")
        devices[gpu] = [config.LogicalDeviceConfiguration(*part) for part in split]


def _debugging(on: str, off: str) -> Callable[[bool], object]:
    """Returns a setter that calls one of two functions of `tf.debugging`."""
    return lambda is_on: getattr(tf().debugging, on if is_on else off)()


_RANDOM = {
    "seed": Entry(_get_seeds, _set_seeds),
    "generator": Entry(generators.describe_global, generators.set_global),
}
_OPTIONS = {
    "run_functions_eagerly": switch(
        lambda: tf().config.functions_run_eagerly(),
        lambda on: tf().config.run_functions_eagerly(on),
    ),
    "op determinism": switch(
        lambda: compat.IS_DETERMINISTIC()(), lambda on: compat.SET_DETERMINISTIC()(on)
    ),
    "no TensorFloat-32": switch(
        lambda: not tf().config.experimental.tensor_float_32_execution_enabled(),
        lambda on: tf().config.experimental.enable_tensor_float_32_execution(not on),
    ),
    "full tracebacks": switch(
        lambda: not tf().debugging.is_traceback_filtering_enabled(),
        _debugging("disable_traceback_filtering", "enable_traceback_filtering"),
    ),
    "check_numerics": switch(
        compat.checks_numerics, _debugging("enable_check_numerics", "disable_check_numerics")
    ),
    "log_device_placement": switch(
        lambda: compat.LOGS_PLACEMENT(context()),
        lambda on: tf().debugging.set_log_device_placement(on),
    ),
    "no soft placement": switch(
        lambda: compat.SOFT_PLACEMENT(context()) is False,
        lambda on: tf().config.set_soft_device_placement(not on),
    ),
    "tf.data debug mode": switch(
        compat.DATA_DEBUG_MODE, lambda on: compat.SET_DATA_DEBUG_MODE()(on)
    ),
    "graph mode": switch(  # Mode 0 is TensorFlow's GRAPH_MODE, which is never left again.
        lambda: compat.EXECUTION_MODE() == 0,
        lambda on: on and tf().compat.v1.disable_eager_execution(),
    ),
    "jit": switch(lambda: compat.JIT(context()), lambda on: tf().config.optimizer.set_jit(on)),
    "optimizer options": Entry(
        lambda: dict(compat.OPTIMIZER_OPTIONS(context())) or None,
        lambda options: tf().config.optimizer.set_experimental_options(options or {}),
    ),
    "AutoGraph verbosity": Entry(
        compat.AUTOGRAPH_VERBOSITY, lambda level: tf().autograph.set_verbosity(level)
    ),
    "logical CPUs": Entry(
        lambda: len(compat.LOGICAL_DEVICES(context()).get(_cpu(), ())) or None, _split_cpu
    ),
    "logical GPUs": Entry(_get_gpu_parts, _split_gpus),
    "NumPy behaviour": Entry(_get_numpy_behaviour, _set_numpy_behaviour),
}

PROVIDERS = [
    provider("tf.random", "tensorflow", lambda: _RANDOM, stream=True),
    provider("TensorFlow", "tensorflow", lambda: _OPTIONS),
]
