"""What moves between two processes: a small header, and a few anonymous files."""

import contextlib
import os
import tempfile
from dataclasses import dataclass, field


@dataclass
class Payload:
    """An encoded message. Only the content of its files matters, so they may be copied."""

    header: bytes
    fds: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The number of bytes in the header and the files."""
        return len(self.header) + sum(os.fstat(fd).st_size for fd in self.fds)

    def close(self) -> None:
        """Closes the files."""
        while self.fds:
            os.close(self.fds.pop())


def new_fd() -> int:
    """Opens an empty file with no name, which vanishes with its last descriptor or mapping."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create("tfalloc")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
