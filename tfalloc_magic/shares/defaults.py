"""Reads an administrator's defaults, and refuses settings that cannot work on this machine.

Each source wins over the ones before it: /etc/tfalloc.conf, etc/tfalloc.conf under `sys.prefix`,
and TFALLOC_DEFAULTS. A slip there would reach every user, so it costs only its own line.
"""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tfalloc_magic.errors import SettingsError, TfallocError
from tfalloc_magic.settings import Settings, parse
from tfalloc_magic.shares import environment, limits
from tfalloc_magic.shares.plan import check
from tfalloc_magic.system.frontend import in_hidden_request
from tfalloc_magic.system.logs import check_writable
from tfalloc_magic.system.notices import say_once

VARIABLE = "TFALLOC_DEFAULTS"
SYSTEM_PREFIX = "/"


def refuse_unworkable(settings: Settings) -> None:
    """Raises for a value that would make the next cell fail. It changes nothing."""
    check(settings)
    if settings.nproc:
        limits.nproc_target(settings.nproc)
    if settings.logfile:
        check_writable(settings.logfile)
    if settings.on == "slurm":
        if not shutil.which("srun"):
            raise SettingsError("on=slurm needs srun, which is not on the PATH. Write on=local.")
        return  # The other paths may exist only on the node.
    if settings.python:
        environment.find_python(settings.python)
    if settings.path:
        environment.find_site(settings.path)


@dataclass
class Defaults:
    """What the sources say."""

    lines: dict[str, Settings] = field(default_factory=dict)
    """The settings of each sound line, by its file and number. A later one wins."""
    faults: list[str] = field(default_factory=list)
    """A sentence about each line that is ignored."""

    @property
    def settings(self) -> Settings:
        """All the sound lines together."""
        return functools.reduce(lambda rest, line: line.over(rest), self.lines.values(), Settings())

    def describe(self) -> str:
        """Returns the defaults in force, with the source of each, or "" if there is none."""
        homes: dict[str, str] = {}
        for source, line in self.lines.items():  # The last line to name a setting has set it.
            homes |= dict.fromkeys(line.given(), re.sub(r", line \d+$", "", source))
        parts = []
        for home in dict.fromkeys(homes.values()):
            if words := self.settings.pick([n for n in homes if homes[n] == home]).words():
                parts.append(f"{words} ({home})")
        return "; ".join(parts)

    def add_line(self, source: str, text: str) -> None:
        """Adds a line, or the reason why it cannot be parsed."""
        try:
            self.lines[source] = parse(text.strip().removeprefix("%tfalloc"))
        except SettingsError as error:
            self.add_fault(source, error)

    def add_fault(self, source: str, error: object) -> None:
        """Leaves a line out, and notes why."""
        self.lines.pop(source, None)
        self.faults.append(f"In {source}: {error} It is ignored.")


def files() -> list[Path]:
    """Returns the files that may hold defaults, the weaker one first."""
    prefixes = dict.fromkeys([SYSTEM_PREFIX, sys.prefix])
    return [Path(prefix, "etc", "tfalloc.conf") for prefix in prefixes]


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. As in a shell, a backslash at the end continues it."""
    for found in re.finditer(r"(?:[^#\n]*\\\n)*.+", text):
        yield text.count("\n", 0, found.start()) + 1, found[0]


@functools.cache
def _read(variable: str) -> Defaults:
    found = Defaults()
    for path in files():
        try:
            text = path.read_text("utf-8-sig", errors="surrogateescape")
        except FileNotFoundError:
            continue
        except OSError as error:
            found.add_fault(str(path), f"{error.strerror}.")
            continue
        for number, words in _numbered_lines(text):
            found.add_line(f"{path}, line {number}", words)
    found.add_line(VARIABLE, variable)
    for source, line in list(found.lines.items()):
        # What a share or a path may be depends on these, which can stand on other lines.
        context = ["unified", "headroom"] + ["on"] * bool(line.python or line.path)
        try:
            refuse_unworkable(line.over(found.settings.pick(context)))
        except TfallocError as error:
            found.add_fault(source, error)
    return found


def read(*, afresh: bool = False) -> Defaults:
    """Returns the defaults. The files are read once, so an edit changes no running process."""
    if afresh:
        _read.cache_clear()
    return _read(os.environ.get(VARIABLE, ""))


def in_force() -> Settings:
    """Returns the defaults, and tells the user once of each line that is ignored."""
    found = read()
    if found.faults and not in_hidden_request():  # Nobody sees what a kernel says as it starts.
        for fault in found.faults:
            say_once(fault)
    return found.settings
