"""Reads the traces out of a tf.function, and puts them into one in another process.

Without its traces, a function's next call would trace again, and `tf.saved_model.save` would write
a model with nothing to call. The kernel loads this module, so it must not import TensorFlow.
"""

import sys
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.frameworks.tensorflow._compat import functions as compat
from tfalloc_magic.frameworks.tensorflow.functions import graphs
from tfalloc_magic.notices import notify
from tfalloc_magic.private_names import optional

LOST = "a tf.function loses its traces. It will trace again when called: call it before saving it"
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
    """Tells whether tracing it again froze the same values."""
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


def read_all(function: Any) -> list[Trace]:
    """Returns the traces of a tf.function that a call could still match."""
    with optional(LOST, notify), compat.relying_on("FunctionCache"):
        # One that makes variables is traced twice for its first arguments: the second counts.
        latest = {
            tuple(concrete.function_type.parameters.values()): concrete
            for concrete in compat.TRACES(function).values()
        }
        return list(filter(None, map(read, latest.values())))
    return []


@compat.relying_on("FunctionType")
def read(concrete: Any) -> Trace | None:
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


def restore_all(function: Any, traces: list[Trace]) -> None:
    """Puts traces into a new tf.function, with a notice for each that will not behave as before."""
    subject = f"tf.function {function.name}"
    for trace in traces:
        try:
            if not _restore(function, trace):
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


def _restore(function: Any, trace: Trace) -> bool:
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
