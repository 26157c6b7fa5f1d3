"""Starts each kernel with a hash seed that it can read, and so give to its workers.

The seed is drawn for each kernel, as Python would draw its secret.
"""

import os
import secrets
from typing import Any


def seed_kernels(server: Any) -> None:
    """Sets PYTHONHASHSEED for the kernels that a server starts, unless the user has."""
    manager = server.kernel_manager
    original = manager.pre_start_kernel

    def pre_start_kernel(kernel_name: str | None, options: dict[str, Any]) -> Any:
        seed = {"PYTHONHASHSEED": str(secrets.randbits(32))}
        options["env"] = seed | dict(options.get("env") or os.environ)
        return original(kernel_name, options)

    manager.pre_start_kernel = pre_start_kernel
