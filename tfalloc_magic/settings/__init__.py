"""The one vocabulary of the magics, the keyword arguments, the command line and the defaults."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal
from difflib import get_close_matches
from enum import Flag, auto
from typing import Any, Literal

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings import readers as read
from tfalloc_magic.settings.readers import GpuChoice as GpuChoice
from tfalloc_magic.settings.words import Scanner
from tfalloc_magic.units import GIB, MIB

MAX_LINE = 10_000
"""The most characters in a line of settings, or in one value."""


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
        return tuple(name for name in KEYS if name in _SCOPES[self])


_SHARE = {"gpu", "frac", "mem", "headroom", "growth", "unified"}
_PROCESS = {*_SHARE, "wait", "threads", "nproc", "loglevel", "path"}
_RUN = {*_PROCESS, "timeout", "logfile", "tail", "python"}
_SCOPES = {
    Scope.KERNEL: {*_RUN, "on", "srun", "idle", "isolate"},
    Scope.CELL: {*_RUN, "on", "srun", "idle", "in", "out", "keep"},
    Scope.FUNCTION: {*_RUN, "on", "srun"},
    Scope.RUN: _RUN,
    Scope.DOCTOR: {"python", "path", "timeout"},
    Scope.PROCESS: _PROCESS,
    Scope.SHARE: _SHARE,
    Scope.WORKER: _PROCESS - {"wait"} | {"python", "on", "srun"},
}


@dataclass(frozen=True)
class Key:
    help: str
    values: tuple[str, ...]
    """What Tab offers."""
    read: Callable[[str], object]


_ON_OFF = ("on", "off")
KEYS = {
    "gpu": Key(
        "GPUs to use: 1, 0,1, a UUID, auto, auto:2, all (default) or none.",
        ("auto", "auto:2", "all", "none", "0", "1"),
        read.gpu,
    ),
    "frac": Key("Share of each GPU: 0.5 or 50%. 1 is all that is free.", ("0.5",), read.fraction),
    "mem": Key("The share as a size: 8GB, 512MiB.", ("4GB", "8GB"), read.positive_size),
    "headroom": Key(
        "The part of the share left for CUDA and its libraries (default 768MiB).",
        ("768MiB", "1.5GB"),
        read.size,
    ),
    "growth": Key("on (default): take memory as needed. off: all at once.", _ON_OFF, read.switch),
    "unified": Key("on: unified memory, so a share may exceed the GPU.", _ON_OFF, read.switch),
    "wait": Key("Queue this long for the share to become free.", ("5m", "1h"), read.patience),
    "threads": Key("Size of TensorFlow's, OpenMP's and BLAS's pools.", ("4",), read.thread_count),
    "nproc": Key("Soft limit on processes (ulimit -u), or max.", ("max",), read.process_limit),
    "loglevel": Key(
        "TensorFlow's native log: info, warning (default), error or off.",
        ("info", "warning", "error", "off"),
        read.loglevel,
    ),
    "path": Key("A site-packages folder that holds the TensorFlow to use.", (), read.path),
    "isolate": Key(
        "all: run every cell in a kept worker. off: stop.", ("all", "off"), read.isolate
    ),
    "idle": Key("Release a kept worker after this long idle (default 5m).", ("2m",), read.idleness),
    "in": Key("Inputs that analysis of the cell cannot see: x,y.", (), read.names),
    "out": Key("The only names that come back: x,y or none.", ("none",), read.names),
    "timeout": Key("Stop the worker after this long.", ("30m", "1h"), read.deadline),
    "keep": Key("Keep the worker for the next isolated cell.", (), read.switch),
    "logfile": Key("Also write the output to this file.", (), read.path),
    "tail": Key("Keep only this many lines, in the file and the cell.", ("1000",), read.count),
    "python": Key("Run in this interpreter or environment folder.", (), read.path),
    "on": Key("Where to run: local (default) or slurm.", ("local", "slurm"), read.place),
    "srun": Key('Arguments for srun, in quotes: "--partition=gpu".', (), read.arguments),
}
WORKER_ONLY = frozenset(
    {"in", "out", "timeout", "keep", "logfile", "tail", "python", "on", "srun"},
)

_FIELDS = {name: name for name in KEYS} | {"in": "inputs", "out": "outputs"}
_ALIASES = {
    "percentage": "frac",
    "fraction": "frac",
    "gpus": "gpu",
    "memory": "mem",
    "inputs": "in",
    "outputs": "out",
}
# What other tools call the same things. These are suggested, not accepted.
_ELSEWHERE = {
    "gpu": ("device", "devices", "card", "cuda", "gpuid", "cudavisibledevices"),
    "frac": ("percent", "share", "ratio", "perprocessgpumemoryfraction"),
    "mem": ("memorylimit", "limit", "vram", "ram", "size", "cap"),
    "growth": ("allowgrowth", "memorygrowth"),
    "loglevel": ("log", "verbose", "verbosity", "quiet"),
    "threads": ("cpus", "cores", "numthreads"),
    "python": ("env", "venv", "conda"),
    "timeout": ("time",),
}


@dataclass(frozen=True)
class Settings:
    """``None`` is a setting that was not given. Sizes are bytes, and durations seconds."""

    gpu: GpuChoice | None = None
    frac: float | None = None
    mem: int | None = None
    headroom: int | None = None
    growth: bool | None = None
    unified: bool | None = None
    wait: float | None = None
    threads: int | None = None
    nproc: int | Literal["max"] | None = None
    loglevel: str | None = None
    path: str | None = None
    isolate: str | None = None
    idle: float | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    timeout: float | None = None
    keep: bool | None = None
    logfile: str | None = None
    tail: int | None = None
    python: str | None = None
    on: str | None = None
    srun: tuple[str, ...] | None = None

    def get(self, name: str) -> Any:
        return getattr(self, _FIELDS[name])

    def given(self) -> list[str]:
        return [name for name in KEYS if self.get(name) is not None]

    def over(self, far: Settings) -> Settings:
        """These settings, with `far` for those not given. frac and mem displace each other."""
        if self.frac is not None or self.mem is not None:
            far = replace(far, frac=None, mem=None)
        return replace(far, **{_FIELDS[name]: self.get(name) for name in self.given()})

    def pick(self, names: Collection[str]) -> Settings:
        """Just these settings."""
        return Settings(**{_FIELDS[name]: self.get(name) for name in names})

    def only(self, allowed: Collection[str], where: str) -> None:
        """Refuses any other setting. `where` names the entry point, as in "tfalloc run"."""
        if extra := [name for name in self.given() if name not in allowed]:
            takes = ", ".join(name for name in KEYS if name in allowed)
            raise SettingsError(f"{where} does not take {', '.join(extra)}. It takes {takes}.")

    def words(self) -> str:
        """A line that parses back to these settings."""
        return " ".join(f"{name}={_spell(name, self.get(name))}" for name in self.given())


def _spell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if name in ("mem", "headroom"):
        scale, unit = next(u for u in ((GIB, "GiB"), (MIB, "MiB"), (1, "B")) if not value % u[0])
        return f"{value // scale}{unit}"
    if name in ("wait", "idle", "timeout"):
        if value >= read.YEAR:
            return "forever"
        for scale, unit in ((3600, "h"), (60, "m")):
            if value and not value % scale:
                return f"{value // scale:.0f}{unit}"
        return f"{value:f}".rstrip("0").rstrip(".") + "s"
    if name == "frac":
        return f"{Decimal(repr(value)) * 100:f}%" if value >= 10 else repr(value).removesuffix(".0")
    if name in ("in", "out"):
        return (
            f"[{value[0]}]" if [v.lower() for v in value] == ["none"] else ",".join(value) or "none"
        )
    if name == "srun":
        return _quoted(shlex.join(value))
    return _quoted(value) if isinstance(value, str) else str(value)


def _quoted(text: str) -> str:
    if "'" in text and '"' not in text:
        return f'"{text}"'
    return f"'{text}'" if "," in text and "'" not in text else shlex.quote(text)


def _lookup(typed: str) -> str | None:
    name = read.plain(typed).lower().replace("_", "").replace("-", "")
    return name if name in KEYS else _ALIASES.get(name)


def _name(typed: str) -> str:
    if name := _lookup(typed):
        return name
    word = typed.lower().replace("_", "").replace("-", "")[:40]
    known = {name: name for name in KEYS} | _ALIASES
    known |= {other: name for name, others in _ELSEWHERE.items() for other in others}
    near = [known[match] for match in get_close_matches(word, known, 1, 0.65)]
    near += [name for name in KEYS if sorted(name) == sorted(word)]
    if word in ("auto", "all", "none", "cpu") or word.rstrip("0123456789") == "gpu":
        near = [f"gpu={word.removeprefix('gpu')}"]
    advice = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(KEYS)}."
    raise SettingsError(f"There is no setting {typed[:40]!r}. {advice}")


def _kind(typed: str) -> str:
    reader = KEYS[_name(typed)].read
    if reader is read.switch:
        return "flag"
    return "text" if reader in (read.path, read.arguments) else "words"


def _text(name: str, value: object) -> str:
    """A Python value, as it would be typed."""
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        value = value.tolist()
    if isinstance(value, timedelta):
        return str(value.total_seconds())
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, list | tuple | set | frozenset | range):
        if len(value) > MAX_LINE:
            raise ValueError("the list is too long")
        items = sorted(map(str, value)) if isinstance(value, set | frozenset) else map(str, value)
        return shlex.join(items) if name == "srun" else f"[{','.join(items)}]"
    if _kind(name) == "text" and not isinstance(value, str):
        raise ValueError("it takes text")
    return str(value)


def _build(pairs: Iterable[tuple[str, object]]) -> Settings:
    found: dict[str, Any] = {}
    for typed, raw in pairs:
        name, text = _name(typed), "..."
        try:
            text = _text(name, raw)
            if len(text) > MAX_LINE:
                raise ValueError(f"a value may have at most {MAX_LINE:,} characters")
            value = KEYS[name].read(text)
        except ValueError as error:
            shown = text if text.isprintable() and text else repr(text)
            shown = shown if len(shown) <= 60 else shown[:57] + "..."
            advice = str(error).replace("{key}", name)
            stop = "" if advice.endswith("?") else "."
            raise SettingsError(f"{typed}={shown}: {advice}{stop}") from None
        if name in ("in", "out") and name in found and isinstance(value, tuple):
            value = tuple(dict.fromkeys(found[name] + value))
        elif found.get(name, value) != value:
            raise SettingsError(f"{name} is given twice, with different values. Keep one.")
        found[name] = value
    if "frac" in found and "mem" in found:
        raise SettingsError("frac and mem both give the share. Keep one.")
    return Settings(**{_FIELDS[name]: value for name, value in found.items()})


def parse(line: str, namespace: Mapping[str, Any] | None = None) -> Settings:
    """Reads a line. Given a namespace, ``{expression}`` and ``$name`` are looked up in it."""
    if len(line) > MAX_LINE:
        raise SettingsError(
            f"A line of settings may have at most {MAX_LINE:,} characters; this has {len(line):,}."
        )
    return _build(Scanner(line, namespace, _kind, lambda word: bool(_lookup(word))).pairs())


def from_arguments(arguments: Iterable[str]) -> Settings:
    """Reads a command line. The shell has removed the quotes, so a path is taken as it is."""
    words, takes_text = [], False
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_text = bool(_lookup(key)) and _kind(key) == "text"
        if takes_text and argument != "=":
            words.append(_quoted(argument))
            takes_text = False
        else:
            words.append(f"{key}={_quoted(value)}" if is_text and value else argument)
            takes_text = takes_text or (is_text and not equals)
    return parse(" ".join(words))


def from_keywords(keywords: Mapping[str, object]) -> Settings:
    """Reads keyword arguments. ``in`` is spelt ``in_`` or ``inputs``. ``None`` is not given."""
    named = [(key, value) for key, value in keywords.items() if _name(key)]
    return _build((key, value) for key, value in named if value is not None)


def defaults() -> Settings:
    """An administrator's defaults."""
    try:
        return parse(os.environ.get("TFALLOC_DEFAULTS", ""))
    except SettingsError as error:
        raise SettingsError(f"In TFALLOC_DEFAULTS: {error}") from None
