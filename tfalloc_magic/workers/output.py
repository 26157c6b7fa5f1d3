"""Sends what a worker prints onward, into a log file, or into a bounded tail."""

import codecs
from collections import defaultdict
from collections.abc import Callable

from tfalloc_magic.logs import LogFile, Tail


class Output:
    """Applies `logfile` and `tail`. With no tail, `show(stream, text)` gets everything."""

    def __init__(
        self,
        show: Callable[[str, str], None],
        warn: Callable[[str], None],
        logfile: str | None,
        tail: int | None,
    ) -> None:
        self._show, self._tail_lines = show, tail
        self._log = LogFile(logfile, tail, warn) if logfile else None
        self._tail = Tail(tail) if tail else None
        # One for each stream, since a read may end in the middle of a character.
        self._decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self.tail_changed = False

    def write(self, stream: str, data: bytes) -> None:
        """Takes bytes that the worker wrote to "stdout" or "stderr"."""
        self.log(data)
        if self._tail:
            self._tail.write(data)
            self.tail_changed = True
        elif text := self._decoders[stream].decode(data):
            self._show(stream, text)

    def log(self, data: bytes) -> None:
        """Writes to the log file alone."""
        if self._log:
            self._log.write(data)

    def read_tail(self) -> str:
        """Returns the latest lines, after the number of those that were dropped."""
        self.tail_changed = False
        if not self._tail:
            return ""
        dropped = self._tail.dropped
        return (f"[{dropped:,} earlier lines dropped]\n" if dropped else "") + self._tail.text()

    def take_tail(self) -> str:
        """Returns the same, and starts a new tail."""
        text = self.read_tail()
        self._tail = Tail(self._tail_lines) if self._tail_lines else None
        return text

    def close(self) -> None:
        """Finishes the log file."""
        if self._log:
            self._log.close()
