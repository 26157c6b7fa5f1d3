"""Repeats in each worker the calls by which the notebook has registered its code with TensorFlow.

TensorFlow keeps such registrations in native tables, which cannot be read. So the calls are
recorded, and are transferred beside the variables.
"""

import functools
from typing import Any
from uuid import uuid4

from tfalloc_magic.frameworks.patches import Feature, around
from tfalloc_magic.imports import is_imported
from tfalloc_magic.private_names import Member
from tfalloc_magic.transfer import left_behind
from tfalloc_magic.transfer.codec import aliases
from tfalloc_magic.transfer.records import Absent, StandIn
from tfalloc_magic.transfer.reducers import modules
from tfalloc_magic.transfer.state import setup_cells

PREFIX = "a registration with TensorFlow, "
_DECORATORS = (
    "experimental.dispatch_for_api",
    "experimental.dispatch_for_unary_elementwise_apis",
    "experimental.dispatch_for_binary_elementwise_apis",
    "experimental.dispatch_for_binary_elementwise_assert_apis",
)
_FUNCTIONS = ("experimental.unregister_dispatch_for", "register_tensor_conversion_function")

_calls: dict[str, list[Any]] = {}
"""Each call, in order: the function's path, its arguments, and any function that it decorated."""
_made_here: set[str] = set()


def _record(path: str, args: Any, kwargs: Any, *decorated: Any) -> None:
    """Records a call with the notebook's code. A module or a set-up cell repeats its own."""
    functions = filter(None, map(modules.function_in, (*args, *kwargs.values(), *decorated)))
    if not setup_cells.is_running() and any(f.__module__ == "__main__" for f in functions):
        key = PREFIX + uuid4().hex[:8]
        _calls[key] = [path, args, dict(kwargs), *decorated]
        _made_here.add(key)


def _calling(path: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _record(path, args, kwargs)
    return result


def _decorating(path: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    decorator = original(*args, **kwargs)

    def decorate(function: Any) -> Any:
        # It may be a wrapper, and is what `unregister_dispatch_for` will be given.
        registered = decorator(function)
        _record(path, args, kwargs, registered)
        return registered

    return decorate


FEATURE = Feature(
    "dispatch that the notebook registers stays in its process",
    [
        around(Member("tensorflow", path), functools.partial(wrapper, path))
        for paths, wrapper in ((_DECORATORS, _decorating), (_FUNCTIONS, _calling))
        for path in paths
    ],
)


def collect() -> dict[str, list[Any]]:
    """Returns the recorded calls, for `repeat` in another process."""
    return dict(_calls)


def repeat(calls: dict[str, list[Any]]) -> None:
    """Remembers these calls, and makes those whose arguments this process has."""
    _calls.update(calls)
    for key, call in calls.items() if is_imported("tensorflow") else ():
        parts = (part for part, _ in aliases.reachable([call], modules.main_namespace()))
        if key in _made_here or any(issubclass(type(part), (StandIn, Absent)) for part in parts):
            continue
        _made_here.add(key)
        path, args, kwargs, *decorated = call
        function = modules.find("tensorflow", path)
        try:
            with setup_cells.running():  # It must not be recorded again.
                result = function(*args, **kwargs)
                for target in decorated:
                    result(target)
        except Exception as error:
            left_behind.report(
                f"The notebook's call of tf.{path} could not be repeated here ({error}). "
                f"{left_behind.SETUP_ADVICE}"
            )
