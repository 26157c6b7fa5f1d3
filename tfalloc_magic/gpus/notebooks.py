"""Tells other processes which notebook a kernel serves now.

A kernel's environment names its notebook as it was called at the start, which is often
Untitled.ipynb. So the server keeps the present path in a file beside the kernel's connection
file, in the user's private runtime folder. Under VS Code, which has no server, the kernel does.
"""

import atexit
import contextlib
import os
from collections.abc import Mapping

_SUFFIX = ".notebook"
# Windows has neither flag, and its folders hold no pipes.
_NONBLOCK, _NOFOLLOW = getattr(os, "O_NONBLOCK", 0), getattr(os, "O_NOFOLLOW", 0)


def path_of(connection_file: str) -> str | None:
    """Returns the path that a server has published for the kernel with this connection file."""
    try:
        # Without O_NONBLOCK, a pipe of that name would stop every view.
        with open(os.open(connection_file + _SUFFIX, os.O_RDONLY | _NONBLOCK), "rb") as file:
            return (file.read(4096) or b"").decode(errors="replace") or None
    except OSError:
        return None


class Publisher:
    """The writer of one process's files, which also removes those of kernels that have ended."""

    def __init__(self) -> None:
        self._written: dict[str, str] = {}
        atexit.register(self.publish, {})

    def publish(self, paths: Mapping[str, str]) -> None:
        """Makes the files match `paths`, every notebook's path by its kernel's connection file."""
        for connection_file in self._written.keys() - paths.keys():
            with contextlib.suppress(OSError):
                os.unlink(connection_file + _SUFFIX)
        for connection_file, path in paths.items() - self._written.items():
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _NOFOLLOW
            with (
                contextlib.suppress(OSError),
                open(os.open(connection_file + _SUFFIX, flags, 0o600), "wb") as file,
            ):
                file.write(os.fsencode(path))
        self._written = dict(paths)
