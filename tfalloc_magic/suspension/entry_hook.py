"""Calls a function just before this process runs code that is likely to use the GPU.

A wait for room in that function can be shown and interrupted, and can end in an exception. A thread
that has got as far as the driver can do none of that.
"""

import dis
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from tfalloc_magic.errors import SuspendError
from tfalloc_magic.frameworks import gpu_use

_monitoring: Any = getattr(sys, "monitoring", None)
"""From Python 3.12. It covers all threads, and costs nothing in code that it has seen once."""
_TOOL_IDS = (4, 3)  # The others are set aside for debuggers, profilers and the like.


def _names_gpu_value(frame: FrameType) -> bool:
    """Returns whether the user's own code reads a global that reaches the GPU from C."""
    variables, code = frame.f_globals, frame.f_code
    if variables.get("__name__") != "__main__":
        return False
    names = {name for name in code.co_names if gpu_use.reaches_gpu_from_c(variables.get(name))}
    return bool(names) and any(
        step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval in names
        for step in dis.get_instructions(code)
    )


class EntryHook:
    """Calls `action` at each such entry, from `arm` to `disarm`."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._armed = False
        self._tool: int | None = None
        self._seen: set[CodeType] = set()

    def arm(self) -> None:
        """Starts watching. Call it again before each request, whose variables may have changed.

        Before Python 3.12 it watches only the calling thread, and slows its Python calls down.
        """
        self._armed = True
        self._seen.clear()
        if _monitoring and self._tool is None:
            self._tool = next((id for id in _TOOL_IDS if not _monitoring.get_tool(id)), None)
            if self._tool:
                _monitoring.use_tool_id(self._tool, "tfalloc")
                _monitoring.register_callback(self._tool, _monitoring.events.PY_START, self._start)
        if self._tool:
            _monitoring.set_events(self._tool, _monitoring.events.PY_START)
            _monitoring.restart_events()
        elif sys.getprofile() is None:
            sys.setprofile(self._profile)

    def disarm(self) -> None:
        """Stops watching, in all threads."""
        self._armed = False
        if self._tool:
            _monitoring.set_events(self._tool, 0)

    def _look_at(self, frame: FrameType) -> bool:
        """Acts if need be. Returns whether this code can be left alone from now on."""
        framework = gpu_use.is_framework_code(frame)
        if gpu_use.may_use_gpu(frame) if framework else _names_gpu_value(frame):
            __tracebackhide__ = True
            self._action()
            return False
        return not framework

    def _start(self, code: CodeType, offset: int) -> object:
        __tracebackhide__ = True
        return _monitoring.DISABLE if self._look_at(sys._getframe(1)) else None

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        __tracebackhide__ = True
        if not self._armed:
            sys.setprofile(None)
        elif event == "call" and frame.f_code not in self._seen:
            try:
                if self._look_at(frame):
                    self._seen.add(frame.f_code)
            except SuspendError as refusal:
                # Python removes a profiler that raises, and the caller may catch this and go on.
                weakref.finalize(refusal, self._profile_again).atexit = False
                raise

    def _profile_again(self) -> None:
        if self._armed and sys.getprofile() is None:
            sys.setprofile(self._profile)
