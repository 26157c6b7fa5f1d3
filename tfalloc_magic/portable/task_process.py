"""Runs one call in a new interpreter, and defines the two files that carry it there and back.

The owner's own classes are sent by value. They return as numbers, since cloudpickle would give the
originals the methods of their copies, which see a frozen copy of the notebook's globals.
"""

import linecache
import marshal
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle
from tblib import pickling_support

from tfalloc_magic.errors import TravelError

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

running: Callable[..., Any] | None = None
"""The function that this process was started for."""


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its source, which AutoGraph needs.
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if isinstance(value, type):
            self.classes.append(value)
        return super().reducer_override(value)


class _OutcomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._numbers = {id(each): number for number, each in enumerate(classes)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))


class _OutcomeUnpickler(pickle.Unpickler):
    classes: list[type]

    def persistent_load(self, number: int) -> type:
        return self.classes[number]


def write_call(folder: Path, call: Call) -> list[type]:
    """Writes the call, and returns the classes that `read_outcome` needs."""
    with open(folder / "call", "wb") as file:
        pickler = _CallPickler(file)
        try:
            pickler.dump((call, sys.argv))
        except Exception as error:
            raise TravelError(f"The call cannot be sent to its process: {error}") from error
        pickler.dump(classes := list(pickler.classes))
    return classes


def read_outcome(folder: Path, classes: list[type]) -> tuple[bool, Any]:
    """Returns whether the call succeeded, and its result or its error."""
    with open(folder / "outcome", "rb") as file:
        unpickler = _OutcomeUnpickler(file)
        unpickler.classes = classes
        outcome: tuple[bool, Any] = unpickler.load()
        return outcome


def _write_outcome(folder: Path, classes: list[type], succeeded: bool, value: Any) -> None:
    with open(folder / "draft", "wb") as file:
        _OutcomePickler(file, classes).dump((succeeded, value))
    os.replace(folder / "draft", folder / "outcome")


def _end_with(owner: int) -> None:
    import psutil  # Late, so that the call need not wait for it.

    with suppress(psutil.NoSuchProcess):
        psutil.Process(owner).wait()
    os._exit(1)


def main(folder: str, sys_path: list[str], owner: int) -> None:
    """Makes the call that is in `folder`, and leaves its outcome there."""
    global running
    threading.Thread(target=_end_with, args=[owner], daemon=True).start()
    sys.path[:], classes = sys_path, []
    try:
        with open(Path(folder, "call"), "rb") as file:
            unpickler = pickle.Unpickler(file)
            ((running, args, kwargs), sys.argv[:]), classes = unpickler.load(), unpickler.load()
        assert running is not None
        succeeded, value = True, running(*args, **kwargs)
    except BaseException as error:
        pickling_support.install(error)  # Its traceback then goes with it.
        succeeded, value = False, error
    try:
        _write_outcome(Path(folder), classes, succeeded, value)
    except Exception as error:
        what = "The result" if succeeded else "".join(traceback.format_exception(value)) + "That"
        failure = TravelError(f"{what} cannot be sent back: {error}")
        _write_outcome(Path(folder), classes, False, failure)
