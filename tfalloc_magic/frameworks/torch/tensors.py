"""Transfers PyTorch's tensors as views of their storage, which is a record of its own.

PyTorch's own pickling would copy a storage once for each view of it, and drop gradients and hooks.
"""

from collections import deque
from pickle import PickleBuffer
from typing import Any

import numpy as np
import torch

from tfalloc_magic.frameworks.torch import _compat as compat
from tfalloc_magic.transfer.records import (
    ARRAY,
    FROZEN,
    NEEDS_FRAMEWORK,
    Label,
    NotTransferable,
    Reduction,
)
from tfalloc_magic.transfer.reducers import instances

_CUT_OFF = (
    "This tensor was computed in another process, and its graph stayed there. Call backward() in "
    "the cell that computes it, or run both cells with `%%tf_isolated keep`."
)

# Only C++ may hold a storage or a gradient. The encoder would then take it for a temporary that
# nothing shares, and copy it. So the latest of them get a reference from here.
_shared_parts: deque[Any] = deque(maxlen=2)


def is_on_gpu(obj: Any) -> bool:
    """Returns whether a tensor, storage or generator belongs to a GPU."""
    return bool(obj.device.type == "cuda")


def reduce(obj: Any) -> Reduction | None:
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
    storage, gradient = tensor.untyped_storage(), tensor.grad if tensor.is_leaf else None
    _shared_parts.extend([storage, gradient])
    geometry = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
    kind = "result" if tensor.grad_fn else type(tensor).__name__
    dtype = str(tensor.dtype).removeprefix("torch.")
    hooks = {
        name: list((getattr(tensor, name, None) or {}).values()) for name in compat.GRADIENT_HOOKS
    }
    state = tensor.requires_grad, gradient, dict(vars(tensor)), hooks
    return Reduction(_make_view, (kind, storage, dtype, geometry), _fill_view, state)


def _make_view(kind: str, storage: Any, dtype: str, geometry: tuple[Any, ...]) -> Any:
    with torch.inference_mode(False):
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
        tensor.set_(storage, *geometry)
        if kind == "result":  # As a leaf, it would let `backward` do nothing in silence.
            return _CutOff.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])
        return torch.nn.Parameter(tensor, requires_grad=False) if kind == "Parameter" else tensor


def _fill_view(tensor: Any, state: tuple[bool, Any, dict[str, Any], dict[str, list[Any]]]) -> None:
    requires_grad, gradient, attributes, hooks = state
    vars(tensor).clear()
    vars(tensor).update(attributes)
    if not tensor.is_leaf:
        return
    tensor.grad = gradient
    for name, method in compat.GRADIENT_HOOKS.items():
        (getattr(tensor, name, None) or {}).clear()
        for hook in hooks[name]:
            getattr(tensor.requires_grad_(), method)(hook)  # It may have been frozen since.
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
    return Reduction(_make_generator, (str(generator.device),), set_generator, state)


def _make_generator(device: str) -> Any:
    return torch.Generator(_checked(device))


def set_generator(generator: Any, state: bytes) -> None:
    """Gives a generator the state that another one had."""
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
