"""The record that holds the value of each setting."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.settings.readers import GpuChoice
from tfalloc_magic.settings.schema import KEYS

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

    def get(self, name: str) -> Any:
        """Returns a setting's value, by the name that users type."""
        return getattr(self, FIELDS[name])

    def given(self) -> list[str]:
        """Returns the names of the settings that have a value."""
        return [name for name in KEYS if self.get(name) is not None]

    def over(self, fallback: "Settings") -> "Settings":
        """Returns these settings, with those that are not given taken from `fallback`."""
        if self.frac is not None or self.mem is not None:  # Both give the share: one replaces both.
            fallback = replace(fallback, frac=None, mem=None)
        return replace(fallback, **{FIELDS[name]: self.get(name) for name in self.given()})

    def pick(self, names: Collection[str]) -> "Settings":
        """Returns just the named settings."""
        return Settings(**{FIELDS[name]: self.get(name) for name in names})

    def only(self, allowed: Collection[str], where: str) -> None:
        """Refuses any other setting. `where` names the entry point, as in "tfalloc run"."""
        if extra := [name for name in self.given() if name not in allowed]:
            takes = ", ".join(name for name in KEYS if name in allowed)
            raise SettingsError(f"{where} does not take {', '.join(extra)}. It takes {takes}.")

    def words(self) -> str:
        """Returns a line that parses back to these settings."""
        return " ".join(f"{name}={KEYS[name].write(self.get(name))}" for name in self.given())
