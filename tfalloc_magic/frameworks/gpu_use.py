"""Tells which code and which values are likely to use a GPU, without calling any framework.

A suspended process resumes before it runs such code. A wrong answer is harmless: the process then
resumes without need, or a moment later, when a thread gets stuck in the driver.
"""

import re
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

from tfalloc_magic.transfer.records import package_of

_PACKAGES = {"tensorflow", "keras", "tf_keras", "torch", "triton", "jax", "jaxlib", "cupy", "cupyx"}
# Their functions and operators are compiled, so a call need not run any Python of theirs.
_COMPILED = {"torch", "jax", "jaxlib", "cupy"}

# What Python calls by itself: on any object, at a fork (as for `!ls`), or to collect garbage.
_HARMLESS_FUNCTIONS = re.compile(
    r"__(del|instancecheck|subclasscheck|subclasshook)__|(at|after|before)_?fork|gc_callback"
)
# What asks only about a value's type or an option.
_HARMLESS_CALLERS = (
    *("matplotlib", "weakref", "_weakrefset", "inspect", "logging", "jedi"),
    *("tfalloc_magic.frameworks.tensorflow.state", "tfalloc_magic.frameworks.tensorflow._compat"),
    *("tfalloc_magic.frameworks.tensorflow.cap", "tfalloc_magic.transfer.state"),
    "tfalloc_magic.shares.budget",
)


def is_framework_code(frame: FrameType) -> bool:
    """Returns whether the frame runs a framework's own Python."""
    return package_of(frame.f_globals.get("__name__")) in _PACKAGES


def may_use_gpu(frame: FrameType) -> bool:
    """Returns whether a framework's frame is part of a call that may need the GPU."""
    caller: FrameType | None = frame
    while caller:
        module = str(caller.f_globals.get("__name__"))
        function = caller.f_code.co_name
        if _HARMLESS_FUNCTIONS.search(function) or module.startswith(_HARMLESS_CALLERS):
            return False
        if module == "__main__":
            break
        caller = caller.f_back
    return True


def reaches_gpu_from_c(value: Any, depth: int = 2) -> bool:
    """Returns whether using the value can reach the GPU with no Python of a framework running."""
    kind = type(value)
    if kind in (list, tuple, dict):  # A batch or a model's parameters. The first items will tell.
        items = list(islice(value.values() if kind is dict else value, 8 if depth else 0))
        return any(reaches_gpu_from_c(item, depth - 1) for item in items)
    if issubclass(kind, ModuleType):
        return package_of(vars(value).get("__name__")) in _COMPILED
    package = package_of(kind.__module__)
    if package == "torch":
        return kind.__name__ in ("Tensor", "Parameter") and bool(value.is_cuda)
    return package in _COMPILED or (package, kind.__name__) == ("tensorflow", "EagerTensor")
