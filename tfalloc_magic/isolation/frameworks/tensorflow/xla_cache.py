"""Keeps one cache of compiled XLA programs for all of a user's workers.

Without the cache, each new worker compiles the same model again.
"""

import errno
import hashlib
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfalloc_magic.isolation.frameworks.tensorflow._compat import xla as compat
from tfalloc_magic.system import patches, syscalls
from tfalloc_magic.system.platforms import cache_home
from tfalloc_magic.system.units import GIB, MIB

LIMIT = GIB
_TRIAL_SIZE = 64 * MIB
"""The space that a worker must be able to take before it writes to the cache."""
_DIRECTORY_FLAG = "--tf_xla_persistent_cache_directory"
_AUTOTUNE_FLAG = "--xla_gpu_per_fusion_autotune_cache_dir"
_AUTOTUNE_SINCE = (2, 19)  # An XLA that does not know a flag aborts.

_steps_of_size: Counter[int] = Counter()


def _name_repeatably(
    define: Callable[..., Any], name: str, graph: Any, *args: Any, **kwargs: Any
) -> Any:
    """Gives each step that Keras traces a name that is the same in every worker.

    The name is part of the cache's key, and TensorFlow's own number counts every tensor made so
    far. Other functions keep that number, since an exported graph may take them elsewhere.
    """
    # The trace that builds the optimizer never runs, and no later worker has one.
    if name.removeprefix(compat.KERAS_STEP).isdigit() and not compat.trace_created_variables():
        size = len(graph.get_operations())  # The size tells training from prediction.
        _steps_of_size[size] += 1
        name = f"{compat.KERAS_STEP}{size}_{_steps_of_size[size]}"
    return define(name, graph, *args, **kwargs)


REPEATABLE_NAMES = patches.Feature(
    "a new worker may compile a model again that is already in XLA's cache",
    [patches.around(compat.DEFINE_FUNCTION, _name_repeatably, "name", "graph")],
)


def use(hardware: str) -> None:
    """Points XLA at the cache, unless the user has one. Call it before devices are listed.

    Programs are kept apart by `hardware`, host and version.
    """
    if not (version := getattr(sys.modules.get("tensorflow"), "__version__", None)):
        return
    if _DIRECTORY_FLAG in os.environ.get("TF_XLA_FLAGS", ""):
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
    # A write to the cache that fails makes the compilation itself fail.
    writable = _has_room(root / key) and os.access(root / key / "autotune", os.W_OK)
    folder = str(root / key).replace("\\", "\\\\")
    _add_flags(
        "TF_XLA_FLAGS", f'{_DIRECTORY_FLAG}="{folder}" --tf_xla_persistent_cache_device_types=GPU'
    )
    if not writable:
        _add_flags("TF_XLA_FLAGS", "--tf_xla_persistent_cache_read_only=true")
        return
    release = tuple(int(part) for part in version.split(".")[:2])
    if release >= _AUTOTUNE_SINCE and _AUTOTUNE_FLAG not in os.environ.get("XLA_FLAGS", ""):
        _add_flags("XLA_FLAGS", f'{_AUTOTUNE_FLAG}="{folder}/autotune"')


def _has_room(folder: Path) -> bool:
    """Takes some space for a moment, since only that shows a quota or a limit on a file's size."""
    try:
        space = os.statvfs(folder)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            try:
                syscalls.fallocate(file.fileno(), _TRIAL_SIZE)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
                # As on NFS 3, which reports a quota only once the data has reached the server.
                file.seek(_TRIAL_SIZE)
                file.write(os.urandom(MIB // 4))
                os.fsync(file.fileno())
    except OSError:
        return False
    return space.f_bavail * space.f_frsize >= LIMIT // 4


def failure_advice(error: str) -> str | None:
    """Returns advice if this error comes from a cache that filled up after its worker started."""
    if (root := str(cache_home() / "xla")) not in error:
        return None
    return (
        f"XLA could not use its cache in {root}, which is safe to delete. Run this again in a new "
        "worker, which writes there only if there is room."
    )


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
