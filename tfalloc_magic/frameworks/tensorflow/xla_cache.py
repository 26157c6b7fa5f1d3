"""Keeps one cache of compiled XLA programs for all of a user's workers.

Without it, each new worker compiles the same model again.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

from tfalloc_magic.units import GIB

LIMIT = GIB
_DIRECTORY_FLAG = "--tf_xla_persistent_cache_directory"
_AUTOTUNE_FLAG = "--xla_gpu_per_fusion_autotune_cache_dir"
_AUTOTUNE_SINCE = (2, 19)  # An XLA that does not know a flag aborts.


def cache_home() -> Path:
    """Returns this package's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tfalloc")


def use(hardware: str) -> None:
    """Points XLA at the cache, unless the user has one. Call it before devices are listed.

    Programs are kept apart by `hardware`, host and version.
    """
    version = getattr(sys.modules.get("tensorflow"), "__version__", None)
    if not version or _DIRECTORY_FLAG in os.environ.get("TF_XLA_FLAGS", ""):
        return
    key = hashlib.sha256(f"{version} {os.uname().nodename} {hardware}".encode()).hexdigest()[:16]
    root = cache_home() / "xla"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
        # The cache holds code that we will run, so nobody else may be able to write there.
        if status.st_uid != os.geteuid() or status.st_mode & 0o077 or '"' in str(root):
            return
        (root / key / "autotune").mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if not _has_room(root):  # A cache that cannot be written makes the compilation itself fail.
        return
    folder = str(root / key).replace("\\", "\\\\")
    _add_flags(
        "TF_XLA_FLAGS", f'{_DIRECTORY_FLAG}="{folder}" --tf_xla_persistent_cache_device_types=GPU'
    )
    release = tuple(int(part) for part in version.split(".")[:2])
    if release >= _AUTOTUNE_SINCE and _AUTOTUNE_FLAG not in os.environ.get("XLA_FLAGS", ""):
        _add_flags("XLA_FLAGS", f'{_AUTOTUNE_FLAG}="{folder}/autotune"')


def _has_room(root: Path) -> bool:
    space = os.statvfs(root)
    return os.access(root, os.W_OK) and space.f_bavail * space.f_frsize >= LIMIT // 4


def _add_flags(name: str, flags: str) -> None:
    """Appends to a variable of flags."""
    given = os.environ.get(name, "").strip()
    if not given or given.startswith("--"):  # Anything else is the name of a file of flags.
        os.environ[name] = f"{given} {flags}".strip()


def prune(limit: int = LIMIT) -> None:
    """Removes the least recently used programs until the cache fits."""
    entries = []
    for folder, _, names in os.walk(cache_home() / "xla"):
        for name in names:
            with suppress(OSError):
                status = os.stat(path := os.path.join(folder, name))
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with suppress(OSError):
            os.unlink(path)
        excess -= size
