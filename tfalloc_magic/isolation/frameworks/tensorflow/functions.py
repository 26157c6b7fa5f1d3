"""Transfers a tf.function as its Python function, its options and its traces.

Without its traces, a function's next call would trace again, and `tf.saved_model.save` would write
a model with nothing to call. A tf.function that is a method has a copy, with traces of its own, for
each instance. TensorFlow keeps those copies in the class's function, but they are transferred with
their instances.

The kernel loads this module, so it must not import TensorFlow.
"""

import functools
import inspect
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow import graphs, lazy
from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as compat
from tfalloc_magic.isolation.values import modules
from tfalloc_magic.isolation.values.records import Label, NotTransferable, Reduction
from tfalloc_magic.system.notices import notify
from tfalloc_magic.system.private_names import optional

_LOST = "a tf.function loses its traces. It will trace again when called: call it before saving it"
_SAVED = "_tfalloc_trace"


@dataclass(frozen=True)
class Trace:
    """One trace. Its arguments and its result have specs in place of tensors."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    graph: graphs.SavedGraph | None
    """None if the function must be traced again."""
    digest: str
    """Tells whether a second trace froze the same values."""
    platform: tuple[str, bool]

    def call_graph(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the Python function's place while TensorFlow traces the same arguments again."""
        assert self.graph is not None
        outer = sys.modules["tensorflow"].compat.v1.get_default_graph()
        outputs = self.graph.call([outer.get_tensor_by_name(name) for name in self.graph.inputs])
        return compat.pack_outputs(self.result, outputs)

    def attach_to(self, concrete: Any) -> None:
        """Makes `concrete` pass the first graph on, or each worker would wrap it once more."""
        vars(concrete)[_SAVED] = self.graph, self.digest, self.platform


def _read_traces(function: Any) -> list[Trace]:
    """Returns the traces of a tf.function that a call could still match."""
    with optional(_LOST, notify), compat.relying_on("FunctionCache"):
        # A function that makes variables is traced twice for its first call. The second counts.
        latest = {
            tuple(concrete.function_type.parameters.values()): concrete
            for concrete in compat.TRACES(function).values()
        }
        return list(filter(None, map(_read_trace, latest.values())))
    return []


@compat.relying_on("FunctionType")
def _read_trace(concrete: Any) -> Trace | None:
    """Returns a concrete function's trace; None if no call can match it, as after `del` of one."""
    spec_class = sys.modules["tensorflow"].TypeSpec
    args, kwargs = [], {}
    try:
        for name, parameter in concrete.function_type.parameters.items():
            example = compat.example_of(parameter.type_constraint, spec_class)
            if parameter.kind == parameter.KEYWORD_ONLY:
                kwargs[name] = example
            else:
                args.append(example)
    except LookupError:
        return None
    if _SAVED not in vars(concrete):
        digest = graphs.constants_digest(concrete)
        vars(concrete)[_SAVED] = graphs.save(concrete), digest, _platform()
    graph, digest, platform = vars(concrete)[_SAVED]
    try:
        result = compat.example_of(concrete.function_type.output, spec_class)
    except LookupError:  # The graph's flat outputs could not be given their structure again.
        graph = result = None
    return Trace(tuple(args), kwargs, result, graph, digest, platform)


def _restore_traces(function: Any, traces: list[Trace]) -> None:
    """Puts traces into a new tf.function, with a notice for each that will not behave as before."""
    subject = f"tf.function {function.name}"
    for trace in traces:
        try:
            if not _restore_trace(function, trace):
                notify(
                    f"The {subject} had to be traced again, and froze other values than it first "
                    "did. Use `keep` to hold on to the first trace."
                )
        except Exception as error:  # Tracing again runs the user's code, which may raise anything.
            reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            notify(
                f"The {subject} has lost a trace ({reason}). It will trace again when called: "
                "call it before saving it."
            )
    if any(trace.graph and trace.graph.has_seeded_ops for trace in traces):
        notify(
            f"The seeded random ops in the {subject} start their sequence again in each worker. "
            "Draw from a tf.random.Generator, or use `keep`."
        )


def _restore_trace(function: Any, trace: Trace) -> bool:
    """Adds one trace, from its graph if possible. Returns False if it froze other values."""
    # Keras chooses kernels while it traces, so a graph made on a GPU may not run without one.
    if trace.graph and not trace.graph.needs_custom_gradient and trace.platform == _platform():
        trace.attach_to(compat.add_trace(function, trace.call_graph, trace.args, trace.kwargs))
        return True
    with graphs.without_side_effects():
        concrete = function.get_concrete_function(*trace.args, **trace.kwargs)
    return not trace.digest or graphs.constants_digest(concrete) == trace.digest


def _platform() -> tuple[str, bool]:
    """Returns TensorFlow's version, and whether it has a GPU."""
    tf = sys.modules["tensorflow"]
    return tf.__version__, bool(tf.config.list_logical_devices("GPU"))


# Functions, methods and concrete functions.

_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")
_LOADED = "it belongs to a loaded SavedModel: load that again in the cell that uses it"

MethodTraces = list[tuple[type, str, list[Trace]]]
"""For each method of one instance: the class that defines it, its name, and its traces."""


def reduce(value: Any) -> Reduction | None:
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
        return Reduction(modules.find, (module, name))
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
    arguments = function.python_function, options, _read_traces(function)
    return lazy.reduce(function, _build_function, arguments, attributes)


def _look_up(owner: Any, path: str) -> Any:
    """Returns what lies at a dotted path, or None."""
    return functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), owner)


def _build_function(function: Any, body: Any, options: dict[str, Any], found: list[Trace]) -> None:
    """Does what `tf.function(body, **options)` does, in place, and restores the traces."""
    compat.FUNCTION().__init__(function, body, **options)
    with optional("a tf.function does not show its Python function's signature"):
        compat.MAKE_DECORATOR()(body, function, "tf.function")
    _restore_traces(function, found)


def method_traces(instance: Any) -> MethodTraces | None:
    """Returns what the tf.functions of an instance's class have traced for this instance."""
    found = []
    if _functions_of(instance):
        with optional(_LOST, notify):
            for owner, name, method in _bound_methods(instance):
                pending = lazy.pending_arguments(method)
                if its_traces := pending[-1] if pending else _read_traces(method):
                    found.append((owner, name, its_traces))
    return found or None


def restore_method_traces(instance: Any, found: MethodTraces | None) -> None:
    """Gives a loaded instance what `method_traces` found. A method that is built keeps its own."""
    with optional(_LOST, notify):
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
    _restore_traces(method, found)


def _reduce_concrete(concrete: Any) -> Reduction:
    """Reduces a concrete function to its graph. It has no Python function to trace again."""
    if type(concrete) is not compat.CONCRETE_FUNCTION():
        raise NotTransferable(f"{_LOADED}, or use `keep`")
    trace = _read_trace(concrete)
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
