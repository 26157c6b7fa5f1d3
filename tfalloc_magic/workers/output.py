"""Where a worker's printed output goes: onward, into a log file, or into a bounded tail."""

from __future__ import annotations

import codecs
from collections.abc import Callable

from tfalloc_magic.logs import LogFile, Tail


class Output:
    def __init__(
        self,
        show: Callable[[str, str], None],
        warn: Callable[[str], None],
        logfile: str | None,
        tail: int | None,
    ) -> None:
        """`show(stream, text)` gets everything, unless there is a `tail`."""
        self._show = show
        self._log = LogFile(logfile, tail, warn) if logfile else None
        self._lines = tail
        self._tail = None if tail is None else Tail(tail)
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        self.changed = False

    def write(self, stream: str, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        if self._tail:
            self._tail.write(data)
            self.changed = True
            return
        if stream not in self._decoders:  # A read may end in the middle of a character.
            self._decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
        if text := self._decoders[stream].decode(data):
            self._show(stream, text)

    def log_only(self, text: str) -> None:
        """For a traceback, which the cell shows in its own way."""
        if self._log:
            self._log.write(text.encode(errors="replace"))

    def latest(self) -> str:
        self.changed = False
        if not self._tail:
            return ""
        dropped = self._tail.dropped
        return (f"[{dropped:,} earlier lines dropped]\n" if dropped else "") + self._tail.text()

    def take_latest(self) -> str:
        """The tail so far. What is written afterwards starts a new one."""
        text = self.latest()
        if self._lines is not None:
            self._tail = Tail(self._lines)
        return text

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None
