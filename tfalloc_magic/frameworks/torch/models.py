"""Transfers PyTorch's modules and optimizers. One that holds a GPU's tensors is parked whole."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tfalloc_magic.frameworks.torch import _compat as compat
from tfalloc_magic.frameworks.torch import tensors
from tfalloc_magic.transfer.records import FROZEN, NEEDS_FRAMEWORK, Label, Reduction
from tfalloc_magic.transfer.reducers import instances


def reduce(obj: Any) -> Reduction | None:
    """Returns the reduction of a module, an optimizer or a function of TorchScript."""
    if isinstance(obj, torch.jit.ScriptFunction):
        flags = FROZEN | NEEDS_FRAMEWORK  # A trace may hold a GPU's tensors as constants.
        return Reduction(_load_function, (_saved(obj),), flags=flags, label=Label("ScriptFunction"))
    if isinstance(obj, torch.jit.ScriptModule):
        return _reduce_script(obj)
    if isinstance(obj, torch.nn.Module):
        on_gpu = _any_on_gpu(_tensors_of(obj).values())
        if on_gpu or vars(obj).get(compat.COMPILED_CALL) or _is_parametrized(obj):
            return _parked(obj, _reduce_module(obj)) if on_gpu else _reduce_module(obj)
    if isinstance(obj, torch.optim.Optimizer) and instances.is_transparent(type(obj)):
        # Its own pickling drops its hooks, a subclass's attributes and a scheduler's wrapper.
        reduction = instances.reduce_structure(obj)._replace(fill=_fill_optimizer)
        groups = (group["params"] for group in vars(obj).get("param_groups", ()))
        return _parked(obj, reduction) if any(map(_any_on_gpu, groups)) else reduction
    return None


def _tensors_of(module: Any) -> dict[str, Any]:
    lists = torch.nn.Module.named_parameters, torch.nn.Module.named_buffers  # Past any override.
    return dict(pair for each in lists for pair in each(module, remove_duplicate=False))


def _any_on_gpu(parts: Iterable[Any]) -> bool:
    """Returns whether a tensor is on a GPU. So was one that is parked, or could not arrive."""
    return any(not issubclass(type(p), torch.Tensor) or tensors.is_on_gpu(p) for p in parts)


def _parked(obj: Any, reduction: Reduction) -> Reduction:
    """Marks a reduction to be parked.

    It gets another head, so that an object which the kernel has on the CPU is replaced by a parked
    one. An update in place would take the kernel to the GPU.
    """
    args, label = (reduction.make, *reduction.args), Label(type(obj).__name__)
    return reduction._replace(make=_make_on_gpu, args=args, flags=NEEDS_FRAMEWORK, label=label)


def _make_on_gpu(make: Callable[..., Any], *args: Any) -> Any:
    return make(*args)


def _is_parametrized(module: Any) -> bool:
    return bool(torch.nn.utils.parametrize.is_parametrized(module))


def _reduce_module(module: Any) -> Reduction:
    """Reduces a module as it pickles itself, but with the result of its `compile` method."""
    if _is_parametrized(module):  # It refuses to be pickled, since its class is made for it.
        return instances.reduce_structure(module)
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
