"""The Jupyter Server extension behind the sidebar. docs/monitor.md describes its routes."""

from tfalloc_magic.monitor.server.routes import add_routes as _load_jupyter_server_extension

__all__ = ["_load_jupyter_server_extension"]
