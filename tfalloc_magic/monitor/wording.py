"""The words that the text and HTML views share."""

from __future__ import annotations

import os
import time
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from tfalloc_magic.gpus.model import Card, Process, Snapshot
from tfalloc_magic.units import MIB, format_duration, format_size

NOT_AVAILABLE = "n/a"

# An idle GPU shows a few MiB, and each process's figure is a little short of its cost.
_NOTEWORTHY = 32 * MIB
_DAY = 86400
_FIELD_NAMES = {
    "used": "memory",
    "processes": "processes",
    "utilization": "load",
    "temperature": "temperature",
    "power": "power",
}
_ROLES = {"kept": "kept worker", "child": "subprocess", "spare": "spare worker"}


def printable(text: str) -> str:
    """One line that can neither move a terminal's cursor nor reorder the text around it."""
    return "".join(
        " " if c.isspace() else "?" if unicodedata.category(c) in ("Cc", "Cf", "Cs") else c
        for c in text
    )


def size(value: int | None) -> str:
    return NOT_AVAILABLE if value is None else format_size(value)


def card_label(card: Card) -> str:
    return f"GPU {card.index}" + ("" if card.mig_index is None else f":{card.mig_index}")


def fill(used: int | None, total: int | None) -> str:
    return f"memory {NOT_AVAILABLE}" if used is None else f"{size(used)} of {size(total)}"


def sensors(card: Card) -> str:
    """``load 87% · 62 °C · 210 W``"""
    return " · ".join(
        [
            "load " + (NOT_AVAILABLE if card.utilization is None else f"{card.utilization}%"),
            f"temperature {NOT_AVAILABLE}"
            if card.temperature is None
            else f"{card.temperature} °C",
            f"power {NOT_AVAILABLE}" if card.power is None else f"{card.power:.0f} W",
        ]
    )


def notices(snapshot: Snapshot) -> list[str]:
    """Why there are no GPUs, or why a figure is n/a. Each reason is given once."""
    if not snapshot.cards:
        why = snapshot.error or "The NVIDIA driver lists no GPU."
        return [f"{why} Showing host memory instead."]
    fields: dict[tuple[str, str], list[str]] = {}
    for card in snapshot.cards:
        missing = {name: card.unknown.get(field) for field, name in _FIELD_NAMES.items()}
        for process in card.processes:
            for field, name in (("memory", "memory by process"), ("user", "owner")):
                missing[name] = missing.get(name) or process.unknown.get(field)
        for name, why_missing in missing.items():
            if why_missing:
                fields.setdefault((card_label(card), why_missing), []).append(name)
    cards: dict[str, list[str]] = {}
    for (label, why), names in fields.items():
        cards.setdefault(f"{', '.join(names)} {NOT_AVAILABLE}: {why}.", []).append(label)
    return [f"{', '.join(labels)}: {text}" for text, labels in cards.items()]


def owner(process: Process) -> str:
    """The best name that there is for whoever holds the memory."""
    if process.notebook:
        return printable(os.path.basename(process.notebook) or process.notebook)
    if process.started is None:
        return "unknown owner"
    if process.kernel and process.kernel != process.pid:
        return f"process {process.kernel}"
    return f"kernel {process.pid}" if process.role == "kernel" else command(process)


def command(process: Process) -> str:
    """Without its program's folder."""
    if not process.command:
        return NOT_AVAILABLE
    program, _, arguments = printable(process.command).partition(" ")
    return f"{os.path.basename(program)} {arguments}".strip()


def role(process: Process) -> str:
    """``worker, cell 3`` or ``kept until 14:05:10``"""
    if process.release_at and process.release_at - time.time() < _DAY:
        return time.strftime("kept until %H:%M:%S", time.localtime(process.release_at))
    name = _ROLES.get(process.role or "", process.role or "")
    return f"{name}, cell {process.cell}" if process.cell and not process.release_at else name


def age(process: Process) -> str:
    """In whole minutes, so that a quiet machine's table stays the same."""
    if process.age is None:
        return NOT_AVAILABLE
    return format_duration(process.age // 60 * 60) if process.age >= 60 else "<1 min"


@dataclass(frozen=True)
class Row:
    """One line of the process table."""

    place: str
    memory: str
    process: Process | None = None
    """``None`` for memory that is no process's."""

    def cells(self) -> dict[str, str]:
        process = self.process
        if process is None:
            return {"On": self.place, "Owner": "unattributed", "Memory": self.memory}
        return {
            "On": self.place,
            "Owner": owner(process),
            "Role": role(process),
            "Memory": self.memory,
            "Share": "" if process.share is None else size(process.share),
            "User": printable(process.user or NOT_AVAILABLE),
            "PID": str(process.pid),
            "Age": age(process),
            "Command": command(process),
        }


def rows(snapshot: Snapshot) -> Iterator[Row]:
    for card in snapshot.cards:
        label = card_label(card)
        yield from (Row(label, size(process.memory), process) for process in card.processes)
        if (card.unattributed or 0) >= _NOTEWORTHY:
            yield Row(label, size(card.unattributed))
        yield from (Row(label, "reserved", process) for process in card.reserved)
        yield from (Row(label, "waiting", process) for process in card.waiting)
    if not snapshot.cards and snapshot.host:
        yield from (Row("host", size(p.host_memory), p) for p in snapshot.host.processes)


def nobody(snapshot: Snapshot) -> str:
    """Stands in for an empty table."""
    return "No process is listed on a GPU." if snapshot.cards else "No kernel is running."
