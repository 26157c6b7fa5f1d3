"""Declares the private names at which the time of tracing is measured."""

from tfalloc_magic.private_names import Member

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"

CREATE_TRACE = Member(f"{_FUNCTIONS}.tracing_compilation", "_create_concrete_function")
RUN_FUNCTION = Member(f"{_FUNCTIONS}.polymorphic_function", "Function._call")
