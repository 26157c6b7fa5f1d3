"""Words the dialogs that say what an action would end, and offer the gentler actions first.

The kernel is asked what is at stake. If it has not loaded the extension, or does not answer, a
dialog says the worst that can happen.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tfalloc_magic.gpus import registry
from tfalloc_magic.gpus.model import Process
from tfalloc_magic.gpus.processes import ProcessTable
from tfalloc_magic.monitor import wording
from tfalloc_magic.monitor.server import actions
from tfalloc_magic.monitor.server.kernels import Kernel
from tfalloc_magic.monitor.server.sidebar import Button, button, is_releasable, suspend_button
from tfalloc_magic.monitor.view_model import Holding, View
from tfalloc_magic.monitor.wording import WORKERS
from tfalloc_magic.system import procfs

ACTIONS = ("interrupt", "release", "stop", "shutdown")

_MAX_NAMES = 40
_MAX_ITEMS = 12

_Json = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """The process that a button names, with the rest of what its notebook has."""

    holding: Holding
    siblings: list[Holding]
    view: View
    kernel: Kernel | None

    @classmethod
    def find(cls, pid: int, view: View, kernels: list[Kernel]) -> Subject | None:
        """Returns the subject with this pid, if the view lists it."""
        for siblings in view.by_owner().values():
            for holding in siblings:
                if holding.process.pid == pid and holding.process.started:
                    kernel = next((k for k in kernels if k.pid == holding.process.kernel), None)
                    return cls(holding, siblings, view, kernel)
        return None

    @property
    def process(self) -> Process:
        return self.holding.process

    @property
    def name(self) -> str:
        return self.view.name(self.process)

    def ask(self, question: str, **options: float) -> Any:
        """Returns the answer of the notebook's kernel, if it has one."""
        return actions.ask(self.kernel.pid, question, **options) if self.kernel else None


def dialog(action: str, subject: Subject) -> _Json | None:
    """Returns the dialog that must come before the action, or None if nothing would be lost."""
    words = {"interrupt": _interrupt, "release": _release, "stop": _stop, "shutdown": _shut_down}
    if not (found := words[action](subject)):
        return None
    title, paragraphs, gentler = found
    advice = [_say(choice["tooltip"]) for choice in gentler]
    return {
        "title": title,
        "paragraphs": [paragraph for paragraph in (*paragraphs, *advice) if paragraph],
        "choices": [*gentler, button(action, subject.process)],
    }


_Dialog = tuple[str, list[_Json | None], list[Button]]
"""A title, the paragraphs, and the gentler choices."""


def _say(text: str) -> _Json:
    return {"text": wording.printable(text), "items": []}


def _list(text: str, items: Iterable[str]) -> _Json | None:
    """Returns a paragraph with a list, or nothing if the list is empty."""
    listed = _cut([wording.printable(item) for item in items], _MAX_ITEMS)
    return {"text": text, "items": listed} if listed else None


def _names(text: str, names: list[str]) -> _Json | None:
    return _say(f"{text}: {', '.join(_cut(names, _MAX_NAMES))}.") if names else None


def _cut(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]


def _sharers(subject: Subject) -> _Json | None:
    sessions = subject.kernel.sessions if subject.kernel else ()
    titles = [session.title or "" for session in sessions]
    return _list("These all use this kernel:", titles) if len(titles) > 1 else None


def _describe(process: Process) -> str:
    is_program = process.role not in WORKERS
    what = wording.shorten(wording.command(process), 70) if is_program else wording.role(process)
    return f"{what} (pid {process.pid})"


def _programs(pid: int) -> list[Process]:
    """Returns the processes below this one, without this package's own."""
    root, labelled = ProcessTable().get(pid), {label.pid for label in registry.read(registry.Label)}
    return [
        Process(info.pid, None, command="forked process" if is_fork else info.command)
        for info in actions.descendants(pid)
        if info.pid not in labelled and info.resident_memory()  # A zombie has none.
        for is_fork in [root is not None and info.command_hash == root.command_hash]
        if is_fork or "/tfalloc_magic/boot.py" not in (info.command or "")
    ]


def _threads(work: list[str] | None) -> list[str]:
    """Returns a kernel's or worker's work without the processes, which are listed from here."""
    return [phrase for phrase in work or () if not phrase.startswith("process ")]


def _heeds_interrupt(pid: int) -> bool:
    """Returns false for a process that ignores SIGINT, as one does that a shell's & has started."""
    _, found, rest = procfs.read(pid, "status").partition(b"SigIgn:")
    return bool(found) and not int(rest.split()[0], 16) >> (signal.SIGINT - 1) & 1


def _runs_code(holding: Holding) -> bool:
    return wording.runs_code(holding.process) and not holding.job


def _offer_suspend(subject: Subject) -> list[Button]:
    offer = subject.kernel and suspend_button(subject.siblings, subject.kernel, subject.view)
    return [offer] if offer else []


def _offer_interrupt(process: Process, runs_cell: bool) -> list[Button]:
    """Returns the choice to interrupt. A function's or a program's result is lost even so."""
    if process.stuck:
        return []
    if runs_cell:
        why = "Interrupt only stops the cell that is running, and keeps what it has done."
    else:
        why = "Interrupt acts as Ctrl-C does, which lets it clean up or save its work."
    return [button("interrupt", process, why)]


def _interrupt(subject: Subject) -> _Dialog | None:
    running = [_describe(holding.process) for holding in subject.siblings if _runs_code(holding)]
    if subject.holding.kind == "waiting" and not running:
        return None  # The cell only queues.
    paragraphs = [
        _say(f"The cell that {subject.name} is running will stop. The variables are kept."),
        _sharers(subject),
        _list("If it is waiting for these, they stop too:", running),
    ]
    return "Interrupt this cell?", paragraphs, []


def _release(subject: Subject) -> _Dialog | None:
    losses = subject.ask("release", timeout=actions.SLOW_ANSWER_SECONDS)
    if losses == []:
        return None
    unknown = (
        "Its kernel has not said what that would cost. Threads and processes that its cells have "
        "started would end, and values that cannot leave it, such as generators, would be lost."
    )
    paragraphs = [
        _say(f"The kept worker (pid {subject.process.pid}) of {subject.name} will end."),
        _sharers(subject),
        _list("Its values go back to the notebook, but:", losses) if losses else _say(unknown),
    ]
    return "Release this worker?", paragraphs, _offer_suspend(subject)


def _stop(subject: Subject) -> _Dialog:
    process, below = subject.process, map(_describe, _programs(subject.process.pid))
    if process.role == "child":
        owner = f", which {subject.name} started," if subject.kernel else ""
        paragraphs = [
            _say(f"{_describe(process)}{owner} will end. Work that it has not saved is lost."),
            _list("These processes of its own are not stopped, unless it ends them:", below),
        ]
        gentler = (
            _offer_interrupt(process, runs_cell=False) if _heeds_interrupt(process.pid) else []
        )
        return "Stop this process?", paragraphs, gentler
    worker = subject.ask("worker")
    # A worker on a Slurm node has another pid there.
    is_that = worker and (
        worker["pid"] == process.pid or (subject.holding.job and process.role == "kept")
    )
    role, _, cell = wording.role(process).partition(", ")
    what = f"The {role} (pid {process.pid}) of {subject.name} will end{f' in {cell}' * bool(cell)}"
    paragraphs = [
        _say(f"{what}{', and its Slurm job' * bool(subject.holding.job)}. The kernel lives on."),
        _sharers(subject),
    ]
    if is_that:
        paragraphs += [
            _names("These variables are lost", worker["lost"]),
            _names("These lose what its cells did to them", worker["reverted"]),
        ]
    else:
        loss = "Every value that it has not handed back" if process.role == "kept" else "Its result"
        paragraphs.append(_say(f"{loss} is lost."))
    work = worker["work"] if is_that else None
    ended = ["its running code, and all of its threads"] * (work is None)
    paragraphs += [
        _list("These end with it:", [*ended, *_threads(work), *below]),
        _say("Files that it has open are not flushed."),
    ]
    if _runs_code(subject.holding):
        return "Stop this worker?", paragraphs, _offer_interrupt(process, runs_cell=bool(is_that))
    gentler = _offer_suspend(subject) if subject.holding.kind == "held" else []
    if is_releasable(subject.holding):
        gentler.append(button("release", process, "Release brings its values back first."))
    return "Stop this worker?", paragraphs, gentler


def _outlives_kernel(pid: int, kernel: int, ours: set[int]) -> bool:
    """Returns whether a process is out of the reach of a shutdown.

    A kernel ends the descendants in its own process group, and a worker all of its descendants.
    """
    ancestors = {info.pid for info in ProcessTable().lineage(pid)}
    with suppress(OSError, AttributeError):
        return kernel not in ancestors or not (ancestors & ours or os.getpgid(pid) == kernel)
    return False


def _shut_down(subject: Subject) -> _Dialog | None:
    if (kernel := subject.kernel) is None:
        return None
    own, worker = subject.ask("kernel"), subject.ask("worker") or {}
    variables = sorted({*own["variables"], *worker.get("lost", ())}) if own else []
    listed = {h.process.pid: h.process for h in subject.siblings if h.process.role != "kernel"}
    found = {**{program.pid: program for program in _programs(kernel.pid)}, **listed}
    kernels = {h.process.pid for h in subject.siblings if h.process.role == "kernel"}
    ours = {label.pid for label in registry.read(registry.Label) if label.role != "kernel"}
    ended = ["the cell that is running"] * (kernel.state == "busy")
    ended += _threads(own and own["work"]) + _threads(worker.get("work"))
    spared: list[str] = []
    for pid, process in found.items():
        if pid not in kernels and process.role not in ("template", "spare"):
            outlives = process.role not in WORKERS and _outlives_kernel(pid, kernel.pid, ours)
            (spared if outlives else ended).append(_describe(process))
    paragraphs = [
        _say(f"The kernel (pid {kernel.pid}) of {subject.name} will end, with all of its threads."),
        _sharers(subject),
        _names("All of its variables are lost", variables),
        None if own else _say("All of its variables are lost."),
        _list("These end with it:", ended),
        _list("These have detached from it, and may keep running:", spared),
    ]
    return "Shut down this kernel?", paragraphs, _gentler_than_shutdown(subject, kernel)


def _gentler_than_shutdown(subject: Subject, kernel: Kernel) -> list[Button]:
    if kernel.state != "busy":
        return _offer_suspend(subject)
    targets = [h.process for h in subject.siblings if _runs_code(h) and h.process.role != "task"]
    if kernel.takes_sigint:
        targets += [h.process for h in subject.siblings if h.process.role == "kernel"]
    return _offer_interrupt(targets[0], runs_cell=True) if targets else []
