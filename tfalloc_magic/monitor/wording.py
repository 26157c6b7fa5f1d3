"""Puts the figures and names of a snapshot into the words that all views share."""

import os
import time
import unicodedata

from tfalloc_magic.gpus.model import Card, Process, Snapshot
from tfalloc_magic.units import format_duration, format_size

NOT_AVAILABLE = "n/a"

_DAY = 86400
# What a notice calls each field that may have no figure.
_GPU_FIELDS = {
    "used": "memory",
    "processes": "processes",
    "utilization": "load",
    "temperature": "temperature",
    "power": "power",
}
_PROCESS_FIELDS = {"memory": "memory by process", "user": "owner"}
# The roles that are not shown by their own name.
_ROLES = {"kept": "kept worker", "child": "subprocess", "spare": "spare worker"}


def printable(text: str) -> str:
    """Returns the text as one line that can neither move a cursor nor reorder what is around it.

    Other users choose the names of their notebooks and programs.
    """
    return "".join(
        " " if c.isspace() else "?" if unicodedata.category(c) in ("Cc", "Cf", "Cs") else c
        for c in text
    )


def size(value: int | None) -> str:
    return NOT_AVAILABLE if value is None else format_size(value)


def gpu_label(card: Card) -> str:
    """Returns ``GPU 1``, or ``GPU 1:0`` for a MIG slice."""
    return f"GPU {card.index}" + ("" if card.mig_index is None else f":{card.mig_index}")


def usage(used: int | None, total: int | None) -> str:
    """Returns how full a GPU is, as in ``4 GiB of 16 GiB``."""
    return f"memory {NOT_AVAILABLE}" if used is None else f"{size(used)} of {size(total)}"


def load(card: Card) -> str:
    return "load " + (NOT_AVAILABLE if card.utilization is None else f"{card.utilization}%")


def sensors(card: Card | None) -> str:
    """Returns ``load 87% · 62 °C · 210 W``, or nothing for the host or a GPU that has failed."""
    if card is None or card.error:
        return ""
    heat = f"temperature {NOT_AVAILABLE}" if card.temperature is None else f"{card.temperature} °C"
    power = f"power {NOT_AVAILABLE}" if card.power is None else f"{card.power:.0f} W"
    return f"{load(card)} · {heat} · {power}"


def notices(snapshot: Snapshot) -> list[str]:
    """Returns the sentences that say why there are no GPUs, or why a figure is n/a.

    Fields with the same reason share a sentence, and so do GPUs with the same sentence.
    """
    if not snapshot.cards:
        why = snapshot.error or "The NVIDIA driver lists no GPU."
        return [f"{why} Showing host memory instead."]
    fields: dict[tuple[str, str], list[str]] = {}
    for card in snapshot.cards:
        reasons = {name: card.unknown.get(field) for field, name in _GPU_FIELDS.items()}
        for process in card.processes:
            for field, name in _PROCESS_FIELDS.items():
                reasons[name] = reasons.get(name) or process.unknown.get(field)
        for name, reason in reasons.items():
            if reason:
                fields.setdefault((gpu_label(card), reason), []).append(name)
    gpus: dict[str, list[str]] = {}
    for (label, why), names in fields.items():
        gpus.setdefault(f"{', '.join(names)} {NOT_AVAILABLE}: {why}.", []).append(label)
    return [f"{', '.join(labels)}: {text}" for text, labels in gpus.items()]


def owner(process: Process) -> str:
    """Returns the best name that there is for whoever holds the memory."""
    if process.notebook:
        return os.path.basename(process.notebook) or process.notebook
    return nameless_owner(process) or command(process)


def nameless_owner(process: Process) -> str | None:
    """Describes an owner that neither a notebook nor its command names, as in ``kernel 4242``."""
    if process.notebook:
        return None
    if process.started is None:
        return "unknown owner"
    if process.role == "kernel":
        return f"kernel {process.pid}"
    return f"process {process.kernel}" if process.kernel not in (None, process.pid) else None


def command(process: Process) -> str:
    """Returns the command without its program's folder."""
    if not process.command:
        return NOT_AVAILABLE
    program, _, arguments = process.command.partition(" ")
    return f"{os.path.basename(program)} {arguments}".strip()


def role(process: Process) -> str:
    """Returns what a process does for its notebook, as in ``worker, cell 3``; empty if nothing."""
    name = _ROLES.get(process.role or "", process.role or "")
    return f"{name}, cell {process.cell}" if process.cell and not is_resting(process) else name


def is_resting(process: Process) -> bool:
    """Returns whether the process is a kept worker that runs no cell."""
    return process.role == "kept" and bool(process.release_at or process.waiting_for)


def suspension(process: Process) -> str:
    """Returns what a suspended process uses now, and what it will need."""
    return f"uses {size(process.host_memory)} of host memory, needs {size(process.share)} to resume"


def awaited_work(process: Process) -> str | None:
    """Returns what keeps a kept worker from its release, as in ``release waits for thread fit``."""
    return process.waiting_for and f"release waits for {printable(process.waiting_for)}"


def seconds_to_release(process: Process, now: float) -> float | None:
    """Returns the time until a kept worker's release, if that is due within a day.

    A worker that is never to be released, as under `suspend`, has a timer of a year.
    """
    due = process.release_at
    return due - now if due and due - now < _DAY else None


def release_time(process: Process) -> str | None:
    """Returns ``kept until 14:05:10`` for a kept worker that will be released within a day."""
    if seconds_to_release(process, time.time()) is None:
        return None
    return time.strftime("kept until %H:%M:%S", time.localtime(process.release_at))


def age(process: Process) -> str:
    """Returns a process's age in whole minutes, so that a quiet machine's table stays the same."""
    if process.age is None:
        return NOT_AVAILABLE
    return rough_duration(process.age) if process.age >= 60 else "<1 min"


def rough_duration(seconds: float) -> str:
    """Returns whole seconds during the first minute, and whole minutes after it."""
    return format_duration(round(max(0, seconds)) if seconds < 60 else seconds // 60 * 60)


def nobody(snapshot: Snapshot) -> str:
    """Returns the sentence that stands in for an empty table."""
    return "No process is listed on a GPU." if snapshot.cards else "No kernel is running."
