"""The private names of JAX."""

import sys

from tfalloc_magic.private_names import Member

_BRIDGE = "jax._src.xla_bridge"

FIND_PLUGINS = Member(_BRIDGE, "_discover_and_register_pjrt_plugins")
"""The first step of every request for a backend. CUDA's plugin lists the GPUs in it."""
BACKEND_FACTORIES = Member(_BRIDGE, "_backend_factories")
MAKE_CLIENT = Member(_BRIDGE, "xla_client.make_c_api_client")
"""Makes a plugin's devices and their allocator, from the options that JAX's variables stand for."""

PYTREE_REGISTRIES = Member("jax._src.tree_util", "_all_registries")


def has_backend(platform: str | None = None) -> bool:
    """Returns whether JAX is known to have started this backend, or else any."""
    backends = getattr(sys.modules.get(_BRIDGE), "_backends", ())
    return platform in backends if platform else bool(backends)
