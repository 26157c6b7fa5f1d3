"""Carries messages between two processes, in order, over one socket.

A frame is a length and a pickled message, whose descriptors are passed beside it. The socket has no
name, so nobody else can connect.
"""

import os
import pickle
import select
import socket
import struct
from collections import deque

from tfalloc_magic.isolation.workers.protocol import Message

_LENGTH = struct.Struct("!I")
_READ_SIZE = 1 << 18
_MAX_FDS = 250  # Linux passes at most 253 in one call. A payload has far fewer.


def close_all(fds: list[int]) -> None:
    """Closes the descriptors, and empties the list."""
    while fds:
        os.close(fds.pop())


def wait_for(read: list[int], write: list[int], timeout: float | None) -> set[int]:
    """Returns the descriptors that are ready or closed. `select` fails above descriptor 1023."""
    poll = select.poll()
    for fd in {*read, *write}:
        poll.register(fd, select.POLLIN * (fd in read) | select.POLLOUT * (fd in write))
    return {fd for fd, _ in poll.poll(None if timeout is None else max(0.0, timeout) * 1000)}


class Channel:
    """One end of a connection. Only `send` blocks, so a stalled peer cannot hang a kernel."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self.fd = fd
        self.ended = False
        self._inbox = bytearray()
        self._inbox_fds: deque[list[int]] = deque()
        """The descriptors of the inbox's messages, a list for each message that has any."""
        self.outbox: deque[tuple[memoryview, list[int]]] = deque()
        """What `push` has yet to send."""

    def post(self, message: Message) -> None:
        """Queues the message, and sends what fits now."""
        data = pickle.dumps(message, 5)
        self.outbox.append((memoryview(_LENGTH.pack(len(data)) + data), message.fds))
        self.push()

    def push(self) -> None:
        """Sends as much of the outbox as the socket takes."""
        while self.outbox:
            frame, fds = self.outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
            try:
                sent = self._socket.sendmsg([frame], rights if fds else [], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:  # The reader finds out, as the end of the stream.
                sent = len(frame)
            close_all(fds)
            if sent == len(frame):
                self.outbox.popleft()
            else:
                self.outbox[0] = (frame[sent:], fds)

    def send(self, message: Message) -> None:
        """Posts the message, and waits until all of it has gone."""
        self.post(message)
        while self.outbox:
            wait_for([], [self.fd], None)
            self.push()

    def pull(self) -> bool:
        """Reads what has arrived into the inbox, and returns whether there was anything."""
        if self.ended:
            return False
        try:
            data, fds, flags, _ = socket.recv_fds(self._socket, _READ_SIZE, _MAX_FDS)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, fds, flags = b"", [], 0
        for fd in fds:
            os.set_inheritable(fd, False)
        self._inbox += data
        if flags & socket.MSG_CTRUNC:  # Linux has dropped descriptors that did not fit our limit.
            close_all(fds)
        if fds or flags & socket.MSG_CTRUNC:
            self._inbox_fds.append(fds)
        self.ended = not data
        return bool(data)

    def take(self) -> Message | None:
        """Removes the first message from the inbox, if all of it has arrived.

        The message has no descriptors if this process had no room for all of them.
        """
        if len(self._inbox) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
        if len(self._inbox) < end:
            return None
        message: Message = pickle.loads(self._inbox[_LENGTH.size : end])
        del self._inbox[:end]
        if message.fds:  # The pickle has the sender's numbers for them.
            message.fds[:] = self._inbox_fds.popleft()
        return message

    def close(self) -> None:
        """Closes the socket, and the descriptors of the messages that are still on their way."""
        self.ended = True
        self._socket.close()
        while self._inbox_fds:
            close_all(self._inbox_fds.pop())
        while self.outbox:
            close_all(self.outbox.pop()[1])


def channel_pair() -> tuple[Channel, int]:
    """Returns one end of a new connection, and the descriptor of the other."""
    near, far = socket.socketpair()
    return Channel(near.detach()), far.detach()
