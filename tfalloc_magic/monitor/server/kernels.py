"""Lists this server's kernels, anew each time, since restarts and renames change them."""

import os
from dataclasses import dataclass
from typing import Any

from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_core.utils import ensure_async

_JSON_FIELDS = ("id", "pid", "state", "last_activity", "path", "type")


@dataclass(frozen=True)
class Kernel:
    """One of the server's kernels, with its session if it has one."""

    id: str
    pid: int
    state: str | None
    """Its execution state, such as idle or busy."""
    last_activity: float | None
    path: str | None
    """The session's path, from the server's root."""
    type: str | None
    """The session's type: notebook, console or file."""
    name: str | None
    connection_file: str

    @property
    def notebook(self) -> str | None:
        """What the views call it. A console's path is a random id, so it goes by its name."""
        return self.name or self.path if self.type == "console" else self.path

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that clients get."""
        return {name: getattr(self, name) for name in _JSON_FIELDS}


async def list_kernels(server: Any) -> list[Kernel]:
    """Returns the kernels on this machine: the pid of one behind a gateway means nothing here."""
    sessions: dict[str, dict[str, Any]] = {}
    for session in await ensure_async(server.session_manager.list_sessions()):
        kernel_id = (session.get("kernel") or {}).get("id", "")
        # A console may be attached to a notebook's kernel, which keeps the notebook's name.
        if kernel_id not in sessions or session["type"] == "notebook":
            sessions[kernel_id] = session
    kernels = []
    for kernel_id in server.kernel_manager.list_kernel_ids():
        manager = server.kernel_manager.get_kernel(kernel_id)
        provisioner = getattr(manager, "provisioner", None)
        if not (isinstance(provisioner, LocalProvisioner) and provisioner.pid):
            continue
        if not provisioner.has_process:
            continue
        session = sessions.get(kernel_id, {})
        active = getattr(manager, "last_activity", None)
        kernels.append(
            Kernel(
                kernel_id,
                provisioner.pid,
                getattr(manager, "execution_state", None),
                active.timestamp() if active else None,
                session.get("path"),
                session.get("type"),
                session.get("name"),
                os.fspath(manager.connection_file),
            )
        )
    return kernels
