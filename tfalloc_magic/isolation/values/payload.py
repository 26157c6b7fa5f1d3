"""What moves between two processes, and the shortages that can keep it from moving."""

import contextlib
import errno
import os
from collections.abc import Iterator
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

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Closes the files if the block fails, as the payload will then never be sent."""
        try:
            yield
        except BaseException:
            self.close()
            raise


_BY_NUMBER = {
    errno.ENOMEM: "is short of memory (ulimit -v)",
    errno.EFBIG: "may not write so large a file (ulimit -f)",
    errno.EMFILE: "has too many open files (ulimit -n)",
    errno.ENFILE: "is on a machine with too many open files",
    errno.ENOSPC: "has no space left for a temporary file",
    errno.EDQUOT: "has no space left for a temporary file",
}


def shortage(error: BaseException | None) -> str | None:
    """Returns the rest of a sentence about the process, if the error or its cause is a shortage."""
    if isinstance(error, MemoryError):
        return _BY_NUMBER[errno.ENOMEM]
    if isinstance(error, OSError):
        return _BY_NUMBER.get(error.errno or 0)
    return shortage(error.__cause__) if error else None
