"""Holds JAX to its part of the share, and keeps it from preallocating past any share.

It rewrites the options that JAX has made of XLA_PYTHON_CLIENT_MEM_FRACTION and its like, and sets
none of those variables: with both names of that one set, JAX silently runs on the CPU.
"""

import sys
from collections.abc import Mapping
from typing import Any

from tfalloc_magic.frameworks import patches
from tfalloc_magic.frameworks.binding import BoundFramework
from tfalloc_magic.frameworks.jax import _compat as compat
from tfalloc_magic.notices import say_once
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import this_process
from tfalloc_magic.units import format_size

_DEFAULT_FRACTION = 0.75
_CAPPED_ALLOCATORS = ("default", "bfc")


class _Jax(BoundFramework):
    """JAX's allocator, whose limit is fixed when it is made."""

    name, module = "JAX", "jax"

    def patch(self) -> None:
        patches.install(_FEATURE)

    def is_on_gpu(self) -> bool:
        return compat.has_backend("cuda")

    def held(self, position: int) -> int:
        devices = sys.modules["jax"].local_devices(backend="cuda")
        figures = [d.memory_stats() or {} for d in devices if d.local_hardware_id == position]
        return sum(one.get("pool_bytes", one.get("peak_bytes_in_use", 0)) for one in figures)

    def warnings(self) -> list[str | None]:
        plan = this_process.plan
        if not (plan and plan.binds_all and self.is_on_gpu()):
            return []
        return ["JAX has already started, so the share cannot bind it. Restart the kernel."]

    def find_plugins(self, original: Any) -> Any:
        """Wraps the first step of JAX's start. After an error in a later one, it uses the CPU."""
        platforms = sys.modules["jax"].config.jax_platforms or "cuda"
        if compat.has_backend() or not {"cuda", "gpu"} & set(platforms.split(",")):
            return original()
        self.before_listing()
        result = original()
        if "cuda" in compat.BACKEND_FACTORIES():
            self.start()
        return result

    def make_client(
        self, original: Any, platform: str, options: Any = None, *rest: Any, **named: Any
    ) -> Any:
        """Wraps the making of a backend's devices."""
        plan = this_process.plan
        if platform == "cuda" and plan and plan.share:
            options = shaped(options or {}, plan, min(self.limits.values(), default=None))
        return original(platform, options, *rest, **named)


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
            say_once("The driver gives no size for the GPU, so cap=all does not bind JAX.")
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
        patches.around(compat.FIND_PLUGINS, FRAMEWORK.find_plugins),
        patches.around(compat.MAKE_CLIENT, FRAMEWORK.make_client),
    ],
    check=compat.BACKEND_FACTORIES,
    removable=lambda: not this_process.binds_frameworks(),
)
