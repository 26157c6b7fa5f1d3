"""Holds JAX to its part of the share, and keeps it from preallocating past any share.

It rewrites the options that JAX has made of XLA_PYTHON_CLIENT_MEM_FRACTION and its like, and sets
none of those variables: with both names of that one set, JAX silently runs on the CPU.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

from tfalloc_magic.gpus.pools import Pool
from tfalloc_magic.shares.frameworks import Block
from tfalloc_magic.shares.memory.binding import BoundFramework
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.system import patches
from tfalloc_magic.system.notices import say_once
from tfalloc_magic.system.private_names import Member
from tfalloc_magic.system.units import format_size

_BRIDGE = "jax._src.xla_bridge"

FIND_PLUGINS = Member(_BRIDGE, "_discover_and_register_pjrt_plugins")
"""The first step of every request for a backend. CUDA's plugin lists the GPUs in it."""
BACKEND_FACTORIES = Member(_BRIDGE, "_backend_factories")
MAKE_CLIENT = Member(_BRIDGE, "xla_client.make_c_api_client")
"""Makes a plugin's devices and their allocator, from the options that JAX's variables stand for."""

_UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
_OWN_ALLOCATOR = ("XLA_PYTHON_CLIENT_ALLOCATOR", _UNIFIED)
_DEFAULT_FRACTION = 0.75
_CAPPED_ALLOCATORS = ("default", "bfc")


def has_backend(platform: str | None = None) -> bool:
    """Returns whether JAX is known to have started this backend, or else any."""
    backends = getattr(sys.modules.get(_BRIDGE), "_backends", ())
    return platform in backends if platform else bool(backends)


class _Jax(BoundFramework):
    """JAX's allocator. Under a cap, its limit is fixed and its cache stays.

    With no cap to lose, it can run on the driver's default pool instead, which can be trimmed.
    """

    name, module = "JAX", "jax"
    _is_on_pool = False

    def patch(self) -> None:
        patches.install(_FEATURE)

    def is_on_gpu(self) -> bool:
        return has_backend("cuda")

    def can_resize(self) -> bool:
        return False

    def can_trim(self) -> bool:
        return self._is_on_pool and self.is_on_gpu()

    def trim(self, position: int) -> None:
        Pool.default(position).trim()

    def live(self) -> int:
        devices = sys.modules["jax"].local_devices(backend="cuda") if self.is_on_gpu() else ()
        return sum((device.memory_stats() or {}).get("bytes_in_use", 0) for device in devices)

    def blocks(self, value: Any, is_suspended: bool) -> list[Block]:
        if not (type(value).__name__ == "ArrayImpl" and self.is_on_gpu()) or value.is_deleted():
            return []
        if not any(device.platform == "gpu" for device in value.devices()):
            return []
        if is_suspended or len(value.devices()) > 1:
            return [Block.somewhere(value, value.on_device_size_in_bytes())]
        return [Block(value.unsafe_buffer_pointer(), value.nbytes)]

    def held(self, position: int) -> int:
        if self._is_on_pool:
            return Pool.default(position).held
        devices = sys.modules["jax"].local_devices(backend="cuda")
        figures = [d.memory_stats() or {} for d in devices if d.local_hardware_id == position]
        return sum(one.get("pool_bytes", one.get("peak_bytes_in_use", 0)) for one in figures)

    def warnings(self) -> list[str | None]:
        plan = this_process.plan
        if not (plan and plan.binds_all and self.is_on_gpu() and not self.has_started()):
            return []
        return ["JAX has already started, so the share cannot bind it. Restart the kernel."]

    def find_plugins(self, original: Any) -> Any:
        """Wraps the first step of JAX's start. After an error in a later one, it uses the CPU."""
        platforms = sys.modules["jax"].config.jax_platforms or "cuda"
        if has_backend() or not {"cuda", "gpu"} & set(platforms.split(",")):
            return original()
        self.before_listing()
        result = original()
        if "cuda" in BACKEND_FACTORIES():
            self.start()
        return result

    def make_client(
        self, original: Any, platform: str, options: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """Wraps the making of a backend's devices."""
        plan = this_process.plan
        if platform == "cuda" and plan and plan.share:
            options = shaped(options or {}, plan, min(self.limits.values(), default=None))
        is_chosen = "memory_fraction" in (options or ()) or any(map(os.getenv, _OWN_ALLOCATOR))
        if platform == "cuda" and this_process.trims() and not (self.limits or is_chosen):
            options = {**(options or {}), "allocator": "cuda_async"}
            self._is_on_pool = True
        if not (platform == "cuda" and self.limits and (unified := os.environ.pop(_UNIFIED, None))):
            return original(platform, options, *rest, **named)
        try:  # With unified memory, JAX would take the whole GPU for its limit.
            say_once(f"JAX ignores {_UNIFIED} to keep to the share. cap=tensorflow allows it.")
            return original(platform, options, *rest, **named)
        finally:
            os.environ[_UNIFIED] = unified


def shaped(options: Mapping[str, Any], plan: Plan, limit: int | None) -> dict[str, Any]:
    """Returns the options of JAX's GPU client, within a plan. `limit` is None if unbound."""
    total = max(grant.total or 0 for grant in plan.grants)  # One fraction serves all the GPUs.
    own, result = options.get("memory_fraction"), dict(options)
    if limit is None or not total:
        room = (plan.share or 0) - plan.headroom
        if options.get("preallocate", True) and not 0 < (own or _DEFAULT_FRACTION) * total <= room:
            say_once("JAX does not preallocate here, since that would exceed the share.")
            result["preallocate"] = False
        if limit is not None:
            say_once("The driver gives no size for the GPU, so the share does not bind JAX.")
        return result
    if own and own * total > limit:
        say_once(
            f"The code asks for {own:g} of the GPU, but the share leaves JAX {format_size(limit)}. "
            "It gets that; frac= or mem= raises it."
        )
    if (allocator := options.get("allocator", "default")) not in _CAPPED_ALLOCATORS:
        say_once(
            f"XLA_PYTHON_CLIENT_ALLOCATOR={allocator} may ignore the cap, so JAX can exceed the "
            "share. Unset it before JAX starts."
        )
    result.pop("memory_fraction_policy", None)  # JAX 0.12's default, by which the pool may grow.
    result["memory_fraction"] = min(own or 1.0, limit / total)
    result["preallocate"] = not plan.growth or options.get("preallocate", False)
    return result


FRAMEWORK = _Jax()

_FEATURE = patches.Feature(
    "the share does not bind JAX",
    [
        patches.around(FIND_PLUGINS, FRAMEWORK.find_plugins),
        patches.around(MAKE_CLIENT, FRAMEWORK.make_client),
    ],
    check=BACKEND_FACTORIES,
    removable=lambda: not this_process.binds_frameworks(),
)
