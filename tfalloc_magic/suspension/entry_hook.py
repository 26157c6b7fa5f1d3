"""Calls a function just before this process runs code that is likely to use the GPU.

A wait for room in that function can be shown and interrupted, and can end in an exception. A thread
that has got as far as the driver can do none of that.

A wrong guess is harmless: the process then resumes without need, or a moment later, when a thread
gets stuck in the driver.
"""

import ctypes
import dis
import gc
import inspect
import linecache
import re
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tfalloc_magic.errors import SuspendError
from tfalloc_magic.gpus import cuda
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.tracker import tracker

_monitoring: Any = getattr(sys, "monitoring", None)
"""From Python 3.12. It covers all threads, and costs nothing in code that it has seen once."""
_TOOL_IDS = (4, 3)  # The others are set aside for debuggers, profilers and the like.

_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_COMPILED = {"torch", "jax", "jaxlib", "cupy"}
"""Their functions and operators are compiled, so a call need not run any Python of theirs."""
FRAMEWORKS = {*_TENSORFLOW, *_COMPILED, "triton", "cupyx"}
_WATCHED = {*FRAMEWORKS, "jpype", "jnius", "juliacall"}  # These would displace the fault guard.

# What Python calls by itself: on any object, at a fork (as for `!ls`), or to collect garbage.
_HARMLESS_FUNCTIONS = re.compile(
    r"__(del|instancecheck|subclasscheck|subclasshook)__|(at|after|before)_?fork|gc_callback"
)
# What asks only about a value's type, an option or the allocator's figures.
_HARMLESS_CALLERS = re.compile(
    r"matplotlib|weakref|_weakrefset|inspect|logging|jedi|tfalloc_magic\.(gpus|suspension"
    r"|shares\.(budget|programs|variables|process|upkeep)"
    r"|isolation\.(state|frameworks\.tensorflow\.(state|_compat)))"
)


class EntryHook:
    """Calls `action` with the frame of each such entry, from `arm` to `disarm`."""

    def __init__(self, action: Callable[[FrameType], None]) -> None:
        self._action = action
        self._armed = False
        self._tool: int | None = None
        self._seen: set[CodeType] = set()

    def arm(self) -> None:
        """Starts watching. Call it again before each request, whose variables may have changed.

        Before Python 3.12 it watches only a request's thread, with a profiler. That is slow, so it
        stops at a cell that names nothing which leads to a framework.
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
        elif sys.getprofile() in (None, self._profile):
            sys.setprofile(self._profile if tracker.current() else None)

    def disarm(self) -> None:
        """Stops watching, in all threads."""
        self._armed = False
        if self._tool:
            _monitoring.set_events(self._tool, 0)

    def _look_at(self, frame: FrameType) -> bool:
        """Acts if need be. Returns whether this code can be left alone from now on."""
        if is_users(frame):
            is_entry = _names_gpu_value(frame)
        elif _package(frame) in _WATCHED or frame.f_code is ctypes.CDLL.__init__.__code__:
            if not _may_use_gpu(frame):
                return False
            is_entry = True
        else:
            is_entry = False
        if is_entry:
            __tracebackhide__ = True
            self._action(frame)
        return not is_entry

    def _start(self, code: CodeType, offset: int) -> object:
        __tracebackhide__ = True
        return _monitoring.DISABLE if self._look_at(sys._getframe(1)) else None

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        __tracebackhide__ = True
        if not self._armed:
            sys.setprofile(None)
        elif event == "call" and frame.f_code not in self._seen:
            try:
                if is_users(frame) and _is_cell_without_frameworks(frame):
                    sys.setprofile(None)
                elif self._look_at(frame):
                    self._seen.add(frame.f_code)
            except SuspendError as refusal:
                # Python removes a profiler that raises, and the caller may catch this and go on.
                weakref.finalize(refusal, self._profile_again).atexit = False
                raise

    def _profile_again(self) -> None:
        if self._armed and sys.getprofile() is None:
            sys.setprofile(self._profile)


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    """Returns whether the frame runs the notebook's own code."""
    return _package(frame) == "__main__"


def _is_frameworks(frame: FrameType) -> bool:
    """Returns whether the frame runs a framework's own Python."""
    return _package(frame) in FRAMEWORKS


def is_at_work(frame: FrameType) -> bool:
    """Returns whether a thread's top frame is in a framework, for more than housekeeping."""
    return _is_frameworks(frame) and _may_use_gpu(frame)


def is_called_by_user(frame: FrameType) -> bool:
    """Returns false in a library's own thread, such as the one that pins a DataLoader's memory."""
    return any(is_users(caller) for caller, _ in traceback.walk_stack(frame))


def _may_use_gpu(frame: FrameType) -> bool:
    """Returns whether a watched frame is part of a call that may need the GPU."""
    # A library that has no allocator of ours, such as Numba, begins by loading the driver.
    is_load = _package(frame) == "ctypes"
    if is_load and ("libcuda" not in str(frame.f_locals.get("name")) or cuda.is_loaded()):
        return False
    for caller, _ in traceback.walk_stack(frame):
        module, function = str(caller.f_globals.get("__name__")), caller.f_code.co_name
        is_import = function == "<module>" and _is_frameworks(caller)
        if is_import or _HARMLESS_FUNCTIONS.search(function) or _HARMLESS_CALLERS.match(module):
            return False
        if is_users(caller):
            break
    return True


# What the user's own code names


def _names_gpu_value(frame: FrameType) -> bool:
    """Returns whether code reads a value that reaches the GPU from C, or drops one of TensorFlow's.

    TensorFlow gives a tensor's memory back with a call to the driver.
    """
    variables, value = frame.f_globals, None
    for step in dis.get_instructions(frame.f_code):
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            value = variables.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not None:
            value = inspect.getattr_static(value, step.argval, None)
        elif step.opname != "EXTENDED_ARG":
            value = None
        if value is not None and _reaches_gpu_from_c(value):
            return True
        if re.fullmatch("(STORE|DELETE)_(NAME|GLOBAL)", step.opname):
            held = _reached([variables.get(step.argval)], through_code=False)
            if any(package_of(type(one).__module__) in _TENSORFLOW for one in held):
                return True
    return False


def _reaches_gpu_from_c(value: Any, depth: int = 2) -> bool:
    """Returns whether using the value can reach the GPU with no Python of a framework running."""
    kind = type(value)
    if kind in (list, tuple, dict):  # A batch or a model's parameters. The first items will tell.
        items = list(islice(value.values() if kind is dict else value, 8 if depth else 0))
        return any(_reaches_gpu_from_c(item, depth - 1) for item in items)
    if issubclass(kind, ModuleType):
        return package_of(vars(value).get("__name__")) in _COMPILED
    package = package_of(kind.__module__)
    if package == "torch":
        return kind.__name__ in ("Tensor", "Parameter") and bool(value.is_cuda)
    return package in _COMPILED or (package, kind.__name__) == ("tensorflow", "EagerTensor")


def _is_cell_without_frameworks(frame: FrameType) -> bool:
    """Returns whether the frame begins a cell in which no word leads to a framework."""
    if frame.f_locals is not frame.f_globals:
        return False
    words = {*re.findall(r"\w+", "".join(linecache.getlines(frame.f_code.co_filename)))}
    named = [frame.f_globals.get(word, sys.modules.get(word)) for word in words]
    is_found = any(_home(value) in _WATCHED for value in _reached(named, through_code=True))
    return bool(words) and not (is_found or words & {*_WATCHED, "libcuda"})


def _home(value: Any) -> str:
    """Returns the package that a module, function, class or other object comes from."""
    if issubclass(type(value), ModuleType | FunctionType):
        return package_of(_namespace(value).get("__name__"))
    return package_of((value if issubclass(type(value), type) else type(value)).__module__)


def _namespace(value: Any) -> dict[str, Any]:
    is_function = type(value) is FunctionType
    namespace: dict[str, Any] = object.__getattribute__(
        value, "__globals__" if is_function else "__dict__"
    )
    return namespace


def _reached(roots: Iterable[Any], through_code: bool) -> Iterator[Any]:
    """Yields the objects that are nearest to these values, and runs none of their code.

    With `through_code`, a function of the notebook leads to the variables that it names, and a
    library to the modules that it has imported.
    """
    pending, seen = deque(roots), dict[int, Any]()
    while pending and len(seen) < 2000:
        if id(value := pending.popleft()) in seen:
            continue
        seen[id(value)] = value
        yield value
        kind = type(value)
        if kind in (list, tuple, dict, set):
            pending.extend(list(islice(value.values() if kind is dict else value, 64)))
        elif not issubclass(kind, ModuleType | FunctionType | type):
            pending.extend(gc.get_referents(value)[:64])
        elif through_code and issubclass(kind, type):
            is_own = _home(value) == "__main__"
            pending.extend([*vars(value).values(), *value.__mro__] if is_own else ())
        elif through_code and _home(value) == "__main__":
            names = _names_in(value.__code__) if kind is FunctionType else ()
            pending.extend(map(_namespace(value).get, names))
        elif through_code:
            imported = list(_namespace(value).values())
            yield from (module for module in imported if issubclass(type(module), ModuleType))


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
