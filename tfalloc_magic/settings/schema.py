"""The one table of settings: what each means, where it applies, and how it is read and written."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Flag, auto
from typing import Any

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import readers, writers


class Scope(Flag):
    """Where a setting applies."""

    KERNEL = auto()
    """`%tfalloc` takes it."""
    CELL = auto()
    """`%%tf_isolated` takes it."""
    FUNCTION = auto()
    """`@isolated` and `Executor` take it."""
    RUN = auto()
    """`tfalloc run` takes it."""
    DOCTOR = auto()
    """The doctor takes it."""
    PROCESS = auto()
    """It acts on the process itself, so `allocate` takes it."""
    SHARE = auto()
    """It chooses the GPUs or the memory on them."""
    WORKER = auto()
    """A worker is started with it, so a kept worker serves only the cells that agree on it."""

    @property
    def keys(self) -> tuple[str, ...]:
        """The names of the settings in this scope."""
        return tuple(name for name, key in KEYS.items() if self in key.scope)

    def describe(self) -> str:
        """Returns a line of help for each setting in this scope."""
        return "\n".join(f"  {name:<9} {KEYS[name].help}" for name in self.keys)


@dataclass(frozen=True)
class Key:
    """The definition of one setting."""

    name: str
    help: str
    scope: Scope
    read: Callable[[str], Any]
    """Turns text into the value, or raises ValueError with what to write instead."""
    write: Callable[[Any], str] = str
    """Turns the value into text that parses back to it."""
    offers: tuple[str, ...] = ()
    """The values that Tab offers."""
    aliases: tuple[str, ...] = ()
    """Other names that are accepted for it."""

    @property
    def example(self) -> str:
        """The setting with a usual value, as in ``mem=4GB``."""
        return f"{self.name}={self.offers[0] if self.offers else 'VALUE'}"

    @property
    def is_flag(self) -> bool:
        """Whether its name alone turns it on, and `no-` before its name turns it off."""
        return self.read is readers.switch

    @property
    def is_verbatim(self) -> bool:
        """Whether its value is kept exactly as typed, and so ends at the first unquoted space."""
        return self.read in (readers.path, readers.arguments)


# The usual combinations of scopes, from the narrowest to the widest.
_NOTEBOOK = Scope.KERNEL | Scope.CELL
_ISOLATED = _NOTEBOOK | Scope.FUNCTION
_ANY_JOB = _ISOLATED | Scope.RUN
_STARTUP = _ANY_JOB | Scope.PROCESS | Scope.WORKER
_SHARE = _STARTUP | Scope.SHARE

# Help and messages list the settings in this order.
# fmt: off
KEYS = {key.name: key for key in (
    Key("gpu", "GPUs to use: 1, 0,1, a UUID, auto, auto:2, all (default) or none.",
        _SHARE, readers.gpu, offers=("auto", "auto:2", "all", "none", "0", "1"), aliases=("gpus",)),
    Key("frac", "Share of each GPU: 0.5 or 50%. 1 is all that is free.",
        _SHARE, readers.fraction, writers.fraction, ("0.5",), aliases=("percentage", "fraction")),
    Key("mem", "The share as a size: 8GB, 512MiB.",
        _SHARE, readers.positive_size, writers.size, ("4GB", "8GB"), aliases=("memory",)),
    Key("headroom", "The part of the share left for CUDA and its libraries (default 768MiB).",
        _SHARE, readers.size, writers.size, ("768MiB", "1.5GB")),
    Key("growth", "on (default): take memory as needed. off: all at once.",
        _SHARE, readers.switch, writers.switch, ("on", "off")),
    Key("unified", "on: unified memory, so a share may exceed the GPU.",
        _SHARE, readers.switch, writers.switch, ("on", "off")),
    Key("cap", "Whom the share binds: tensorflow (default), or all frameworks and Python programs.",
        _SHARE, readers.cap, offers=("all", "tensorflow")),
    Key("wait", "Queue this long for the share to become free.",
        _ANY_JOB | Scope.PROCESS, readers.wait, writers.duration, ("5m", "1h")),
    Key("threads", "Size of TensorFlow's, OpenMP's and BLAS's pools.",
        _STARTUP, readers.thread_count, offers=("4",)),
    Key("nproc", "Soft limit on processes (ulimit -u), or max.",
        _STARTUP, readers.process_limit, offers=("max",)),
    Key("loglevel", "TensorFlow's native log: info, warning (default), error or off.",
        _STARTUP, readers.loglevel, offers=("info", "warning", "error", "off")),
    Key("path", "A site-packages folder that holds the TensorFlow to use.",
        _STARTUP | Scope.DOCTOR, readers.path, writers.quoted),
    Key("isolate", "all: run every cell in a kept worker. off: stop.",
        Scope.KERNEL, readers.isolate, offers=("all", "off")),
    Key("idle", "Release a kept worker after this long idle (default 5m).",
        _NOTEBOOK, readers.time_limit, writers.duration, ("2m",)),
    Key("suspend", "Free the GPU, keeping its state, after this long idle; or demand, now or off.",
        _NOTEBOOK, readers.suspend, writers.suspend, ("2m", "demand", "now", "off")),
    Key("in", "Inputs that analysis of the cell cannot see: x,y.",
        Scope.CELL, readers.names, writers.names, aliases=("inputs",)),
    Key("out", "The only names that come back: x,y or none.",
        Scope.CELL, readers.names, writers.names, ("none",), aliases=("outputs",)),
    Key("timeout", "Stop the worker after this long.",
        _ANY_JOB | Scope.DOCTOR, readers.positive_time_limit, writers.duration, ("30m", "1h")),
    Key("keep", "Keep the worker for the next isolated cell.",
        Scope.CELL, readers.switch, writers.switch),
    Key("logfile", "Also write the output to this file.",
        _ANY_JOB, readers.path, writers.quoted),
    Key("tail", "Keep only this many lines, in the file and the cell.",
        _ANY_JOB, readers.count, offers=("1000",)),
    Key("python", "Run in this interpreter or environment folder.",
        _ANY_JOB | Scope.WORKER | Scope.DOCTOR, readers.path, writers.quoted),
    Key("on", "Where to run: local (default) or slurm.",
        _ISOLATED | Scope.WORKER, readers.launcher, offers=("local", "slurm")),
    Key("srun", 'Arguments for srun, in quotes: "--partition=gpu".',
        _ISOLATED | Scope.WORKER, readers.arguments, writers.arguments),
)}
# fmt: on

_ACCEPTED = {name: key for key in KEYS.values() for name in (key.name, *key.aliases)}
_IN_OTHER_TOOLS = {
    "gpu": ("device", "devices", "card", "cuda", "gpuid", "cudavisibledevices"),
    "frac": ("percent", "share", "ratio", "perprocessgpumemoryfraction"),
    "mem": ("memorylimit", "limit", "vram", "ram", "size"),
    "growth": ("allowgrowth", "memorygrowth"),
    "loglevel": ("log", "verbose", "verbosity", "quiet"),
    "threads": ("cpus", "cores", "numthreads"),
    "python": ("env", "venv", "conda"),
    "timeout": ("time",),
}
"""What other tools call the same things. These are not accepted, but lead to a suggestion."""


def _squeeze(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def find_key(typed: str) -> Key | None:
    """Returns the setting that a name stands for, whatever its case, hyphens and underscores."""
    return _ACCEPTED.get(_squeeze(readers.normalize(typed)))


def likely_meant(typed: str) -> str | None:
    """Returns the setting's name, or ``gpu=...``, for which an unknown name was likely typed."""
    word = _squeeze(typed)[:40]
    if word in ("auto", "all", "none", "cpu") or word.rstrip("0123456789") == "gpu":
        return f"gpu={word.removeprefix('gpu')}"
    # `in` and `on` are close to every short word that contains them, such as "info".
    known = {name: key.name for name, key in _ACCEPTED.items() if len(name) > 2}
    known |= {other: name for name, others in _IN_OTHER_TOOLS.items() for other in others}
    near = [known[match] for match in get_close_matches(word, known, 1, 0.65)]
    # In a short name, swapped letters can score too low to be a close match.
    near += [name for name in KEYS if sorted(name) == sorted(word)]
    return near[0] if near else None


def require_key(typed: str) -> Key:
    """Returns the setting that a name stands for, or raises with the name that was likely meant."""
    if key := find_key(typed):
        return key
    near = likely_meant(typed)
    advice = f"Did you mean {near}?" if near else f"The settings are {', '.join(KEYS)}."
    raise SettingsError(f"There is no setting {typed[:40]!r}. {advice}")
