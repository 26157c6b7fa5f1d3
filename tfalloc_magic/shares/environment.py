"""The environment that TensorFlow is imported in: variables, a site's install, an interpreter."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import Settings

MASK = "CUDA_VISIBLE_DEVICES"
GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
LOG_LEVELS = ("info", "warning", "error", "off")

_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_CHATTER = (
    "MKL_VERBOSE",
    "MKLDNN_VERBOSE",
    "DNNL_VERBOSE",
    "ONEDNN_VERBOSE",
    "KMP_SETTINGS",
    "KMP_WARNINGS",
    "TF_CPP_MAX_VLOG_LEVEL",
)

_replaced: dict[str, tuple[str | None, str]] = {}
"""For each variable that we set in this process: the user's value, and ours."""
_mask_is_pinned = False


def import_environment(settings: Settings) -> dict[str, str]:
    """The variables to set before TensorFlow is imported."""
    variables = {LOG_LEVEL: str(LOG_LEVELS.index(log_level(settings)))}
    if settings.loglevel == "off":
        variables |= dict.fromkeys(_CHATTER, "0")
    if settings.threads:
        variables |= dict.fromkeys(_POOLS, str(settings.threads))
    return variables


def log_level(settings: Settings) -> str:
    """The setting, or else the user's own variable, or else the default."""
    levels = {str(number): name for number, name in enumerate(LOG_LEVELS)}
    return settings.loglevel or levels.get(_users(LOG_LEVEL) or "", "warning")


def _users(name: str) -> str | None:
    current = os.environ.get(name)
    theirs, ours = _replaced.get(name, (None, None))
    if ours is not None and (current == ours or (name == MASK and _mask_is_pinned)):
        return theirs
    return current


def given_mask() -> str | None:
    """The CUDA_VISIBLE_DEVICES that this process was given, whatever we have set since."""
    return _users(MASK)


def worker_environment() -> dict[str, str]:
    """os.environ as the user made it."""
    merged = {**os.environ, **{name: _users(name) for name in list(_replaced)}}
    return {name: value for name, value in merged.items() if value is not None}


def our_variables() -> frozenset[str]:
    """The variables that hold a value of ours in this process."""
    return frozenset(n for n, (_, ours) in list(_replaced.items()) if os.environ.get(n) == ours)


def set_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        _replaced[name] = (_users(name), value)
        os.environ[name] = value


def set_mask(mask: str | None, *, pinned: bool) -> None:
    """A `pinned` mask outranks a later assignment to the variable, as in pasted boilerplate."""
    global _mask_is_pinned
    if mask is None:
        restore([MASK])
    else:
        set_variables({MASK: mask})
    _mask_is_pinned = pinned and mask is not None


def restore(names: Iterable[str]) -> None:
    """Gives these variables the user's values again."""
    for name in [name for name in names if name in _replaced]:
        value = _users(name)
        del _replaced[name]
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def restore_import_environment(*, keep_level: bool = False) -> None:
    """After the import, the level's variable is the record of what TensorFlow read."""
    restore([*_CHATTER, *_POOLS] + [LOG_LEVEL] * (not keep_level))


def find_python(text: str) -> str:
    """The executable for an interpreter's path or name, or for an environment's folder."""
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
    """The absolute folder to put first on sys.path for ``path=``."""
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
