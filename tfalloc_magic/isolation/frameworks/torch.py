"""Describes PyTorch to the transfer layer: its process state, and what `torch.compile` returns.

What is on a GPU is parked in the kernel, along with the models and optimizers that hold it. What is
on the CPU is an ordinary value there. `torch_values` has the reducers.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from operator import attrgetter
from typing import Any

from tfalloc_magic.isolation.values.plugins import Plugin, StateProvider
from tfalloc_magic.isolation.values.records import FROZEN, NEEDS_FRAMEWORK, Label, Reduction
from tfalloc_magic.shares.memory.torch import WHEN_INITIALIZED
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import package_of
from tfalloc_magic.system.private_names import Member

_PENDING_SEEDS = Member("torch.cuda", "_lazy_seed_tracker.get_calls")
_HOOK_HANDLE = Member("torch.utils.hooks", "RemovableHandle")
_DEVICE_CONTEXT = Member("torch", "_GLOBAL_DEVICE_CONTEXT")
_PRINT_OPTIONS = Member("torch._tensor_str", "PRINT_OPTS")


# What `torch.compile` returns goes as the call that made it. Each process compiles anew.

_RECIPE = "_tfalloc_compiled"


def _record(original: Any, /, *args: Any, **options: Any) -> Any:
    """Wraps `torch.compile`, whose result does not keep its options."""
    __tracebackhide__ = True
    result = original(*args, **options)
    # Without a model it returns a decorator, which calls `torch.compile` again.
    model = args[0] if args else options.pop("model", None)
    if model is not None and result is not model and not isinstance(result, type):
        # With the id, since `functools.wraps` copies attributes to a function around this one.
        vars(result)[_RECIPE] = id(result), model, options
    return result


FEATURE = patches.Feature(
    "what torch.compile returns may not pass between workers",
    [patches.around(Member("torch", "compile"), _record, "model")],
)


def _reduce_compiled(obj: Any) -> Reduction | None:
    """Returns the reduction of a compiled function or model."""
    identity, model, options = getattr(obj, "__dict__", {}).get(_RECIPE, (None, None, None))
    if identity != id(obj):
        return None
    label = Label(f"compiled {getattr(model, '__name__', type(model).__name__)}")
    return Reduction(_compile, (model, dict(options)), flags=FROZEN | NEEDS_FRAMEWORK, label=label)


def _compile(model: Any, options: dict[str, Any]) -> Any:
    return import_module("torch").compile(model, **options)


# Random streams and options. Nothing here starts CUDA: the state of a GPU's generator waits in
# PyTorch's own queue until CUDA starts.

_FLAGS = (
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
    "backends.mkldnn.enabled",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)
# PyTorch 2.9 added the second way to choose TF32. Once that has been used, the first may raise.
_PRECISIONS = (
    *("backends.cudnn.allow_tf32", "backends.fp32_precision"),
    *("backends.cuda.matmul.fp32_precision", "backends.cudnn.conv.fp32_precision"),
    "backends.cudnn.rnn.fp32_precision",
)


def _torch() -> Any:
    return sys.modules["torch"]


def _state_of(generator: Any) -> bytes:
    return bytes(generator.get_state().tolist())


def _set_state(generator: Any, state: bytes) -> None:
    # Not in `torch_values`: that module's own import of PyTorch can be what writes the state.
    generator.set_state(_torch().frombuffer(bytearray(state), dtype=_torch().uint8))


def _read_streams() -> dict[str, Any]:
    streams: dict[str, Any] = {"CPU": _state_of(_torch().default_generator)}
    streams["hooks"] = _HOOK_HANDLE().next_id
    if _torch().cuda.is_initialized():
        streams["GPUs"] = list(map(_state_of, _torch().cuda.default_generators))
    elif pending := [call[0] for call in _PENDING_SEEDS()() if call]:
        streams["GPUs"] = _pending_state(pending[-1])
    return streams


def _pending_state(call: Any) -> list[bytes] | int | None:
    """Returns what a queued call will set: the states that we gave it, or the user's seed."""
    if isinstance(call, partial):
        return list(call.args[0])
    return inspect.getclosurevars(call).nonlocals.get("seed")


def _write_stream(key: str, state: Any) -> None:
    def set_gpus(states: list[bytes]) -> None:
        for generator, one in zip(_torch().cuda.default_generators, states, strict=False):
            _set_state(generator, one)

    if state is None:
        return
    if key == "CPU":
        _set_state(_torch().default_generator, state)
    elif key == "hooks":  # The counter never goes back, or a new hook would replace an old one.
        _HOOK_HANDLE().next_id = max(_HOOK_HANDLE().next_id, state)
    elif isinstance(state, int):
        _torch().cuda.manual_seed_all(state)
    else:  # As a seed, since PyTorch applies the latest seed after all its other queued calls.
        WHEN_INITIALIZED()(partial(set_gpus, state), seed=True)


def _options() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Returns the getter and the setter of each option, in the order in which they are set."""
    torch = _torch()
    options: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "default dtype": (
            lambda: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default device": (
            _default_device,
            lambda name: torch.set_default_device(None if name == "cpu" else name),
        ),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "deterministic algorithms": (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
        "matmul precision": (
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        ),
        "anomaly detection": (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda mode: torch.set_anomaly_enabled(*mode),
        ),
        "depth of autocast": (_autocast_depth, _set_autocast_depth),
        "printing": (
            lambda: dict(vars(_PRINT_OPTIONS())),
            lambda options: torch.set_printoptions(**options),
        ),
    }
    for device in ("cpu", "cuda"):  # A notebook may enter `autocast`, and never leave it.
        options[f"{device} autocast"] = partial(_autocast, device), partial(_set_autocast, device)
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        with suppress(AttributeError):  # The last came with PyTorch 2.3.
            names = f"{kind}_sdp_enabled", f"enable_{kind}_sdp"
            options[f"{kind} attention"] = attrgetter(*names)(torch.backends.cuda)
    for path in (*_FLAGS, *_PRECISIONS):
        options[path] = partial(_follow, path), partial(_set_flag, path)
    return options


def _default_device() -> str:
    """Returns the default device. `get_default_device` would start CUDA to learn its index."""
    context = getattr(_DEVICE_CONTEXT(), "device_context", None)
    return str(context.device) if context else "cpu"


def _autocast(device: str) -> tuple[str, bool]:
    dtype = str(_torch().get_autocast_dtype(device)).removeprefix("torch.")
    return dtype, _torch().is_autocast_enabled(device)


def _set_autocast(device: str, mode: tuple[str, bool]) -> None:
    _torch().set_autocast_dtype(device, getattr(_torch(), mode[0]))
    _torch().set_autocast_enabled(device, mode[1])


def _autocast_depth() -> int:
    """Returns how many blocks are open. Only a return to 0 drops the weights that were cast."""
    _torch().autocast_increment_nesting()
    return int(_torch().autocast_decrement_nesting())


def _set_autocast_depth(depth: int) -> None:
    while (now := _autocast_depth()) != depth:
        if now < depth:
            _torch().autocast_increment_nesting()
        else:
            _torch().autocast_decrement_nesting()


def _follow(path: str) -> Any:
    return reduce(getattr, path.split("."), _torch())


def _set_flag(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_follow(owner), name, value)


def _read_options() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _options().items():
        with suppress(AttributeError, RuntimeError):  # See `_PRECISIONS`.
            values[name] = read()
    return values


def _write_option(name: str, value: Any) -> None:
    if value is not None:
        _options()[name][1](value)


# The plugin.


def _owns(cls: type) -> bool:
    parents = () if issubclass(cls, type) else cls.__mro__
    return any(package_of(parent.__module__) == "torch" for parent in parents)


def _reduce(obj: Any) -> Reduction | None:
    from tfalloc_magic.isolation.frameworks import torch_values

    tensor = torch_values.reduce_tensor(obj)
    return tensor or _reduce_compiled(obj) or torch_values.reduce_model(obj)


def _may_share(obj: Any) -> bool:
    """Once NumPy has a storage's memory, the storage can never be resized."""
    is_fixed = type(obj) is _torch().UntypedStorage and not obj.resizable()
    return is_fixed and obj.device.type == "cpu" and obj.nbytes() > 0


def _as_bytes(storage: Any) -> Any:
    return _torch().empty(0, dtype=_torch().uint8, device="cpu").set_(storage).numpy()


def _on_bytes(array: Any) -> Any:
    return import_module("torch").from_numpy(array).untyped_storage()


PLUGIN = Plugin(
    owns=_owns,
    reduce=_reduce,
    reduce_function=_reduce_compiled,
    assign=lambda old, new: old.copy_(new),
    may_share=_may_share,
    as_bytes=_as_bytes,
    on_bytes=_on_bytes,
    providers=lambda: [
        StateProvider("PyTorch seeds", "torch", _read_streams, _write_stream, stream=True),
        StateProvider("PyTorch options", "torch", _read_options, _write_option),
    ],
    # PyTorch's compiler sets this one itself, when it is imported.
    own_variables=("TORCHINDUCTOR_CACHE_DIR",),
)
