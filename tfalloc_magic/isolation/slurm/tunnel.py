"""Carries messages through srun's stdio, and their files through a folder that the node shares.

Slurm forwards whole lines, and a site's prolog may print its own, so each message is one marked
line of base64. Its descriptors go as files, and so does a long message, since srun moves only
10 MB/s.
"""

import base64
import os
import pickle
import shutil
import tempfile
import threading
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.isolation.workers.channel import close_all, wait_for
from tfalloc_magic.isolation.workers.protocol import Message
from tfalloc_magic.system.platforms import cache_home
from tfalloc_magic.system.syscalls import new_fd

# Private folders on the file system that the kernel and the nodes share

VARIABLE = "TFALLOC_SHARED_DIR"
_REMEMBERED = 8
"""How many of a sweep's latest large buffers are kept for other jobs."""


def new_folder() -> Path:
    """Makes a folder that only this user can open."""
    root = Path(os.environ.get(VARIABLE) or cache_home() / "slurm").expanduser().absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove_abandoned(root)
        return Path(tempfile.mkdtemp(prefix=f"{_prefix()}{os.getpid()}-", dir=root))
    except OSError as error:
        raise WorkerError(
            f"Could not make a folder in {root}: {error.strerror}. "
            f"Set {VARIABLE} to a folder that you and the compute nodes can write."
        ) from None


def _prefix() -> str:
    """Returns how the names of this user's folders begin, when made on this machine."""
    return f"tfalloc-{os.getuid()}-{os.uname().nodename}-"


def _remove_abandoned(root: Path) -> None:
    """Removes the folders that a process of this user and machine left when it was killed."""
    for folder in root.iterdir():
        pid = folder.name.removeprefix(_prefix()).partition("-")[0]
        if folder.name.startswith(_prefix()) and pid.isdigit() and not Path("/proc", pid).exists():
            remove_folder(folder)


def remove_folder(folder: Path | str) -> None:
    """Removes a folder, as far as it can."""
    shutil.rmtree(folder, ignore_errors=True)


def _store(fd: int, path: Path) -> None:
    """Writes all of `fd` to a new file, whatever the position, which others may share."""
    shutil.copyfile(f"/proc/self/fd/{fd}", path)


class SharedFiles:
    """Writes a buffer that many jobs need once, and gives each of them a link to it."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._lock = threading.RLock()
        # The descriptor stays open so that its inode's number cannot come to mean other content.
        self._written: dict[tuple[int, int], tuple[int, Path]] = {}

    def folder(self) -> Path:
        """Returns the folder of the shared copies, which it makes on first use."""
        with self._lock:
            self._folder = self._folder or new_folder()
            return self._folder

    def store(self, fd: int, path: Path) -> None:
        """Makes `path` a file with the content of `fd`."""
        status = os.fstat(fd)
        key = status.st_dev, status.st_ino
        with self._lock:
            entry = self._written.pop(key, None)
            if entry is None:
                _store(fd, original := self.folder() / uuid.uuid4().hex)
                entry = os.dup(fd), original
            self._written[key] = entry
            try:
                os.link(entry[1], path)
            except OSError:  # This file system has no hard links.
                _store(fd, path)
            if len(self._written) > _REMEMBERED:
                self._forget(next(iter(self._written)))

    def _forget(self, key: tuple[int, int]) -> None:
        fd, path = self._written.pop(key)
        os.close(fd)
        with suppress(OSError):
            path.unlink()

    def close(self) -> None:
        """Removes the copies. A later `store` starts anew."""
        with self._lock:
            for key in list(self._written):
                self._forget(key)
            if self._folder:
                remove_folder(self._folder)
                self._folder = None


# Messages

_MARK = b"@tfalloc "
_LONG = 1 << 18


class Tunnel:
    """One end, with the methods of a `Channel`. `files` is its folder, and `shared` its sweep's."""

    def __init__(
        self, read: int, write: int, files: Path, shared: SharedFiles | None = None
    ) -> None:
        self.read_fd, self.write_fd = read, write
        self.ended = False
        self.stray: deque[str] = deque(maxlen=20)
        """The latest lines that were not ours."""
        self._files, self._store = files, shared.store if shared else _store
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
                shutil.copyfile(path, f"/proc/self/fd/{message.fds[-1]}")
                path.unlink()
        except BaseException:
            close_all(message.fds)
            raise
        return message
