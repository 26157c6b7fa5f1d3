"""Keeps the latest lines of a stream in memory."""

from collections import deque

from tfalloc_magic.logs.lines import LineSplitter


class Tail:
    """The latest lines of a stream. An unfinished line counts as one."""

    def __init__(self, lines: int) -> None:
        self._limit = lines
        self._splitter = LineSplitter()
        self._kept: deque[bytes] = deque(maxlen=lines)
        self._count = 0

    def write(self, data: bytes) -> None:
        finished = self._splitter.feed(data)
        self._count += len(finished)
        self._kept.extend(finished)

    @property
    def dropped(self) -> int:
        """How many earlier lines `text` leaves out."""
        return max(0, self._count + bool(self._splitter.unfinished()) - self._limit)

    def text(self) -> str:
        """Returns the latest lines, as a terminal would show them."""
        lines = [*self._kept, self._splitter.unfinished()]
        if lines[-1]:  # The unfinished line may push out the oldest.
            lines = lines[-self._limit :]
        return b"\n".join(lines).decode(errors="replace")
