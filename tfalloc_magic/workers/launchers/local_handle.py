"""Follows a worker on this machine, through its channel, its pipes and its lifeline."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.borrowing import WantTemplate
from tfalloc_magic.workers.channel import Channel, close_all, wait_for
from tfalloc_magic.workers.handle import IMPORTING, Handle
from tfalloc_magic.workers.process import descendants

_PIPE_SIZE = 1 << 16
_KILL_PATIENCE = 60
"""Seconds to wait for a killed worker. One that hangs in the driver cannot die."""


class LocalHandle(Handle):
    """A fork of a template. `template_exit` waits for that to end, and says how it did."""

    def __init__(
        self,
        channel: Channel,
        lifeline: Channel,
        pipes: dict[int, str],
        template_exit: Callable[[], protocol.Exited],
    ) -> None:
        self._channel, self._lifeline, self._pipes = channel, lifeline, pipes
        self._template_exit = template_exit
        self._output: deque[protocol.Message] = deque()
        self._exit: protocol.Message | None = None
        self._last_read = 0.0
        self._is_first = self._closed = False
        self.release_share: Callable[[], None] = lambda: None
        self.prepare_next: Callable[[], None] = lambda: None
        """Has the template make a spare for the same GPUs."""
        self.on_imported: Callable[[list[str]], None] = lambda names: None
        self.lend_template: Callable[[WantTemplate], None] = lambda wish: close_all(wish.fds)

    def post(self, message: protocol.Message) -> None:
        self._channel.post(message)

    def mark_busy(self, is_first: bool) -> None:
        """Tells the template that this worker has work. Its first may wait for the import."""
        self._is_first = is_first
        self._lifeline.post(protocol.MarkBusy())

    def waiting_for(self) -> str | None:
        return IMPORTING if self._is_first and not self.pid else None

    def signal(self, number: int) -> None:
        # The template sends it, since only a parent knows that the pid has not been reused.
        if not self._closed:
            self._lifeline.post(protocol.Signal(number))

    def next_event(self, timeout: float | None, wake: int | None = None) -> protocol.Message | None:
        # A worker sends a message only when its pipes are empty. What is in them once a message
        # is here was therefore printed after it, so the channel comes first, and the exit last.
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._output:
                return self._output.popleft()
            if message := self._channel.take():
                if isinstance(message, protocol.Suspended):
                    self.release_share()
                    continue
                if isinstance(message, protocol.Imported):
                    self.on_imported(message.names)
                    continue
                if isinstance(message, WantTemplate):
                    self.lend_template(message)
                    continue
                return message
            watched = [c.fd for c in (self._channel, self._lifeline) if not c.ended]
            watched += [*self._pipes, *([] if wake is None else [wake])]
            left = None if deadline is None else deadline - time.monotonic()
            blocked = [self._channel.fd] if self._channel.outbox else []
            ready = wait_for(watched, blocked, 0 if self._exit else left)
            self._channel.push()
            if wake in ready:
                return None
            if self._channel.pull() or self._read_pipes(ready):
                continue
            if self._exit:
                return self._exit
            self._read_lifeline()
            if not ready and not self._exit:
                return None

    def _read_pipes(self, ready: set[int]) -> bool:
        """Queues what the ready pipes hold, and returns whether there were any."""
        readable = [pipe for pipe in self._pipes if pipe in ready]
        if readable and time.monotonic() - self._last_read < 0.0005:
            time.sleep(0.001)  # Lets a flood gather, or each line would wake us.
        for pipe in readable:
            if data := os.read(pipe, _PIPE_SIZE):
                self._output.append(protocol.Printed(self._pipes[pipe], data))
            else:
                del self._pipes[pipe]
                os.close(pipe)
            self._last_read = time.monotonic()
        return bool(readable)

    def _read_lifeline(self) -> None:
        self._lifeline.pull()
        self._exit = self._lifeline.take()
        if not self._exit and self._lifeline.ended:
            self._exit = self._template_exit()

    def memory(self) -> protocol.Memory:
        from tfalloc_magic.gpus.sampler import memory_of  # Only a worker on a GPU needs NVML.

        host = None
        with suppress(OSError), open(f"/proc/{self.pid}/statm", "rb") as statm:
            host = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        gpu = memory_of(descendants.family(self.pid)) if self.plan.on_gpu else None
        return protocol.Memory(gpu, host)

    def abandon(self) -> None:
        """Closes without waiting. The template ends a worker whose lifeline has closed."""
        if not self._closed:
            self._closed = True
            self._channel.close()
            self._lifeline.close()
            while self._pipes:
                os.close(self._pipes.popitem()[0])
            self.release_share()

    def close(self) -> None:
        try:
            if self.pid and not self._closed and not self._exit:
                self.signal(signal.SIGKILL)
                deadline = time.monotonic() + _KILL_PATIENCE
                while not self._exit and time.monotonic() < deadline:
                    wait_for([self._lifeline.fd], [], 1)
                    self._read_lifeline()
        finally:
            self.abandon()
