"""A worker as its owner sees it: one ordered stream of events, and a few controls."""

from __future__ import annotations

import os
import signal
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfalloc_magic.workers.channel import Channel, Message, wait_for
from tfalloc_magic.workers.process import descendants

if TYPE_CHECKING:
    from tfalloc_magic.shares.plan import Plan

# What a worker is made with. A kept worker serves only cells that agree with it on these.
WORKER_SETTINGS = (
    *("gpu", "frac", "mem", "headroom", "growth", "unified", "threads", "nproc", "loglevel"),
    *("path", "python", "on", "srun"),
)
_PIPE_SIZE = 1 << 16
_PAGE = os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Memory:
    gpu: int | None
    host: int | None


class Handle(ABC):
    """Besides the worker's own messages, the events are `output` and, last of all, `exit`."""

    pid = 0
    python = (0, 0)
    plan: Plan
    place = ""
    """Where it runs, if that is not this machine."""

    @abstractmethod
    def post(self, message: Message) -> None: ...

    @abstractmethod
    def next_event(self, timeout: float | None, wake: int | None = None) -> Message | None:
        """None after `timeout`, or as soon as the descriptor `wake` is readable."""

    @abstractmethod
    def signal(self, number: int) -> None: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def close(self) -> None:
        """Kills the worker if it still runs, and returns when it and its descendants are gone."""


class LocalHandle(Handle):
    def __init__(
        self, channel: Channel, lifeline: Channel, pipes: dict[int, str], lost: Callable[[], str]
    ) -> None:
        """`lost` waits for the end of a template that has gone quiet, and returns its log."""
        self._channel, self._lifeline, self._pipes, self._lost = channel, lifeline, pipes, lost
        self._output: deque[Message] = deque()
        self._exit: Message | None = None
        self._last_read = 0.0
        self._closed = False
        self.on_close: Callable[[], None] = lambda: None

    def post(self, message: Message) -> None:
        self._channel.post(message)

    def mark_busy(self) -> None:
        self._lifeline.post(Message("busy"))

    def signal(self, number: int) -> None:
        if not self._closed:
            self._lifeline.post(Message("signal", {"number": number}))

    def next_event(self, timeout: float | None, wake: int | None = None) -> Message | None:
        """A worker sends a message only when its pipes are empty. Whatever is in them when a
        message is here was therefore printed after it, and the channel comes first."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            if self._output:
                return self._output.popleft()
            if message := self._channel.take():
                return message
            watched = [c.fd for c in (self._channel, self._lifeline) if not c.ended]
            watched += [*self._pipes, *([] if wake is None else [wake])]
            left = None if deadline is None else deadline - time.monotonic()
            blocked = [self._channel.fd] if self._channel.backlog else []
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
        readable = [pipe for pipe in self._pipes if pipe in ready]
        if readable and time.monotonic() - self._last_read < 0.0005:
            time.sleep(0.001)  # Lets a flood gather, or each line would wake us.
        for pipe in readable:
            if data := os.read(pipe, _PIPE_SIZE):
                self._output.append(Message("output", {"stream": self._pipes[pipe]}, [data]))
            else:
                del self._pipes[pipe]
                os.close(pipe)
            self._last_read = time.monotonic()
        return bool(readable)

    def _read_lifeline(self) -> None:
        self._lifeline.pull()
        self._exit = self._lifeline.take()
        if not self._exit and self._lifeline.ended:
            self._exit = Message("exit", {"code": None, "log": self._lost()})

    def memory(self) -> Memory:
        from tfalloc_magic.gpus.sampler import memory_of

        host = None
        with suppress(OSError), open(f"/proc/{self.pid}/statm", "rb") as statm:
            host = int(statm.read().split()[1]) * _PAGE
        return Memory(memory_of(descendants.family(self.pid)) if self.plan.on_gpu else None, host)

    def abandon(self) -> None:
        """Closes without waiting. The template kills a worker whose lifeline has closed."""
        if not self._closed:
            self._closed = True
            self._channel.close()
            self._lifeline.close()
            while self._pipes:
                os.close(self._pipes.popitem()[0])
            self.on_close()

    def close(self) -> None:
        try:
            if self.pid and not self._closed and not self._exit:
                self.signal(signal.SIGKILL)
                deadline = time.monotonic() + 60  # A process that hangs in the driver cannot die.
                while not self._exit and time.monotonic() < deadline:
                    wait_for([self._lifeline.fd], [], 1)
                    self._read_lifeline()
        finally:
            self.abandon()
