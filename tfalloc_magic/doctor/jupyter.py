"""Checks that Jupyter has our server extension and sidebar enabled."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tfalloc_magic.doctor.findings import Finding


def check() -> Iterator[Finding]:
    """Checks this environment's configuration on disk. A server in another one has its own."""
    try:
        from jupyter_core.paths import jupyter_config_path
        from jupyter_server.config_manager import BaseJSONConfigManager
    except ImportError:  # Without a Jupyter server, there is nothing to enable.
        return

    def read_config(section: str, folder: str, *keys: str) -> dict[str, Any]:
        """Returns what is on and off under `keys`, merged over Jupyter's folders. A list is on."""
        merged: dict[str, Any] = {}
        for root in reversed(jupyter_config_path()):
            with suppress(OSError, ValueError, AttributeError, TypeError):  # A damaged file
                value = BaseJSONConfigManager(config_dir=os.path.join(root, folder)).get(section)
                for key in keys:
                    value = value.get(key, {})
                merged |= value if isinstance(value, dict) else dict.fromkeys(value, True)
        return merged

    server = read_config("jupyter_server_config", "", "ServerApp", "jpserver_extensions")
    states = [on for name, on in server.items() if name.split(".")[0] == "tfalloc_magic"]
    if states and all(states):
        yield Finding("The server extension is enabled.")
    else:
        yield Finding(
            f"The server extension is {'disabled' if states else 'not enabled'}, so the sidebar "
            "has no data.",
            "jupyter server extension enable tfalloc_magic, then restart the server.",
        )
    if read_config("page_config", "labconfig", "disabledExtensions").get("tfalloc-magic"):
        yield Finding("The sidebar is disabled.", "jupyter labextension enable tfalloc-magic")
