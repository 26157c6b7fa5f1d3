"""Reads and writes the process state of PyTorch: its random streams and its options.

Nothing here starts CUDA. The state of a GPU's generator waits in PyTorch's own queue until then.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tfalloc_magic.frameworks.torch import _compat as compat
from tfalloc_magic.transfer.plugins import StateProvider

_FLAGS = (
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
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


def _read_streams() -> dict[str, Any]:
    streams: dict[str, Any] = {"CPU": _state_of(_torch().default_generator)}
    if _torch().cuda.is_initialized():
        streams["GPUs"] = list(map(_state_of, _torch().cuda.default_generators))
    elif pending := [call[0] for call in compat.PENDING_SEEDS()() if call]:
        streams["GPUs"] = _pending_state(pending[-1])
    return streams


def _pending_state(call: Any) -> list[bytes] | int | None:
    """Returns what a queued call will set: the states that we gave it, or the user's seed."""
    if isinstance(call, partial):
        return list(call.args[0])
    return inspect.getclosurevars(call).nonlocals.get("seed")


def _write_stream(key: str, state: Any) -> None:
    from tfalloc_magic.frameworks.torch.tensors import set_generator

    def set_gpus(states: list[bytes]) -> None:
        for generator, one in zip(_torch().cuda.default_generators, states, strict=False):
            set_generator(generator, one)

    if state is None:
        return
    if key == "CPU":
        set_generator(_torch().default_generator, state)
    elif isinstance(state, int):
        _torch().cuda.manual_seed_all(state)
    else:  # As a seed, since PyTorch applies the latest seed after all its other queued calls.
        compat.WHEN_INITIALIZED()(partial(set_gpus, state), seed=True)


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
    }
    for path in (*_FLAGS, *_PRECISIONS):
        options[path] = partial(_follow, path), partial(_set_flag, path)
    return options


def _default_device() -> str:
    """Returns the default device. `get_default_device` would start CUDA to learn its index."""
    context = getattr(compat.DEVICE_CONTEXT(), "device_context", None)
    return str(context.device) if context else "cpu"


def _follow(path: str) -> Any:
    return reduce(getattr, path.split("."), _torch())


def _set_flag(path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(_follow(owner), name, value)


def _read_options() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _options().items():
        try:
            values[name] = read()
        except (AttributeError, RuntimeError):  # See `_PRECISIONS`.
            continue
    return values


def _write_option(name: str, value: Any) -> None:
    if value is not None:
        _options()[name][1](value)


PROVIDERS = [
    StateProvider("PyTorch seeds", "torch", _read_streams, _write_stream, stream=True),
    StateProvider("PyTorch options", "torch", _read_options, _write_option),
]
