"""The ambient state of Keras 3, and of Keras 2 under either of its names.

Keras has no getters for its seeds and name counters, so this reads where it keeps them.
"""

from __future__ import annotations

import collections
import random
import sys
from functools import partial
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.transfer.state.providers import StateProvider

_PACKAGES = ("keras", "tf_keras")
_CONFIG = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}
_SWITCHES = ("interactive_logging", "traceback_filtering", "safe_mode_saving", "flash_attention")


def _global_state(package: str) -> Any:
    """The module in which Keras 3 keeps its state; None for Keras 2."""
    return sys.modules.get(f"{package}.src.backend.common.global_state")


def _name_counters(package: str) -> Any:
    if state := _global_state(package):
        empty: dict[str, int] = collections.defaultdict(int)
        return state.get_global_attribute("object_name_uids", empty, set_to_default=True)
    return sys.modules[f"{package}.src.backend"].get_default_graph_uid_map()


def _read_streams(package: str) -> dict[str, Any]:
    streams: dict[str, Any] = {"names": dict(_name_counters(package))}
    if state := _global_state(package):
        streams["seed"] = state.get_global_attribute("global_random_seed")
        if (generator := state.get_global_attribute("global_seed_generator")) is not None:
            streams["generator"] = lazy.waiting_arguments(generator) or (
                generator.name,
                generator.state.numpy().tolist(),
            )
    else:
        backend = sys.modules[f"{package}.src.backend"]
        streams["observed names"] = sorted(backend.OBSERVED_NAMES)
        if (graph := getattr(backend._GRAPH, "graph", None)) is not None:
            # Inputs are numbered in a graph of Keras's own.
            streams["input names"] = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS.get(graph, {}))
        if generator := getattr(backend._SEED_GENERATOR, "generator", None):
            streams["stream"] = generator.getstate()
    return {key: value for key, value in streams.items() if value}


def _write_stream(package: str, key: str, value: Any) -> None:
    state, backend = _global_state(package), sys.modules[f"{package}.src.backend"]
    if key == "names":
        counters = _name_counters(package)
        counters.clear()
        counters.update(value or {})
    elif state and key == "seed":
        state.set_global_attribute("global_random_seed", value)
    elif state and key == "generator":
        kind = sys.modules[package].random.SeedGenerator
        generator = value and lazy.defer(lazy.shell(kind), _build_seed_generator, value)
        state.set_global_attribute("global_seed_generator", generator)
    elif not state and key == "observed names":
        backend.OBSERVED_NAMES.clear()
        backend.OBSERVED_NAMES.update(value or ())
    elif not state and key == "input names":
        counters = collections.defaultdict(int, value or {})
        backend.PER_GRAPH_OBJECT_NAME_UIDS[backend.get_graph()] = counters
    elif not state and key == "stream":
        backend._SEED_GENERATOR.generator = value and random.Random()
        if value:
            backend._SEED_GENERATOR.generator.setstate(value)


def _build_seed_generator(generator: Any, name: str, state: list[int]) -> None:
    generator.__init__(seed=0, name=name)
    generator.state.assign(state)


def _read_options(package: str) -> dict[str, Any]:
    keras = sys.modules[package]
    options = {name: getattr(keras.backend, name)() for name in _CONFIG}
    options = {name: value for name, value in options.items() if value != _CONFIG[name]}
    if state := _global_state(package):
        policy = state.get_global_attribute("dtype_policy")
        options |= {name: state.get_global_attribute(name) for name in _SWITCHES}
    else:
        policy = sys.modules[f"{package}.src.mixed_precision.policy"]._global_policy
        options["interactive_logging"] = keras.utils.is_interactive_logging_enabled() and None
    options["dtype policy"] = policy and policy.name
    return {name: value for name, value in options.items() if value is not None}


def _write_option(package: str, name: str, value: Any) -> None:
    keras, state = sys.modules[package], _global_state(package)
    if name in _CONFIG:
        getattr(keras.backend, f"set_{name}")(_CONFIG[name] if value is None else value)
    elif name == "dtype policy" and state:
        state.set_global_attribute("dtype_policy", value and keras.dtype_policies.get(value))
    elif name == "dtype policy":
        policies = sys.modules[f"{package}.src.mixed_precision.policy"]
        # Making a mixed policy lists the devices, in order to warn about slow ones, once.
        checks = sys.modules[f"{package}.src.mixed_precision.device_compatibility_check"]
        vars(checks)["_logged_compatibility_check"] = True
        policies.set_global_policy(value)
    elif state:
        state.set_global_attribute(name, value)
    elif name == "interactive_logging":
        getattr(keras.utils, f"{'disable' if value is False else 'enable'}_interactive_logging")()


def registered_objects() -> dict[str, Any]:
    """The notebook's own classes and functions that Keras knows by a registered name.

    They are values, with an identity to keep, so they are carried with the variables.
    """
    return {
        name: value
        for registry in _registries()
        for name, value in registry.get_custom_objects().items()
        if getattr(value, "__module__", None) == "__main__"
    }


def register_objects(objects: dict[str, Any]) -> None:
    """Registers what `registered_objects` found in another process."""
    for registry in _registries():
        names = getattr(registry, "GLOBAL_CUSTOM_NAMES", None)
        names = registry._GLOBAL_CUSTOM_NAMES if names is None else names
        registry.get_custom_objects().update(objects)
        names.update({value: name for name, value in objects.items()})


def _registries() -> list[Any]:
    modules = (sys.modules.get(f"{name}.src.saving.object_registration") for name in _PACKAGES)
    return [module for module in modules if module is not None]


PROVIDERS = [
    StateProvider(
        f"{package} {kind}", package, partial(read, package), partial(write, package), stream
    )
    for package in _PACKAGES
    for kind, read, write, stream in (
        ("seeds and names", _read_streams, _write_stream, True),
        ("options", _read_options, _write_option, False),
    )
]
