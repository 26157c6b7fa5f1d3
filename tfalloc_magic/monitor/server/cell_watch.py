"""Follows the cells of this server's kernels, and posts in the registry when the last one ended.

Jupyter's own `last_activity` would not do: a page reload or a widget's update starts it again.
The note lets every user's monitor say how long a kernel has been idle, with or without the
extension loaded in it.
"""

from typing import Any

from jupyter_client.session import Session
from tornado.ioloop import PeriodicCallback

from tfalloc_magic.gpus.registry import CellNote
from tfalloc_magic.monitor.server.kernels import local_kernels
from tfalloc_magic.platforms import IS_LINUX

_LOOK_MS = 2000


class _Watched:
    """One kernel's process, and a subscription to what it publishes."""

    def __init__(self, pid: int, manager: Any) -> None:
        self._manager = manager
        self._session = Session(config=manager.session.config, key=manager.session.key)
        self._note = CellNote(pid)
        self.cells: set[str] = set()
        """The ids of the requests whose cells are running. Subshells run several at once."""
        self._missed_a_start = self._server_says_busy()
        self._stream = manager.connect_iopub()
        self._stream.socket.linger = 0
        self._stream.on_recv(self._on_message)
        self._note.post(busy=self._missed_a_start)

    def _server_says_busy(self) -> bool:
        return getattr(self._manager, "execution_state", None) == "busy"

    def catch_up(self) -> None:
        """Goes by the server's own state, until any cell from before the subscription is over."""
        if self._missed_a_start and not self._server_says_busy():
            self._missed_a_start = False
            self._note.post(busy=bool(self.cells))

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
        self._note.post(busy=bool(self.cells))

    def close(self) -> None:
        self._note.withdraw()
        self._stream.close()


class CellWatch:
    """Watches each of a server's kernels from its start or restart to its end."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._watched: dict[tuple[str, int], _Watched] = {}
        if IS_LINUX:  # Only that has the registry.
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
