"""The private names behind tf.function and tf.data.

A tf.function has no public way to read or fill its traces, and a Dataset does not show how it was
made.
"""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.system.private_names import Attribute, Member, MissingName, optional

_PYTHON = "tensorflow.python"
_FUNCTIONS = f"{_PYTHON}.eager.polymorphic_function"
_MODULE = f"{_FUNCTIONS}.polymorphic_function"
_LOADER = f"{_PYTHON}.saved_model.function_deserialization"
_VARIABLES = f"{_PYTHON}.ops.resource_variable_ops"

# A tf.function, and its copy for each instance when it is a method.
FUNCTION = Member(_MODULE, "Function")
RESTORED_FUNCTION = Member(_LOADER, "RestoredFunction")
CONCRETE_FUNCTION = Member(f"{_FUNCTIONS}.concrete_function", "ConcreteFunction")
MAKE_DECORATOR = Member(f"{_PYTHON}.util.tf_decorator", "make_decorator")
BIND_METHOD = Member(_MODULE, "class_method_to_instance_method")
METHOD_TARGET = Member(f"{_FUNCTIONS}.tf_method_target", "TfMethodTarget")
BOUND_METHODS = Attribute("Function", "_descriptor_cache")
OPTIONS = {
    "autograph": Attribute("Function", "_autograph"),
    "jit_compile": Attribute("Function", "_jit_compile"),
    "reduce_retracing": Attribute("Function", "_reduce_retracing"),
    "experimental_autograph_options": Attribute("Function", "_experimental_autograph_options"),
    "experimental_attributes": Attribute("Function", "_attributes"),
}
"""Where a tf.function keeps each argument of its constructor."""

# A tf.function's traces.
TRACES = Attribute("Function", "_function_cache")
TRACING_OPTIONS = Attribute("Function", "_generate_tracing_options")
COMPILATION = Member(f"{_FUNCTIONS}.tracing_compilation")
TRACE_TYPES = Member("tensorflow.core.function.trace_type.default_types")
TRACE_TYPE_OF = Member("tensorflow.core.function.trace_type", "from_value")
FUNCTION_TYPE = Member("tensorflow.core.function.polymorphism.function_type", "FunctionType")

# Saving a graph.
CONTEXT = Member(f"{_PYTHON}.eager.context", "context")
INNER_FUNCTION = Attribute("FuncGraph", "_get_function")
ENCODE_STRUCTURE = Member(f"{_PYTHON}.saved_model.nested_structure_coder", "encode_structure")
SAVED_OBJECTS = Member("tensorflow.core.protobuf.saved_object_graph_pb2", "SavedObjectGraph")
TRACKABLE = Member(f"{_PYTHON}.trackable.base", "Trackable")
# The next two classes hold a handle that belongs to another object.
UNREAD_VARIABLE = Member(_VARIABLES, "_UnreadVariable")
VARIANT_TRACKER = Member(f"{_PYTHON}.data.ops.dataset_ops", "_VariantTracker")
VARIABLE_HANDLE = "_handle"
_HANDLES = (VARIABLE_HANDLE, "_resource_handle_value", "_iterator_resource", "_variant_tensor_attr")
"""Where a variable, a table, an iterator and a Dataset keep the tensor that a graph captures.
If one of these is renamed, the owner is not found, and the function is traced again."""
GRADIENT_KEY = "_gradient_op_type"
"""The attribute of a node that names its gradient function in this process's registry."""
DATA_FUNCTION_KEY = "_tf_data_function"
"""The attribute that marks the outermost function of a Dataset's step."""

# Calling a saved graph.
LOAD_LIBRARY = Member(_LOADER, "load_function_def_library")
VARIABLE_ACCESSED = Member(_VARIABLES, "variable_accessed")
COPY_HANDLE_DATA = Member(f"{_PYTHON}.ops.handle_data_util", "copy_handle_data")
CALL_FLAT = Attribute("ConcreteFunction", "_call_flat")


def check_loader(concrete: Any) -> None:
    """Raises `MissingName` if this function's graph, once saved, could not be called."""
    LOAD_LIBRARY(), VARIABLE_ACCESSED(), COPY_HANDLE_DATA(), CALL_FLAT(concrete)


def has_class(value: Any, *classes: Member) -> bool:
    """Returns whether the value's own class is one of these. A missing one matches nothing."""
    for cls in classes:
        with optional(f"values that use a {cls.path} may not be transferred exactly"):
            if type(value) is cls():
                return True
    return False


@contextmanager
def relying_on(owner: str) -> Iterator[None]:
    """Raises `MissingName` if the block finds that the members of a private class have changed."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise MissingName(f"A part of {owner} ({error})") from error


def method_target(function: Any) -> Any:
    """Returns the holder of the instance if the tf.function is a bound method, or else None."""
    method = getattr(function.python_function, "__original_wrapped__", None)
    target = getattr(method, "__self__", None)
    return target if has_class(target, METHOD_TARGET) else None


def add_trace(function: Any, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Traces `body` into the cache of a tf.function, as if it were the function's own code."""
    compilation = COMPILATION()
    options = TRACING_OPTIONS(function)(body, compilation.ScopeType.VARIABLE_CREATION)
    # The trace must be for these very arguments, not for a generalisation of several.
    options = dataclasses.replace(options, python_function=body, reduce_retracing=False)
    return compilation.trace_function(args, kwargs, options)


def pack_outputs(example: Any, tensors: list[Any]) -> Any:
    """Returns the structure of `example`, with the flat tensors in place of its specs."""
    return FUNCTION_TYPE()([], return_annotation=TRACE_TYPE_OF()(example)).pack_output(tensors)


def example_of(trace_type: Any, spec_class: type) -> Any:
    """Returns a value of this trace type, with specs for its tensors, or raises LookupError."""
    types = TRACE_TYPES()

    def example(kind: Any) -> Any:
        cls = type(kind)
        if isinstance(kind, spec_class):
            return kind
        if cls is types.Literal:
            return kind.value
        if cls is types.Weakref and (value := kind._ref()) is not None:
            return value
        if cls is types.Tuple:
            return tuple(map(example, kind.components))
        if cls is types.List:
            return list(example(kind.components_tuple))
        if cls is types.Dict:
            items = {key: example(value) for key, value in kind.mapping.items()}
            container = kind._placeholder_type
            return container(items) if container.__name__ == "OrderedDict" else items
        if cls is types.NamedTuple:
            return kind._placeholder_type(*example(kind.attributes))
        if cls is types.Attrs:
            return kind._placeholder_type(*example(kind.named_attributes.attributes))
        raise LookupError(cls.__name__)

    return example(trace_type)


def find_owners(handles: list[Any]) -> dict[int, tuple[Any, str]]:
    """Returns, by the id of each captured handle, the object that owns it and its attribute.

    A graph keeps no link from a handle to its table or Dataset, so this asks the garbage collector.
    """
    trackable, borrowers = TRACKABLE(), (UNREAD_VARIABLE(), VARIANT_TRACKER())
    referrers = gc.get_referrers(*handles)
    # Depending on the version of Python, an object or its dict refers to its attributes.
    if dicts := [one for one in referrers if type(one) is dict and one.keys() & _HANDLES]:
        referrers += gc.get_referrers(*dicts)
    return {
        id(vars(owner)[name]): (owner, name)
        for owner in referrers
        if issubclass(type(owner), trackable) and type(owner) not in borrowers
        for name in _HANDLES
        if name in vars(owner)
    }


# tf.data.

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
