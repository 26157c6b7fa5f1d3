"""The Jupyter Server extension behind the sidebar. docs/reference.md describes its routes.

routes              the handlers, and the sample that all clients share
kernels             this server's kernels: their hash seeds, and when each last ran a cell
sidebar             what the sidebar draws, which buttons it offers, and what they promise
confirmations       the dialog that comes before a button acts
actions             what each button does
suspend_in_kernel   the script that Suspend and Resume run in a kernel
"""

from tfalloc_magic.monitor.server.routes import add_routes as _load_jupyter_server_extension

__all__ = ["_load_jupyter_server_extension"]
