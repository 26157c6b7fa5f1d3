"""Follows this server's kernels: seeds and lists them, and posts when each last ran a cell.

The list is made anew each time, since restarts and renames change it. The notes in the registry let
every user's monitor say how long a kernel has been idle, with or without the extension loaded.
Jupyter's own `last_activity` would not do: a page reload or a widget's update resets it.
"""

import os
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jupyter_client.session
from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_core.utils import ensure_async
from tornado.ioloop import PeriodicCallback

from tfalloc_magic.gpus.registry import Signs, cell_note
from tfalloc_magic.system.platforms import IS_LINUX


class Session(NamedTuple):
    """A notebook, console or file that uses a kernel."""

    path: str | None
    """The path from the server's root."""
    type: str | None
    name: str | None

    @property
    def title(self) -> str | None:
        """What the views call the session. A console's path is a random id, so its name serves."""
        return self.name or self.path if self.type == "console" else self.path


@dataclass(frozen=True)
class Kernel:
    """One of the server's kernels."""

    id: str
    pid: int
    state: str | None
    """Its execution state, such as idle or busy."""
    last_activity: float | None
    sessions: tuple[Session, ...]
    """The sessions that use the kernel, notebooks first."""
    connection_file: str
    takes_sigint: bool = True
    """False if its specification asks to be interrupted by a message."""

    @property
    def notebook(self) -> str | None:
        """What the views call the kernel."""
        return next((session.title for session in self.sessions), None)

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that clients get."""
        first = self.sessions[0] if self.sessions else Session(None, None, None)
        fields = {name: getattr(self, name) for name in ("id", "pid", "state", "last_activity")}
        paths = [session.path for session in self.sessions]
        return {**fields, "path": first.path, "type": first.type, "paths": paths}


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


async def list_kernels(server: Any, running_cells: Collection[str]) -> list[Kernel]:
    """Returns the kernels on this machine. Those with an id in `running_cells` count as busy."""
    sessions: dict[str, list[Session]] = {}
    listed = await ensure_async(server.session_manager.list_sessions())
    # A console may be attached to a notebook's kernel, which keeps the notebook's name.
    for model in sorted(listed, key=lambda model: model["type"] != "notebook"):
        session = Session(model.get("path"), model.get("type"), model.get("name"))
        sessions.setdefault((model.get("kernel") or {}).get("id", ""), []).append(session)
    kernels = []
    for kernel_id, pid, manager in local_kernels(server):
        active = getattr(manager, "last_activity", None)
        kernels.append(
            Kernel(
                kernel_id,
                pid,
                "busy" if kernel_id in running_cells else getattr(manager, "execution_state", None),
                active.timestamp() if active else None,
                tuple(session for session in sessions.get(kernel_id, ()) if session.title),
                os.fspath(manager.connection_file),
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


def seed_kernels(server: Any) -> None:
    """Starts each kernel with a hash seed that it can read, and so give to its workers.

    The seed is drawn for each kernel, as Python would draw its secret. The user's own seed wins.
    """
    manager = server.kernel_manager
    original = manager.pre_start_kernel

    def pre_start_kernel(kernel_name: str | None, options: dict[str, Any]) -> Any:
        seed = {"PYTHONHASHSEED": str(secrets.randbits(32))}
        options["env"] = seed | dict(options.get("env") or os.environ)
        return original(kernel_name, options)

    manager.pre_start_kernel = pre_start_kernel


_LOOK_MS = 2000


class _Watched:
    """One kernel's process, and a subscription to what it publishes."""

    def __init__(self, pid: int, manager: Any) -> None:
        self._manager = manager
        self._session = jupyter_client.session.Session(
            config=manager.session.config, key=manager.session.key
        )
        self._pid, self._note = pid, Signs()
        self.cells: set[str] = set()
        """The ids of the requests whose cells are running. Subshells run several at once."""
        self._missed_a_start = self._server_says_busy()
        self._stream = manager.connect_iopub()
        self._stream.socket.linger = 0
        self._stream.on_recv(self._on_message)
        self._post_note()

    def _server_says_busy(self) -> bool:
        return getattr(self._manager, "execution_state", None) == "busy"

    def _post_note(self) -> None:
        self._note.replace([cell_note(self._pid, self._missed_a_start or bool(self.cells))])

    def catch_up(self) -> None:
        """Goes by the server's own state, until any cell from before the subscription is over."""
        if self._missed_a_start and not self._server_says_busy():
            self._missed_a_start = False
            self._post_note()

    def _on_message(self, frames: list[bytes]) -> None:
        parts: Any = self._session.feed_identities(frames)[1]
        # Nearly all messages are output, which is not worth decoding.
        if b'"status"' not in parts[1] and b'"execute_input"' not in parts[1]:
            return
        message = self._session.deserialize(parts)
        request = (message["parent_header"] or {}).get("msg_id", "")
        if message["msg_type"] == "execute_input":  # A silent request has none.
            self.cells.add(request)
        elif request in self.cells and message["content"].get("execution_state") == "idle":
            self.cells.remove(request)
        else:
            return
        self._missed_a_start = False
        self._post_note()

    def close(self) -> None:
        self._note.withdraw()
        self._stream.close()


class CellWatch:
    """Watches each of a server's kernels from its start or restart to its end."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._watched: dict[tuple[str, int], _Watched] = {}
        if IS_LINUX:  # Only Linux has the registry.
            PeriodicCallback(self._follow_kernels, _LOOK_MS).start()

    def running(self) -> set[str]:
        """Returns the ids of the kernels that run a cell.

        The server calls such a kernel idle once any other request, as to a subshell, has ended.
        """
        return {kernel_id for (kernel_id, _), watched in self._watched.items() if watched.cells}

    def _follow_kernels(self) -> None:
        managers = {(id, pid): manager for id, pid, manager in local_kernels(self._server)}
        for key in self._watched.keys() - managers.keys():
            self._watched.pop(key).close()
        for key, manager in managers.items():
            if key in self._watched:
                self._watched[key].catch_up()
            else:
                self._watched[key] = _Watched(key[1], manager)
