"""Carries a tf.function: its Python function, its options and what it has traced.

The traces are put back when the function is first used. Without them, the next call would trace
again, and `tf.saved_model.save` would write a model with nothing to call. A tf.function offers no
way to read its options or fill its cache, so this uses its private attributes.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
import weakref
from typing import Any

from tfalloc_magic.frameworks.tensorflow import lazy
from tfalloc_magic.frameworks.tensorflow.functions import traces
from tfalloc_magic.frameworks.tensorflow.functions.graphs import constants_digest, internal, quietly
from tfalloc_magic.frameworks.tensorflow.functions.traces import Traced
from tfalloc_magic.notices import notify
from tfalloc_magic.transfer.records import Label, NotTransferable, Reduction
from tfalloc_magic.transfer.reducers.instances import from_protocol

_HOME = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
_LOADED = "it belongs to a loaded SavedModel: load that again in the cell that uses it"


def reduce(value: Any) -> Any:
    home = sys.modules.get(_HOME)
    if home is None:
        return NotImplemented
    if isinstance(value, home.Function):
        return _reduce_function(value)
    if isinstance(value, sys.modules["tensorflow"].types.experimental.ConcreteFunction):
        return _reduce_concrete(value)
    return NotImplemented


def describe(value: Any) -> str | None:
    """A few words for a placeholder, without building the value."""
    home = sys.modules.get(_HOME)
    if home is None or not isinstance(value, home.Function):
        return None
    return f"tf.function {vars(value).get('__name__', '')}".rstrip()


def _reduce_function(function: Any) -> Any:
    attributes = lazy.public_attributes(function)
    attributes |= {name: vars(function)[name] for name in _NAMES if name in vars(function)}
    module, name = attributes.get("__module__"), attributes.get("__qualname__", "")
    if module != "__main__" and _look_up(sys.modules.get(module or ""), name) is function:
        return _imported, (module, name)
    if (waiting := lazy.waiting_arguments(function)) and isinstance(waiting[0], _Binding):
        return waiting[0].reduction()
    if loaded := _loaded(function, attributes):
        return loaded
    if type(function).__name__ == "RestoredFunction":
        raise NotTransferable(_LOADED)
    target = _look_up(function.python_function, "__original_wrapped__.__self__")
    if type(target).__name__ == "TfMethodTarget":
        return _Binding.of(target.target, function).reduction()
    options = {
        "name": function._name,
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
        "experimental_attributes": function._attributes,
    }
    arguments = function.python_function, options, traces.all_of(function)
    return lazy.reduction(function, _build_function, arguments, attributes)


def _look_up(owner: Any, dotted: str) -> Any:
    return functools.reduce(lambda at, name: getattr(at, name, None), dotted.split("."), owner)


def _imported(module: str, name: str) -> Any:
    return _look_up(importlib.import_module(module), name)


def _build_function(
    function: Any, body: Any, options: dict[str, Any], traced: list[Traced]
) -> None:
    sys.modules[_HOME].Function.__init__(function, body, **options)
    internal("python.util.tf_decorator").make_decorator(body, function, "tf.function")
    _put_back(function, traced)


def _put_back(function: Any, traced: list[Traced]) -> None:
    compilation = internal("python.eager.polymorphic_function.tracing_compilation")
    name = function._name
    for one in traced:
        try:
            if one.usable_here():
                options = function._generate_tracing_options(
                    one.stand_in, compilation.ScopeType.VARIABLE_CREATION
                )
                options = dataclasses.replace(
                    options, python_function=one.stand_in, reduce_retracing=False
                )
                one.mark(compilation.trace_function(one.args, one.kwargs, options))
            else:
                with quietly():
                    concrete = function.get_concrete_function(*one.args, **one.kwargs)
                if one.digest and constants_digest(concrete) != one.digest:
                    notify(
                        f"The tf.function {name} had to be traced again, and froze other values "
                        "than it first did. Use `keep` to hold on to the first trace."
                    )
        except Exception as error:
            notify(
                f"The tf.function {name} has lost a trace ({_first_line(error)}). It will trace "
                "again when called: call it before saving it."
            )
    if any(one.trace and one.trace.seeded for one in traced):
        notify(
            f"The seeded random ops in the tf.function {name} start their sequence again in each "
            "worker. Draw from a tf.random.Generator, or use `keep`."
        )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


class _Binding:
    """An instance and the tf.function of its class. Like TensorFlow, it holds the first weakly."""

    def __init__(self, instance: Any, owner: type, name: str) -> None:
        self.instance, self.owner, self.name = weakref.ref(instance), owner, name

    @classmethod
    def of(cls, instance: Any, bound: Any) -> _Binding:
        for owner, name, function in _bound_methods(instance):
            if function is bound:
                return cls(instance, owner, name)
        raise NotTransferable("it is a method of an object that no longer exists")

    def reduction(self) -> Any:
        return _bind, (self.instance(), self.owner, self.name)


def _bind(instance: Any, owner: type, name: str) -> Any:
    """What `instance.name` gives, but not yet built."""
    cache = vars(vars(owner)[name]).setdefault("_descriptor_cache", weakref.WeakKeyDictionary())
    if instance not in cache:
        shell = lazy.shell(sys.modules[_HOME].Function)
        cache[instance] = lazy.defer(shell, _build_method, (_Binding(instance, owner, name), []))
    return cache[instance]


def _build_method(function: Any, binding: _Binding, traced: list[Traced]) -> None:
    original = vars(binding.owner)[binding.name]
    lazy.build_now(original)
    made = sys.modules[_HOME].class_method_to_instance_method(original, binding.instance())
    vars(function).update(vars(made))
    _put_back(function, traced)


def _bound_methods(instance: Any) -> list[tuple[type, str, Any]]:
    home = sys.modules.get(_HOME)
    if home is None or not hasattr(type(instance), "__weakref__"):
        return []
    return [
        (owner, name, bound)
        for owner in type(instance).__mro__[:-1]
        if not owner.__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
        for name, member in vars(owner).items()
        if isinstance(member, home.Function)
        for key, bound in vars(member).get("_descriptor_cache", {}).items()
        if key is instance
    ]


def method_traces(instance: Any) -> list[tuple[type, str, list[Traced]]] | None:
    """What the tf.functions of an instance's class have traced for this instance."""
    found = []
    for owner, name, bound in _bound_methods(instance):
        waiting = lazy.waiting_arguments(bound)
        if traced := waiting[1] if waiting else traces.all_of(bound):
            found.append((owner, name, traced))
    return found or None


def adopt_method_traces(instance: Any, found: list[tuple[type, str, list[Traced]]] | None) -> None:
    """Gives a loaded instance what `method_traces` found."""
    for owner, name, traced in found or ():
        if isinstance(vars(owner).get(name), sys.modules[_HOME].Function):
            bound = _bind(instance, owner, name)
            if waiting := lazy.waiting_arguments(bound):
                lazy.defer(bound, _build_method, (waiting[0], traced))


def _reduce_concrete(concrete: Any) -> Any:
    if loaded := _loaded(concrete, {}):
        return loaded
    if type(concrete).__name__ != "ConcreteFunction":
        raise NotTransferable(f"{_LOADED}, or use `keep`")
    traced = traces.one_of(concrete)
    if traced is None or traced.trace is None or traced.trace.custom_gradients:
        raise NotTransferable(
            "this concrete function depends on Python code or objects of its process: call "
            "get_concrete_function again in the cell that uses it, or use `keep`"
        )
    parameters = [(one.name, int(one.kind)) for one in concrete.function_type.parameters.values()]
    arguments = concrete.graph.name, parameters, traced
    return lazy.reduction(concrete, _build_concrete, arguments, {})


def _build_concrete(
    concrete: Any, name: str, parameters: list[tuple[str, Any]], traced: Traced
) -> None:
    def body(*args: Any, **kwargs: Any) -> Any:
        return traced.stand_in()

    vars(body)["__signature__"] = inspect.Signature([inspect.Parameter(*p) for p in parameters])
    function = sys.modules[_HOME].Function(body, name, autograph=False)
    made = function.get_concrete_function(*traced.args, **traced.kwargs)
    traced.mark(made)
    vars(concrete).update(vars(made))


def _loaded(value: Any, attributes: dict[str, Any]) -> Any:
    plan = lazy.reduce_pending(value, attributes)
    return plan and lazy.as_tuple(plan)


def reduce_function_object(value: Any) -> Reduction | None:
    """Returns the labelled reduction of a value that this package handles, and otherwise None."""
    if (parts := reduce(value)) is NotImplemented:
        return None
    kind, _, detail = (describe(value) or lazy.real_class(value).__name__).partition(" ")
    return from_protocol(parts)._replace(label=Label(kind, detail))
