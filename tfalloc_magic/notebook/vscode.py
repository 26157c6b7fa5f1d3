"""Tells the monitor which notebook this kernel serves under VS Code, which has no server."""

import atexit
from contextlib import suppress
from typing import Any

from tfalloc_magic.gpus.notebooks import Publisher
from tfalloc_magic.system.tracker import tracker

_VARIABLE = "__vsc_ipynb_file__"


class NotebookName:
    """Publishes the path that VS Code puts in a variable, before or after the extension loads."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._publisher = shell, Publisher()
        self._stop_listening = tracker.listen(end=lambda _: self._publish())
        atexit.register(self._publisher.publish, {})
        self._publish()

    def _publish(self) -> None:
        # The name stays if the variable goes, as at `%reset`.
        if type(path := self._shell.user_ns.get(_VARIABLE)) is str:
            with suppress(AttributeError):  # A terminal's shell has no kernel.
                self._publisher.publish({self._shell.kernel.parent.abs_connection_file: path})

    def close(self) -> None:
        """Withdraws the name."""
        self._stop_listening()
        self._publisher.publish({})
