"""Reads and writes the seeds, options and name counters of TensorFlow and Keras.

Each piece of state is an `Entry` in a table, and can fail alone. Nothing here lists the devices or
starts TensorFlow's context.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from tfalloc_magic.isolation.frameworks.tensorflow import lazy, randomness
from tfalloc_magic.isolation.frameworks.tensorflow._compat import keras as keras_compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as compat
from tfalloc_magic.isolation.frameworks.tensorflow._compat.runtime import context, tf
from tfalloc_magic.isolation.values.plugins import StateProvider
from tfalloc_magic.system import patches
from tfalloc_magic.system.notices import say_once


class Entry(NamedTuple):
    """How to read and write one piece of state. None stands for its default, in both."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _switch(is_on: Callable[[], object], turn: Callable[[bool], object]) -> Entry:
    """Returns the entry of something that is off by default."""
    return Entry(lambda: True if is_on() else None, lambda on: turn(bool(on)))


def provider(
    name: str, module: str, entries: Callable[[], Mapping[str, Entry]], stream: bool = False
) -> StateProvider:
    """Returns the provider of the `entries()`, which are asked for once `module` is imported."""

    def read() -> dict[str, Any]:
        values = {}
        for key, entry in entries().items():
            try:
                if (value := entry.get()) is not None:
                    values[key] = value
            except Exception as error:  # A private name has gone, or now holds something else.
                say_once(f"The {name} setting {key!r} does not pass between workers: {error}.")
        return values

    def write(key: str, value: Any) -> None:
        if entry := entries().get(key):  # The other process may have another Keras.
            entry.set(value)

    return StateProvider(name, module, read, write, stream)


# TensorFlow.

_Seeds = tuple[int | None, Any, list[randomness.Use]]
"""The global seed, the state of the stream that it started, and the op seeds used since."""


def _get_seeds() -> _Seeds | None:
    # A worker inherits its patches from the template, whose notices the user does not see.
    patches.report_failures()
    seed, used = compat.SEED(context()), randomness.used()
    if seed is None:
        return (None, None, used) if used else None
    # Each eager random op that has no seed of its own takes one from this stream.
    return int(seed), compat.SEED_STREAM(context()).getstate(), used


def _set_seeds(seeds: _Seeds | None) -> None:
    seed, stream, used = seeds or (None, None, [])
    if compat.SEED(context()) != seed:  # A new seed drops the op kernels, with their counters.
        compat.SET_SEED(context())(seed)
    if stream is not None:
        compat.SEED_STREAM(context()).setstate(stream)
    randomness.set_used(used)


def _get_numpy_behaviour() -> tuple[bool, str] | None:
    if not compat.NUMPY_SLICING():
        return None
    return compat.PREFERS_FLOAT32()(), compat.CONVERSION_MODE()().name.lower()


def _set_numpy_behaviour(value: tuple[bool, str] | None) -> None:
    if value is not None:  # TensorFlow cannot turn this behaviour off again.
        tf().experimental.numpy.experimental_enable_numpy_behavior(value[0])
        compat.SET_CONVERSION_MODE()(value[1])  # The call above would log a warning for it.


def _cpu() -> Any:
    return tf().config.PhysicalDevice("/physical_device:CPU:0", "CPU")


def _devices_to_split() -> Any:
    """Returns the context's table of logical devices, while that can still be changed."""
    if compat.HANDLE(context()) is not None:
        raise RuntimeError("TensorFlow has already started")
    return compat.LOGICAL_DEVICES(context())


def _split_cpu(count: int | None) -> None:
    """Splits the CPU into logical devices, as a notebook does to try a distribution strategy."""
    devices = _devices_to_split()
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
    config, devices = tf().config, _devices_to_split()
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
    "generator": Entry(randomness.describe_global, randomness.set_global),
}
_OPTIONS = {
    "run_functions_eagerly": _switch(
        lambda: tf().config.functions_run_eagerly(),
        lambda on: tf().config.run_functions_eagerly(on),
    ),
    "op determinism": _switch(
        lambda: compat.IS_DETERMINISTIC()(), lambda on: compat.SET_DETERMINISTIC()(on)
    ),
    "no TensorFloat-32": _switch(
        lambda: not tf().config.experimental.tensor_float_32_execution_enabled(),
        lambda on: tf().config.experimental.enable_tensor_float_32_execution(not on),
    ),
    "full tracebacks": _switch(
        lambda: not tf().debugging.is_traceback_filtering_enabled(),
        _debugging("disable_traceback_filtering", "enable_traceback_filtering"),
    ),
    "check_numerics": _switch(
        compat.checks_numerics, _debugging("enable_check_numerics", "disable_check_numerics")
    ),
    "log_device_placement": _switch(
        lambda: compat.LOGS_PLACEMENT(context()),
        lambda on: tf().debugging.set_log_device_placement(on),
    ),
    "no soft placement": _switch(
        lambda: compat.SOFT_PLACEMENT(context()) is False,
        lambda on: tf().config.set_soft_device_placement(not on),
    ),
    "tf.data debug mode": _switch(
        compat.DATA_DEBUG_MODE, lambda on: compat.SET_DATA_DEBUG_MODE()(on)
    ),
    "graph mode": _switch(  # Mode 0 is TensorFlow's GRAPH_MODE, which is never left again.
        lambda: compat.EXECUTION_MODE() == 0,
        lambda on: on and tf().compat.v1.disable_eager_execution(),
    ),
    "jit": _switch(lambda: compat.JIT(context()), lambda on: tf().config.optimizer.set_jit(on)),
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


# Keras 3, and Keras 2 under either of its names. Keras has no getters for its seeds and name
# counters, so these are read where Keras keeps them.

_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


@cache
def _keras_streams(package: str) -> dict[str, Entry]:
    """Returns the entries that move on with use: seeds and the counters behind layers' names."""
    if keras_compat.is_keras_3(package):
        new_generator = partial(lazy.create, sys.modules[package].random.SeedGenerator, _build)
        return {
            "names": _converted(keras_compat.NAME_COUNTERS, dict, partial(defaultdict, int)),
            "seed": Entry(keras_compat.RANDOM_SEED.get, keras_compat.RANDOM_SEED.put),
            "generator": _converted(keras_compat.SEED_GENERATOR, _describe, new_generator),
        }
    return {
        "names": _collection(lambda: keras_compat.NAME_COUNTERS_2.of(package)()(), dict),
        "observed names": _collection(keras_compat.OBSERVED_NAMES_2.of(package), sorted),
        "input names": Entry(partial(_get_inputs_2, package), partial(_set_inputs_2, package)),
        "stream": Entry(partial(_get_stream_2, package), partial(_set_stream_2, package)),
    }


@cache
def _keras_options(package: str) -> dict[str, Entry]:
    """Returns the entries that change only when the notebook sets them."""
    keras = sys.modules[package]
    entries = {name: _backend_option(keras.backend, name) for name in _DEFAULTS}
    if keras_compat.is_keras_3(package):
        entries |= {switch.name: Entry(switch.get, switch.put) for switch in keras_compat.SWITCHES}
        policy = _converted(
            keras_compat.DTYPE_POLICY,
            lambda policy: policy.name,
            lambda n: keras.dtype_policies.get(n),
        )
    else:
        utils, current = keras.utils, keras_compat.DTYPE_POLICY_2.of(package)
        turn_on, turn_off = utils.enable_interactive_logging, utils.disable_interactive_logging
        entries["interactive_logging"] = Entry(
            lambda: utils.is_interactive_logging_enabled() and None,
            lambda on: turn_off() if on is False else turn_on(),
        )
        policy = Entry(lambda: current() and current().name, partial(_set_policy_2, package))
    return entries | {"dtype policy": policy}


def _backend_option(backend: Any, name: str) -> Entry:
    """Returns the entry of an option that `keras.backend` has a getter and a setter for."""
    default = _DEFAULTS[name]
    return Entry(
        lambda: None if (value := getattr(backend, name)()) == default else value,
        lambda value: getattr(backend, f"set_{name}")(default if value is None else value),
    )


def _converted(
    place: keras_compat.GlobalAttribute,
    to_plain: Callable[[Any], Any],
    from_plain: Callable[[Any], Any],
) -> Entry:
    """Returns the entry of an object in Keras 3's global state, which is sent as a plain value."""
    return Entry(
        lambda: to_plain(value) if (value := place.get()) else None,
        lambda plain: place.put(plain and from_plain(plain)),
    )


def _describe(generator: Any) -> tuple[Any, ...]:
    """Returns the arguments with which `_build` makes a copy of a SeedGenerator."""
    return lazy.pending_arguments(generator) or (generator.name, generator.state.numpy().tolist())


def _build(generator: Any, name: str, state: list[int]) -> None:
    generator.__init__(seed=0, name=name)
    generator.state.assign(state)


def _collection(find: Callable[[], Any], to_plain: Callable[[Any], Any]) -> Entry:
    """Returns the entry of a dict or set of Keras 2's, which is changed in place."""

    def replace(items: Any) -> None:
        find().clear()
        find().update(items or ())

    return Entry(lambda: to_plain(find()) or None, replace)


def _get_inputs_2(package: str) -> dict[Any, int] | None:
    """Returns the counters of the graph in which Keras 2 numbers its inputs, if it has made it."""
    graph = keras_compat.thread_local_2(package, keras_compat.GRAPH_HOLDER_2, keras_compat.GRAPH_2)
    return graph and (dict(keras_compat.COUNTERS_BY_GRAPH_2.of(package)().get(graph, {})) or None)


def _set_inputs_2(package: str, counters: dict[Any, int] | None) -> None:
    graph = keras_compat.GET_GRAPH_2.of(package)()()
    keras_compat.COUNTERS_BY_GRAPH_2.of(package)()[graph] = defaultdict(int, counters or {})


def _get_stream_2(package: str) -> Any:
    """Returns the state of the stream from which Keras 2's layers take their seeds."""
    stream = keras_compat.thread_local_2(
        package, keras_compat.STREAM_HOLDER_2, keras_compat.STREAM_2
    )
    return stream and stream.getstate()


def _set_stream_2(package: str, state: Any) -> None:
    if stream := state and random.Random():
        stream.setstate(state)
    setattr(keras_compat.STREAM_HOLDER_2.of(package)(), keras_compat.STREAM_2.name, stream)


def _set_policy_2(package: str, name: str | None) -> None:
    # Making a mixed policy lists the devices, in order to warn about slow ones, once.
    keras_compat.CHECKED_DEVICES_2.of(package).set(True)
    sys.modules[package].mixed_precision.set_global_policy(name)


PROVIDERS = [
    provider("tf.random", "tensorflow", lambda: _RANDOM, stream=True),
    provider("TensorFlow", "tensorflow", lambda: _OPTIONS),
    *(
        provider(f"{package} {kind}", package, partial(entries, package), is_stream)
        for package in keras_compat.PACKAGES
        for kind, entries, is_stream in (
            ("seeds and names", _keras_streams, True),
            ("options", _keras_options, False),
        )
    ),
]
