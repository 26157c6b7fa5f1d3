"""Measures TensorFlow's eager tensors and variables: how large each is, and where on a GPU."""

import ctypes
import math
import sys
from contextlib import suppress
from typing import Any

from tfalloc_magic.shares.frameworks import Block
from tfalloc_magic.shares.memory.tensorflow import _compat


def memory_info(device: str) -> dict[str, int]:
    """Returns the "current" and "peak" bytes of all the tensors on a device."""
    info: dict[str, int] = sys.modules["tensorflow"].config.experimental.get_memory_info(device)
    return info


def _size(shape: Any, dtype: Any) -> int:
    is_plain = dtype.name not in ("resource", "variant", "string")
    return int(math.prod(shape) * dtype.size) if is_plain else 0


def size_of_variable(handle: Any) -> int:
    """Returns the bytes of a variable on a GPU, given its handle. For any other tensor it is 0.

    A dimension that may vary counts as 1.
    """
    if handle.dtype.name != "resource" or "GPU" not in handle.device:
        return 0
    data = _compat.HANDLE_DATA()(handle)
    if not (data and len(data.shape_and_type) == 1):
        return 0
    (value,) = data.shape_and_type
    shape = [abs(dimension.size) for dimension in value.shape.dim]
    return _size(shape, sys.modules["tensorflow"].as_dtype(value.dtype))


def read_variable(handle: Any) -> Any:
    """Returns a variable's value: its own buffer, or a copy if it has had a sparse update."""
    dtype = _compat.HANDLE_DATA()(handle).shape_and_type[0].dtype
    return sys.modules["tensorflow"].raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def blocks(value: Any, is_suspended: bool) -> list[Block]:
    """Returns the GPU memory that a value is, if that is a tensor or a variable's handle."""
    if type(value).__name__ != "EagerTensor":
        return []
    size = size_of_variable(value)
    if not size and "GPU" in value.backing_device:
        size = _size(value.shape, value.dtype)
    if size and not is_suspended:
        with suppress(Exception):  # Without an address, memory that is shared counts twice.
            before = memory_info(value.device)["current"]
            tensor = read_variable(value) if value.dtype.name == "resource" else value
            size = _size(tensor.shape, tensor.dtype)
            if memory_info(value.device)["current"] <= before:  # Or else it is a copy.
                return [Block(_address_of(tensor), size)]
    return [Block.somewhere(value, size)] if size else []


def _address_of(tensor: Any) -> int:
    """Returns where a tensor is, which is the first word of its description for DLPack."""
    capsule = sys.modules["tensorflow"].experimental.dlpack.to_dlpack(tensor)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0])
