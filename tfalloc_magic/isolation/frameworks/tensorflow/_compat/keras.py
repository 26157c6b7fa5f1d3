"""The private names of Keras 3, and of Keras 2 under either of its package names.

A name that ends in 2 concerns only Keras 2.
"""

import sys
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.values.records import per_class
from tfalloc_magic.system.private_names import Attribute, Member

PACKAGES = ("keras", "tf_keras")


def is_keras_3(package: str) -> bool:
    """Returns whether an imported package of `PACKAGES` is Keras 3 or later."""
    return not sys.modules[package].__version__.startswith("2.")


def has_other_backend() -> bool:
    """Returns whether Keras 3 is imported, and runs on something other than TensorFlow."""
    backend = getattr(sys.modules.get("keras"), "backend", None)
    return backend is not None and backend.backend() != "tensorflow"


@per_class
def lineage(cls: type) -> frozenset[str]:
    """Returns the names of the classes in its MRO that belong to Keras or one of its add-ons."""
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith(PACKAGES))


def package_of(cls: type) -> str | None:
    """Returns the one of `PACKAGES` from whose classes it derives, if any."""
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((package for package in packages if package in PACKAGES), None)


class KerasMember(Member):
    """A member whose `module` is relative to the package, which may be either of `PACKAGES`."""

    def of(self, package: str) -> Member:
        return Member(f"{package}.{self.module}", self.path)


@dataclass
class GlobalAttribute(Attribute):
    """An entry in Keras 3's state of this thread. `owner` is the module that uses it.

    An entry exists only once it has been set, so its module's code tells whether its name holds.
    """

    def get(self) -> Any:
        return GET_GLOBAL()(self._checked_name())

    def put(self, value: Any) -> None:
        SET_GLOBAL()(self._checked_name(), value)

    def _checked_name(self) -> str:
        if self.owner:
            self.check_used_by(Member(self.owner)())
        return self.name


# Keras 3: process state.
GET_GLOBAL = Member("keras.src.backend.common.global_state", "get_global_attribute")
SET_GLOBAL = Member("keras.src.backend.common.global_state", "set_global_attribute")
NAME_COUNTERS = GlobalAttribute("keras.src.utils.naming", "object_name_uids")
SEED_GENERATOR = GlobalAttribute("keras.src.random.seed_generator", "global_seed_generator")
DTYPE_POLICY = GlobalAttribute("keras.src.dtype_policies.dtype_policy", "dtype_policy")
RANDOM_SEED = GlobalAttribute("", "global_random_seed")  # Unchecked: Keras 3.5 has none.
SWITCHES = (
    GlobalAttribute("keras.src.utils.io_utils", "interactive_logging"),
    GlobalAttribute("keras.src.utils.traceback_utils", "traceback_filtering"),
    GlobalAttribute("keras.src.saving.serialization_lib", "safe_mode_saving"),
    GlobalAttribute("", "flash_attention"),  # Unchecked, as Keras 3.5 has none either.
)
CUSTOM_NAMES = KerasMember("src.saving.object_registration", "GLOBAL_CUSTOM_NAMES")

# Keras 3: tables of ids.
FUNCTION = KerasMember("src.ops.function", "Function")
NODE_KEYS = Attribute("Function", "_nodes")
NODE_KEY_SEPARATOR = "_ib-"
OPERATIONS = Attribute("Function", "_operations")
TRACKER = KerasMember("src.utils.tracking", "Tracker")
STORED_IDS = Attribute("Tracker", "stored_ids")
STORES = Attribute("Tracker", "config")
LOSS_IDS = Attribute("Layer", "_loss_ids")
LOSSES = Attribute("Layer", "_losses")
VARIABLE_INDICES = Attribute("Optimizer", "_trainable_variables_indices")

# Keras 2: process state.
NAME_COUNTERS_2 = KerasMember("src.backend", "get_default_graph_uid_map")
OBSERVED_NAMES_2 = KerasMember("src.backend", "OBSERVED_NAMES")
COUNTERS_BY_GRAPH_2 = KerasMember("src.backend", "PER_GRAPH_OBJECT_NAME_UIDS")
GET_GRAPH_2 = KerasMember("src.backend", "get_graph")
GRAPH_HOLDER_2 = KerasMember("src.backend", "_GRAPH")
GRAPH_2 = Attribute("backend._GRAPH", "graph")
STREAM_HOLDER_2 = KerasMember("src.backend", "_SEED_GENERATOR")
STREAM_2 = Attribute("backend._SEED_GENERATOR", "generator")
DTYPE_POLICY_2 = KerasMember("src.mixed_precision.policy", "_global_policy")
CHECKED_DEVICES_2 = KerasMember(
    "src.mixed_precision.device_compatibility_check", "_logged_compatibility_check"
)
CUSTOM_NAMES_2 = KerasMember("src.saving.object_registration", "_GLOBAL_CUSTOM_NAMES")

# Keras 2: tables of ids.
NODE_2 = KerasMember("src.engine.node", "Node")
INPUT_IDS_2 = Attribute("Node", "flat_input_ids")
OUTPUT_IDS_2 = Attribute("Node", "flat_output_ids")
IDS_AND_INDICES_2 = Attribute("Node", "_keras_inputs_ids_and_indices")
ARGUMENTS_2 = Attribute("Node", "_flat_arguments")
FUNCTIONAL_2 = KerasMember("src.engine.functional", "Functional")
USAGE_COUNTS_2 = Attribute("Functional", "_tensor_usage_count")
COUNT_USAGE_2 = Attribute("Functional", "_compute_tensor_usage_count")
WITHOUT_TRACKING_2 = Member("tensorflow", "__internal__.tracking.no_automatic_dependency_tracking")
VARIABLE_INDICES_2 = Attribute("Optimizer", "_index_dict")
SLOTS_2 = Attribute("legacy.Optimizer", "_slots")

# Keras 2: random layers.
LAYERS_2 = Attribute("Model", "_flatten_layers")
RANDOM_KIND_2 = Attribute("RandomGenerator", "_rng_type")

# Both generations.
EXCLUDED_FROM_DECAY = Attribute("Optimizer", "_exclude_from_weight_decay")
IMAGE_INDICES = Attribute("Iterator", "_flow_index")

# Attributes that only some objects or versions have, and that are handled where they exist.
COMPILE_CONFIG = "_compile_config"
TRAINED_VARIABLES = "_trainable_variables"
TRACE_2 = "train_tf_function"
REFERENCE_COUNTS_2 = "_obj_reference_counts_dict"
TENSORBOARD_WRITERS = {"_writers": dict, "_prev_summary_state": list}
TORCH_DEVICE_MODULES = ("keras.src.backend.torch.ops.core", "keras.src.backend.torch.core")
"""Where Keras on PyTorch keeps `DEFAULT_DEVICE`: in recent versions, and in earlier ones."""
TRACKED_CONTAINERS = ("TrackedList", "TrackedDict", "TrackedSet")


def for_label(attributes: dict[str, Any], name: str) -> Any:
    """Returns what a label shows of an attribute, which some versions keep behind a property."""
    return attributes.get(name) or attributes.get(f"_{name}")


def keeps_stream_in_op_2(layer: Any) -> bool:
    """Returns whether a layer of Keras 2 draws from a stateful op, and not from a generator."""
    generator = vars(layer).get("_random_generator")
    return generator is not None and RANDOM_KIND_2(generator) == "legacy_stateful"


def thread_local_2(package: str, holder: KerasMember, attribute: Attribute) -> Any:
    """Returns an attribute of one of Keras 2's thread-local objects, or None until it is set."""
    attribute.check_used_by(holder.of(package).owner()[0])
    return getattr(holder.of(package)(), attribute.name, None)
