"""Runs `@isolated` and `Executor` on macOS and Windows, where each call gets a new interpreter.

It imports nothing that needs Linux.

Of the settings, only `timeout` has an effect. Two files carry a call there and back. The owner's
own classes are sent by value. They return as numbers, since cloudpickle would give the originals
the methods of their copies, which see a frozen copy of the notebook's globals.
"""

import codecs
import functools
import io
import linecache
import marshal
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType
from typing import IO, Any, NamedTuple

import cloudpickle
from tblib import pickling_support

from tfalloc_magic.boot import boot_command
from tfalloc_magic.errors import SettingsError, TravelError, WorkerError, WorkerTimeoutError
from tfalloc_magic.isolation.sweep import Sweep, Task, read_keywords
from tfalloc_magic.isolation.values import hashing
from tfalloc_magic.system import platforms
from tfalloc_magic.system.units import format_duration

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

running: Callable[..., Any] | None = None
"""The function that this process was started for."""


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, 5, buffers.append)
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


class Packed(NamedTuple):
    """A call as it was when it was made."""

    pieces: list[bytes]
    """The pickle, and then the memory of its arrays."""
    classes: list[type]
    """What `read_outcome` needs."""


def pack_call(call: Call, earlier: Iterable[bytes] = ()) -> Packed:
    """Pickles the call. A piece that is among the `earlier` ones is not kept twice."""
    buffers: list[pickle.PickleBuffer] = []
    pickler = _CallPickler(file := io.BytesIO(), buffers)
    try:
        pickler.dump((call, sys.argv))
    except Exception as error:
        raise TravelError(f"The call cannot be sent to its process: {error}") from error
    pickler.dump(classes := list(pickler.classes))
    known = {piece: piece for piece in earlier}
    pieces = [file.getvalue(), *(bytes(buffer.raw()) for buffer in buffers)]
    return Packed([known.get(piece, piece) for piece in pieces], classes)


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
            text, *buffers = pickle.load(file)
        unpickler = pickle.Unpickler(io.BytesIO(text), buffers=map(bytearray, buffers))
        ((running, args, kwargs), sys.argv[:]), classes = unpickler.load(), unpickler.load()
        del text, buffers, unpickler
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


# In the owner

_POLL = 0.05
"""Seconds between two looks at a process. On Windows, Ctrl-C does not end a longer wait."""
_KEPT_PIECES = 1000
_PLAIN_OUTPUT = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}

_Write = Callable[[str], object]


def _read_timeout(keywords: dict[str, object], where: str) -> float | None:
    settings = read_keywords(keywords, where)
    if set(settings.given()) - {"timeout"}:
        platforms.say_limits()
    return settings.timeout


def _pass_on(pipe: io.BufferedReader, write: _Write) -> None:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), False)
    with pipe:
        while data := pipe.read1():
            write(decoder.decode(data).replace("\r\n", "\n"))


def _run(
    call: Packed,
    timeout: float | None,
    outputs: tuple[_Write, _Write],
    cancelled: Callable[[], bool] = bool,
) -> Any:
    """Returns the function's result or raises its error. Its process is gone either way."""
    with ExitStack() as stack:
        # A TemporaryDirectory would be removed at a script's exit, before the tasks have finished.
        folder = tempfile.mkdtemp(prefix="tfalloc-")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with open(Path(folder, "call"), "wb") as file:
            pickle.dump(call.pieces, file)
        options = {"folder": folder, "sys_path": list(map(str, sys.path)), "owner": os.getpid()}
        process = subprocess.Popen(
            boot_command(sys.executable, "isolation.portable", options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | hashing.environment() | _PLAIN_OUTPUT,
        )
        readers = [
            threading.Thread(target=_pass_on, args=pair, name="tfalloc-output", daemon=True)
            for pair in zip((process.stdout, process.stderr), outputs, strict=True)
        ]
        try:
            for reader in readers:
                reader.start()
            _wait(process, timeout, cancelled)
        finally:
            process.kill()
            process.wait()
            for reader in filter(threading.Thread.is_alive, readers):
                reader.join(5)  # A program that the call has started may still hold the pipe.
        if not Path(folder, "outcome").exists():
            raise WorkerError(f"The worker ended with code {process.returncode}, and no result.")
        succeeded, value = read_outcome(Path(folder), call.classes)
    if succeeded:
        return value
    raise value


def _wait(
    process: subprocess.Popen[bytes], timeout: float | None, cancelled: Callable[[], bool]
) -> None:
    began = time.monotonic()
    while process.poll() is None and not cancelled():
        if timeout and time.monotonic() > began + timeout:
            limit = format_duration(timeout)
            raise WorkerTimeoutError(f"The worker ran past its timeout of {limit} and was killed.")
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL)


def isolated(function: Any = None, /, **settings: object) -> Any:
    """Makes each call of the function run in a new process. Only `timeout` has an effect here."""
    timeout = _read_timeout(settings, "@isolated")
    if function is None:
        return lambda function: isolated(function, **settings)
    if not callable(function):
        raise SettingsError(f"@isolated takes keywords, as in @isolated(gpu=0), not {function!r}.")

    @functools.wraps(function)
    def in_a_process(*args: Any, **kwargs: Any) -> Any:
        return _call(function, args, kwargs, timeout)

    vars(in_a_process)["_isolated"] = function, timeout
    return in_a_process


def _call(function: Any, args: Any, kwargs: dict[str, Any], timeout: float | None) -> Any:
    calls_itself = function is running
    if calls_itself:  # It is isolated already.
        return function(*args, **kwargs)
    return _run(pack_call((function, args, kwargs)), timeout, (sys.stdout.write, sys.stderr.write))


class Executor(Sweep):
    """Runs each task in a new process. Of the settings, only `timeout` has an effect here.

    A future's ``output`` holds what its task printed, and ``cancel()`` stops it even while it runs.
    """

    def __init__(self, max_workers: int | None = None, **settings: object) -> None:
        self._timeout = _read_timeout(settings, "Executor")
        super().__init__(min(os.cpu_count() or 1, 32) if max_workers is None else max_workers)
        self._latest: list[bytes] = []
        """The pieces of the latest call, which the next one may share."""

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Task:
        """Queues a call. The timeout of an `@isolated` function outranks the executor's."""
        function, timeout = getattr(fn, "_isolated", (fn, None))
        if function is not getattr(fn, "__wrapped__", None):  # A wrapper has copied the attribute.
            function, timeout = fn, None
        try:
            call = pack_call((function, args, kwargs), self._latest)
        except TravelError as error:  # It fails only its own future.
            return self._add(functools.partial(_fail, error))
        self._latest = call.pieces
        return self._add(functools.partial(_run_task, call, timeout or self._timeout))

    def _free_copies(self) -> None:
        self._latest = []


def _fail(error: TravelError, task: Task) -> None:
    raise error


def _run_task(call: Packed, timeout: float | None, task: Task) -> Any:
    pieces: deque[str] = deque(maxlen=_KEPT_PIECES)
    task.read_output = lambda: "".join(pieces.copy())
    task.note_worker()
    return _run(call, timeout, (pieces.append, pieces.append), task.cancelled)
