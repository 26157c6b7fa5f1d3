"""The host's limits: processes and threads (``ulimit -u``), thread pools, and memory."""

import os
import re
import resource
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

from tfalloc_magic.errors import SettingsError

_THREAD_FAILURE = re.compile(
    r"can't start new thread|pthread_create\b.*(fail|temporarily unavailable)"
    r"|thread creation failed|blas_thread_init|RLIMIT_NPROC|OMP: Error #34"
    r"|failed to create (a )?thread"
    r"|(fork|system_error'\s+what\(\)):\s+(retry: )?Resource temporarily unavailable",
    re.IGNORECASE,
)


def nproc_target(nproc: int | str) -> int:
    """Returns the soft limit that the setting stands for, or raises if it cannot work."""
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if isinstance(nproc, str):
        return hard
    if hard != resource.RLIM_INFINITY and nproc > hard:
        raise SettingsError(
            f"nproc={nproc} is above the hard limit of {hard}, which only an administrator can "
            "raise. Write nproc=max."
        )
    # The limit does not bind root.
    if os.getuid() and nproc < _soft_limit() and nproc <= (running := _user_threads()):
        raise SettingsError(
            f"nproc={nproc} would stop every new thread: you already run {running}. "
            "Write nproc=max."
        )
    return nproc


def set_nproc(nproc: int | str) -> Callable[[], None]:
    """Sets the soft limit for this process and its children. Returns what undoes it."""
    before = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (nproc_target(nproc), before[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_NPROC, before)


def limit_loaded_pools(threads: int) -> Callable[[], None]:
    """Bounds the OpenMP and BLAS libraries that are loaded already. Returns what undoes it."""
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    try:
        from threadpoolctl import threadpool_limits
    except ImportError:  # In another environment, whose worker was started with the variables.
        return lambda: None
    undo: Callable[[], None] = threadpool_limits(threads).restore_original_limits
    if not was_set:  # Importing threadpoolctl sets it, which would hide clashes of OpenMP runtimes.
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    return undo


def _soft_limit() -> float:
    """Returns ``ulimit -u``, which may be infinite."""
    soft = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return float("inf") if soft == resource.RLIM_INFINITY else soft


def _user_threads() -> int:
    """Returns how many threads the user runs in all processes, which is what the limit counts."""
    total, uid = 0, os.getuid()
    with suppress(OSError), os.scandir("/proc") as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.name.isdigit() and entry.stat().st_uid == uid:
                    total += len(os.listdir(f"{entry.path}/task"))
    return total


def _remedy() -> str:
    """Returns advice on too many threads, with nproc=max only if that would help."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    if soft == hard:
        return "Use fewer with threads=4, or shut down idle kernels."
    return "Raise the limit with nproc=max, or use fewer with threads=4."


def nproc_warning() -> str | None:
    """Returns a warning if TensorFlow's pools, each with a thread a core, could hit the limit."""
    soft, needed = _soft_limit(), 64 + 4 * (os.cpu_count() or 1)
    with suppress(OSError, ValueError, IndexError):  # The machine's total is much cheaper to read.
        if int(Path("/proc/loadavg").read_text().split()[3].split("/")[1]) * 2 + needed < soft:
            return None
    running = _user_threads()
    if running + needed < soft and running < 0.8 * soft:
        return None
    return (
        f"You run {running} threads of the {soft} that ulimit -u allows, and TensorFlow may start "
        f"{needed} more. {_remedy()}"
    )


def workers_that_fit(threads: int, nproc: int | str | None) -> float:
    """Returns how many more TensorFlow processes with pools of this size ``ulimit -u`` allows."""
    limit = _soft_limit() if nproc is None else nproc_target(nproc)
    if limit in (float("inf"), resource.RLIM_INFINITY):
        return float("inf")
    # Four pools follow the setting, tf.data's follows the cores, and CUDA has threads of its own.
    each = 4 * threads + (os.cpu_count() or 1) + 24
    return max(1, (limit - _user_threads()) // each)


def thread_failure_advice(text: str) -> str | None:
    """Returns advice if this error or log tells of a thread that could not be created."""
    if not _THREAD_FAILURE.search(text[-100_000:]):
        return None
    if _soft_limit() == float("inf"):
        cause = (
            "A container's or job's limit on processes, or a lack of memory, is the likely cause"
        )
    else:
        cause = f"The likely cause is ulimit -u, which allows you {_soft_limit()} threads in all"
    return f"A thread could not be created. {cause}. {_remedy()}"


def host_memory_free(root: Path = Path("/")) -> int:
    """Returns the host memory that is free to this process, within any cgroup's limit.

    The cache of files counts as free. Shared memory does not, though Linux counts it as cache.
    """
    import psutil  # Late, since only `unified` and `suspend` need it.

    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            # Version 1 of cgroups names the controller, and version 2 does not.
            limits = ["limit_in_bytes"] if controllers else ["max", "high"]
            kinds = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
            group = root / "sys/fs/cgroup" / controllers / name.lstrip("/")
            for folder, limit in product((group, *group.parents), limits):
                with suppress(OSError, ValueError):  # With no limit, the file reads "max".
                    rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
                    used = sum(int(size) for kind, size in rows if kind in kinds)
                    free.append(int((folder / f"memory.{limit}").read_text()) - used)
    return max(0, min(free))
