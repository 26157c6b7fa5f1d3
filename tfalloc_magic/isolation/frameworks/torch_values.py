"""Transfers PyTorch's tensors, modules and optimizers.

A tensor goes as a view of its storage, which is a record of its own. PyTorch's own pickling would
copy a storage once for each view of it, and drop gradients and hooks. A module or an optimizer that
holds a GPU's tensors is parked whole.
"""

import functools
import io
from collections.abc import Callable, Iterable
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from tfalloc_magic.isolation.values import instances
from tfalloc_magic.isolation.values.records import (
    ARRAY,
    FROZEN,
    NEEDS_FRAMEWORK,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.system.private_names import Attribute

INSTALL_STEP_HOOKS = Attribute("Optimizer", "_patch_step_function")
COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `Module.compile` keeps its result."""
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""The dicts of a tensor's hooks, to which their handles refer. Setting one puts it in force."""


# Tensors, storages and generators.

_CUT_OFF = (
    "This tensor was computed in another process, and its graph stayed there. Call backward() in "
    "the cell that computes it, or run both cells with `%%tf_isolated keep`."
)


def is_on_gpu(obj: Any) -> bool:
    """Returns whether a tensor, storage or generator belongs to a GPU."""
    return bool(obj.device.type == "cuda")


def reduce_tensor(obj: Any) -> Reduction | None:
    """Returns the reduction of a tensor, a storage or a generator."""
    if isinstance(obj, torch.Tensor):
        # Asking any other kind for its size may raise, as a lazy module's parameter does.
        size = f"{tuple(obj.size())} " if _is_plain(obj) else ""
        label = Label(type(obj).__name__, f"{size}on {obj.device}", False)
        reduction = _reduce_view(obj) if _is_plain(obj) else instances.reduce_by_protocol(obj)
    elif type(obj) is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
        label, reduction = Label("storage"), _reduce_storage(obj)
    elif type(obj) is torch.Generator:
        label, reduction = Label("Generator"), _reduce_generator(obj)
    elif type(obj) in (torch.dtype, torch.device, torch.Size):
        return instances.reduce_by_protocol(obj)._replace(flags=FROZEN)
    else:
        return None
    parked = NEEDS_FRAMEWORK if is_on_gpu(obj) else 0
    return reduction._replace(flags=reduction.flags | parked, label=label)


def _checked(device: str) -> Any:
    """Returns the device with this name, if this process has it."""
    found = torch.device(device)
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise NotTransferable(f"it is on {device}, which this process was not given")
    return found


def _as_bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _reduce_storage(storage: Any) -> Reduction:
    data = _as_bytes(storage).cpu()
    # `numpy()` would mark the storage as one that can never be resized.
    values = np.from_dlpack(data) if data.numel() else np.empty(0, np.uint8)
    return Reduction(_make_storage, (PickleBuffer(values), str(storage.device)), flags=ARRAY)


def _make_storage(buffer: memoryview, device: str) -> Any:
    data = torch.empty(buffer.nbytes, dtype=torch.uint8, device=_checked(device))
    if buffer.nbytes:
        values = np.frombuffer(buffer, np.uint8)
        data.copy_(torch.from_numpy(values if values.flags.writeable else values.copy()))
    return data.untyped_storage()


def _is_plain(tensor: Any) -> bool:
    """Returns whether a storage, a shape and strides describe the tensor in full."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def _reduce_view(tensor: Any) -> Reduction:
    storage = tensor.untyped_storage()
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    geometry = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    kind = "result" if tensor.grad_fn else type(tensor).__name__
    dtype = str(tensor.dtype).removeprefix("torch.")
    hooks = {name: getattr(tensor, name, None) for name in GRADIENT_HOOKS}
    # Only C++ may hold a storage or a gradient. With one reference from here, the encoder would
    # take it for a temporary that nothing shares, and copy it.
    state = tensor.requires_grad, gradient, dict(vars(tensor)), hooks, (storage, gradient)
    return Reduction(_make_view, (kind, storage, dtype, geometry), _fill_view, state)


def _make_view(kind: str, storage: Any, dtype: str, geometry: tuple[Any, ...]) -> Any:
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
        tensor.set_(storage, *geometry)
        if kind == "result":  # As a leaf, it would let `backward` do nothing in silence.
            return _CutOff.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])
        return torch.nn.Parameter(tensor, requires_grad=False) if kind == "Parameter" else tensor


def _fill_view(tensor: Any, state: tuple[Any, ...]) -> None:
    requires_grad, gradient, attributes, hooks, _ = state
    vars(tensor).clear()
    vars(tensor).update(attributes)
    if not tensor.is_leaf:
        if gradient is not None:
            tensor.retain_grad()
            tensor.grad = gradient
        return
    tensor.grad = gradient
    for name, table in hooks.items():
        if isinstance(table, dict | None) and getattr(tensor, name, None) is not table:
            setattr(tensor, name, table)
    tensor.requires_grad_(requires_grad)


class _CutOff(torch.autograd.Function):  # type: ignore[misc]
    """Stands in for the graph that a tensor has left behind."""

    @staticmethod
    def forward(context: Any, anchor: Any, results: list[Any]) -> Any:
        return results[0]

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise RuntimeError(_CUT_OFF)


def _reduce_generator(generator: Any) -> Reduction:
    state = bytes(generator.get_state().tolist())
    return Reduction(_make_generator, (str(generator.device),), _fill_generator, state)


def _make_generator(device: str) -> Any:
    return torch.Generator(_checked(device))


def _fill_generator(generator: Any, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


# Modules and optimizers.


def reduce_model(obj: Any) -> Reduction | None:
    """Returns the reduction of a module, an optimizer or a function of TorchScript."""
    if isinstance(obj, torch.jit.ScriptFunction):
        flags = FROZEN | NEEDS_FRAMEWORK  # A trace may hold a GPU's tensors as constants.
        return Reduction(_load_function, (_saved(obj),), flags=flags, label=Label("ScriptFunction"))
    if isinstance(obj, torch.jit.ScriptModule):
        return _reduce_script(obj)
    if isinstance(obj, torch.nn.Module):
        on_gpu = _any_on_gpu(_tensors_of(obj).values())
        if on_gpu or vars(obj).get(COMPILED_CALL) or _is_parametrized(obj):
            return _parked(obj, _reduce_module(obj)) if on_gpu else _reduce_module(obj)
    if isinstance(obj, torch.optim.Optimizer) and instances.is_transparent(type(obj)):
        # Pickling drops an optimizer's hooks, a subclass's attributes and a scheduler's wrapper.
        reduction = instances.reduce_structure(obj)._replace(fill=_fill_optimizer)
        groups = (group["params"] for group in vars(obj).get("param_groups", ()))
        return _parked(obj, reduction) if any(map(_any_on_gpu, groups)) else reduction
    return None


def _tensors_of(module: Any) -> dict[str, Any]:
    lists = torch.nn.Module.named_parameters, torch.nn.Module.named_buffers  # Past any override.
    return dict(pair for each in lists for pair in each(module, remove_duplicate=False))


def _any_on_gpu(parts: Iterable[Any]) -> bool:
    """Returns whether a tensor is on a GPU. So was one that is parked, or could not arrive."""
    return any(not issubclass(type(p), torch.Tensor) or is_on_gpu(p) for p in parts)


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
    if _is_parametrized(module):  # Such a module has a class of its own, and refuses pickling.
        return instances.reduce_structure(module)
    reduction = instances.reduce(module)
    if (call := vars(module).get(COMPILED_CALL)) is None or reduction.fill is None:
        return reduction
    return reduction._replace(fill=_fill_compiled, state=(reduction.fill, reduction.state, call))


def _fill_compiled(module: Any, state: tuple[Any, Any, Any]) -> None:
    fill, own_state, vars(module)[COMPILED_CALL] = state
    fill(module, own_state)


def _fill_optimizer(optimizer: Any, state: Any) -> None:
    instances.fill_structure(optimizer, state)
    INSTALL_STEP_HOOKS(optimizer)()  # The first of its class in a process does this.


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
        setattr(functools.reduce(getattr, parents, module), name, tensor)
