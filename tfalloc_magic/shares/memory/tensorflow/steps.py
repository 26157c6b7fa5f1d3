"""Makes running out of memory an ordinary error in TensorFlow: a failed step changes no variable.

A step that XLA has compiled takes over the buffers of the variables that it updates. If it then
runs out of memory, they are freed while the variables still point at them, and the model turns to
garbage. A second reference to each buffer prevents that, and lets us roll any failed step back.

That reference makes a step copy its variables, so a step gets it only until it has *proven* that it
fits: by succeeding once with inputs as large, and with as little room.
"""

import ctypes
import gc
import os
import sys
from collections import deque
from contextlib import suppress
from operator import le
from typing import Any
from weakref import WeakKeyDictionary

from tfalloc_magic.shares import variables
from tfalloc_magic.shares.limits import host_memory_free
from tfalloc_magic.shares.memory.tensorflow import _compat
from tfalloc_magic.shares.memory.tensorflow.devices import devices
from tfalloc_magic.shares.memory.tensorflow.tensors import read_variable, size_of_variable
from tfalloc_magic.shares.plan import is_out_of_memory
from tfalloc_magic.shares.process import this_process

_LARGEST_COPY = 1 / 16
"""Variables that need more of the room than this are copied to the host instead, since a second
copy on the GPU could itself make the step fail."""
_SLACK = 1 / 32
"""A proof outlasts the loss of this much of the room, or a loop that collects results would never
have one."""


class _Step:
    """What is known of one traced function."""

    def __init__(self, function: Any, inputs: list[Any]) -> None:
        read_only = set(_compat.READ_ONLY_INPUTS()(function.graph))
        sizes = {at: size_of_variable(one) for at, one in enumerate(inputs) if at not in read_only}
        self.written = [at for at, size in sizes.items() if size]
        """The positions, among its inputs, of the GPU's variables that it may update."""
        self.size = sum(sizes.values())
        self.proofs: deque[list[int]] = deque(maxlen=32)
        """The demands that it has met. See `_demand`."""

    def is_proven(self, demand: list[int]) -> bool:
        return any(len(p) == len(demand) and all(map(le, demand, p)) for p in self.proofs)


_steps: WeakKeyDictionary[Any, _Step] = WeakKeyDictionary()


def _demand(room: int, arguments: list[Any]) -> list[int]:
    """Returns numbers such that a call needs no more memory than one whose numbers are as large."""
    demand = [-room]
    for argument in arguments:
        if argument.dtype.name == "resource":
            # An iterator hides its shapes, so only the same one counts as no larger.
            demand += [number := _compat.TENSOR_ID()(argument), -number]
        else:
            demand += argument.shape.as_list()
    return demand


def call_step(original: Any, function: Any, tensor_inputs: list[Any], captured_inputs: Any) -> Any:
    """Wraps each call of a traced function."""
    __tracebackhide__ = True
    if not (devices.is_on_gpu() and sys.modules["tensorflow"].executing_eagerly()):
        return original(function, tensor_inputs, captured_inputs)
    if (step := _steps.get(function)) is None:
        step = _steps[function] = _Step(function, [*tensor_inputs, *captured_inputs])
    if not step.written:
        return original(function, tensor_inputs, captured_inputs)
    inputs, live = [*tensor_inputs, *captured_inputs], devices.live()
    demand, saved = _demand(devices.limit - live, tensor_inputs), []
    if is_trial := not step.is_proven(demand):
        devices.reclaim_earlier_pools()
        saved = _save([inputs[at] for at in step.written], step.size, devices.limit - live)
        live = devices.live()  # A copy on the GPU must not hide the loss of its original.
    try:
        result = original(function, tensor_inputs, captured_inputs)
    except Exception as error:
        if is_out_of_memory(str(error)):
            is_destroyed = live - devices.live() > step.size // 2 and _is_compiled(function)
            _roll_back(saved, is_destroyed)
            if is_destroyed and not saved:
                raise _destruction([inputs[at] for at in step.written]) from error
        saved.clear()  # The traceback keeps this frame.
        raise
    if is_trial:
        step.proofs.appendleft([demand[0] + int(abs(demand[0]) * _SLACK), *demand[1:]])
    return result


def _save(handles: list[Any], size: int, room: int) -> list[tuple[Any, Any, Any]]:
    """Returns each variable's handle, dtype and value, or nothing if there is no room for them."""
    tf, on_host = sys.modules["tensorflow"], size > room * _LARGEST_COPY
    if on_host and 2 * size > host_memory_free():
        return []
    saved = []
    try:
        for handle in handles:
            if tf.raw_ops.VarIsInitializedOp(resource=handle):
                value = read_variable(handle)
                saved.append((handle, value.dtype, value.numpy() if on_host else value))
    except tf.errors.ResourceExhaustedError:  # The step may fit, though a read's copy does not.
        return []
    return saved


def _roll_back(saved: list[tuple[Any, Any, Any]], is_destroyed: bool) -> None:
    tf = sys.modules["tensorflow"]
    for handle, dtype, value in saved:
        if is_destroyed:  # The buffer must not be freed a second time, so its tensor is leaked.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(read_variable(handle)))
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.convert_to_tensor(value, dtype))


def _is_compiled(function: Any) -> bool:
    """Returns whether XLA compiles the function, or one that it calls."""
    definitions = function.function_def, function.graph.as_graph_def()
    return any(_compat.COMPILED in one.SerializeToString() for one in definitions)


def _destruction(handles: list[Any]) -> RuntimeError:
    names = variables.names_holding(handles) or ["the model"]
    return RuntimeError(
        "A compiled step ran out of GPU memory, and TensorFlow has destroyed the weights of "
        f"{', '.join(names)}. Build or load the model again. With jit_compile=False that cannot "
        "happen."
    )


def raise_or_retry(original: Any, status: Any, name: Any) -> None:
    """Wraps the raising of an eager op's error. If this returns, TensorFlow runs the op again."""
    __tracebackhide__ = True
    is_generated = ".gen_" in str(sys._getframe(2).f_globals.get("__name__"))
    op = status.message.rpartition("[Op:")[2].partition("]")[0]
    if not (is_generated and _make_room_for(op, status.message)):
        original(status, name)


def execute_op(original: Any, op_name: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the slower of TensorFlow's two ways to run an eager op."""
    __tracebackhide__ = True
    try:
        return original(op_name, *args, **kwargs)
    except Exception as error:
        if not _make_room_for(os.fsdecode(op_name), str(error)):
            raise
    return original(op_name, *args, **kwargs)


def _make_room_for(op: str, error: str) -> bool:
    """Returns whether an op that has failed deserves another try.

    Out of memory, there may be room in garbage, in earlier pools, and in other frameworks' caches.
    """
    if is_out_of_memory(error) and devices.can_resize() and _can_repeat(op):
        gc.collect()
        with suppress(Exception):  # The op's own error says more.
            this_process.budget.make_room()
            return True
    return False


def _can_repeat(op: str) -> bool:
    """Returns whether a failed op has done nothing. An iterator's may have used up an element."""
    tf = sys.modules["tensorflow"]
    if (definition := _compat.OP_DEFINITION()(op)) is None:  # It is a traced function.
        return False
    stateful = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
    has_state = any(one.type in stateful or one.type_list_attr for one in definition.input_arg)
    return not (has_state or any("func" in attribute.type for attribute in definition.attr))
