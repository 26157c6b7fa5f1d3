"""What moves between two processes: a small header, and a few anonymous files."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import dataclass, field


@dataclass
class Payload:
    """Only the content of the files matters, so they may be passed on or copied."""

    header: bytes
    fds: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.header) + sum(os.fstat(fd).st_size for fd in self.fds)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


def new_fd() -> int:
    """An empty file with no name, which vanishes with its last descriptor or mapping."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("tfalloc")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
