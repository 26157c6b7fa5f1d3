"""Carries messages through srun's stdio, with the methods of a `Channel`.

Slurm forwards whole lines, and a site's prolog may print its own, so each message is one marked
line of base64. Its descriptors go as files, and so does a long message, since this path moves only
10 MB/s.
"""

import base64
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.isolation.slurm import folder
from tfalloc_magic.isolation.workers.channel import close_all, wait_for
from tfalloc_magic.isolation.workers.protocol import Message
from tfalloc_magic.system.syscalls import new_fd

_MARK = b"@tfalloc "
_LONG = 1 << 18


class Tunnel:
    """One end. `store` writes a descriptor's content to a path in the shared folder `files`."""

    def __init__(
        self, read: int, write: int, files: Path, store: Callable[[int, Path], None] = folder.store
    ) -> None:
        self.read_fd, self.write_fd = read, write
        self.ended = False
        self.stray: deque[str] = deque(maxlen=20)
        """The latest lines that were not ours."""
        self._files, self._store = files, store
        self._inbox, self.outbox = bytearray(), bytearray()
        os.set_blocking(read, False)
        os.set_blocking(write, False)

    def post(self, message: Message) -> None:
        name, data = uuid.uuid4().hex, pickle.dumps(message, 5)
        try:
            for number, fd in enumerate(message.fds):
                self._store(fd, self._files / f"{name}-{number}")
        finally:
            close_all(message.fds)
        if len(data) > _LONG:
            (self._files / name).write_bytes(data)
            data = b""
        self.outbox += _MARK + base64.b64encode(pickle.dumps((name, data), 5)) + b"\n"
        self.push()

    def push(self) -> None:
        try:
            while self.outbox:
                del self.outbox[: os.write(self.write_fd, self.outbox)]
        except BlockingIOError:
            pass
        except OSError:  # The reader finds out, as the end of the stream.
            self.outbox.clear()

    def send(self, message: Message) -> None:
        self.post(message)
        while self.outbox:
            wait_for([], [self.write_fd], None)
            self.push()

    def pull(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self.read_fd, 1 << 16)
            self._inbox += data
            self.ended = not data

    def take(self) -> Message | None:
        while (end := self._inbox.find(b"\n")) >= 0:
            stray, _, text = bytes(self._inbox[:end]).partition(_MARK)
            del self._inbox[: end + 1]
            if stray.strip():
                self.stray.append(stray.decode(errors="replace"))
            try:
                name, data = pickle.loads(base64.b64decode(text))
            except (ValueError, EOFError, pickle.UnpicklingError):
                continue  # The line has no mark, or was cut short by the job's end.
            return self._fetch(name, data)
        return None

    def _fetch(self, name: str, data: bytes) -> Message:
        """Copies a message's files into memory: over NFS, a mapping dies with its file."""
        if not data:
            data = (self._files / name).read_bytes()
            (self._files / name).unlink()
        message: Message = pickle.loads(data)
        paths = [self._files / f"{name}-{number}" for number in range(len(message.fds))]
        message.fds.clear()
        try:
            for path in paths:
                message.fds.append(new_fd())
                with open(path, "rb") as file:
                    folder.copy(file.fileno(), message.fds[-1])
                path.unlink()
        except BaseException:
            close_all(message.fds)
            raise
        return message
