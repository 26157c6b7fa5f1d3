"""Puts the figures and names of a snapshot into the words that all views share."""

import itertools
import os
import time
from collections.abc import Iterable, Sequence

from tfalloc_magic.gpus.model import Card, Process, SlurmWorker, Snapshot
from tfalloc_magic.system.units import GIB, format_duration, format_size
from tfalloc_magic.system.units import printable as printable

NOT_AVAILABLE = "n/a"

IDLE_AFTER = 60
"""Seconds without work until a view calls a process idle. Its user is still reading before."""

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
WORKERS = ("worker", "kept", "task")
# The roles that are not shown by their own name.
_ROLES = {"kept": "kept worker", "child": "subprocess", "spare": "spare worker"}


def shorten(text: str, length: int) -> str:
    """Cuts a name in the middle, since its end is often what tells it from another."""
    tail = length // 2
    return text if len(text) <= length else f"{text[: length - tail - 1]}…{text[-tail:]}"


def distinct_names(paths: Iterable[str]) -> dict[str, str]:
    """Returns each path's file name, with as much of its folder as tells it from the others."""
    alike: dict[str, list[list[str]]] = {}
    for path in set(paths):
        alike.setdefault(os.path.basename(path), []).append(path.split("/"))
    return {
        "/".join(parts): _distinct_name(parts, [other for other in group if other is not parts])
        for group in alike.values()
        for parts in group
    }


def _distinct_name(parts: list[str], others: list[list[str]]) -> str:
    length = next(n for n in itertools.count(1) if all(o[-n:] != parts[-n:] for o in others))
    # Folders that all of the paths have tell nothing.
    if 2 < length <= len(parts) and all(o[1 - length :] == parts[1 - length :] for o in others):
        return f"{parts[-length]}/…/{parts[-1]}"
    return "/".join(parts[-length:]) or "/".join(parts)


def size(value: int | None) -> str:
    return NOT_AVAILABLE if value is None else format_size(value)


def room(value: int | None) -> str:
    """Rounds down, so that a GPU never seems to have room for a share that does not fit."""
    return size(value and (value if value < GIB else value * 10 // GIB * GIB // 10))


def gpu_label(card: Card) -> str:
    """Returns ``GPU 1``, or ``GPU 1:0`` for a MIG slice."""
    return f"GPU {card.index}" + ("" if card.mig_index is None else f":{card.mig_index}")


def places(labels: Sequence[str]) -> str:
    """Joins the labels of GPUs, as in ``GPUs 0-3, 6``."""
    labels = list(dict.fromkeys(labels))
    if len(labels) == 1:
        return labels[0]
    runs: list[list[str]] = []
    for number in (label.removeprefix("GPU ") for label in labels):
        if runs and number.isdigit() and runs[-1][-1] == str(int(number) - 1):
            runs[-1].append(number)
        else:
            runs.append([number])
    return "GPUs " + ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(r) for r in runs)


def sensors(card: Card | None) -> str:
    """Returns ``load 87% · 62 °C · 210 W``, or nothing for the host or a GPU that has failed."""
    if card is None or card.error:
        return ""
    heat = f"temperature {NOT_AVAILABLE}" if card.temperature is None else f"{card.temperature} °C"
    power = f"power {NOT_AVAILABLE}" if card.power is None else f"{card.power:.0f} W"
    load = NOT_AVAILABLE if card.utilization is None else f"{card.utilization}%"
    return f"load {load} · {heat} · {power}"


def notices(snapshot: Snapshot) -> list[str]:
    """Returns the sentences that say why there are no GPUs, or why a figure is n/a.

    Fields with the same reason share a sentence, and so do GPUs with the same sentence.
    """
    if not snapshot.cards:
        why = snapshot.error or "The NVIDIA driver lists no GPU."
        return [printable(f"{why} Showing host memory instead.")]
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
    return [printable(f"{', '.join(labels)}: {text}") for text, labels in gpus.items()]


def notebook(process: Process) -> str | None:
    """Returns the notebook that stands for a process, which a kernel that has ended does not."""
    return None if process.role == "child" and not process.kernel else process.notebook


def origin(process: Process) -> str | None:
    """Returns where a program comes from that has outlived its kernel."""
    if not process.notebook or notebook(process):
        return None
    return f"started by {printable(os.path.basename(process.notebook))}"


def owner(process: Process) -> str:
    """Returns the best name that there is for whoever holds the memory."""
    if path := notebook(process):
        return os.path.basename(path) or path
    return nameless_owner(process) or command(process)


def nameless_owner(process: Process) -> str | None:
    """Describes an owner that neither a notebook nor its command names, as in ``kernel 4242``."""
    if notebook(process):
        return None
    if process.container:
        return "another container"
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


def slurm_job(worker: SlurmWorker) -> str:
    """Returns how a worker's job stands, as in ``job 12 is queued (Resources)``."""
    job = f"job {worker.job}" if worker.job else "its job"
    detail = f" ({worker.reason})" if worker.reason else f" on {worker.node}" if worker.node else ""
    return printable(f"{job} is {worker.state}{detail}")


def is_resting(process: Process) -> bool:
    """Returns whether the process is a kept worker that runs no cell."""
    return process.role == "kept" and bool(process.release_at or process.waiting_for)


def runs_code(process: Process) -> bool:
    """Returns whether the process is a worker that runs a cell or a call."""
    return process.role in WORKERS and not is_resting(process)


def turn(waiter: Process, count: int, names: list[str]) -> str:
    """Returns ``2nd in line for 8 x 3 GiB; waits for a.ipynb``. A sweep asks `count` times."""
    place = waiter.place or 1
    ending = "th" if 10 < place % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    wanted = f"{count} x " * (count > 1) + size(waiter.share)
    whom = ", ".join(names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)
    return printable(f"{place}{ending} in line for {wanted}" + f"; waits for {whom}" * bool(names))


def remarks(process: Process) -> list[str]:
    """Returns what a suspended process uses and needs, and what a worker's release waits for."""
    uses, needs = size(process.host_memory), size(process.share)
    is_away = process.suspended and not process.lost
    found = (
        is_away and f"uses {uses} of host memory, needs {needs} to resume",
        process.waiting_for and f"release waits for {printable(process.waiting_for)}",
    )
    return [text for text in found if text]


def excess(process: Process) -> str | None:
    """Returns by how much a process and the others under its share exceed the share."""
    if not process.over_share:
        return None
    return f"over its share of {size(process.family_share)} by {size(process.over_share)}"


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


def idle_time(since: float | None, at_least: bool, now: float) -> str:
    """Returns ``12 min``, or ``12 min+`` for a lower bound. It is empty during the first minute."""
    if since is None or now - since < IDLE_AFTER:
        return ""
    return rough_duration(now - since) + "+" * at_least


def countdown(seconds: float) -> str:
    """Returns ``1:05``, or ``1 h 6 min`` from an hour."""
    whole = max(0, int(seconds))
    return f"{whole // 60}:{whole % 60:02}" if whole < 3600 else format_duration(whole)


def rough_duration(seconds: float) -> str:
    """Returns whole seconds during the first minute, and whole minutes after it."""
    return format_duration(round(max(0, seconds)) if seconds < 60 else seconds // 60 * 60)


def nobody(snapshot: Snapshot) -> str:
    """Returns the sentence that stands in for an empty table."""
    return "No process is listed on a GPU." if snapshot.cards else "No kernel is running."
