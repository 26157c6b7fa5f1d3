"""Makes TensorFlow keep to a plan, whichever call starts it. All its private names are used here.

TensorFlow creates a GPU's allocator once, from the first ConfigProto that reaches it: the eager
context's, a Session's, a Server's, or the empty one of ``list_local_devices`` (which is behind
``tf.test.gpu_device_name``). Each passes through `Guard.shape`. The user's own calls to
``tf.config`` thus meet no configuration of ours to conflict with.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from tfalloc_magic.notices import say
from tfalloc_magic.shares import environment, options
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.quiet import filtered_native_log

_CONTEXT = "tensorflow.python.eager.context"


def _context() -> Any:
    """The eager context, if there is one. ``context()`` would make it."""
    return getattr(sys.modules.get(_CONTEXT), "context_safe", lambda: None)()


def has_listed() -> bool:
    return getattr(_context(), "_physical_devices", None) is not None


def has_started() -> bool:
    return guard.made is not None or getattr(_context(), "_context_handle", None) is not None


class Guard:
    """With no plan, it changes nothing."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.positions: Sequence[int] | None = None
        """TensorFlow's number for each of the plan's GPUs, if it listed them before the plan."""
        self.threads: int | None = None
        self.loglevel = "info"
        self.loglevel_asked = False
        self.before_listing: Callable[[], None] = lambda: None
        self.before_start: Callable[[bool], None] = lambda on_gpu: None
        """May replace the plan. If it raises, TensorFlow stays as it was and can start later."""
        self.made: Any = None
        """The ConfigProto that the GPU devices were made from."""
        self._said: set[str] = set()
        self._lock = threading.RLock()

    def say_once(self, text: str | None) -> None:
        if text and text not in self._said:
            self._said.add(text)
            say(text)

    def shape(self, config: Any) -> list[str]:
        """Changes the config in place, and returns what the user should be told."""
        notices = []
        for pool in ("intra_op_parallelism_threads", "inter_op_parallelism_threads"):
            if self.threads and getattr(config, pool) > self.threads:
                notices.append(f"threads={self.threads} bounds the code's own {pool}.")
            if self.threads and not 0 < getattr(config, pool) <= self.threads:
                setattr(config, pool, self.threads)
        if self.plan is None or not _uses_gpu(config):
            return notices
        config.gpu_options.allow_growth = self.plan.growth  # Or the variable draws a warning.
        if self.plan.mask is None:  # Every GPU and no cap: the devices are the user's to choose.
            return notices
        if self.made is not None:
            options.copy_devices(self.made, config)
        else:
            listed = len(_context().list_physical_devices("GPU"))
            positions = [position for position in self._positions(self.plan) if position < listed]
            notices += options.rewrite(config, self.plan, positions)
        return notices

    def start(self, source: Callable[[], Any]) -> Any:
        """The config to start with. `source` gives a copy of the one that the caller would use."""
        with self._lock:
            config = source()
            if self.made is not None:
                self._check_late(config)
                self.shape(config)
                return config
            listed = import_module(_CONTEXT).context().list_physical_devices("GPU")
            self.before_start(bool(listed) and _uses_gpu(config))
            for notice in self.shape(config):
                self.say_once(notice)
            if self.plan is None:
                return config
            self._check_mask_unread()
            self.say_once(self.missing_gpu_warning())
            if listed and _uses_gpu(config):
                self.say_once(options.allocator_warning(self.plan, config))
                environment.set_variables({environment.GROWTH: str(self.plan.growth).lower()})
                self.made = type(config)()
                self.made.CopyFrom(config)
                self.made.device_count["GPU"] = config.device_count.get("GPU", len(listed))
            return config

    def missing_gpu_warning(self) -> str | None:
        """A warning if TensorFlow has listed fewer GPUs than the plan gives it."""
        if not has_listed() or self.plan is None or not self.plan.mask:
            return None
        listed = len(_context().list_physical_devices("GPU"))
        if all(position < listed for position in self._positions(self.plan)):
            return None
        sees = f"only {listed} of the GPUs" if listed else "no GPU, so it runs on the CPU"
        return f"TensorFlow sees {sees}. %tfalloc doctor or tfalloc doctor can find out why."

    def _positions(self, plan: Plan) -> Sequence[int]:
        return range(len(plan.grants)) if self.positions is None else self.positions

    def _check_late(self, config: Any) -> None:
        if self.plan and self.plan.share and config.gpu_options.per_process_gpu_memory_fraction:
            self.say_once(
                "per_process_gpu_memory_fraction has no effect: TensorFlow has started, with "
                f"{self.plan.describe(note=False)}"
            )

    def list_devices(self, original: Callable[[], Any]) -> Any:
        self.before_listing()
        plan, mask = self.plan, os.environ.get(environment.MASK)
        if plan and plan.mask is not None and mask != plan.mask and self.positions is None:
            if mask is not None and mask.strip()[:1] in ("", "-"):  # Hiding every GPU is safe.
                self.plan = plan = Plan(mask=mask)
                self.say_once(f"The code set CUDA_VISIBLE_DEVICES={mask}, so it runs on the CPU.")
            else:
                self._refuse_mask(plan)
                os.environ[environment.MASK] = plan.mask or ""
        if plan is None or plan.on_gpu:
            return original()
        with filtered_native_log(self.loglevel, on_cpu=True):
            return original()

    def _check_mask_unread(self) -> None:
        """A spare worker has listed its devices before the cell could assign to the variable."""
        plan = self.plan
        if plan and self.positions is None and plan.mask not in (None, os.getenv(environment.MASK)):
            self._refuse_mask(plan)

    def _refuse_mask(self, plan: Plan) -> None:
        self.say_once(
            f"The code's own CUDA_VISIBLE_DEVICES={os.getenv(environment.MASK, '')} is ignored; "
            f"choose GPUs with gpu=. In force: {plan.describe(note=False)}"
        )


guard = Guard()


def _uses_gpu(config: Any) -> bool:
    return bool(config.device_count.get("GPU", 1))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def install() -> None:
    """Call it once TensorFlow is imported. It lists no devices, and may be called again."""
    try:
        context = import_module(_CONTEXT).Context
        if "_tfalloc_guarded" in vars(context):
            return
        context._tfalloc_guarded = True
        _guard_context(context)
        _guard_boilerplate(context)
        session = import_module("tensorflow.python.client.session")
        devices = import_module("tensorflow.python.client.device_lib")
        server = import_module("tensorflow.python.training.server_lib")
        _wrap(session.BaseSession, "__init__", functools.partial(_with_config, "config"))
        _wrap(server.Server, "__init__", functools.partial(_with_config, "config"))
        # `from ... import list_local_devices` may be older than this, so wrap what it calls.
        _wrap(devices._pywrap_device_lib, "list_devices", _list_local_devices)
    except (ImportError, AttributeError) as error:
        guard.say_once(
            f"This TensorFlow is not built as expected ({error}). The choice of GPU holds, but "
            "the cap and threads may not."
        )


def _guard_context(context: Any) -> None:
    plain_config, starting = context.config.fget, threading.local()

    def config(self: Any) -> Any:
        if (ready := getattr(starting, "config", None)) is not None:
            return ready
        result = plain_config(self)
        guard.shape(result)
        return result

    plain_start = context.ensure_initialized

    @functools.wraps(plain_start)
    def ensure_initialized(self: Any) -> None:
        if self._initialized:  # Many ops pass through here, so this path is kept short.
            return
        starting.config = guard.start(lambda: plain_config(self))
        try:
            plain_start(self)
        finally:
            starting.config = None

    def list_physical(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._physical_devices is not None:
            return original(self, *args, **kwargs)
        return guard.list_devices(lambda: original(self, *args, **kwargs))

    _wrap(context, "_initialize_physical_devices", list_physical)
    context.ensure_initialized = ensure_initialized
    context.config = property(config)
    context._tfalloc_plain_config = plain_config


def _starting_config(own: Any) -> Any:
    def source() -> Any:
        if own is None:
            return import_module(_CONTEXT).context()._tfalloc_plain_config()
        copy = type(own)()
        copy.CopyFrom(own)
        return copy

    return guard.start(source)


def _with_config(parameter: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    own, target = call.arguments.get(parameter), call.arguments.get("target")
    # A Session with a target uses another process's devices. TensorFlow reports a wrong type.
    if target or not (own is None or hasattr(own, "gpu_options")):
        return original(*args, **kwargs)
    config = _starting_config(own)
    if guard.plan:
        call.arguments[parameter] = config
    return original(*call.args, **call.kwargs)


def _list_local_devices(original: Any, serialized: bytes | None) -> Any:
    proto = import_module("tensorflow.core.protobuf.config_pb2").ConfigProto
    config = _starting_config(None if serialized is None else proto.FromString(serialized))
    return original(config.SerializeToString() if guard.plan else serialized)


def _guard_boilerplate(context: Any) -> None:
    def set_memory_growth(original: Any, self: Any, device: Any, enable: bool) -> None:
        """Growth is ours to set. The call would fail once a worker's inputs start the context."""
        gpus = self.list_physical_devices("GPU")
        if guard.plan is None or device not in gpus:
            original(self, device, enable)
        elif bool(enable) != guard.plan.growth:
            setting = "on" if enable else "off"
            guard.say_once(f"set_memory_growth({enable}) is ignored; write growth={setting}.")

    def get_memory_growth(original: Any, self: Any, device: Any) -> Any:
        result = original(self, device)
        return guard.plan.growth if guard.plan and device.device_type == "GPU" else result

    def get_logical(original: Any, self: Any, device: Any) -> Any:
        """Reports the cap, as if it had been set in the usual way."""
        result, gpus = original(self, device), self.list_physical_devices("GPU")
        if guard.plan is None or not guard.plan.share or device not in gpus:
            return result
        made = self.config.gpu_options
        numbers = made.visible_device_list.split(",")
        for number, virtual in zip(numbers, made.experimental.virtual_devices, strict=False):
            if number == str(gpus.index(device)):
                kind = import_module(_CONTEXT).LogicalDeviceConfiguration
                return [kind(memory_limit=limit) for limit in virtual.memory_limit_mb]
        return result

    def get_visible(original: Any, self: Any, device_type: str | None = None) -> Any:
        result, gpus = original(self, device_type), self.list_physical_devices("GPU")
        if guard.positions is None:
            return result
        numbers = self.config.gpu_options.visible_device_list.split(",")
        return [d for d in result if d not in gpus or str(gpus.index(d)) in numbers]

    _wrap(context, "set_memory_growth", set_memory_growth)
    _wrap(context, "get_memory_growth", get_memory_growth)
    _wrap(context, "get_logical_device_configuration", get_logical)
    _wrap(context, "get_visible_devices", get_visible)
