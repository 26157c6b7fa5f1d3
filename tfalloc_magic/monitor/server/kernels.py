"""Lists this server's kernels, anew each time, since restarts and renames change them."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_core.utils import ensure_async

_JSON_FIELDS = ("id", "pid", "state", "last_activity", "path", "type")


class Session(NamedTuple):
    """A notebook, console or file that uses a kernel."""

    path: str | None
    type: str | None
    name: str | None

    @property
    def title(self) -> str | None:
        """What the views call it. A console's path is a random id, so it goes by its name."""
        return self.name or self.path if self.type == "console" else self.path


@dataclass(frozen=True)
class Kernel:
    """One of the server's kernels, with its first session if it has one."""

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
    other_sessions: tuple[Session, ...] = ()
    takes_sigint: bool = True
    """False if its specification asks to be interrupted by a message."""

    @property
    def sessions(self) -> list[Session]:
        """All that use it, notebooks first."""
        first = Session(self.path, self.type, self.name)
        return [session for session in (first, *self.other_sessions) if session.title]

    @property
    def notebook(self) -> str | None:
        """What the views call it."""
        return next((session.title for session in self.sessions), None)

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that clients get."""
        fields = {name: getattr(self, name) for name in _JSON_FIELDS}
        return {**fields, "paths": [session.path for session in self.sessions]}


def local_kernels(server: Any) -> Iterator[tuple[str, int, Any]]:
    """Yields each kernel's id, pid and manager. The pid of one behind a gateway means nothing."""
    for kernel_id in server.kernel_manager.list_kernel_ids():
        manager = server.kernel_manager.get_kernel(kernel_id)
        provisioner = getattr(manager, "provisioner", None)
        if (
            isinstance(provisioner, LocalProvisioner)
            and provisioner.has_process
            and provisioner.pid
        ):
            yield kernel_id, provisioner.pid, manager


async def list_kernels(server: Any, running_cells: Collection[str] = ()) -> list[Kernel]:
    """Returns the kernels on this machine. Those with an id in `running_cells` count as busy."""
    sessions: dict[str, list[Session]] = {}
    listed = await ensure_async(server.session_manager.list_sessions())
    # A console may be attached to a notebook's kernel, which keeps the notebook's name.
    for model in sorted(listed, key=lambda model: model["type"] != "notebook"):
        session = Session(model.get("path"), model.get("type"), model.get("name"))
        sessions.setdefault((model.get("kernel") or {}).get("id", ""), []).append(session)
    kernels = []
    for kernel_id, pid, manager in local_kernels(server):
        first, *others = sessions.get(kernel_id) or [Session(None, None, None)]
        active = getattr(manager, "last_activity", None)
        kernels.append(
            Kernel(
                kernel_id,
                pid,
                "busy" if kernel_id in running_cells else getattr(manager, "execution_state", None),
                active.timestamp() if active else None,
                *first,
                os.fspath(manager.connection_file),
                tuple(others),
                getattr(manager.kernel_spec, "interrupt_mode", "signal") == "signal",
            )
        )
    return kernels


def follow_renames(server: Any) -> None:
    """Moves a session along with its file. JupyterLab does that only while the file is open."""

    async def on_change(logger: Any, schema_id: str, data: dict[str, Any]) -> None:
        if data.get("action") != "rename":
            return
        old, new = data["source_path"].strip("/"), data["path"].strip("/")
        for session in await ensure_async(server.session_manager.list_sessions()):
            if session["type"] != "console" and f"{session['path']}/".startswith(f"{old}/"):
                path = new + session["path"].removeprefix(old)
                changes = {"path": path, "name": path.rpartition("/")[2]}
                await ensure_async(server.session_manager.update_session(session["id"], **changes))

    schema = "https://events.jupyter.org/jupyter_server/contents_service/v1"
    server.event_logger.add_listener(schema_id=schema, listener=on_change)
