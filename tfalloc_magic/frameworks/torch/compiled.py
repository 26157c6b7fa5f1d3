"""Transfers what `torch.compile` returns, as the call that made it. Each process compiles anew."""

from importlib import import_module
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.private_names import Member
from tfalloc_magic.transfer.records import FROZEN, NEEDS_FRAMEWORK, Label, Reduction

_RECIPE = "_tfalloc_compiled"


def _record(original: Any, model: Any = None, **options: Any) -> Any:
    """Wraps `torch.compile`, whose result does not keep its options."""
    if model is None:  # As a decorator with options, it calls `torch.compile` again.
        return original(**options)
    result = original(model, **options)
    if result is not model and not isinstance(result, type):
        # With the id, since `functools.wraps` copies attributes to a function around this one.
        vars(result)[_RECIPE] = id(result), model, options
    return result


FEATURE = patches.Feature(
    "what torch.compile returns may not pass between workers",
    [patches.around(Member("torch", "compile"), _record, "model")],
)


def reduce(obj: Any) -> Reduction | None:
    """Returns the reduction of a compiled function or model."""
    identity, model, options = getattr(obj, "__dict__", {}).get(_RECIPE, (None, None, None))
    if identity != id(obj):
        return None
    label = Label(f"compiled {getattr(model, '__name__', type(model).__name__)}")
    return Reduction(_compile, (model, dict(options)), flags=FROZEN | NEEDS_FRAMEWORK, label=label)


def _compile(model: Any, options: dict[str, Any]) -> Any:
    return import_module("torch").compile(model, **options)
