"""The one table of settings, `KEYS`, and `Settings`, which has a value for each.

A row says what a setting means, where it applies, and how it is read and written. What is written
parses back to the same value, so it serves both people and other processes.
"""

import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from decimal import Decimal
from difflib import get_close_matches
from enum import Flag, auto
from typing import Any, Literal

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import readers
from tfalloc_magic.settings.readers import YEAR, GpuChoice
from tfalloc_magic.system.units import GIB, MIB


def _write_switch(value: bool) -> str:
    return "on" if value else "off"


def _write_size(value: int) -> str:
    """Writes bytes in the largest unit that loses none of them."""
    scale, unit = next(u for u in ((GIB, "GiB"), (MIB, "MiB"), (1, "B")) if not value % u[0])
    return f"{value // scale}{unit}"


def _write_duration(seconds: float) -> str:
    """Writes seconds in the largest unit that loses none of them."""
    if seconds >= YEAR:
        return "forever"
    for scale, unit in ((3600, "h"), (60, "m")):
        if seconds and not seconds % scale:
            return f"{seconds // scale:.0f}{unit}"
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def _write_suspend(value: float | str) -> str:
    return value if isinstance(value, str) else _write_duration(value)


def _write_fraction(value: float) -> str:
    """Writes a share. From 10 up it is a percentage, since the bare number would be ambiguous."""
    return f"{Decimal(repr(value)) * 100:f}%" if value >= 10 else repr(value).removesuffix(".0")


def _write_quota(value: int | float) -> str:
    if isinstance(value, int):
        return _write_size(value)
    return f"{Decimal(repr(value)).scaleb(2):f}%"


def _write_names(value: tuple[str, ...]) -> str:
    """Writes variables' names. One that is called `none` or `off` needs brackets."""
    text = ",".join(value)
    return f"[{text}]" if text.lower() in ("none", "off") else text or "none"


def _write_arguments(value: tuple[str, ...]) -> str:
    return quoted(shlex.join(value))


def quoted(text: str) -> str:
    """Quotes text as a shell needs it, and also around a comma, which may end a setting."""
    if "'" in text and '"' not in text:
        return f'"{text}"'
    return f"'{text}'" if "," in text and "'" not in text else shlex.quote(text)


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

    def as_text(self, value: Any) -> str:
        """Writes a value, or for None the word that takes the setting back."""
        return self.write(value) if value is not None else "none" if self.is_flag else "off"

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

    @property
    def has_unit(self) -> bool:
        """Whether a word after its number is meant as the unit."""
        return self.write in (_write_size, _write_quota, _write_duration, _write_suspend)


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
        _SHARE, readers.fraction, _write_fraction, ("0.5",), aliases=("percentage", "fraction")),
    Key("mem", "The share as a size: 8GB, 512MiB.",
        _SHARE, readers.positive_size, _write_size, ("4GB", "8GB"), aliases=("memory",)),
    Key("headroom", "The part of the share left for CUDA and its libraries (default 768MiB).",
        _SHARE, readers.size, _write_size, ("768MiB", "1.5GB")),
    Key("growth", "on (default): take memory as needed, and give it back. off: all at once.",
        _SHARE, readers.switch, _write_switch, ("on", "off")),
    Key("unified", "on: unified memory, so a share may exceed the GPU.",
        _SHARE, readers.switch, _write_switch, ("on", "off")),
    Key("cap", "Whom the share binds: all frameworks and Python programs (default), or tensorflow.",
        _SHARE, readers.cap, offers=("all", "tensorflow")),
    Key("wait", "Queue this long for the share to become free.",
        _ANY_JOB | Scope.PROCESS, readers.wait, _write_duration, ("5m", "1h")),
    Key("quota", "The most that one user's shares add up to while others wait: 24GB, 50% or off.",
        _ANY_JOB | Scope.PROCESS, readers.quota, _write_quota, ("50%", "24GB", "off")),
    Key("threads", "Size of TensorFlow's, OpenMP's and BLAS's pools.",
        _STARTUP, readers.thread_count, offers=("4",)),
    Key("nproc", "Soft limit on processes (ulimit -u), or max.",
        _STARTUP, readers.process_limit, offers=("max",)),
    Key("loglevel", "TensorFlow's native log: info, warning (default), error or off.",
        _STARTUP, readers.loglevel, offers=("info", "warning", "error", "off")),
    Key("path", "A site-packages folder that holds the TensorFlow to use.",
        _STARTUP | Scope.DOCTOR, readers.path, quoted),
    Key("isolate", "all: run every cell in a kept worker. off: stop.",
        Scope.KERNEL, readers.isolate, offers=("all", "off")),
    Key("idle", "Release a kept worker after this long idle. Without it, one is only suspended.",
        _NOTEBOOK, readers.time_limit, _write_duration, ("2m",)),
    Key("suspend", "Free the GPU, keeping its state, after this long idle; or demand, now or off.",
        _NOTEBOOK, readers.suspend, _write_suspend, ("2m", "demand", "now", "off")),
    Key("in", "Inputs that analysis of the cell cannot see: x,y.",
        Scope.CELL, readers.names, _write_names, aliases=("inputs",)),
    Key("out", "The only names that come back: x,y or none.",
        Scope.CELL, readers.names, _write_names, ("none",), aliases=("outputs",)),
    Key("timeout", "Stop the worker after this long.",
        _ANY_JOB | Scope.DOCTOR, readers.positive_time_limit, _write_duration, ("30m", "1h")),
    Key("keep", "Keep the worker for the next isolated cell.",
        Scope.CELL, readers.switch, _write_switch),
    Key("logfile", "Also write the output to this file.",
        _ANY_JOB, readers.path, quoted),
    Key("tail", "Keep only this many lines, in the file and the cell.",
        _ANY_JOB, readers.count, offers=("1000",)),
    Key("python", "Run in this interpreter or environment folder.",
        _ANY_JOB | Scope.WORKER | Scope.DOCTOR, readers.path, quoted),
    Key("on", "Where to run: local (default) or slurm.",
        _ISOLATED | Scope.WORKER, readers.launcher, offers=("local", "slurm")),
    Key("srun", 'Arguments for srun, in quotes: "--partition=gpu".',
        _ISOLATED | Scope.WORKER, readers.arguments, _write_arguments),
)}
# fmt: on

_ACCEPTED = {name: key for key in KEYS.values() for name in (key.name, *key.aliases)}


def _squeeze(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def find_key(typed: str) -> Key | None:
    """Returns the setting that a name stands for, whatever its case, hyphens and underscores."""
    return _ACCEPTED.get(_squeeze(readers.normalize(typed)))


def likely_meant(typed: str, cutoff: float = 0.65) -> list[str]:
    """Returns the settings' names, or ``gpu=...``, for which an unknown name was likely typed."""
    word = _squeeze(typed)[:40]
    if word in ("auto", "all", "none", "cpu") or word.rstrip("0123456789") == "gpu":
        return [f"gpu={word.removeprefix('gpu')}"]
    # `in` and `on` are close to every short word that contains them, such as "info".
    names = [name for name in _ACCEPTED if len(name) > 2]
    # Beside a very near name, a second guess is only noise.
    near = get_close_matches(word, names, 1, 0.85) or get_close_matches(word, names, 2, cutoff)
    return list(dict.fromkeys(_ACCEPTED[name].name for name in near))


def require_key(typed: str) -> Key:
    """Returns the setting that a name stands for, or raises with the name that was likely meant."""
    if key := find_key(typed):
        return key
    near = " or ".join(likely_meant(typed))
    advice = f"Did you mean {near}?" if near else f"The settings are {', '.join(KEYS)}."
    raise SettingsError(f"There is no setting {typed[:40]!r}. {advice}")


FIELDS = {name: name for name in KEYS} | {"in": "inputs", "out": "outputs"}
"""The field of each setting. Two differ, because `in` is a keyword."""


@dataclass(frozen=True)
class Settings:
    """A value for each setting, or None if not given. Sizes are bytes, and durations seconds."""

    gpu: GpuChoice | None = None
    frac: float | None = None
    mem: int | None = None
    headroom: int | None = None
    growth: bool | None = None
    unified: bool | None = None
    cap: str | None = None
    wait: float | None = None
    quota: int | float | None = None
    """An int is bytes, and a float a part of all the GPUs together."""
    threads: int | None = None
    nproc: int | Literal["max"] | None = None
    loglevel: str | None = None
    path: str | None = None
    isolate: str | None = None
    idle: float | None = None
    suspend: float | Literal["demand", "now", "off"] | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    timeout: float | None = None
    keep: bool | None = None
    logfile: str | None = None
    tail: int | None = None
    python: str | None = None
    on: str | None = None
    srun: tuple[str, ...] | None = None
    taken_back: frozenset[str] = field(default=frozenset(), compare=False)
    """The names that were given as ``off``. They have no value, and get none from a fallback."""

    def get(self, name: str) -> Any:
        """Returns a setting's value, by the name that users type."""
        return getattr(self, FIELDS[name])

    def given(self) -> list[str]:
        """Returns the names of the settings that have a value, or are taken back."""
        return [name for name in KEYS if self.get(name) is not None or name in self.taken_back]

    def over(self, fallback: "Settings") -> "Settings":
        """Returns these settings, with those that are not given taken from `fallback`."""
        given = self.given()
        both = {"frac", "mem"}  # Each gives the share, so either replaces both.
        rest = fallback.pick({*KEYS} - {*given} - (both if both & {*given} else set()))
        values = {FIELDS[name]: self.get(name) for name in given}
        return replace(rest, **values, taken_back=self.taken_back | rest.taken_back)

    def settled(self) -> "Settings":
        """Returns the values alone, once there is no fallback left to take anything back from."""
        return replace(self, taken_back=frozenset())

    def pick(self, names: Collection[str]) -> "Settings":
        """Returns just the named settings."""
        values = {FIELDS[name]: self.get(name) for name in names}
        return Settings(**values, taken_back=self.taken_back.intersection(names))

    def only(self, allowed: Collection[str], where: str) -> None:
        """Refuses any other setting. `where` names the entry point, as in "tfalloc run"."""
        if not (extra := [name for name in self.given() if name not in allowed]):
            return
        if len(allowed) <= 5:
            advice = f"It takes {', '.join(name for name in KEYS if name in allowed)}."
        elif Scope.KERNEL in KEYS[extra[0]].scope:
            advice = f"In a notebook, write %tfalloc {self.pick(extra[:1]).words()}"
        else:
            advice = f"As a cell's first line, write %%tf_isolated {self.pick(extra[:1]).words()}"
        raise SettingsError(f"{where} does not take {', '.join(extra)}. {advice}")

    def words(self) -> str:
        """Returns a line that parses back to these settings."""
        return " ".join(f"{name}={KEYS[name].as_text(self.get(name))}" for name in self.given())
