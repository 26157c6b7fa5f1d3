"""Transfers PyTorch's modules and optimizers. One that holds a GPU's tensors is parked whole."""

import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tfalloc_magic.frameworks.torch import _compat as compat
from tfalloc_magic.frameworks.torch import tensors
from tfalloc_magic.transfer.records import FROZEN, NEEDS_FRAMEWORK, Label, Reduction, StandIn
from tfalloc_magic.transfer.reducers import instances


def reduce(obj: Any) -> Reduction | None:
    """Returns the reduction of a module, an optimizer or a function of TorchScript."""
    if isinstance(obj, torch.jit.ScriptFunction):
        flags = FROZEN | NEEDS_FRAMEWORK  # A trace may hold a GPU's tensors as constants.
        return Reduction(_load_function, (_saved(obj),), flags=flags, label=Label("ScriptFunction"))
    if isinstance(obj, torch.jit.ScriptModule):
        return _reduce_script(obj)
    if isinstance(obj, torch.nn.Module):
        return _parked_with(_tensors_of(obj).values(), obj, _reduce_module(obj))
    if isinstance(obj, torch.optim.Optimizer) and instances.is_transparent(type(obj)):
        # Its own pickling drops its hooks, a subclass's attributes and a scheduler's wrapper.
        reduction = instances.reduce_structure(obj)._replace(fill=_fill_optimizer)
        groups = (group["params"] for group in vars(obj).get("param_groups", ()))
        return _parked_with(itertools.chain.from_iterable(groups), obj, reduction)
    return None


def _tensors_of(module: Any) -> dict[str, Any]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for each in named for name, tensor in each(remove_duplicate=False)}


def _parked_with(parts: Iterable[Any], obj: Any, reduction: Reduction) -> Reduction:
    """Marks the reduction to be parked, if one of these tensors is on a GPU."""
    if not any(issubclass(type(part), StandIn) or tensors.is_on_gpu(part) for part in parts):
        return reduction
    # With another head, the object that the kernel has is replaced, and not updated on the GPU.
    head = {"make": _make_on_gpu, "args": (reduction.make, *reduction.args)}
    return reduction._replace(**head, flags=NEEDS_FRAMEWORK, label=Label(type(obj).__name__))  # type: ignore[arg-type]


def _make_on_gpu(make: Callable[..., Any], *args: Any) -> Any:
    return make(*args)


def _reduce_module(module: Any) -> Reduction:
    """Reduces a module as it pickles itself, but with the result of its `compile` method."""
    reduction = instances.reduce(module)
    if (call := vars(module).get(compat.COMPILED_CALL)) is None or reduction.fill is None:
        return reduction
    return reduction._replace(fill=_fill_compiled, state=(reduction.fill, reduction.state, call))


def _fill_compiled(module: Any, state: tuple[Any, Any, Any]) -> None:
    fill, own_state, vars(module)[compat.COMPILED_CALL] = state
    fill(module, own_state)


def _fill_optimizer(optimizer: Any, state: Any) -> None:
    instances.fill_structure(optimizer, state)
    compat.INSTALL_STEP_HOOKS(optimizer)()  # The first of its class in a process does this.


def _saved(script: Any) -> bytes:
    file = io.BytesIO()
    torch.jit.save(script, file)
    return file.getvalue()


def _load_function(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


def _reduce_script(module: Any) -> Reduction:
    """Reduces a module of TorchScript to its saved form, and the tensors that others may hold."""
    args, label = (_saved(module),), Label("ScriptModule")
    return Reduction(_load_function, args, _share, _tensors_of(module), NEEDS_FRAMEWORK, label)


def _share(module: Any, named: dict[str, Any]) -> None:
    """Gives a loaded module the very tensors that its optimizer has, in place of its copies."""
    for path, tensor in named.items():
        *parents, name = path.split(".")
        owner = module
        for parent in parents:
            owner = getattr(owner, parent)
        setattr(owner, name, tensor)
