"""The private names that decide what a compiled program is called in XLA's cache."""

import traceback

from tfalloc_magic.system.private_names import Member

DEFINE_FUNCTION = Member(
    "tensorflow.python.eager.polymorphic_function.atomic_function", "from_func_graph"
)
"""Registers a traced graph under a name, which ends in a number that is unique in the process."""
KERAS_STEP = "__inference_one_step_on_data_"
"""The name, less the number, of what Keras 3 compiles in `fit`, `evaluate` and `predict`."""


def trace_created_variables() -> bool:
    """Returns whether the trace that is just ending created variables, and so will be repeated.

    If these names change, the answer is no, which costs one more compilation and no notice.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None))
    first_trace = next((frame for frame in frames if frame.f_code.co_name == "_initialize"), None)
    return bool(first_trace and first_trace.f_locals.get("created_variables"))
