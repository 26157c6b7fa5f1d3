"""Makes private folders on the file system that the kernel and the nodes share."""

import os
import shutil
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.errors import WorkerError
from tfalloc_magic.system.platforms import cache_home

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
            remove(folder)


def remove(folder: Path | str) -> None:
    """Removes a folder, as far as it can."""
    shutil.rmtree(folder, ignore_errors=True)


def copy(source: int, target: int) -> None:
    """Copies all of `source`, whatever its position, which other descriptors may share."""
    done, size = 0, os.fstat(source).st_size
    while done < size:
        if not (sent := os.sendfile(target, source, done, min(size - done, 1 << 30))):
            raise OSError("a file of values has shrunk")
        done += sent


def store(fd: int, path: Path) -> None:
    """Writes the content of `fd` to a new file."""
    with open(path, "xb") as file:
        copy(fd, file.fileno())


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
                store(fd, original := self.folder() / uuid.uuid4().hex)
                entry = os.dup(fd), original
            self._written[key] = entry
            try:
                os.link(entry[1], path)
            except OSError:  # This file system has no hard links.
                store(fd, path)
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
                remove(self._folder)
                self._folder = None
