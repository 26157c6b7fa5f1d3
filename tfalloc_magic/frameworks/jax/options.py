"""Provides the options of `jax.config`."""

import enum
import re
import sys
from typing import Any

from tfalloc_magic.transfer.plugins import StateProvider

# Which devices a process uses is for its share to say.
_DEVICES = re.compile("platform|visible_devices|backend")


def _read() -> dict[str, Any]:
    options = sys.modules["jax"].config.values
    plain = {k: v.value if isinstance(v, enum.Enum) else v for k, v in options.items()}
    return {
        key: (value,)
        for key, value in plain.items()
        if isinstance(value, str | int | float | None) and not _DEVICES.search(key)
    }


def _write(key: str, value: tuple[Any] | None) -> None:
    config = sys.modules["jax"].config
    if value is not None and key in config.values:  # Some come with a submodule.
        config.update(key, value[0])


PROVIDERS = [StateProvider("JAX", "jax", _read, _write)]
