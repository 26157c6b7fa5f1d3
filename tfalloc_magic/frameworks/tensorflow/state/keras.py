"""Reads and writes the process state of Keras 3, and of Keras 2 under either of its names.

Keras has no getters for its seeds and name counters, so these are read where it keeps them.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat import keras as compat
from tfalloc_magic.frameworks.tensorflow.state.entries import Entry, provider

_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


@cache
def _streams(package: str) -> dict[str, Entry]:
    """Returns the entries that move on with use: seeds and the counters behind layers' names."""
    if compat.is_keras_3(package):
        new_generator = partial(lazy.create, sys.modules[package].random.SeedGenerator, _build)
        return {
            "names": _converted(compat.NAME_COUNTERS, dict, partial(defaultdict, int)),
            "seed": Entry(compat.RANDOM_SEED.get, compat.RANDOM_SEED.put),
            "generator": _converted(compat.SEED_GENERATOR, _describe, new_generator),
        }
    return {
        "names": _collection(lambda: compat.NAME_COUNTERS_2.of(package)()(), dict),
        "observed names": _collection(compat.OBSERVED_NAMES_2.of(package), sorted),
        "input names": Entry(partial(_get_inputs_2, package), partial(_set_inputs_2, package)),
        "stream": Entry(partial(_get_stream_2, package), partial(_set_stream_2, package)),
    }


@cache
def _options(package: str) -> dict[str, Entry]:
    """Returns the entries that change only when the notebook sets them."""
    keras = sys.modules[package]
    entries = {name: _backend_option(keras.backend, name) for name in _DEFAULTS}
    if compat.is_keras_3(package):
        entries |= {switch.name: Entry(switch.get, switch.put) for switch in compat.SWITCHES}
        policy = _converted(
            compat.DTYPE_POLICY, lambda policy: policy.name, lambda n: keras.dtype_policies.get(n)
        )
    else:
        utils, current = keras.utils, compat.DTYPE_POLICY_2.of(package)
        entries["interactive_logging"] = Entry(
            lambda: utils.is_interactive_logging_enabled() and None,
            lambda on: getattr(
                utils, f"{'dis' if on is False else 'en'}able_interactive_logging"
            )(),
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
    place: compat.GlobalAttribute, to_plain: Callable[[Any], Any], from_plain: Callable[[Any], Any]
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
    graph = compat.thread_local_2(package, compat.GRAPH_HOLDER_2, compat.GRAPH_2)
    return graph and (dict(compat.COUNTERS_BY_GRAPH_2.of(package)().get(graph, {})) or None)


def _set_inputs_2(package: str, counters: dict[Any, int] | None) -> None:
    graph = compat.GET_GRAPH_2.of(package)()()
    compat.COUNTERS_BY_GRAPH_2.of(package)()[graph] = defaultdict(int, counters or {})


def _get_stream_2(package: str) -> Any:
    """Returns the state of the stream from which Keras 2's layers take their seeds."""
    stream = compat.thread_local_2(package, compat.STREAM_HOLDER_2, compat.STREAM_2)
    return stream and stream.getstate()


def _set_stream_2(package: str, state: Any) -> None:
    if stream := state and random.Random():
        stream.setstate(state)
    setattr(compat.STREAM_HOLDER_2.of(package)(), compat.STREAM_2.name, stream)


def _set_policy_2(package: str, name: str | None) -> None:
    # Making a mixed policy lists the devices, in order to warn about slow ones, once.
    compat.CHECKED_DEVICES_2.of(package).set(True)
    sys.modules[package].mixed_precision.set_global_policy(name)


PROVIDERS = [
    provider(f"{package} {kind}", package, partial(entries, package), stream=entries is _streams)
    for package in compat.PACKAGES
    for kind, entries in (("seeds and names", _streams), ("options", _options))
]
