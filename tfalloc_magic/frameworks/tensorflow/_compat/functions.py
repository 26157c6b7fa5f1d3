"""Declares the private names behind tf.function, which has no public way to read or fill it."""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tfalloc_magic.private_names import Attribute, Member, MissingName, optional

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

# Its traces.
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
# These two hold a handle that belongs to another object.
UNREAD_VARIABLE = Member(_VARIABLES, "_UnreadVariable")
VARIANT_TRACKER = Member(f"{_PYTHON}.data.ops.dataset_ops", "_VariantTracker")
VARIABLE_HANDLE = "_handle"
_HANDLES = (VARIABLE_HANDLE, "_resource_handle_value", "_iterator_resource", "_variant_tensor_attr")
"""Where a variable, a table, an iterator and a Dataset keep the tensor that a graph captures.
If one is renamed its owner is not found, and the function is traced again."""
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
