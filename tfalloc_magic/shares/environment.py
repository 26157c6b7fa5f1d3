"""The environment that TensorFlow is imported in: variables, a site's install, an interpreter.

Each variable that we set in this process is recorded with the user's own value, so that workers
start from the user's environment and a reset can bring it back.

Under ``cap=all``, two variables hand the share on to the Python programs that this process starts:
PYTHONPATH leads Python to startup/sitecustomize.py, which reads an `Inheritance` from `SHARE`.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Settings

MASK = "CUDA_VISIBLE_DEVICES"
GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
JAX_PREALLOCATION = "XLA_PYTHON_CLIENT_PREALLOCATE"
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
LOG_LEVELS = ("info", "warning", "error", "off")

# The variables that `threads` sets.
_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
# The variables that loglevel=off turns off.
_VERBOSITY = (
    "MKL_VERBOSE",
    "MKLDNN_VERBOSE",
    "DNNL_VERBOSE",
    "ONEDNN_VERBOSE",
    "KMP_SETTINGS",
    "KMP_WARNINGS",
    "TF_CPP_MAX_VLOG_LEVEL",
)


SHARE = "_TFALLOC_SHARE"
STARTUP = str(Path(__file__).parents[1] / "startup")


@cache
def _library_folders() -> list[str]:
    folders = []
    for spec in map(PathFinder.find_spec, ("pynvml", "psutil")):
        if spec and spec.origin:
            folders.append(str(Path(spec.origin).parents[bool(spec.submodule_search_locations)]))
    return folders


@dataclass(frozen=True)
class Inheritance:
    """What a program learns about the share of the process that started it."""

    holder: int
    """The pid of the kernel, worker or script whose share it is."""
    plan: str | None
    """The plan as JSON, or None if the holder has not needed a GPU yet."""
    settings: str
    is_reserved: bool
    """Whether the share is reserved for as long as the holder lives."""
    holders_use: dict[str, int]
    """What the holder took to be its own use, by UUID, for where the driver does not tell."""
    libraries: list[str] = field(default_factory=_library_folders)
    """The folders that have NVML's bindings and psutil, for a Python that lacks them."""

    def variables(self, python_path: str | None) -> dict[str, str]:
        """Returns the variables that pass this on, given the user's own PYTHONPATH."""
        own = [entry for entry in (python_path or "").split(os.pathsep) if entry != STARTUP]
        folders = [STARTUP, *own] if python_path else [STARTUP]
        return {SHARE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(folders)}


def inherited() -> Inheritance | None:
    """Returns what this process's parent has passed on, if anything."""
    text = os.environ.get(SHARE)
    return Inheritance(**json.loads(text)) if text else None


class _Override(NamedTuple):
    """A variable that we have set in this process."""

    users: str | None
    ours: str
    pinned: bool
    """Whether it outranks a later assignment by the user's code, as in pasted boilerplate."""


_overrides: dict[str, _Override] = {}
cupy_limits: set[int] = set()
"""Each limit that we have put in CuPy's variable. One of these in a pool is not the user's own."""


def import_environment(settings: Settings) -> dict[str, str]:
    """Returns the variables to set before TensorFlow is imported."""
    variables = {LOG_LEVEL: str(LOG_LEVELS.index(log_level(settings)))}
    if settings.loglevel == "off":
        variables |= dict.fromkeys(_VERBOSITY, "0")
    if settings.threads:
        variables |= dict.fromkeys(_POOLS, str(settings.threads))
    return variables


def allocator_environment(settings: Settings) -> dict[str, str]:
    """Returns the variable that keeps JAX from preallocating, unless the user has set it.

    JAX would take three quarters of a GPU at once. That exceeds a share, and all of it would go to
    host memory at a suspension.
    """
    wanted = settings.mem or settings.frac or settings.suspend not in (None, "off")
    return (
        {JAX_PREALLOCATION: "false"} if wanted and _users_value(JAX_PREALLOCATION) is None else {}
    )


def bind_children(inheritance: Inheritance | None, cupy_limit: int | None) -> None:
    """Sets the variables through which ``cap=all`` reaches programs and CuPy's pools, or none."""
    _restore([SHARE, "PYTHONPATH", _CUPY_LIMIT])
    if inheritance:
        set_variables(inheritance.variables(os.environ.get("PYTHONPATH")))
    if cupy_limit and _CUPY_LIMIT not in os.environ:
        set_variables({_CUPY_LIMIT: str(cupy_limit)})
        cupy_limits.add(cupy_limit)


def log_level(settings: Settings) -> str:
    """Returns the setting, or else the user's own variable, or else the default."""
    levels = {str(number): name for number, name in enumerate(LOG_LEVELS)}
    return settings.loglevel or levels.get(_users_value(LOG_LEVEL) or "", "warning")


def _users_value(name: str) -> str | None:
    """Returns the user's own value of a variable, which they may have set again after us."""
    current, override = os.environ.get(name), _overrides.get(name)
    return override.users if override and (override.pinned or current == override.ours) else current


def given_mask() -> str | None:
    """Returns the CUDA_VISIBLE_DEVICES that this process was given, whatever we have set since."""
    return _users_value(MASK)


def worker_environment() -> dict[str, str]:
    """Returns os.environ as the user made it."""
    merged = {**os.environ, **{name: _users_value(name) for name in list(_overrides)}}
    merged.pop(SHARE, None)  # A worker has a share of its own.
    return {name: value for name, value in merged.items() if value is not None}


def our_variables() -> frozenset[str]:
    """Returns the variables that hold a value of ours in this process."""
    return frozenset(n for n, o in list(_overrides.items()) if os.environ.get(n) == o.ours)


def set_variables(variables: Mapping[str, str], *, pinned: bool = False) -> None:
    """Sets variables in this process, and records the user's values."""
    for name, value in variables.items():
        _overrides[name] = _Override(_users_value(name), value, pinned)
        os.environ[name] = value


def set_mask(mask: str | None, *, pinned: bool) -> None:
    """Sets CUDA_VISIBLE_DEVICES, or with None gives it the user's value again."""
    if mask is None:
        _restore([MASK])
    else:
        set_variables({MASK: mask}, pinned=pinned)


def _restore(names: Iterable[str]) -> None:
    """Gives these variables the user's values again."""
    for name in [name for name in names if name in _overrides]:
        value = _users_value(name)
        del _overrides[name]
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def restore_import_environment(*, keep_level: bool = False) -> None:
    """Undoes all but the mask. After the import, keep the level: it records what was read."""
    _restore([*_VERBOSITY, *_POOLS, JAX_PREALLOCATION] + [LOG_LEVEL] * (not keep_level))


def find_python(text: str) -> str:
    """Returns the executable for an interpreter's path or name, or for an environment's folder."""
    path = os.path.expanduser(text)
    options = [path, os.path.join(path, "bin", "python"), os.path.join(path, "bin", "python3")]
    options += [os.path.join(path, "python"), shutil.which(path) or ""]
    for option in options:
        if os.path.isfile(option) and os.access(option, os.X_OK):
            # Links are not followed: a virtual environment's python is a link out of it.
            return os.path.abspath(option)
    if os.path.isdir(path):
        problem = "that folder has no bin/python"
    elif os.path.exists(path):
        problem = "that file cannot be run"
    else:
        problem = "there is no such file, folder or command"
    raise SettingsError(
        f"python={text}: {problem}. Give an interpreter, or the folder of a virtual or conda "
        "environment (conda env list shows them)."
    )


def find_site(text: str) -> str:
    """Returns the absolute folder to put first on sys.path for ``path=``."""
    path = os.path.expanduser(text)
    if not os.path.isdir(path):
        raise SettingsError(f"path={text}: there is no such folder.")
    folder = Path(os.path.abspath(path))
    if os.path.isfile(folder / "tensorflow" / "__init__.py"):
        return str(folder)
    nearby = [*folder.glob("lib*/python*/site-packages"), folder / "site-packages", folder.parent]
    likely = [site for site in nearby if os.path.isfile(site / "tensorflow" / "__init__.py")]
    advice = f"Did you mean path={likely[0]}?" if likely else "Give a site-packages folder."
    raise SettingsError(f"path={text}: that folder holds no tensorflow package. {advice}")
