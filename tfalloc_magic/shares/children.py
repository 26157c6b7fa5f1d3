"""Hands a share on to the Python programs that a process starts, as ``cap=all`` asks.

It does so through two variables, which every way of starting a program passes on. PYTHONPATH leads
Python to startup/sitecustomize.py, which reads `Inheritance` from the other.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

VARIABLE = "_TFALLOC_SHARE"
STARTUP = str(Path(__file__).parents[1] / "startup")


@cache
def _library_folders() -> list[str]:
    folders = []
    for spec in map(PathFinder.find_spec, ("pynvml", "psutil")):
        if spec and spec.origin:
            folders.append(str(Path(spec.origin).parents[bool(spec.submodule_search_locations)]))
    return folders


@dataclass(frozen=True)
class Inheritance:
    """What a program learns about the share of the process that started it."""

    holder: int
    """The pid of the kernel, worker or script whose share it is."""
    plan: str | None
    """The plan as JSON, or None if the holder has not needed a GPU yet."""
    settings: str
    is_reserved: bool
    """Whether the share is reserved for as long as the holder lives."""
    held: dict[str, int]
    """What the holder took to be its own use, by UUID, for where the driver does not tell."""
    libraries: list[str] = field(default_factory=_library_folders)
    """The folders that have NVML's bindings and psutil, for a Python that lacks them."""

    def variables(self, python_path: str | None) -> dict[str, str]:
        """Returns the variables that pass this on, given the user's own PYTHONPATH."""
        own = [entry for entry in (python_path or "").split(os.pathsep) if entry != STARTUP]
        folders = [STARTUP, *own] if python_path else [STARTUP]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(folders)}


def inherited() -> Inheritance | None:
    """Returns what this process's parent has passed on, if anything."""
    text = os.environ.get(VARIABLE)
    return Inheritance(**json.loads(text)) if text else None
