"""Transfers a tf.function as its Python function, its options and its traces.

A tf.function that is a method has a copy, with traces of its own, for each instance. TensorFlow
keeps those copies in the class's function, but they are transferred with their instances.

The kernel loads this module, so it must not import TensorFlow.
"""

import functools
import importlib
import inspect
import sys
import weakref
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow._compat import functions as compat
from tfalloc_magic.frameworks.tensorflow.functions import traces
from tfalloc_magic.frameworks.tensorflow.functions.traces import Trace
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import optional
from tfalloc_magic.transfer.records import Label, NotTransferable, Reduction

_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
_LOADED = "it belongs to a loaded SavedModel: load that again in the cell that uses it"

MethodTraces = list[tuple[type, str, list[Trace]]]
"""For each method of one instance: the class that defines it, its name, and its traces."""


def reduce_function_object(value: Any) -> Reduction | None:
    """Returns the reduction of a tf.function or a concrete function, and None for other values."""
    types = sys.modules["tensorflow"].types.experimental
    if isinstance(value, types.PolymorphicFunction):
        label = Label("tf.function", vars(value).get("__name__", ""))
        return _reduce_function(value)._replace(label=label)
    if isinstance(value, types.ConcreteFunction):
        return lazy.reduce_pending(value, {}) or _reduce_concrete(value)
    return None


def _reduce_function(function: Any) -> Reduction:
    """Reduces a library's function to its name, a method to its instance, and others in full."""
    attributes = lazy.public_attributes(function)
    attributes |= {name: vars(function)[name] for name in _NAMES if name in vars(function)}
    module, name = attributes.get("__module__"), attributes.get("__qualname__", "")
    if module != "__main__" and _look_up(sys.modules.get(module or ""), name) is function:
        return Reduction(_import, (module, name))
    if (pending := lazy.pending_arguments(function)) and type(pending[0]) is weakref.ref:
        return Reduction(_bind, (pending[0](), *pending[1:3]))
    if reduction := lazy.reduce_pending(function, attributes):
        return reduction
    if compat.has_class(function, compat.RESTORED_FUNCTION):
        raise NotTransferable(_LOADED)
    if target := compat.method_target(function):
        for owner, name, method in _bound_methods(target.target):
            if method is function:
                return Reduction(_bind, (target.target, owner, name))
        raise NotTransferable("it is a method of an object that no longer exists")
    compat.FUNCTION()  # If it cannot be built, say so now rather than at its first use.
    options = {"name": function.name, "input_signature": function.input_signature}
    for option, attribute in compat.OPTIONS.items():
        with optional(f"a tf.function has the default for {option}", notify):
            options[option] = attribute(function)
    arguments = function.python_function, options, traces.read_all(function)
    return lazy.reduce(function, _build_function, arguments, attributes)


def _look_up(owner: Any, path: str) -> Any:
    """Returns what lies at a dotted path, or None."""
    return functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), owner)


def _import(module: str, path: str) -> Any:
    return _look_up(importlib.import_module(module), path)


def _build_function(function: Any, body: Any, options: dict[str, Any], found: list[Trace]) -> None:
    """Does what `tf.function(body, **options)` does, in place, and restores the traces."""
    compat.FUNCTION().__init__(function, body, **options)
    with optional("a tf.function does not show its Python function's signature"):
        compat.MAKE_DECORATOR()(body, function, "tf.function")
    traces.restore_all(function, found)


def method_traces(instance: Any) -> MethodTraces | None:
    """Returns what the tf.functions of an instance's class have traced for this instance."""
    found = []
    if _functions_of(instance):
        with optional(traces.LOST, notify):
            for owner, name, method in _bound_methods(instance):
                pending = lazy.pending_arguments(method)
                if its_traces := pending[-1] if pending else traces.read_all(method):
                    found.append((owner, name, its_traces))
    return found or None


def restore_method_traces(instance: Any, found: MethodTraces | None) -> None:
    """Gives a loaded instance what `method_traces` found. A method that is built keeps its own."""
    with optional(traces.LOST, notify):
        for owner, name, its_traces in found or ():
            if isinstance(vars(owner).get(name), compat.FUNCTION()):
                method = _bind(instance, owner, name)
                if pending := lazy.pending_arguments(method):
                    lazy.set_builder(method, _build_method, (*pending[:-1], its_traces))


def _functions_of(instance: Any) -> list[tuple[type, str, Any]]:
    """Returns each tf.function in the user's classes of an instance, with its class and name."""
    cls = _look_up(sys.modules.get("tensorflow"), "types.experimental.PolymorphicFunction")
    # TensorFlow binds a method only to an instance that it can refer to weakly.
    if cls is None or not hasattr(type(instance), "__weakref__"):
        return []
    return [
        (owner, name, member)
        for owner in type(instance).__mro__[:-1]
        if not owner.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
        for name, member in vars(owner).items()
        if isinstance(member, cls)
    ]


def _bound_methods(instance: Any) -> list[tuple[type, str, Any]]:
    """Returns the copies of `_functions_of(instance)` that have been bound to it so far."""
    compat.BOUND_METHODS.check_used_by(compat.FUNCTION())
    compat.BIND_METHOD()  # Only then can they be bound again.
    return [
        (owner, name, method)
        for owner, name, function in _functions_of(instance)
        # Reading the attribute would build a pending function, and the instance may not hash.
        for key, method in vars(function).get(compat.BOUND_METHODS.name, {}).items()
        if key is instance
    ]


def _bind(instance: Any, owner: type, name: str) -> Any:
    """Returns what `instance.name` gives, without building it."""
    function = vars(owner)[name]
    methods = vars(function).setdefault(compat.BOUND_METHODS.name, weakref.WeakKeyDictionary())
    if instance not in methods:
        # A strong reference from the class would keep every instance alive.
        arguments: tuple[Any, ...] = weakref.ref(instance), owner, name, []
        methods[instance] = lazy.create(compat.FUNCTION(), _build_method, arguments)
    return methods[instance]


def _build_method(method: Any, instance: Any, owner: type, name: str, found: list[Trace]) -> None:
    """Binds a class's tf.function to the weakly held `instance`, in place, with its traces."""
    function = vars(owner)[name]
    lazy.build_now(function)
    vars(method).update(vars(compat.BIND_METHOD()(function, instance())))
    traces.restore_all(method, found)


def _reduce_concrete(concrete: Any) -> Reduction:
    """Reduces a concrete function to its graph. It has no Python function to trace again."""
    if type(concrete) is not compat.CONCRETE_FUNCTION():
        raise NotTransferable(f"{_LOADED}, or use `keep`")
    trace = traces.read(concrete)
    if trace is None or trace.graph is None or trace.graph.needs_custom_gradient:
        raise NotTransferable(
            "this concrete function depends on Python code or objects of its process: call "
            "get_concrete_function again in the cell that uses it, or use `keep`"
        )
    parameters = [(one.name, int(one.kind)) for one in concrete.function_type.parameters.values()]
    return lazy.reduce(concrete, _build_concrete, (concrete.graph.name, parameters, trace), {})


def _build_concrete(concrete: Any, name: str, parameters: list[Any], trace: Trace) -> None:
    """Traces a function that has the original's parameters and only calls its graph."""

    def body(*args: Any, **kwargs: Any) -> Any:
        return trace.call_graph()

    vars(body)["__signature__"] = inspect.Signature([inspect.Parameter(*p) for p in parameters])
    function = compat.FUNCTION()(body, name, autograph=False)
    vars(concrete).update(vars(function.get_concrete_function(*trace.args, **trace.kwargs)))
    trace.attach_to(concrete)
