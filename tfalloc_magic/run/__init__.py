"""``tfalloc run``: claims a share, then becomes the command.

With ``exec`` the command keeps our pid, so signals and the exit status need no passing on. Only a
log or a timeout needs a parent that stays: see watch.py.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tfalloc_magic.errors import SettingsError, ShareError
from tfalloc_magic.logs import LogFile
from tfalloc_magic.notices import say
from tfalloc_magic.run.script import ORDERS
from tfalloc_magic.run.watch import watch
from tfalloc_magic.settings import Settings, defaults
from tfalloc_magic.shares import environment, limits
from tfalloc_magic.shares.plan import Plan
from tfalloc_magic.shares.process import OWN
from tfalloc_magic.shares.reservations import claim_for_self

TAKES = (*OWN, "timeout", "logfile", "tail", "python")
_PYTHON = re.compile(r"python(3(\.\d+)?)?")


def run(settings: Settings, command: Sequence[str]) -> int:
    settings.only(TAKES, "tfalloc run")
    named_python = settings.python
    settings = settings.over(defaults().pick(TAKES))
    argv, is_python = _resolve(list(command), settings.python)
    if not is_python:
        _refuse_unenforceable(replace(settings, python=named_python), command[0])
    site = settings.path and environment.find_site(settings.path)
    if settings.nproc:
        limits.set_nproc(settings.nproc)
    log = LogFile(settings.logfile, settings.tail, say) if settings.logfile else None

    claim = claim_for_self(settings, on_wait=say, hold=False)
    if settings.loglevel != "off" or claim.plan.note:
        say(claim.plan.describe())
    if warning := limits.nproc_warning():
        say(warning)
    logged = bool(log or settings.tail)
    watched = logged or bool(settings.timeout)
    variables = _variables(settings, claim.plan)
    folders = [site, variables.get("PYTHONPATH")]
    descriptors = [] if watched else claim.inheritable_fds()
    if is_python:
        folders.insert(0, str(Path(__file__).with_name("site")))
        orders = {
            "plan": claim.plan.to_json(),
            "settings": settings.pick(OWN).words(),
            "postings": descriptors,
            "logged": logged,
        }
        variables[ORDERS] = json.dumps(orders)
    if any(folders):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    try:
        if watched:
            return watch(argv, variables, claim, settings, log)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, variables)
    except OSError as error:
        raise SettingsError(f"{argv[0]} cannot be run: {error.strerror}.") from None


def _variables(settings: Settings, plan: Plan) -> dict[str, str]:
    variables = {**os.environ, **environment.import_environment(settings)}
    if plan.on_gpu:
        variables[environment.GROWTH] = str(plan.growth).lower()
    if plan.mask is not None:
        variables[environment.MASK] = plan.mask
        if defaults().gpu:  # Its numbers would mean other GPUs under the new mask.
            variables["TFALLOC_DEFAULTS"] = replace(defaults(), gpu=None).words()
    return variables


def _resolve(command: list[str], python: str | None) -> tuple[list[str], bool]:
    """The words to execute, and whether they start a Python that will load our start-up module."""
    if not command:
        raise SettingsError("Name what to run, as in: tfalloc run frac=0.5 -- train.py --epochs 3")
    interpreter = environment.find_python(python) if python else sys.executable
    first = command[0]
    found = shutil.which(first)
    if first.startswith("-"):
        return [interpreter, *command], _reads_site(command)
    if _PYTHON.fullmatch(os.path.basename(first)) and (found or os.sep not in first):
        chosen = found if found and (not python or os.sep in first) else interpreter
        return [chosen, *command[1:]], _reads_site(command[1:])
    if os.path.isfile(first) and (first.endswith(".py") or (not found and _shebang(first))):
        return [interpreter, *command], True
    if not found:
        problem = "cannot be run" if os.path.exists(first) else "was not found"
        raise SettingsError(f"{first} {problem}. Give a Python script, -m MODULE, or a command.")
    if (flags := _shebang(found)) and python:
        return [interpreter, found, *command[1:]], True
    return command, bool(flags) and _reads_site(flags[1:])


def _shebang(path: str) -> list[str]:
    """The interpreter and its flags, if the file is a Python program."""
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(512).decode(errors="replace")
        words = line[2:].split() if line.startswith("#!") else []
        for at, word in enumerate(words):
            if _PYTHON.fullmatch(os.path.basename(word)):
                return words[at:]
    return []


def _reads_site(arguments: list[str]) -> bool:
    """-E, -I and -S make Python skip the start-up module."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if not (flags := re.fullmatch(r"-([^cmWX-]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        if set(flags[1]) & set("EIS"):
            return False
        if flags[2] in ("c", "m"):
            break
        if flags[2] and not flags[3]:
            next(words, None)
    return True


def _refuse_unenforceable(settings: Settings, program: str) -> None:
    cap = settings.pick([name for name in ("frac", "mem", "unified") if settings.get(name)])
    if cap.given():
        raise ShareError(
            f"{cap.words()} cannot be enforced on {program}: a cap is set from inside Python. Name "
            "the script itself (-- train.py, or -- -m module; without -E, -I or -S), or leave the "
            "cap out of the settings and TFALLOC_DEFAULTS."
        )
    if settings.python:
        raise SettingsError(f"python= has no effect on {program}. Name a Python script instead.")
