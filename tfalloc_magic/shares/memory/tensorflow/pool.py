"""Runs TensorFlow on the driver's memory pools, so that it gives memory back and can be resized.

TensorFlow's usual allocator frees nothing, and its limit is fixed. Its other one takes the GPU's
default pool, which has no limit, so we hand it a pool of our own.

A pool's limit is fixed too. To change the limit, a new pool takes the place of the current one.
The tensors in an earlier pool stay where they are, and count against the new pool's limit until
they are freed and `follow` runs again.
"""

import ctypes
import os
import time
from typing import Any

from tfalloc_magic.gpus import pools
from tfalloc_magic.gpus.pools import CHUNK, Pool, PoolError
from tfalloc_magic.shares.memory.tensorflow import native
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.system.private_names import MissingName

_GRACE = 1.0
"""Seconds for which another thread may still allocate from a pool that has been replaced."""


class NoPool(Exception):
    """TensorFlow must keep its usual allocator. The text follows "since"."""


def is_users_allocator(config: Any = None) -> bool:
    """Returns whether the user has chosen an allocator, in a variable or in this ConfigProto."""
    options = config and config.gpu_options
    return bool(
        os.environ.get("TF_GPU_ALLOCATOR")
        or os.environ.get("TF_CUDA_MALLOC_ASYNC", "").lower() in ("1", "true")
        or (options and (options.allocator_type or options.experimental.use_cuda_malloc_async))
    )


def choose_pools(config: Any, plan: Plan) -> None:
    """Changes a ConfigProto in place, for a process that has `Pools`."""
    config.gpu_options.experimental.use_cuda_malloc_async = True
    # Grappler takes the first limit for the GPU's size, for good. To fit a graph into that, it
    # would swap tensors to the host and reorder sums, however large the share has become.
    rewriting = config.graph_options.rewrite_options
    if plan.share and rewriting.memory_optimization == rewriting.DEFAULT_MEM_OPT:
        rewriting.memory_optimization = rewriting.MANUAL


class Pools:
    """The pools of TensorFlow's one GPU. Making this raises NoPool unless the limit will hold."""

    def __init__(self, plan: Plan, config: Any, devices: list[int], limit: int) -> None:
        if plan.unified or config.gpu_options.experimental.use_unified_memory:
            raise NoPool("it uses unified memory")
        if len(devices) > 1:  # TensorFlow lets GPUs reach only the pools that it starts with.
            raise NoPool("it has several GPUs (gpu=auto gives it one)")
        if any(len(d.memory_limit_mb) > 1 for d in config.gpu_options.experimental.virtual_devices):
            raise NoPool("the code has split the GPU into logical devices")
        self.device = devices[0]
        self._earlier: dict[Pool, float] = {}
        """Each pool that has been replaced, and when."""
        self._in_allocator: ctypes.c_void_p | None = None
        self.is_taken = False
        """Whether TensorFlow has made its allocator, with our pool."""
        try:
            if not pools.limits_hold(devices[0]):
                raise NoPool("this driver cannot limit a memory pool (535 can)")
            self._current = Pool.create(devices[0], limit)
            native.offer_pool(devices[0], self._take)
        except (PoolError, MissingName) as error:
            raise NoPool(error) from None

    def _take(self) -> ctypes.c_void_p:
        self.is_taken = True
        return self._current.handle

    def check_can_change(self) -> None:
        """Raises MissingName unless the limit can change."""
        if not self.is_taken:
            raise MissingName("TensorFlow's use of a pool")
        if self._in_allocator is None:
            self._in_allocator = native.pool_in_allocator(self._current.handle)
            self._current.set_caching(True)  # TensorFlow has set that for its first limit only.

    @property
    def held(self) -> int:
        return sum(pool.held for pool in (self._current, *self._earlier))

    @property
    def live(self) -> int:
        return sum(pool.live for pool in (self._current, *self._earlier))

    def trim(self) -> None:
        """Gives back all that is cached."""
        self._current.trim()
        self._trim_earlier()

    def _trim_earlier(self) -> int:
        """Returns what the earlier pools still hold, and ends those that are empty."""
        for pool, replaced_at in list(self._earlier.items()):
            if pool.held:
                pool.trim()
            if not pool.held and time.monotonic() > replaced_at + _GRACE:
                del self._earlier[pool]
                pool.destroy()
        return sum(pool.held for pool in self._earlier)

    def follow(self, limit: int, slack: int = 0) -> None:
        """Keeps all the pools together within `limit`.

        A change costs the cache, so it does not make one that would gain less than `slack` bytes.
        """
        self.check_can_change()
        assert self._in_allocator is not None
        current = self._current
        gain = limit - self._trim_earlier() - current.limit
        if 0 <= gain < max(slack, CHUNK) or (gain < 0 and current.limit == CHUNK):
            return
        current.trim()
        self._current = Pool.create(current.device, limit - self.held)
        self._current.set_caching(True)
        self._in_allocator.value = self._current.handle.value  # One store, so it is atomic.
        current.set_caching(False)
        self._earlier[current] = time.monotonic()
