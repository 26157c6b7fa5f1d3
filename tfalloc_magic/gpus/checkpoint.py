"""Has the CUDA driver move another process's GPU state to host memory, and back.

    RUNNING ──Lock──> LOCKED ──Checkpoint──> CHECKPOINTED ──Restore──> LOCKED ──Unlock──> RUNNING

Unlike the rest of `gpus`, this loads and initialises the driver, so only a helper process uses it.
"""

import ctypes
import struct
from enum import IntEnum
from typing import Literal

from tfalloc_magic.errors import SuspendError

_LOCK_PATIENCE_MS = 10_000
"""How long Lock waits for the work that is already on the GPU."""


class State(IntEnum):
    """The driver's `CUprocessState`."""

    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3


Step = Literal["Lock", "Checkpoint", "Restore", "Unlock"]
AFTER: dict[Step, State] = {
    "Lock": State.LOCKED,
    "Checkpoint": State.CHECKPOINTED,
    "Restore": State.LOCKED,
    "Unlock": State.RUNNING,
}
"""The steps in their order, and the state to which each leads."""

OUT_OF_MEMORY, ILLEGAL_STATE, NOT_SUPPORTED = 2, 401, 801


class DriverError(SuspendError):
    """The driver has refused a call."""

    def __init__(self, call: str, code: int, text: str) -> None:
        super().__init__(f"the driver's {call} failed with error {code} ({text})")
        self.code = code


class Checkpointer:
    """The driver's checkpoint calls, for one process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._driver.cuInit(0)  # Without persistence mode, Restore needs this to have been called.

    def state(self) -> State:
        """Returns the process's state."""
        return State(struct.unpack_from("i", self._call("GetState", b""))[0])

    def do(self, step: Step) -> None:
        """Takes one step. A Restore that finds too little free memory can never be tried again."""
        self._call(step, struct.pack("I", _LOCK_PATIENCE_MS) if step == "Lock" else b"")

    def _call(self, name: str, start: bytes) -> bytes:
        """Makes a call, whose argument is 64 bytes that are zero after `start`. Returns those."""
        argument = ctypes.create_string_buffer(start, 64)
        function = getattr(self._driver, f"cuCheckpointProcess{name}", None)
        if code := function(self._pid, argument) if function else NOT_SUPPORTED:
            text = ctypes.c_char_p()
            self._driver.cuGetErrorString(code, ctypes.byref(text))
            raise DriverError(name, code, (text.value or b"").decode())
        return argument.raw
