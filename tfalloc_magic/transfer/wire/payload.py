"""What moves between two processes: a small header, and a few anonymous files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field

from tfalloc_magic import syscalls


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

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Closes the files if the block fails, as the payload will then never be sent."""
        try:
            yield
        except BaseException:
            self.close()
            raise


def new_fd() -> int:
    """Opens an empty file with no name, which vanishes with its last descriptor or mapping."""
    with contextlib.suppress(AttributeError, OSError):
        return syscalls.memfd_create("tfalloc")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
