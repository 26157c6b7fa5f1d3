"""Holds PyTorch to its part of the share, through `set_per_process_memory_fraction`."""

import os
import sys
from typing import Any

from tfalloc_magic.gpus.cuda import numbers_in_use
from tfalloc_magic.shares.frameworks import Block
from tfalloc_magic.shares.memory.binding import BoundFramework
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import is_imported
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.private_names import Member, MissingName, optional
from tfalloc_magic.system.units import format_size

# The start of CUDA. Python looks each of these up at every call, whoever makes it.
COUNT_DEVICES = Member("torch", "_C._cuda_getDeviceCount")
INITIALIZE = Member("torch", "_C._cuda_init")
SET_FRACTION = Member("torch", "_C._cuda_setMemoryFraction")
WHEN_INITIALIZED = Member("torch.cuda", "_lazy_call")

CONFIGURE = Member("torch", "_C._accelerator_setAllocatorSettings")
CONFIGURE_IF_OLDER = Member("torch", "_C._cuda_cudaCachingAllocator_set_allocator_settings")
_OWN_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def _configure_allocator(settings: str) -> None:
    try:
        CONFIGURE()(settings)
    except MissingName:
        CONFIGURE_IF_OLDER()(settings)


class _PyTorch(BoundFramework):
    """PyTorch's allocator, whose limit can be set at any time."""

    name, module = "PyTorch", "torch"

    def __init__(self) -> None:
        super().__init__()
        self._own_fractions: dict[int, float] = {}
        """What the user's code has asked for. It counts where it is the smaller."""
        self._is_applying = self._is_queued = False

    def patch(self) -> None:
        is_wanted = this_process.hold.binds_all() or this_process.trims()
        if is_wanted and sys.modules["torch"].version.cuda:
            patches.install(_FEATURE)
            if self.is_on_gpu():  # It was in use before the share was set.
                if self.start():
                    self.apply_limits()
            elif not self._is_queued:
                # Ahead of the start: during that, PyTorch holds the lock that its queue needs.
                with optional(_FEATURE.loss):
                    WHEN_INITIALIZED()(self.apply_limits)
                self._is_queued = True

    def is_on_gpu(self) -> bool:
        return is_imported("torch") and bool(sys.modules["torch"].cuda.is_initialized())

    def held(self, position: int) -> int:
        return int(sys.modules["torch"].cuda.memory_reserved(position))

    def live(self) -> int:
        if not self.is_on_gpu():
            return 0
        return sum(map(sys.modules["torch"].cuda.memory_allocated, numbers_in_use()))

    def blocks(self, value: Any, is_suspended: bool) -> list[Block]:
        if not (self.is_on_gpu() and issubclass(type(value), sys.modules["torch"].Tensor)):
            return []
        tensors = [value, value.grad if value.is_leaf else None]
        storages = [one.untyped_storage() for one in tensors if one is not None and one.is_cuda]
        return [Block(storage.data_ptr(), storage.nbytes()) for storage in storages]

    def can_trim(self) -> bool:
        return self.is_on_gpu() and sys.modules["torch"].cuda.get_allocator_backend() == "native"

    def trim(self, position: int) -> None:
        sys.modules["torch"].cuda.empty_cache()

    def apply_limits(self) -> None:
        cuda = sys.modules["torch"].cuda
        # Older versions cannot tell what PYTORCH_CUDA_ALLOC_CONF, or an earlier call, has set.
        current = getattr(cuda, "get_per_process_memory_fraction", lambda position: 1.0)
        for position in self.limits.keys() & range(cuda.device_count()):
            own = self._own_fractions.setdefault(position, current(position))
            self._is_applying = True
            try:
                with cuda.device(position):  # Some versions would switch to it for good.
                    fraction = min(own, self._fraction(position))
                    cuda.set_per_process_memory_fraction(fraction, position)
            finally:
                self._is_applying = False

    def _fraction(self, position: int) -> float:
        total: int = sys.modules["torch"].cuda.get_device_properties(position).total_memory
        return min(1.0, self.limits[position] / total)

    def count_devices(self, original: Any) -> Any:
        """Wraps the call in which PyTorch first has CUDA list the GPUs."""
        self.before_listing()
        return original()

    def initialize(self, original: Any) -> Any:
        """Wraps the start of CUDA. The queued `apply_limits` runs next, before any allocation."""
        self.start()
        result = original()
        if this_process.trims() and not any(map(os.environ.get, _OWN_ALLOCATOR)):
            # Otherwise each small tensor that survives a step keeps a whole segment from a trim.
            with optional("PyTorch gives back less of its cache"):
                _configure_allocator("expandable_segments:True")
        return result

    def set_fraction(self, original: Any, fraction: float, position: int) -> Any:
        """Wraps the setting of a limit, so that the user's code can lower it but not raise it."""
        if not self._is_applying and position in self.limits:
            self._own_fractions[position] = fraction
            if fraction > self._fraction(position):
                say_once(
                    f"The code asks for {fraction:g} of the GPU, but the share leaves PyTorch "
                    f"{format_size(self.limits[position])}. It gets that; frac= or mem= raises it."
                )
                fraction = self._fraction(position)
        return original(fraction, position)


FRAMEWORK = _PyTorch()

_FEATURE = patches.Feature(
    "the share does not bind PyTorch",
    [
        patches.around(COUNT_DEVICES, FRAMEWORK.count_devices),
        patches.around(INITIALIZE, FRAMEWORK.initialize),
        patches.around(SET_FRACTION, FRAMEWORK.set_fraction),
    ],
    check=WHEN_INITIALIZED,
    removable=lambda: not this_process.hold.binds_all(),
)
