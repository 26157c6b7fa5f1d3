"""Messages through srun's stdio.

Slurm forwards whole lines, and a site's prolog may print its own, so each message is one marked
line of base64. Its descriptors and long blobs go as files, since this path moves only 10 MB/s.
"""

from __future__ import annotations

import base64
import os
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.transfer.wire.payload import new_fd
from tfalloc_magic.workers.channel import Message, decode, wait_for
from tfalloc_magic.workers.launchers.slurm import folder

_MARK = b"@tfalloc "
_LONG_BLOB = 1 << 18


class Tunnel:
    def __init__(
        self, read: int, write: int, files: Path, store: Callable[[int, Path], None] = folder.store
    ) -> None:
        self.read_fd, self.write_fd = read, write
        self.ended = False
        self.stray: deque[str] = deque(maxlen=20)
        """The latest lines that were not ours."""
        self._files, self._store = files, store
        self._inbox, self._outbox = bytearray(), bytearray()
        os.set_blocking(read, False)
        os.set_blocking(write, False)

    @property
    def backlog(self) -> bool:
        return bool(self._outbox)

    def post(self, message: Message) -> None:
        descriptors, blobs = [], {}
        try:
            for fd in message.fds:
                descriptors.append(name := uuid.uuid4().hex)
                self._store(fd, self._files / name)
        finally:
            message.close()
        for at, blob in enumerate(message.blobs):
            if len(blob) > _LONG_BLOB:
                blobs[at] = name = uuid.uuid4().hex
                (self._files / name).write_bytes(blob)
        short = [b"" if at in blobs else blob for at, blob in enumerate(message.blobs)]
        data = {"data": message.data, "descriptors": descriptors, "blobs": blobs}
        self._outbox += (
            _MARK + base64.b64encode(Message(message.kind, data, short).encode()) + b"\n"
        )
        self.push()

    def push(self) -> None:
        try:
            while self._outbox:
                del self._outbox[: os.write(self.write_fd, self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # The reader finds out, as the end of the stream.
            self._outbox.clear()

    def send(self, message: Message) -> None:
        self.post(message)
        while self._outbox:
            wait_for([], [self.write_fd], None)
            self.push()

    def pull(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self.read_fd, 1 << 16)
            self._inbox += data
            self.ended = not data

    def take(self) -> Message | None:
        while (end := self._inbox.find(b"\n")) >= 0:
            stray, mark, text = bytes(self._inbox[:end]).partition(_MARK)
            del self._inbox[: end + 1]
            if stray.strip():
                self.stray.append(stray.decode(errors="replace"))
            try:
                message = decode(bytearray(base64.b64decode(text)), []) if mark else None
            except ValueError:  # Cut short by the job's end.
                continue
            if message:
                return self._fetch(message)
        return None

    def _fetch(self, wrapped: Message) -> Message:
        """Copies the files into memory: over NFS, a mapping dies with its file."""
        message = Message(wrapped.kind, wrapped.data["data"], wrapped.blobs)
        try:
            for at, name in wrapped.data["blobs"].items():
                message.blobs[int(at)] = (self._files / name).read_bytes()
                (self._files / name).unlink()
            for name in wrapped.data["descriptors"]:
                message.fds.append(new_fd())
                with open(self._files / name, "rb") as file:
                    folder.copy(file.fileno(), message.fds[-1])
                (self._files / name).unlink()
        except BaseException:
            message.close()
            raise
        return message
