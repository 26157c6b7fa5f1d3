"""Holds CuPy to its part of the share, through the limit of its default memory pool.

A pool that the user's code makes gets the whole share as its limit, from CUPY_GPU_MEMORY_LIMIT.
"""

import sys
from typing import Any

from tfalloc_magic.frameworks.binding import BoundFramework
from tfalloc_magic.gpus import cuda
from tfalloc_magic.imports import is_imported
from tfalloc_magic.shares.process import this_process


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
        if not this_process.binds_all() or self.has_started():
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
        if self.has_started() or not is_imported("cupy"):
            return self.has_started()
        is_waiting = sys.modules["cupy"].cuda.get_allocator() == self._allocate_first
        return not is_waiting and any(map(self.held, cuda.contexts()))

    def held(self, position: int) -> int:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(position):
            return int(cupy.get_default_memory_pool().total_bytes())

    def apply_limits(self) -> None:
        cupy = sys.modules["cupy"]
        pool = cupy.get_default_memory_pool()
        for position, limit in self.limits.items():
            with cupy.cuda.Device(position):
                if pool.get_limit() != self._applied.get(position):
                    self._own_limits[position] = pool.get_limit()
                self._applied[position] = min(limit, self._own_limits[position] or limit)
                pool.set_limit(size=self._applied[position])


FRAMEWORK = _CuPy()
