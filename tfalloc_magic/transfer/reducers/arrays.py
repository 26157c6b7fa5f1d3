"""Transfers NumPy arrays: their memory goes outside the pickle, and views stay views."""

import math
import mmap
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pickle import PickleBuffer
from typing import Any

import numpy as np

from tfalloc_magic.transfer.records import (
    ARRAY,
    FROZEN,
    SCATTERED,
    TENSOR,
    Reduction,
    package_of,
    per_class,
)
from tfalloc_magic.transfer.reducers import instances
from tfalloc_magic.transfer.wire import mappings
from tfalloc_magic.transfer.wire.buffers import LARGE

Array = np.ndarray[Any, Any]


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


def _bytes_of(dense: Array) -> Array:
    """Returns an array's memory as bytes. The buffer protocol refuses datetime64 and bfloat16."""
    return np.asarray(dense).reshape(-1, order="A").view(np.uint8)


def reduce(array: Array) -> Reduction:
    """Reduces any array. Those that hold Python objects go as lists of their items."""
    if isinstance(array, HostTensor):
        return reduce_tensor(np.asarray(array), dict(vars(array)))
    if isinstance(array, np.memmap) and (mapped := _reduce_memmap(array)):
        return mapped
    cls, plain = type(array), np.asarray(array)
    attributes = dict(getattr(array, "__dict__", ()))
    if cls is np.memmap:  # It has no file to open again, so it becomes a plain copy.
        cls, attributes = np.ndarray, {}
    elif cls is not np.ndarray and _has_own_pickling(cls):
        return instances.reduce_by_protocol(array)
    elif cls is not np.ndarray and may_be_view(plain):
        return _reduce_subclass(array, attributes)
    if plain.dtype.hasobject or not plain.dtype.itemsize:
        state = plain.reshape(-1).tolist(), attributes, plain.flags.writeable
        return Reduction(_make_empty, (cls, plain.dtype, plain.shape), _fill_objects, state)
    dense = plain if _is_dense(plain) else np.ascontiguousarray(plain)
    order = "C" if dense.flags.c_contiguous else "F"
    dtype = plain.dtype.char if plain.dtype.isbuiltin == 1 else plain.dtype  # Quicker to pickle.
    args = cls, PickleBuffer(_bytes_of(dense)), dtype, plain.shape, order
    flags = ARRAY | (0 if dense is plain else SCATTERED)
    return Reduction(_make, args, _fill, (attributes, plain.flags.writeable), flags)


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


def _reduce_subclass(array: Array, attributes: dict[str, Any]) -> Reduction:
    """Reduces an instance of a subclass to a plain array, which can be a view like any other."""
    plain, known = np.asarray(array), _plain_views.get(id(array))
    if known is not None and known.__array_interface__ == plain.__array_interface__:
        plain = known
    _plain_views[id(array)] = plain
    # With only one reference, `plain` would be taken for a temporary, and lose its identity.
    return Reduction(_make_subclass, (type(array), plain), _fill_subclass, (attributes, plain))


def _make_subclass(cls: Any, plain: Array) -> Any:
    array = plain.view(cls)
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


def _make(cls: type, buffer: memoryview, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """Builds an array on the buffer that has arrived, without a copy if that is large."""
    array: Array = np.ndarray(shape, dtype, buffer, order=order)
    if buffer.nbytes < LARGE:
        array = array.copy(order)  # So that it owns its memory, and can be resized.
    return array if cls is np.ndarray else array.view(cls)


def _fill(array: Array, state: tuple[dict[str, Any], bool]) -> None:
    attributes, writeable = state
    if attributes:
        vars(array).update(attributes)
    if array.flags.writeable != writeable:
        array.flags.writeable = writeable


def copy_into(old: Array, new: Array) -> None:
    """Overwrites an array's content, and leaves it writeable for `_fill` to decide."""
    if not old.flags.writeable:
        old.flags.writeable = True
    is_alike = (old.dtype, old.shape, old.strides) == (new.dtype, new.shape, new.strides)
    may_move = is_alike and new.nbytes >= LARGE and _is_dense(new) and not new.dtype.hasobject
    if not (may_move and mappings.move_pages(_bytes_of(new).data, _bytes_of(old).data)):
        np.copyto(np.asarray(old), np.asarray(new))


def _make_empty(cls: type, dtype: Any, shape: tuple[int, ...]) -> Any:
    array = np.empty(shape, dtype)
    return array if cls is np.ndarray else array.view(cls)


def _fill_objects(array: Array, state: tuple[list[Any], dict[str, Any], bool]) -> None:
    items, attributes, writeable = state
    if array.dtype == object:
        copy_into(array, np.fromiter(items, object, len(items)).reshape(array.shape))
    else:
        copy_into(array, np.array(items, array.dtype).reshape(array.shape))
    _fill(array, (attributes, writeable))


def root_of(array: Array) -> Array:
    """Returns the array at the end of a chain of views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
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


def reduce_view(array: Array, anchor: Array) -> Reduction:
    """Reduces an array to its position in the memory of `anchor`."""
    layout = array.shape, array.dtype, _start(array) - _start(anchor), array.strides
    args = anchor, type(array), layout, array.flags.writeable
    return Reduction(_make_view, args, flags=FROZEN)


def _make_view(anchor: Array, cls: type, layout: tuple[Any, ...], writeable: bool) -> Any:
    shape, dtype, offset, strides = layout
    view: Array = np.ndarray(shape, dtype, _bytes_of(anchor), offset, strides)
    if not writeable:
        view.flags.writeable = False
    if cls is np.memmap:
        view = view.view(cls)
        vars(view).update(vars(anchor))
    return view


def may_be_view(obj: object) -> bool:
    """Tells whether an object is an array that can be rebuilt on another's memory."""
    return type(obj) is np.ndarray and obj.size > 0 and not obj.dtype.hasobject


def _bounds(array: Array) -> tuple[int, int]:
    """Returns the lowest address that an array uses, and the one past its highest."""
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = _start(array) + sum(step for step in steps if step < 0)
    return low, low + sum(map(abs, steps)) + array.itemsize


def choose_anchors(new: Iterable[Array], shared: Iterable[Array]) -> dict[int, Array]:
    """Returns, by the id of each new array that must stay a view, the array that it is on.

    `shared` are the arrays that the other end already has. A slice that shares memory with no other
    array in sight is transferred alone, without the rest of its base.
    """
    groups: dict[int, list[tuple[bool, Array]]] = defaultdict(list)
    for array in new:
        groups[id(root_of(array))].append((True, array))
    for array in shared:
        if id(root_of(array)) in groups:
            groups[id(root_of(array))].append((False, array))
    anchors: dict[int, Array] = {}
    for group in groups.values():
        if len(group) > 1:
            anchors.update(_anchors_in(group))
    return anchors


def _anchors_in(group: list[tuple[bool, Array]]) -> dict[int, Array]:
    """Chooses anchors among (is new, array) pairs with one base, in order of address."""

    def order(member: tuple[bool, Array]) -> tuple[Any, ...]:
        is_new, array = member
        low, high = _bounds(array)
        return low, -high, is_new, not _is_dense(array), not array.flags.writeable

    root, anchors = root_of(group[0][1]), {}
    root_serves = _is_dense(root) and may_be_view(root) and all(is_new for is_new, _ in group)
    widest, reach = root, 0  # The array that ends last so far, and the address of its end.
    for is_new, array in sorted(group, key=order):
        low, high = _bounds(array)
        if high <= reach and _is_dense(widest) and widest.flags.writeable >= array.flags.writeable:
            if is_new:
                anchors[id(array)] = widest
        elif low < reach and root_serves and _overlap(widest, array):
            # Neither contains the other, so only their base can keep them on the same memory.
            return {id(member): root for _, member in group if member is not root}
        elif high > reach:
            widest, reach = array, high
    return anchors


def _overlap(first: Array, second: Array) -> bool:
    return bool(np.may_share_memory(first, second, max_work=10_000))
