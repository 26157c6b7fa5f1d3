"""Writes a message and its buffers into a payload, and reads them out again.

Each of the largest buffers gets a file of its own: one write, then a private mapping that is
freed with its array. The rest share one file and are copied out of it, so that no survivor
keeps its neighbours alive.
"""

import errno
import heapq
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any

from tfalloc_magic.errors import TravelError
from tfalloc_magic.transfer.wire import mappings
from tfalloc_magic.transfer.wire.mappings import Mapping
from tfalloc_magic.transfer.wire.payload import Payload, new_fd
from tfalloc_magic.transfer.wire.shortages import shortage

LARGE = 1 << 20  # The least size of a buffer that may get a file of its own.
_MAX_OWN_FILES = 12
_MAX_HEADER = 32 << 10  # What is left over needs no file up to this size.

Unpacked = tuple[Any, list[memoryview]]
"""A message and its buffers, which are writable."""


def _write(buffers: Sequence[memoryview]) -> int:
    """Returns the descriptor of a new file that holds the buffers, one after another."""
    fd = new_fd()
    try:
        with open(fd, "wb", closefd=False) as file:
            file.writelines(buffers)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _read(fd: int, offset: int, size: int) -> memoryview:
    """Returns a writable copy of a part of a file. One read gives at most 2 GiB."""
    buffer, done = memoryview(bytearray(size)), 0
    while done < size:
        count = os.preadv(fd, [buffer[done:]], offset + done)
        if not count:
            raise EOFError("a file is cut short")
        done += count
    return buffer


class SharedBuffers:
    """The files of the latest large buffers, so that one used by many calls is written once."""

    LIMIT = 6

    def __init__(self) -> None:
        self._files: dict[tuple[int, int], tuple[int, Mapping]] = {}
        self._lock = threading.Lock()

    def file_of(self, buffer: memoryview) -> int:
        """Returns a new descriptor of a file with the buffer's present content."""
        key = mappings.address(buffer), buffer.nbytes
        with self._lock:
            if key in self._files and not mappings.matches(self._files[key][1], buffer):
                os.close(self._files.pop(key)[0])
            if key in self._files:
                self._files[key] = self._files.pop(key)  # It is now the last to be dropped.
            else:
                if len(self._files) >= self.LIMIT:
                    os.close(self._files.pop(next(iter(self._files)))[0])
                fd = _write([buffer])
                self._files[key] = fd, mappings.map_file(fd, buffer.nbytes)
            return os.dup(self._files[key][0])

    def close(self) -> None:
        """Closes the files. Descriptors that were handed out stay valid."""
        with self._lock:
            while self._files:
                os.close(self._files.popitem()[1][0])


def pack(
    message: Any, buffers: Sequence[memoryview], shared: SharedBuffers | None = None
) -> tuple[Payload, dict[int, int]]:
    """Returns the payload, and by index the descriptors of the buffers with their own files."""
    sizes = [buffer.nbytes for buffer in buffers]
    large = (index for index, size in enumerate(sizes) if size >= LARGE)
    own = heapq.nlargest(_MAX_OWN_FILES, large, key=sizes.__getitem__)
    text = pickle.dumps((message, sizes, own), 5)
    rest = [memoryview(text), *(buffer for i, buffer in enumerate(buffers) if i not in own)]
    payload = Payload(len(text).to_bytes(8, "little"))
    try:
        with payload.closed_on_error():
            for index in own:
                buffer = buffers[index]
                payload.fds.append(shared.file_of(buffer) if shared else _write([buffer]))
            if sum(buffer.nbytes for buffer in rest) <= _MAX_HEADER:
                payload.header += b"".join(rest)
            else:
                payload.fds.append(_write(rest))
    except OSError as error:
        raise _failure("written", "sending", error) from error
    return payload, dict(zip(own, payload.fds, strict=False))


def pack_in_band(message: Any, buffers: Sequence[memoryview]) -> Payload:
    """Returns a payload that needs no file. That takes more copies, so it should be small."""
    text = pickle.dumps((message, [buffer.nbytes for buffer in buffers], []), 5)
    return Payload(b"".join([len(text).to_bytes(8, "little"), text, *buffers]))


def _failure(step: str, side: str, error: BaseException) -> TravelError:
    why = f"the {side} process {cause}" if (cause := shortage(error)) else repr(error)
    return TravelError(
        f"The values could not be {step}: {why}. The variables are as they were. "
        "Free some memory or open files, or use fewer values in one cell or call."
    )


def _dropped() -> OSError:
    """Returns the error for files that were lost on the way, as they are at our limit."""
    return OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def unpack(payload: Payload) -> Unpacked:
    """Reads all of a payload, and closes it."""
    inline, offset = memoryview(payload.header)[8:], 0

    def take(size: int) -> memoryview:
        nonlocal offset
        offset += size
        if inline:
            return memoryview(bytearray(inline[offset - size : offset]))
        return _read(payload.fds[-1], offset - size, size)

    def own_file(fd: int, size: int) -> memoryview:
        if os.fstat(fd).st_size != size:  # Reading a mapping past the end would be a SIGBUS.
            raise EOFError("a file is cut short")
        return memoryview(mappings.map_writable(fd, size))

    try:
        if not inline and not payload.fds:
            raise _dropped()
        message, sizes, own = pickle.loads(take(int.from_bytes(payload.header[:8], "little")))
        if len(payload.fds) < len(own):
            raise _dropped()
        fds = {index: payload.fds[place] for place, index in enumerate(own)}
        return message, [
            own_file(fds[index], size) if index in fds else take(size)
            for index, size in enumerate(sizes)
        ]
    except (OSError, EOFError, IndexError, MemoryError, pickle.UnpicklingError) as error:
        raise _failure("read", "receiving", error) from error
    finally:
        payload.close()
