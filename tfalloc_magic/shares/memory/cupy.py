"""Holds CuPy to its part of the share, through the limit of its default memory pool.

A pool that the user's code makes gets the whole share as its limit, from CUPY_GPU_MEMORY_LIMIT.
"""

import sys
from typing import Any

from tfalloc_magic.gpus import cuda, pools
from tfalloc_magic.shares.environment import cupy_limits
from tfalloc_magic.shares.frameworks import Block
from tfalloc_magic.shares.memory.binding import BoundFramework
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system.imports import is_imported


class _CuPy(BoundFramework):
    """CuPy's pool, whose limit can be set at any time."""

    name, module = "CuPy", "cupy"

    def __init__(self) -> None:
        super().__init__()
        self._own_limits: dict[int, int] = {}
        """What the user's code has set, or 0 for none. It counts where it is the smaller."""
        self._applied: dict[int, int] = {}

    def patch(self) -> None:
        cupy = sys.modules["cupy"]
        if not this_process.hold.binds_all() or self.has_started():
            return
        if self.is_on_gpu():  # It was in use before the share was set.
            if self.start():
                self.apply_limits()
        elif cupy.cuda.get_allocator() == cupy.get_default_memory_pool().malloc:
            cupy.cuda.set_allocator(self._allocate_first)
            if this_process.plan is None:  # CuPy lists the GPUs in compiled code, out of reach.
                self.before_listing()

    def _allocate_first(self, size: int) -> Any:
        """Stands in for the pool until the first allocation, which so is CuPy's start."""
        cupy = sys.modules["cupy"]
        allocate = cupy.get_default_memory_pool().malloc
        if self.start():
            self.apply_limits()
        if cupy.cuda.get_allocator() == self._allocate_first:
            cupy.cuda.set_allocator(allocate)
        return allocate(size)

    def is_on_gpu(self) -> bool:
        if self.has_started() or not (is_imported("cupy") and cuda.contexts()):
            return self.has_started()
        is_waiting = sys.modules["cupy"].cuda.get_allocator() == self._allocate_first
        return not is_waiting and any(map(self.held, cuda.contexts()))

    def held(self, position: int) -> int:
        return self._on(position, "total_bytes")

    def live(self) -> int:
        return (
            sum(self._on(at, "used_bytes") for at in cuda.numbers_in_use())
            if self.can_trim()
            else 0
        )

    def _on(self, position: int, method: str) -> int:
        """Calls a method of the default pool for a GPU, and starts CUDA on no other."""
        if position not in cuda.numbers_in_use():
            return 0
        with pools.on(position):
            return int(getattr(sys.modules["cupy"].get_default_memory_pool(), method)() or 0)

    def blocks(self, value: Any, is_suspended: bool) -> list[Block]:
        if not (is_imported("cupy") and issubclass(type(value), sys.modules["cupy"].ndarray)):
            return []
        memory = value.data.mem  # Its size is 0 if it belongs to another library.
        return [
            Block(memory.ptr, memory.size) if memory.size else Block(value.data.ptr, value.nbytes)
        ]

    def can_trim(self) -> bool:
        return self.is_on_gpu()

    def trim(self, position: int) -> None:
        self._on(position, "free_all_blocks")

    def apply_limits(self) -> None:
        cupy = sys.modules["cupy"]
        pool = cupy.get_default_memory_pool()
        for position, limit in self.limits.items():
            with cupy.cuda.Device(position):
                if (found := pool.get_limit()) != self._applied.get(position):
                    self._own_limits[position] = 0 if found in cupy_limits else found
                self._applied[position] = min(limit, self._own_limits[position] or limit)
                pool.set_limit(size=self._applied[position])


FRAMEWORK = _CuPy()
