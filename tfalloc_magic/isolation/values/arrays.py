"""Transfers NumPy arrays: their memory goes outside the pickle, and views stay views."""

import array as std_array
import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tfalloc_magic.isolation.values import buffers, instances, plugins
from tfalloc_magic.isolation.values.buffers import LARGE
from tfalloc_magic.isolation.values.records import (
    ARRAY,
    FROZEN,
    SCATTERED,
    TENSOR,
    Reduction,
    per_class,
)
from tfalloc_magic.system.imports import package_of

Array = np.ndarray[Any, Any]
_BUFFERS = (bytearray, std_array.array)
_ON_A_BASE = (np.ndarray, np.void)
_WIDEST_GAPS = 16
"""A slice keeps its exact strides if they span up to this many times its size."""


class _Shape(tuple[int, ...]):
    """An array's shape that also has the most used members of a tensor's."""

    __slots__ = ()

    def as_list(self) -> list[int]:
        """Returns the sizes as a list."""
        return list(self)

    def num_elements(self) -> int:
        """Returns the product of the sizes."""
        return math.prod(self)

    rank = ndims = property(len)

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


class HostTensor(np.ndarray):
    """A tensor in a process without its framework. The next worker sees a tensor again."""

    def numpy(self) -> Any:
        """Returns a copy as an array, or as a number for a scalar, as a tensor does."""
        return np.array(self)[()] if self.ndim == 0 else np.array(self)

    @property
    def shape(self) -> _Shape:
        """The size of each dimension."""
        return _Shape(super().shape)

    @shape.setter
    def shape(self, sizes: Any) -> None:  # NumPy does this to its own copies.
        vars(np.ndarray)["shape"].__set__(self, sizes)

    def _not_in_place(self, other: Any) -> Any:
        """Makes `total += x` bind a new object, since a tensor never changes."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _not_in_place
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _not_in_place

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if isinstance(item, np.ndarray) else np.array(item, self.dtype).view(type(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # A reduction gives a number, as on any array. Arithmetic on a scalar tensor does not.
        return array[()] if array.ndim == 0 and self.ndim else array.view(type(self))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        return np.asarray(result) if isinstance(result, HostTensor) else result  # As for a tensor.

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __hash__(self) -> int:  # type: ignore[override]
        if self.ndim:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)  # The user's pickles must not need us.


def _is_dense(array: Array) -> bool:
    return bool(array.flags.c_contiguous or array.flags.f_contiguous)


def _memory_of(array: Array) -> Array:
    """Returns the bytes under an array. The buffer protocol refuses datetime64 and bfloat16."""
    array = np.asarray(array)
    if _is_dense(array):
        return array.reshape(-1, order="A").view(np.uint8)
    lowest = array[tuple(slice(-1, None) if step < 0 else slice(1) for step in array.strides)]
    low, high = _bounds(array)
    return as_strided(lowest.reshape(1).view(np.uint8), (high - low,), (1,))


def reduce(array: Array) -> Reduction:
    """Reduces any array. Those that hold Python objects go as lists of their items."""
    if isinstance(array, HostTensor):
        return reduce_tensor(np.asarray(array), dict(vars(array)))
    if isinstance(array, np.memmap) and (mapped := _reduce_memmap(array)):
        return mapped
    cls, plain = type(array), np.asarray(array)
    if cls not in (np.ndarray, np.memmap):  # With no file to open again, a memmap is a plain copy.
        is_special = _has_own_pickling(cls)
        return instances.reduce_by_protocol(array) if is_special else reduce_subclass(array)
    if plain.dtype.hasobject or not plain.dtype.itemsize:
        args = plain.shape, plain.dtype, "F" if np.isfortran(plain) else "C"
        state = plain.reshape(-1).tolist(), plain.flags.writeable
        return Reduction(np.empty, args, _fill_objects, state)
    strides, flags, (low, high) = plain.strides, ARRAY, _bounds(plain)
    if _is_dense(plain) or high - low <= plain.nbytes:  # Its items may overlap, as in a broadcast.
        data = _memory_of(plain)
    else:  # The gaps are not sent, and the widest are not made again either.
        data = _memory_of(np.ascontiguousarray(plain))
        if high - low > _WIDEST_GAPS * plain.nbytes + (64 << 10):
            steps = np.empty_like(plain, order="K").strides
            strides = tuple(2 * int(np.sign(a)) * b for a, b in zip(strides, steps, strict=True))
            flags |= SCATTERED
    dtype = plain.dtype.char if plain.dtype.isbuiltin == 1 else plain.dtype  # Quicker to pickle.
    head = PickleBuffer(data), plain.shape, dtype, strides, data.nbytes < high - low
    return Reduction(_make, head, _set_writeable, plain.flags.writeable, flags)


@per_class
def _has_own_pickling(cls: type) -> bool:
    """Tells whether a subclass says how it is pickled. Most of NumPy's hold only attributes."""
    return cls.__name__ == "MaskedConstant" or any(
        hook in vars(parent)
        for parent in cls.__mro__[:-1]
        if package_of(parent.__module__) != "numpy"
        for hook in ("__reduce__", "__reduce_ex__", "__setstate__")
    )


# By the id of an instance of a subclass: the plain array on its memory, while a link has that.
_plain_views: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


def reduce_subclass(array: Any) -> Reduction:
    """Reduces a subclass's instance or a row to a plain array, which is a view like any other."""
    attributes = dict(getattr(array, "__dict__", ()))
    plain, known = np.asarray(array), _plain_views.get(id(array))
    if known is not None and known.__array_interface__ == plain.__array_interface__:
        plain = known
    _plain_views[id(array)] = plain
    # With only one reference, `plain` would be taken for a temporary, and lose its identity.
    return Reduction(_make_subclass, (type(array), plain), _fill_subclass, (attributes, plain))


def is_row(obj: Any) -> bool:
    """Tells whether an object is an item of a structured array: the one scalar that is a view."""
    return issubclass(type(obj), np.void) and obj.base is not None and not obj.dtype.hasobject


def _make_subclass(cls: Any, plain: Array) -> Any:
    array = plain[()] if issubclass(cls, np.void) else plain.view(cls)
    _plain_views[id(array)] = plain
    return array


def _fill_subclass(array: Array, state: tuple[dict[str, Any], Array]) -> None:
    if hasattr(array, "__dict__"):
        vars(array).clear()
        vars(array).update(state[0])


def reduce_tensor(values: Array, attributes: dict[str, Any], flags: int = 0) -> Reduction:
    """Reduces a tensor's values. They are in the head, as a tensor is not updated in place."""
    fill = _fill_tensor if attributes else None
    return Reduction(_make_tensor, (values.view(),), fill, attributes, TENSOR | flags)


def _fill_tensor(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _make_tensor(values: Array) -> Array:
    tensor = values.view(HostTensor)
    tensor.flags.writeable = False
    return tensor


def _make(buffer: Any, shape: tuple[int, ...], dtype: Any, strides: Any, has_gaps: bool) -> Array:
    """Builds an array on the buffer that has arrived, without a copy if that is large."""
    steps = [(size - 1) * step for size, step in zip(shape, strides, strict=True) if all(shape)]
    offset, span = -sum(s for s in steps if s < 0), sum(map(abs, steps)) + np.dtype(dtype).itemsize
    memory = bytearray(span) if has_gaps else buffer
    array: Array = np.ndarray(shape, dtype, memory, offset, strides)
    if has_gaps:
        array[...] = np.ndarray(shape, dtype, buffer)
    elif buffer.nbytes < LARGE and _is_dense(array):
        array = array.copy("K")  # So that it owns its memory, and can be resized.
    return array


def _set_writeable(array: Array, writeable: bool) -> None:
    if array.flags.writeable != writeable:
        array.flags.writeable = writeable


def copy_into(old: Array, new: Array) -> None:
    """Overwrites an array's content, and leaves it writeable for its record's body to decide."""
    _set_writeable(old, True)
    is_alike = (old.dtype, old.shape, old.strides) == (new.dtype, new.shape, new.strides)
    may_move = is_alike and new.nbytes >= LARGE and _is_dense(new) and not new.dtype.hasobject
    if not (may_move and buffers.move_pages(_memory_of(new).data, _memory_of(old).data)):
        np.copyto(np.asarray(old), np.asarray(new))


def _fill_objects(array: Array, state: tuple[list[Any], bool]) -> None:
    items, writeable = state
    if array.dtype == object:
        copy_into(array, np.fromiter(items, object, len(items)).reshape(array.shape))
    else:
        copy_into(array, np.array(items, array.dtype).reshape(array.shape))
    _set_writeable(array, writeable)


def root_of(array: Array) -> Array:
    """Returns the array at the end of a chain of views."""
    # `as_strided` puts an object of its own between the two.
    while isinstance(base := array.base, _ON_A_BASE) or type(base).__name__ == "DummyArray":
        array = base  # type: ignore[assignment]
    return array


def _reduce_memmap(array: np.memmap[Any, Any]) -> Reduction | None:
    """Reduces a mapped file to its name, since it may be larger than memory."""
    root = root_of(array)
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)):
        return None
    # In mode "c", changes are not written to the file.
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return None
    if root is not array:
        return reduce_view(array, root)
    # "w+" would empty the file.
    mode, order = "r" if root.mode == "r" else "r+", "C" if root.flags.c_contiguous else "F"
    args = os.fspath(root.filename), root.dtype, mode, root.offset, root.shape, order
    return Reduction(np.memmap, args, flags=FROZEN)


def _start(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def reduce_view(array: Array, anchor: Any) -> Reduction:
    """Reduces an array to its position in the memory of `anchor`."""
    layout = array.shape, array.dtype, _start(array) - _bounds(window(anchor))[0], array.strides
    args = anchor, type(array), layout, array.flags.writeable
    return Reduction(_make_view, args, flags=FROZEN)


def reduce_on(obj: Any, anchor: Any) -> Reduction:
    """Reduces an array, or a framework's object, that is to remain on the memory of `anchor`."""
    view = reduce_view(window(obj), anchor)
    if plugin := plugins.owner(type(obj)):
        return view._replace(make=_make_on_view, args=(plugin.on_bytes, *view.args))
    return view


def _make_on_view(make: Callable[[Array], Any], *args: Any) -> Any:
    return make(_make_view(*args))


def _make_view(anchor: Any, cls: type, layout: tuple[Any, ...], writeable: bool) -> Any:
    shape, dtype, offset, strides = layout
    if dtype.hasobject:  # NumPy makes these on no buffer.
        view = as_strided(anchor.reshape(-1, order="A")[offset // dtype.itemsize :], shape, strides)
    else:
        view = np.ndarray(shape, dtype, _memory_of(window(anchor)), offset, strides)
    if not writeable:
        view.flags.writeable = False
    if cls is np.memmap:
        view = view.view(cls)
        vars(view).update(vars(anchor))
    return view


def window(obj: Any) -> Any:
    """Returns an array on the memory of an object that `may_share`."""
    if plugin := plugins.owner(type(obj)):
        return plugin.as_bytes(obj)
    return np.frombuffer(obj, np.uint8) if type(obj) in _BUFFERS else obj


def may_be_view(obj: Any) -> bool:
    """Tells whether an object is an array that can be rebuilt on another's memory."""
    return (
        type(obj) is np.ndarray
        and obj.size > 0
        and (obj.dtype == object or not obj.dtype.hasobject)
    )


def may_share(obj: Any) -> bool:
    """Tells whether an object can be a view, or the anchor of one."""
    if plugin := plugins.owner(type(obj)):
        return plugin.may_share(obj)
    return bool(obj) if type(obj) in _BUFFERS else may_be_view(obj)


def _bounds(array: Array) -> tuple[int, int]:
    """Returns the lowest address that an array uses, and the one past its highest."""
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = _start(array) + sum(step for step in steps if step < 0)
    return low, low + sum(map(abs, steps)) + array.itemsize


class _Sharer(NamedTuple):
    """An object that `may_share`."""

    obj: Any
    array: Array
    """The object's `window`."""
    is_new: bool
    """Whether the object is yet to be made at the other end, and can be made as a view."""


def choose_anchors(new: Iterable[Any], shared: Iterable[Any]) -> dict[int, Any]:
    """Returns, by the id of each new object that must stay a view, the object that it is on.

    `shared` are those that the other end already has. A slice that shares memory with no other
    object in sight is transferred alone, without the rest of its base.
    """
    sharers = [_Sharer(obj, window(obj), type(obj) not in _BUFFERS) for obj in new]
    sharers += [_Sharer(obj, window(obj), False) for obj in shared]
    by_base: dict[int, list[_Sharer]] = defaultdict(list)
    for sharer in sharers:
        by_base[id(root_of(sharer.array))].append(sharer)
    groups = list(by_base.values())
    if any(sharer.obj is not sharer.array for sharer in sharers):
        groups = _joined_by_address(groups)
    anchors: dict[int, Any] = {}
    for group in groups:
        if len(group) > 1 and any(sharer.is_new for sharer in group):
            anchors.update(_anchors_in(group))
    return anchors


def _joined_by_address(groups: list[list[_Sharer]]) -> list[list[_Sharer]]:
    """Joins the groups whose bases overlap, as a tensor does not show what array it is on."""
    spans = [(*_bounds(root_of(group[0].array)), group) for group in groups]
    joined: list[list[_Sharer]] = []
    reach = 0
    for low, high, group in sorted(spans, key=lambda span: (span[0], -span[1])):
        if low >= reach:
            joined.append([])
        joined[-1] += group
        reach = max(reach, high)
    return joined


def _anchors_in(group: list[_Sharer]) -> dict[int, Any]:
    """Chooses anchors among objects on one block of memory, in order of address."""

    def order(sharer: _Sharer) -> tuple[Any, ...]:
        obj, array, is_new = sharer
        low, high = _bounds(array)
        # As a tensor's anchor, an array can be built without the framework.
        return low, -high, is_new, not _is_dense(array), not array.flags.writeable, obj is not array

    root, anchors = root_of(group[0].array), {}
    is_one_base = all(sharer.is_new and root_of(sharer.array) is root for sharer in group)
    root_serves = is_one_base and _is_dense(root) and may_be_view(root)
    widest, reach = group[0], 0  # The object that ends last so far, and the address of its end.
    for sharer in sorted(group, key=order):
        array, (low, high) = sharer.array, _bounds(sharer.array)
        is_root = widest.array is root and not root.dtype.hasobject
        covers = high <= reach and (is_root or _is_dense(widest.array))
        if covers and widest.array.flags.writeable >= array.flags.writeable:
            if sharer.is_new:
                anchors[id(sharer.obj)] = widest.obj
        elif low < reach and root_serves and _overlap(widest.array, array):
            # Neither contains the other, so only their base can keep them on the same memory.
            return {id(other.obj): root for other in group if other.obj is not root}
        elif high > reach:
            widest, reach = sharer, high
    return anchors


def _overlap(first: Array, second: Array) -> bool:
    return bool(np.may_share_memory(first, second, max_work=10_000))
