"""Messages between two processes, in order, over one socket.

A frame is a length, a JSON head and the blobs that the head lists. Descriptors ride beside it. JSON
lets the two ends run different Python versions. The socket has no name, so nobody can connect.
"""

from __future__ import annotations

import errno
import json
import os
import select
import socket
import struct
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tfalloc_magic.transfer.wire.payload import Payload

_LENGTH = struct.Struct("!I")
_READ_SIZE = 1 << 18
_FDS_AT_ONCE = 250  # Linux takes at most 253 in one call.


@dataclass
class Message:
    kind: str
    data: dict[str, Any] = field(default_factory=dict)
    blobs: list[bytes] = field(default_factory=list)
    fds: list[int] = field(default_factory=list)
    """Owned by the message until it is posted, closed or turned into a parcel."""

    @classmethod
    def carrying(cls, kind: str, parcel: Payload, **data: Any) -> Message:
        try:
            return cls(kind, data, [parcel.header], [os.dup(fd) for fd in parcel.fds])
        finally:
            parcel.close()

    def parcel(self) -> Payload:
        fds, self.fds = self.fds, []
        return Payload(self.blobs[0], fds)

    def close(self) -> None:
        close_all(self.fds)

    def encode(self) -> bytes:
        sizes = [len(blob) for blob in self.blobs]
        head = json.dumps([self.kind, self.data, sizes, len(self.fds)]).encode()
        return b"".join([_LENGTH.pack(len(head)), head, *self.blobs])


def decode(buffer: bytearray, fds: list[int]) -> Message | None:
    """Takes the first message out of `buffer` and `fds`, if all of it has arrived."""
    if len(buffer) < _LENGTH.size:
        return None
    at = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    if len(buffer) < at:
        return None
    kind, data, sizes, count = json.loads(buffer[_LENGTH.size : at])
    if len(buffer) < at + sum(sizes):
        return None
    message = Message(kind, data, [], fds[:count])
    with memoryview(buffer) as view:
        for size in sizes:
            message.blobs.append(bytes(view[at : at + size]))
            at += size
    del buffer[:at], fds[:count]
    return message


def close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


def wait_for(read: list[int], write: list[int], timeout: float | None) -> set[int]:
    """The descriptors that are ready or closed. `select` would fail above descriptor 1023."""
    poll = select.poll()
    for fd in {*read, *write}:
        poll.register(fd, select.POLLIN * (fd in read) | select.POLLOUT * (fd in write))
    return {fd for fd, _ in poll.poll(None if timeout is None else max(0.0, timeout) * 1000)}


class Channel:
    """One end. Only `send` and `receive` block, so a stalled peer cannot hang a relay."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self.fd = fd
        self.ended = False
        self._inbox = bytearray()
        self._inbox_fds: list[int] = []
        self._outbox: deque[tuple[memoryview, list[int]]] = deque()

    @property
    def backlog(self) -> bool:
        return bool(self._outbox)

    def post(self, message: Message) -> None:
        """Queues the message and sends what fits now. Call `push` while there is a backlog."""
        frame = memoryview(message.encode())
        fds, message.fds = message.fds, []
        while len(fds) > _FDS_AT_ONCE:
            self._outbox.append((frame[:1], fds[:_FDS_AT_ONCE]))
            frame, fds = frame[1:], fds[_FDS_AT_ONCE:]
        self._outbox.append((frame, fds))
        self.push()

    def push(self) -> None:
        while self._outbox:
            frame, fds = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
            try:
                sent = self._socket.sendmsg([frame], rights if fds else [], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:  # The reader finds out, as the end of the stream.
                sent = len(frame)
            close_all(fds)
            if sent == len(frame):
                self._outbox.popleft()
            else:
                self._outbox[0] = (frame[sent:], fds)

    def pull(self) -> bool:
        """Reads what has arrived, and says whether there was anything."""
        if self.ended:
            return False
        try:
            data, fds, flags, _ = socket.recv_fds(self._socket, _READ_SIZE, _FDS_AT_ONCE)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, fds, flags = b"", [], 0
        for fd in fds:
            os.set_inheritable(fd, False)
        self._inbox += data
        self._inbox_fds += fds
        if flags & socket.MSG_CTRUNC:
            self.ended = True
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self.ended = not data
        return bool(data)

    def take(self) -> Message | None:
        return decode(self._inbox, self._inbox_fds)

    def send(self, message: Message) -> None:
        self.post(message)
        while self._outbox:
            wait_for([], [self.fd], None)
            self.push()

    def receive(self) -> Message | None:
        """The next message, or None when the peer is gone."""
        while (message := self.take()) is None and not self.ended:
            wait_for([self.fd], [], None)
            self.pull()
        return message

    def close(self) -> None:
        self.ended = True
        self._socket.close()
        close_all(self._inbox_fds)
        while self._outbox:
            close_all(self._outbox.pop()[1])


def channel_pair() -> tuple[Channel, int]:
    """This end, and the descriptor of the other."""
    near, far = socket.socketpair()
    return Channel(near.detach()), far.detach()
