"""Gives the comparison its starting point: the state of each library at import.

A template has just imported its libraries, so their state is that one. A kernel or a script has
been at work before it first uses isolation, and nothing has watched it, so that one which never
does pays nothing. It asks a new interpreter, the *reference*, to import the same modules and to say
where they differ. That is done once. From then on `notebook_imports` sees each import end.
"""

import enum
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import types
from contextlib import suppress
from importlib import import_module
from typing import IO, Any

from tfalloc_magic.boot import boot_command
from tfalloc_magic.isolation.state import comparison, library_changes, mentions, notebook_imports
from tfalloc_magic.isolation.state.comparison import CONTENTS, Change, Place, Watch
from tfalloc_magic.isolation.values import instances, left_behind, modules
from tfalloc_magic.isolation.values.watchdog import Abandoned, abandonable
from tfalloc_magic.system import patches
from tfalloc_magic.system.imports import package_of

_PATIENCE = 300
"""The seconds after which a reference ends itself, since an import may block."""
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_Description = dict[str, str]
"""What one watched object holds, in a form that two processes can compare."""

_has_begun = False
_reference: tuple[subprocess.Popen[bytes], IO[bytes], list[Watch]] | None = None
"""While its answer is awaited: the reference, the file for its answer, and what it was asked."""


def begin_as_imported() -> None:
    """Takes the present state of the libraries for that at import, and watches later imports."""
    global _has_begun
    _has_begun = True
    comparison.watch_new_modules()
    patches.install(notebook_imports.FEATURE)


def begin() -> None:
    """Begins to watch the libraries of a process that may have changed them, and starts to ask."""
    global _reference
    if _has_begun:
        patches.install(notebook_imports.FEATURE)  # Unloading the extension has removed it.
        return
    begin_as_imported()
    mentions.read_cells()
    for name, module in sys.modules.copy().items():
        if name == "__main__" or modules.is_users(module):
            mentions.read_module(name)
    for name in filter(sys.modules.__contains__, mentions.imports()):
        if modules.is_users(sys.modules[name]):
            notebook_imports.hosts[name] = []
    watches = comparison.watches()
    order = {watch.place.module for watch in watches}
    names = [name for name in list(sys.modules) if name in order]
    held = [(watch.place, _describe_all(watch.owner)) for watch in watches]
    try:
        with tempfile.TemporaryFile() as question:
            pickle.dump((list(map(str, sys.path)), mentions.PROVIDER.read(), names, held), question)
            question.seek(0)
            answer = tempfile.TemporaryFile()  # noqa: SIM115  `finish` closes it.
            process = subprocess.Popen(
                boot_command(sys.executable, "isolation.state.baseline", {}),
                stdin=question,
                stdout=answer,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # An interrupt of the kernel is not meant for it.
            )
        _reference = process, answer, watches
    except OSError as error:
        _report(str(error))


def finish() -> None:
    """Waits for the reference, and hands on the changes that were made before `begin`."""
    global _reference
    begin()
    if not _reference:
        return
    process, answer, watches = _reference
    try:
        _wait(process)
    except Abandoned:
        raise KeyboardInterrupt("Interrupted while the libraries were being compared.") from None
    _reference = None
    with answer:
        if process.returncode:
            _report(f"importing them afresh ended with status {process.returncode}")
            return
        answer.seek(0)
        hosts, differences = pickle.load(answer)
    notebook_imports.hosts.update(hosts)
    earlier: dict[Place, Change] = {}
    for index, described in differences.items():
        if (watch := watches[index]).place.is_within(earlier):
            continue  # The reference has another object there.
        keys = {_describe(key): key for key, _ in watch.entries()}
        # A key that only the reference has is known here by its description alone.
        differing = [keys.get(key, key if key else CONTENTS) for key in described]
        earlier |= {change.place: change for change in watch.changes_at(differing)}
        watch.disown(differing)
    library_changes.found[:0] = [change for change in earlier.values() if change.place.is_watched()]


@abandonable
def _wait(process: subprocess.Popen[bytes]) -> None:
    process.wait()


def _report(why: str) -> None:
    left_behind.report(
        f"What has been changed in libraries until now stays in this process: {why}. Run that "
        "code again, and workers will have it."
    )


def _describe_all(owner: Any) -> _Description:
    """Describes each value that an object holds, by its key. That of a list or set is ""."""
    contents = comparison.contents_of(owner)
    if type(contents) in (list, set):
        return {"": _describe(tuple(contents) if type(contents) is list else frozenset(contents))}
    return {_describe(key): _describe(value) for key, value in list(dict.items(contents))}


def _describe(value: Any, depth: int = 3) -> str:
    """Returns a text that is the same for the same value in another process."""
    cls = type(value)
    if cls is str:
        return value  # type: ignore[no-any-return]
    if function := modules.function_in(value):
        code = function.__code__
        return f"<{function.__globals__.get('__name__')}.{code.co_name}:{code.co_firstlineno}>"
    if cls in (tuple, frozenset) and depth:
        parts = [_describe(part, depth - 1) for part in value]
        return repr(parts if cls is tuple else sorted(parts))
    with suppress(Exception):
        if issubclass(cls, (type, types.BuiltinFunctionType)):
            return f"<{package_of(value.__module__)}.{value.__qualname__}>"
        if issubclass(cls, enum.Enum):
            return f"<{cls.__name__}.{value._name_}>"
        is_plain = cls in instances.ATOMS or package_of(cls.__module__) in _PLAIN_PACKAGES
        if is_plain and not callable(value):
            return f"<{_ADDRESS.sub('', repr(value))}>"
    return f"<{cls.__name__}>"


_PLAIN_PACKAGES = ("numpy", "re", "pathlib", "datetime", "fractions")
"""The values of these have no watch of their own, and a `repr` that tells them apart."""


def main() -> None:
    """Runs in the reference: reads the question, imports the modules, and writes the answer."""
    signal.alarm(_PATIENCE)
    sys.path[:], words, names, held = pickle.load(sys.stdin.buffer)
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # An import may print.
    mentions.PROVIDER.write("words", words["words"])
    gc.disable()  # Collections would take a quarter of the time, and free little.
    begin_as_imported()
    for name in names:
        with suppress(BaseException):  # Such a module is not compared.
            import_module(name)
    differences = {}
    for index, (place, theirs) in enumerate(held):
        owner = Place(*place).get()
        if comparison.contents_of(owner) is not None and (ours := _describe_all(owner)) != theirs:
            differences[index] = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    with answer:
        pickle.dump((notebook_imports.hosts, differences), answer)
    os._exit(0)  # An import may have started a thread.
