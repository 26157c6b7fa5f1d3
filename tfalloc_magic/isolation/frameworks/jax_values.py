"""Transfers JAX's arrays, keys and devices. JAX's pickling forgets where an array is."""

from typing import Any

import jax
import numpy as np

from tfalloc_magic.isolation.values import instances, modules
from tfalloc_magic.isolation.values.records import (
    FROZEN,
    NEEDS_FRAMEWORK,
    AlreadyClosed,
    Label,
    NotTransferable,
    Reduction,
)

_PARKED = FROZEN | NEEDS_FRAMEWORK


def reduce(obj: Any) -> Reduction | None:
    """Returns the reduction of an object that has a device, is one, or can be imported."""
    if isinstance(obj, jax.core.Tracer):
        raise AlreadyClosed("it was a tracer of a finished trace")
    if isinstance(obj, jax.Device):
        place = obj.platform, jax.devices(obj.platform).index(obj)
        return Reduction(_find_device, place, flags=_PARKED, label=Label("Device", str(obj)))
    if isinstance(obj, jax.sharding.Sharding | jax.sharding.Mesh):
        return instances.reduce_by_protocol(obj)._replace(flags=_PARKED)
    if isinstance(obj, jax.Array):
        label = Label("Array", f"{obj.shape} {obj.dtype}", always_true=False)
        return _reduce_array(obj)._replace(flags=_PARKED, label=label)
    # A module's own jitted function, or one such as `jax.nn.relu`, is an instance with a name.
    name = modules.name_of(obj) if callable(obj) else None
    return modules.by_name(*name) if name else None


def _find_device(platform: str, position: int) -> Any:
    try:
        return jax.devices(platform)[position]
    except (RuntimeError, IndexError):
        raise NotTransferable(
            f"it is on {platform}:{position}, which this process was not given"
        ) from None


def _reduce_array(array: Any) -> Reduction:
    if array.is_deleted():
        raise AlreadyClosed("it was donated to a jitted function, or deleted")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        # `key_impl` returns a name, or in JAX 0.4 an object that shows as `PRNGSpec('name')`.
        implementation = repr(jax.random.key_impl(array)).split("'")[1]
        return Reduction(_make_key, (jax.random.key_data(array), implementation))
    if array.weak_type:  # Only JAX's own pickling can make one of these.
        return instances.reduce_by_protocol(array)
    # An array that is not committed goes to the default device, as it did when it was made.
    sharding = array.sharding if array.committed else None
    values = np.asarray(array)
    # As bytes, since the kernel's NumPy need not know a dtype such as bfloat16.
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return Reduction(_make_array, (data, values.dtype.name, values.shape, sharding))


def _make_key(data: Any, implementation: str) -> Any:
    return jax.random.wrap_key_data(data, impl=implementation)


def _make_array(data: Any, dtype: str, shape: tuple[int, ...], sharding: Any) -> Any:
    values = data.view(np.dtype(dtype)).reshape(shape)
    if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype:
        return jax.device_put(values, sharding)
    # The array was made in that mode, and would lose its precision.
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        return jax.device_put(values, sharding)
