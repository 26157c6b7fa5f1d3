"""The Jupyter Server extension behind the sidebar."""

from __future__ import annotations

from typing import Any


def _load_jupyter_server_extension(server: Any) -> None:
    from tfalloc_magic.monitor.server.routes import add_routes

    add_routes(server)
