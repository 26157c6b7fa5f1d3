"""Works out what the command of ``tfalloc run`` is, and whether a cap can be set inside it."""

import os
import re
import shutil
import sys
from contextlib import suppress

from tfalloc_magic.errors import SettingsError
from tfalloc_magic.shares import environment

_PYTHON = re.compile(r"python(3(\.\d+)?)?")


def resolve(command: list[str], python: str | None) -> tuple[list[str], bool]:
    """Returns the words to execute, and whether they start a Python that loads our start-up module.

    The command may be Python's own arguments, an interpreter, a script, or a program on PATH.
    `python` replaces the interpreter, unless the command names one by its path.
    """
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
    """Returns the interpreter and its flags, if the file is a Python program."""
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(512).decode(errors="replace")
        words = line[2:].split() if line.startswith("#!") else []
        for at, word in enumerate(words):
            if _PYTHON.fullmatch(os.path.basename(word)):
                return words[at:]
    return []


def _reads_site(arguments: list[str]) -> bool:
    """Returns whether Python will load the start-up module, which -E, -I and -S prevent."""
    words = iter(arguments)
    for word in words:
        if word == "--check-hash-based-pycs":  # The only long option with a value.
            next(words, None)
            continue
        # Plain flags, then perhaps one that takes a value, then the value if it is attached.
        if not (flags := re.fullmatch(r"-([^cmWX-]*)([cmWX]?)(.*)", word, re.DOTALL)):
            break
        if set(flags[1]) & set("EIS"):
            return False
        if flags[2] in ("c", "m"):  # The rest are the program's own arguments.
            break
        if flags[2] and not flags[3]:
            next(words, None)
    return True
