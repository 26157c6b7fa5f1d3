"""Reads one setting's value from text.

A reader that cannot be sure what was meant raises ValueError with what to write instead. The parser
makes a sentence of that, and puts the setting's name in place of ``{key}``.
"""

import keyword
import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from fractions import Fraction
from typing import Literal

from tfalloc_magic.system.units import MIB

YEAR = 365 * 86400.0
"""The longest duration. ``never`` and ``forever`` stand for it."""
_MAX_GPUS = 64
INVISIBLE = "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
"""Characters of no width, which come along with pasted text."""

_LOOKALIKES = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
        **dict.fromkeys(INVISIBLE + "\u00ad"),
        **dict.fromkeys("\u2018\u2019\u201a", "'"),
        **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
        "\u2044": "/",
        "\u3001": ",",
    }
)
_NUMBER = r"\+?(?:\d+(?:[.,_]\d+)*\.?|[.,]\d+)(?:e[+-]?\d{1,2})?"
_YES = ("on", "true", "yes", "y", "1", "enable", "enabled")
_NO = ("off", "false", "no", "n", "0", "disable", "disabled")
_ZERO_SHARE = "a share must be above 0. To use no GPU, write gpu=none"


@dataclass(frozen=True)
class GpuChoice:
    """The GPUs that `gpu=` asks for, before they are matched with the machine's."""

    kind: Literal["all", "none", "auto", "named"]
    names: tuple[str, ...] = ()
    """Each is a number, ``gpu:slice`` for MIG, or the start of a UUID."""
    count: int | None = None
    """How many GPUs it asks for; ``None`` for all."""

    def __str__(self) -> str:
        if self.kind == "auto" and self.count != 1:
            return f"auto:{self.count}"
        return ",".join(self.names) or self.kind


def normalize(text: str) -> str:
    """Undoes what word processors, web pages and input methods do to ASCII."""
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).strip()


def _folded(text: str) -> str:
    return normalize(text).lower()


def is_off(text: str) -> bool:
    """Returns whether a value is one of the words that take a setting back."""
    return _folded(text) in ("off", "none", "no", "false")


def _items(text: str) -> list[str]:
    """Splits a list, with or without brackets around it and quotes around its items."""
    inner = re.sub(r"^[\[({](.*)[\])}]$", r"\1", normalize(text), flags=re.DOTALL)
    return [item for word in re.split(r"[\s,;]+", inner) if (item := word.strip("'\""))]


def _number(text: str, unit: str = "") -> Fraction:
    """Reads a number exactly. It takes a decimal comma, unless that might separate thousands."""
    text = text.removeprefix("+").replace("_", "")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"the comma is ambiguous. Write {whole}{unit} or {decimal}{unit}")
    if text.count(",") + text.count(".") > 1 or len(text) > 40:
        raise ValueError("write the number plainly, with no separator for thousands")
    return Fraction(text.replace(",", "."))


def _misspelt(word: str, choices: Iterable[str], forms: str) -> ValueError:
    """Returns an error that suggests the nearest choice, or else the `forms` that are taken."""
    near = get_close_matches(word[:20], choices, 1, 0.65)
    return ValueError(f"did you mean {{key}}={near[0]}?" if near else f"write {forms}")


def gpu(text: str) -> GpuChoice:
    """Reads ``all``, ``none``, ``auto``, ``auto:2`` or a list of GPUs."""
    word = _folded(text)
    if word in ("all", "*"):
        return GpuChoice("all")
    if word in ("none", "cpu", "off", "no", "false", "-1", "[]", "()", "/cpu:0", "cpu:0"):
        return GpuChoice("none", count=0)
    if auto := re.fullmatch(r"(?:auto|any)(?:\s*:?\s*(\d{1,9}))?", word):
        wanted = int(auto[1] or 1)
        if not 1 <= wanted <= _MAX_GPUS:
            raise ValueError(f"auto takes 1 to {_MAX_GPUS} GPUs, as in gpu=auto:2")
        return GpuChoice("auto", count=wanted)
    names = [name for item in _items(text) for name in _gpu_names(item)]
    if not 1 <= len(names) <= _MAX_GPUS:
        raise ValueError(f"name 1 to {_MAX_GPUS} GPUs, or write gpu=none for the CPU")
    if len(set(names)) < len(names):
        raise ValueError("a GPU is named twice")
    return GpuChoice("named", tuple(names), len(names))


def _gpu_names(item: str) -> list[str]:
    """Reads one item of a list of GPUs: a number, a range, a MIG slice or a UUID."""
    word = item.lower()
    if found := re.fullmatch(r"(?:/?(?:(?:physical_)?device:)?(?:gpu|cuda):?)?(\d{1,4})", word):
        return [str(int(found[1]))]
    if (found := re.fullmatch(r"(\d{1,2})-(\d{1,2})", word)) and int(found[1]) <= int(found[2]):
        return [str(index) for index in range(int(found[1]), int(found[2]) + 1)]
    if found := re.fullmatch(r"(\d{1,4}):(\d{1,2})", word):
        return [f"{int(found[1])}:{int(found[2])}"]
    if found := re.fullmatch(r"(gpu-|mig-gpu-|mig-)([0-9a-f][0-9a-f/-]{0,47})", word):
        return [found[1].upper() + found[2]]
    forms = (
        "gpu=auto for the freest GPU, or gpu=auto:2 for two; a GPU's number or UUID, as in gpu=0; "
        "a list such as 0,1; all; or none"
    )
    # `none` is never suggested: "one" and "on" are spelt much like it, and mean the opposite.
    raise _misspelt(word, ["auto", "all"], forms)


def fraction(text: str) -> float:
    """Reads a share of a GPU: ``0.5``, ``50%`` or ``1/2``."""
    word = _folded(text)
    if ratio := re.fullmatch(r"(\d{1,9})\s*/\s*([1-9]\d{0,8})", word):
        value = Fraction(int(ratio[1]), int(ratio[2]))
    elif found := re.fullmatch(rf"({_NUMBER})\s*(%|percent|pct)?", word):
        value = _number(found[1], "%" if found[2] else "") / (100 if found[2] else 1)
        # Smaller numbers may mean oversubscription. The plan decides, since it knows `unified`.
        if not found[2] and 10 <= value <= 100:
            likely = float(value)
            raise ValueError(f"it is ambiguous. Write frac={likely:g}% or frac={likely / 100:g}")
        if not found[2] and value > 100:
            raise ValueError(f"frac is a share of the GPU. For a size, write mem={found[1]}MiB")
    elif re.fullmatch(rf"{_NUMBER}\s*[kmgt]i?b?", word):
        raise ValueError(f"frac is a share of the GPU. For a size, write mem={normalize(text)}")
    else:
        raise ValueError("write a share of the GPU above 0, such as 0.5 or 50%")
    if not value:
        raise ValueError(_ZERO_SHARE)
    if not 1e-9 <= value <= 100:
        raise ValueError("it is out of range. Write a share such as 0.5 or 50%")
    return float(value)


def size(text: str) -> int:
    """Reads a size as bytes. Every unit is binary, as in nvidia-smi, so 1GB is 1GiB."""
    word = _folded(text)
    units = r"([kmgt])(?:i?[bo]?|i?bytes?|(?:ilo|ega|iga|era|ibi|ebi)bytes?|igs?|egs?)|(b|bytes?)"
    found = re.fullmatch(rf"({_NUMBER})\s*(?:{units})?", word)
    if not found:
        if (percent := re.fullmatch(rf"({_NUMBER})\s*%", word)) and 0 < _number(percent[1]) <= 100:
            raise ValueError(f"it needs a size. For a share of the GPU, write frac={word}")
        raise ValueError("write a size such as {key}=8GB or 512MiB")
    value = _number(found[1], word[found.end(1) :].strip().upper())
    if found[2]:
        value *= 1024 ** ("kmgt".index(found[2]) + 1)
    elif not found[3] and 0 < value < 64 * MIB:  # A larger bare number can only be bytes.
        likely = f"{found[1]}{'GB' if value <= 256 else 'MiB'}"
        raise ValueError(f"it is ambiguous without a unit. Write {{key}}={likely}")
    if value >= 1 << 50:
        raise ValueError("it is too large. Write a size such as 8GB")
    return int(value)


def positive_size(text: str) -> int:
    """Reads the size of a share, which cannot be 0."""
    if re.fullmatch(r"0?[.,]\d*[1-9]\d*", word := _folded(text)):  # As gigabytes it is too small.
        raise ValueError(f"it needs a unit. For a share of the GPU, write frac={word}")
    if value := size(text):
        return value
    raise ValueError(_ZERO_SHARE)


def quota(text: str) -> int | float:
    """Reads a size as an int, or a part of all the GPUs as a float."""
    word = _folded(text)
    is_size = re.fullmatch(rf"{_NUMBER}\s*(?!p)[a-z]+", word)
    with suppress(ValueError):
        if (value := size(text) if is_size else fraction(text)) and (is_size or value <= 1):
            return value
    raise ValueError("write a size such as 24GB, a part of all the GPUs such as 50%, or off")


_SECONDS = {
    "ms|msecs?|milliseconds?": Fraction(1, 1000),
    "s|secs?|seconds?": Fraction(1),
    "m|mins?|minutes?": Fraction(60),
    "h|hrs?|hours?": Fraction(3600),
    "d|days?": Fraction(86400),
}
"""The length of each unit of time, by the pattern of its spellings."""


def duration(text: str) -> float:
    """Reads ``90``, ``1h30m``, Slurm's ``1-12:00:00`` or ``forever`` as seconds."""
    word = _folded(text)
    if word in ("never", "forever", "inf", "infinite", "unlimited"):
        return YEAR
    if clock := re.fullmatch(r"(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", word):
        word = "{}d{}h{}m{}s".format(*clock.groups("0"))
    elif clock := re.fullmatch(r"(\d{1,4}):(\d\d)", word):
        raise ValueError("it is ambiguous. Write {0}h{1}m or {0}m{1}s".format(*clock.groups()))
    elif re.fullmatch(_NUMBER, word):
        word += "s"
    total = Fraction(0)
    while True:
        found = re.match(rf"({_NUMBER})\s*([a-z]+)\s*", word)
        scales = [s for unit, s in _SECONDS.items() if found and re.fullmatch(unit, found[2])]
        if not found or not scales:
            units = ("seconds", "minutes", "hours", "days")
            if found and not total and (near := get_close_matches(found[2], units, 1, 0.7)):
                raise ValueError(f"did you mean {{key}}={found[1]}{near[0][0]}?")
            raise ValueError("write a duration such as {key}=90s, 5m or 1h30m")
        total += _number(found[1], found[2]) * scales[0]
        if not (word := word[found.end() :]):
            break
    if total > YEAR:
        raise ValueError("the longest duration is 365d, which {key}=forever stands for")
    return round(float(total), 6)


def wait(text: str) -> float:
    """Reads how long to queue. ``off`` and ``never`` mean not at all."""
    return 0.0 if is_off(text) or _folded(text) == "never" else duration(text)


def time_limit(text: str) -> float:
    """Reads the time after which something ends. ``off`` and ``never`` mean no limit."""
    return YEAR if is_off(text) else duration(text)


def positive_time_limit(text: str) -> float:
    """Reads a time limit that cannot be 0."""
    if value := duration(text):
        return value
    raise ValueError("it must be above 0. For no limit, write {key}=never")


def suspend(text: str) -> float | str:
    """Reads when to suspend: a duration, ``demand``, ``now`` or ``off``."""
    word = re.sub(r"[-_ ]", "", _folded(text))
    if word in ("demand", "ondemand"):
        return "demand"
    if word in ("now", "always", "immediately"):
        return "now"
    if word in ("disable", "disabled"):
        return "off"
    try:
        seconds = time_limit(text)
    except ValueError:
        if re.search(r"\d", word):
            raise
        forms = "how long it may be idle, such as 2m, or demand, now or off"
        raise _misspelt(word, ["demand", "now", "off"], forms) from None
    # A bare 0 could as well mean off.
    if word == "0":
        raise ValueError("it is ambiguous. Write {key}=off, or {key}=now for the end of each cell")
    return "off" if seconds >= YEAR else seconds or "now"


def switch(text: str) -> bool:
    """Reads ``on`` or ``off``, in any of their usual spellings."""
    if (word := _folded(text)) in _YES + _NO:
        return word in _YES
    raise ValueError("write on or off")


def count(text: str) -> int:
    """Reads a whole number above 0: ``1000``, ``1,000`` or ``1k``."""
    found = re.fullmatch(r"\+?(\d{1,9}|\d{1,3}(?:[_, ]\d{3}){1,2})(?:\.0)?(k?)", _folded(text))
    value = int(re.sub(r"\D", "", found[1])) * (1000 if found[2] else 1) if found else 0
    if 1 <= value < 10**9:
        return value
    raise ValueError("write a whole number, 1 or more")


def thread_count(text: str) -> int:
    """Reads the size of a pool of threads."""
    if (value := count(text)) <= 4096:
        return value
    raise ValueError("the most is 4096")


def process_limit(text: str) -> int | Literal["max"]:
    """Reads a soft limit on processes, where ``max`` stands for the hard limit."""
    if _folded(text) in ("max", "hard", "unlimited"):
        return "max"
    with suppress(ValueError):
        return count(text)
    raise ValueError("write a whole number, or max")


def _one_of(**spellings: tuple[str, ...]) -> Callable[[str], str]:
    """Makes a reader of a few choices. Each keyword is a choice, with its other spellings."""

    def read(text: str) -> str:
        word = _folded(text)
        for name, others in spellings.items():
            if word == name or word in others:
                return name
        raise _misspelt(word, spellings, " or ".join(spellings))

    return read


loglevel = _one_of(
    info=("0", "all", "debug", "verbose"),
    warning=("1", "warn", "warnings"),
    error=("2", "err", "errors"),
    off=("3", "none", "silent", "quiet", "fatal", "false"),
)
isolate = _one_of(all=_YES, off=(*_NO, "none"))
launcher = _one_of(local=("here",), slurm=())


def cap(text: str) -> str:
    """Reads whom a share binds."""
    if re.match(r"[\d.]", _folded(text)):
        raise ValueError("cap says whom the share binds. Give its size as mem=4GB or frac=0.5")
    return _one_of(all=(), tensorflow=("tf",))(text)


def names(text: str) -> tuple[str, ...]:
    """Reads a list of variables' names, without repeats. ``none`` is the empty list."""
    if _folded(text) == "none":
        return ()
    if _folded(text) == "off":
        raise ValueError("for a variable of that name, write [off]")
    found = _items(text)
    for name in found:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} is not a variable's name. Write names such as x,model")
    return tuple(dict.fromkeys(found))


def path(text: str) -> str:
    """Reads a path that the system can take, and expands ``~``. It need not exist."""
    with suppress(UnicodeError):
        if text.strip() and b"\0" not in os.fsencode(text):
            return os.path.expanduser(text)
    raise ValueError("write a path")


def arguments(text: str) -> tuple[str, ...]:
    """Splits a command's arguments as a shell would, but expands nothing."""
    if "\0" in text:
        raise ValueError("an argument cannot hold a NUL")
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("a quotation mark inside it is not closed") from None
    # Word processors turn the two hyphens of an option into a dash.
    return tuple(re.sub("^[\u2013\u2014]", "--", word) for word in words)
