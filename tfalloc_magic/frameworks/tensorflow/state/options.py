"""TensorFlow's ambient state, read and written without listing devices or starting the context.

The public getters do one or the other, so this reads the attributes behind them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tfalloc_magic.frameworks.tensorflow.reducers import tables
from tfalloc_magic.frameworks.tensorflow.state import op_seeds
from tfalloc_magic.transfer.state.providers import StateProvider


def _module(name: str) -> Any:
    return sys.modules[f"tensorflow.python.{name}"]


def _context() -> Any:
    return _module("eager.context").context()


def _read_random() -> dict[str, Any]:
    state: dict[str, Any] = {}
    context = _context()
    used = op_seeds.used()
    if context._seed is not None:
        # Each eager random op that has no seed of its own takes one from this stream.
        state["seed"] = (int(context._seed), context._rng.getstate(), used)
    elif used:
        state["seed"] = (None, None, used)
    if (generator := tables.describe_global_generator()) is not None:
        state["generator"] = generator
    return state


def _write_random(key: str, value: Any) -> None:
    if key == "generator":
        tables.install_global_generator(value)
        return
    context = _context()
    seed, stream, used = value or (None, None, [])
    if context._seed != seed:
        context._set_global_seed(seed)
    if stream is not None:
        context._rng.setstate(stream)
    op_seeds.adopt(used)


class _Option(NamedTuple):
    """`get` returns None while the option is at its default."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def _switch(is_on: Callable[[Any], Any], turn: Callable[[Any, bool], object]) -> _Option:
    return _Option(lambda tf: True if is_on(tf) else None, lambda tf, on: turn(tf, bool(on)))


def _numpy_behaviour(_: Any) -> tuple[bool, str] | None:
    ops = _module("framework.ops")
    if not ops._numpy_style_slicing:
        return None
    mode = ops.get_dtype_conversion_mode().name.lower()
    return _module("ops.numpy_ops.np_dtypes").is_prefer_float32(), mode


def _set_numpy_behaviour(tf: Any, value: tuple[bool, str] | None) -> None:
    if value is not None:  # TensorFlow cannot turn it off again.
        ops = _module("framework.ops")
        tf.experimental.numpy.experimental_enable_numpy_behavior(value[0])
        ops.set_dtype_conversion_mode(value[1])  # Given to the call above, it logs a warning.


def _checks_numerics(_: Any) -> bool:
    return hasattr(_module("debug.lib.check_numerics_callback")._state, "check_numerics_callback")


def _set_graph_mode(tf: Any, on: bool) -> None:
    if on:
        tf.compat.v1.disable_eager_execution()


def _cpu() -> Any:
    return _module("eager.context").PhysicalDevice("/physical_device:CPU:0", "CPU")


def _split_cpu(tf: Any, count: int | None) -> None:
    """This is how a notebook tries a distribution strategy without several GPUs."""
    context = _context()
    if context._context_handle is not None:
        raise RuntimeError("TensorFlow has already started")
    context._virtual_device_map.pop(_cpu(), None)
    if count:
        context._virtual_device_map[_cpu()] = [tf.config.LogicalDeviceConfiguration()] * count


def _either(on: str, off: str) -> Callable[[Any, bool], object]:
    return lambda tf, is_on: getattr(tf.debugging, on if is_on else off)()


_OPTIONS = {
    "run_functions_eagerly": _switch(
        lambda tf: tf.config.functions_run_eagerly(),
        lambda tf, on: tf.config.run_functions_eagerly(on),
    ),
    "op determinism": _switch(
        lambda _: _module("framework.config").is_op_determinism_enabled(),
        lambda _, on: _module("util._pywrap_determinism").enable(on),
    ),
    "no TensorFloat-32": _switch(
        lambda tf: not tf.config.experimental.tensor_float_32_execution_enabled(),
        lambda tf, on: tf.config.experimental.enable_tensor_float_32_execution(not on),
    ),
    "full tracebacks": _switch(
        lambda tf: not tf.debugging.is_traceback_filtering_enabled(),
        _either("disable_traceback_filtering", "enable_traceback_filtering"),
    ),
    "check_numerics": _switch(
        _checks_numerics, _either("enable_check_numerics", "disable_check_numerics")
    ),
    "log_device_placement": _switch(
        lambda _: _context()._log_device_placement,
        lambda tf, on: tf.debugging.set_log_device_placement(on),
    ),
    "no soft placement": _switch(
        lambda _: _context()._soft_device_placement is False,
        lambda tf, on: tf.config.set_soft_device_placement(not on),
    ),
    "tf.data debug mode": _switch(
        lambda _: _module("data.ops.debug_mode").DEBUG_MODE,
        lambda _, on: _module("data.ops.debug_mode").toggle_debug_mode(on),
    ),
    "graph mode": _switch(
        lambda _: _module("eager.context").default_execution_mode == 0, _set_graph_mode
    ),
    "jit": _switch(
        lambda _: _context()._optimizer_jit, lambda tf, on: tf.config.optimizer.set_jit(on)
    ),
    "optimizer options": _Option(
        lambda _: dict(_context()._optimizer_experimental_options) or None,
        lambda tf, options: tf.config.optimizer.set_experimental_options(options or {}),
    ),
    "AutoGraph verbosity": _Option(
        lambda _: _module("autograph.utils.ag_logging").verbosity_level,
        lambda tf, level: tf.autograph.set_verbosity(level),
    ),
    "logical CPUs": _Option(
        lambda _: len(_context()._virtual_device_map.get(_cpu(), ())) or None, _split_cpu
    ),
    "NumPy behaviour": _Option(_numpy_behaviour, _set_numpy_behaviour),
}


def _read_options() -> dict[str, Any]:
    tf = sys.modules["tensorflow"]
    values = {name: option.get(tf) for name, option in _OPTIONS.items()}
    return {name: value for name, value in values.items() if value is not None}


def _write_option(name: str, value: Any) -> None:
    _OPTIONS[name].set(sys.modules["tensorflow"], value)


PROVIDERS = [
    StateProvider("tf.random", "tensorflow", _read_random, _write_random, stream=True),
    StateProvider("TensorFlow", "tensorflow", _read_options, _write_option),
]
