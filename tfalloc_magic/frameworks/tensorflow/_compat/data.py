"""Declares the private names behind tf.data, where a Dataset does not show how it was made."""

from typing import Any

from tfalloc_magic.frameworks.tensorflow._compat.functions import has_class, relying_on
from tfalloc_magic.private_names import Attribute, Member

_DATA = "tensorflow.python.data"
_OPS = f"{_DATA}.ops"

# What is patched.
DATASET_NEW = Member(f"{_OPS}.dataset_ops", "DatasetV2.__new__")
DATASET_INIT = Member(f"{_OPS}.dataset_ops", "DatasetV2.__init__")
FROM_GENERATOR = Member(f"{_OPS}.from_generator_op", "_from_generator")
SHUFFLE_OP = Member("tensorflow.python.ops.gen_dataset_ops", "shuffle_dataset_v3")
NEW_SEED_GENERATOR = Member("tensorflow.python.ops.gen_dataset_ops", "anonymous_seed_generator")
GET_SEED = Member(f"{_DATA}.util.random_seed", "get_seed")
CREATE_ITERATOR = Member(f"{_OPS}.iterator_ops", "OwnedIterator._create_iterator")
NEXT_ELEMENT = Member(f"{_OPS}.iterator_ops", "OwnedIterator._next_internal")

# Any Dataset, and its options.
INPUTS = Attribute("Dataset", "_inputs")
SERIALIZED_GRAPH = Attribute("Dataset", "_as_serialized_graph")
VARIANT_DATASET = Member(f"{_OPS}.dataset_ops", "_VariantDataset")
TO_PROTO = Attribute("Options", "_to_proto")
FROM_PROTO = Attribute("Options", "_from_proto")

# The sources that hold data in memory.
ONE_TENSOR = Member(f"{_OPS}.from_tensors_op", "_TensorDataset")
SLICES = Member(f"{_OPS}.from_tensor_slices_op", "_TensorSliceDataset")
LIST = Member(f"{_DATA}.experimental.ops.from_list", "_ListDataset")
TENSORS = Attribute("Dataset", "_tensors")
NEST = Member(f"{_DATA}.util.nest")
TO_TENSORS = Member(f"{_DATA}.util.structure", "to_tensor_list")
FROM_TENSORS = Member(f"{_DATA}.util.structure", "from_compatible_tensor_list")

# The steps that remember something between iterations.
SHUFFLE = Member(f"{_OPS}.shuffle_op", "_ShuffleDataset")
RANDOM = Member(f"{_OPS}.random_op", "_RandomDataset")
CACHE = Member(f"{_OPS}.cache_op", "CacheDataset")
SEED = Attribute("_ShuffleDataset", "_seed")
SEED2 = Attribute("_ShuffleDataset", "_seed2")
RESHUFFLE = Attribute("_ShuffleDataset", "_reshuffle_each_iteration")
BUFFER_SIZE = Attribute("_ShuffleDataset", "_buffer_size")
RERANDOMIZE = Attribute("_RandomDataset", "_rerandomize")
CACHE_FILE = Attribute("CacheDataset", "_filename")

# The functions of `map`, `filter` and the like.
WRAPPER = Member(f"{_OPS}.structured_function", "StructuredFunctionWrapper")
WRAPPED = Attribute("StructuredFunctionWrapper", "_func")
INPUT_STRUCTURE = Attribute("StructuredFunctionWrapper", "_input_structure")
DEBUG_MODE = Member(f"{_OPS}.debug_mode", "DEBUG_MODE")

# Iterators.
ITERATOR = Member(f"{_OPS}.iterator_ops", "OwnedIterator")
ITERATOR_DATASET = Attribute("OwnedIterator", "_dataset")
ITERATOR_RESOURCE = Attribute("OwnedIterator", "_iterator_resource")
INNER_ITERATOR = Attribute("NumpyIterator", "_iterator")


def is_source(dataset: Any) -> bool:
    """Returns whether the Dataset holds a copy of its constructor's first argument."""
    return has_class(dataset, ONE_TENSOR, SLICES, LIST)


@relying_on("tf.data's structures")
def source_data(dataset: Any) -> Any:
    """Returns a source's data in the form that its constructor takes."""
    spec, tensors, nest = dataset.element_spec, TENSORS(dataset), NEST()
    if has_class(dataset, LIST):
        step = len(nest.flatten(spec))
        starts = range(0, len(tensors), step)
        return [nest.pack_sequence_as(spec, tensors[start : start + step]) for start in starts]
    if has_class(dataset, SLICES):
        spec = nest.map_structure(lambda one: one._batch(tensors[0].shape[0]), spec)
    return FROM_TENSORS()(spec, tensors)


def _read(attribute: Attribute, dataset: Any, *classes: Member) -> Any:
    """Returns an attribute that `classes` must have. Other Datasets may lack it, and give None."""
    if attribute.name in vars(dataset) or has_class(dataset, *classes):
        return attribute(dataset)
    return None


def seeds(dataset: Any) -> tuple[int, int] | None:
    """Returns the step's own seeds: (0, 0) if it is unseeded, and None if it draws nothing."""
    second = _read(SEED2, dataset, SHUFFLE, RANDOM)
    return None if second is None else (int(SEED(dataset)), int(second))


def reshuffles(dataset: Any) -> bool:
    """Returns whether the step draws anew for each iteration."""
    return bool(_read(RESHUFFLE, dataset, SHUFFLE) or _read(RERANDOMIZE, dataset, RANDOM))


def keeps_its_order(dataset: Any) -> bool:
    """Returns whether the step is a shuffle that was told not to reshuffle."""
    return _read(RESHUFFLE, dataset, SHUFFLE) is False


def shuffle_slots(dataset: Any) -> int:
    """Returns the size of a shuffle's buffer, and 0 for any other step."""
    size = _read(BUFFER_SIZE, dataset, SHUFFLE) if seeds(dataset) else None
    return 0 if size is None else int(size)


def caches_in_memory(dataset: Any) -> bool:
    """Returns whether the step is a cache that has no file."""
    return has_class(dataset, CACHE) and not CACHE_FILE(dataset).numpy()


def wraps(wrapper: Any, function: Any) -> bool:
    """Returns whether the wrapper holds the trace of this function."""
    traced = WRAPPED(wrapper)
    # `group_by_window` traces closures of its own, which only convert what the user's return.
    if getattr(traced, "__name__", "") in ("key_func_wrapper", "window_size_func_wrapper"):
        return any(cell.cell_contents is function for cell in traced.__closure__)
    return traced is function
