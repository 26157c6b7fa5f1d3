"""Turns a stream of output into the lines that a terminal would end up showing."""

from __future__ import annotations

import re

MAX_LINE = 16 * 1024
"""The most bytes of one line that a bounded log keeps. It keeps the end."""

_CUT = b"[...] "
# Nested progress bars go up with an escape, and come down again with a newline.
_UP_AND_DOWN = re.compile(rb"\x1b\[A(?:\x1b\[A(?:\x1b\[A\n)?\n)?\n")
_CONTINUATION = bytes(range(0x80, 0xC0))


def _last_state(line: bytes) -> bytes:
    """What is left after carriage returns and backspaces."""
    state = line.rstrip(b"\r\b").rpartition(b"\r")[2]
    if b"\b" not in state:
        return state
    shown = bytearray()
    for piece in re.findall(rb"\x08+|[^\x08]+", state):
        if piece[0] != 8:
            shown += piece
            continue
        for _ in range(min(len(piece), len(shown))):
            while shown and shown.pop() in _CONTINUATION:
                pass
    return bytes(shown)


class Lines:
    def __init__(self, longest: int = MAX_LINE) -> None:
        self._longest = longest
        self._open = bytearray()
        self._tidy_at = 4096

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that this data completes, without their newlines."""
        if b"\n" not in data:
            self._open += data
            if len(self._open) > self._tidy_at:
                self._tidy()
            return []
        if self._open:
            data = bytes(self._open) + data
        if b"\x1b[A" in data:
            data = _UP_AND_DOWN.sub(b"\r", data)
        lines = data.split(b"\n")
        self._open[:] = lines.pop()
        if len(self._open) > self._tidy_at:
            self._tidy()
        if b"\r" in data or b"\b" in data:
            lines = [_last_state(line) for line in lines]
        if len(data) > self._longest and max(map(len, lines), default=0) > self._longest:
            lines = [self._bounded(line) for line in lines]
        return lines

    def unfinished(self) -> bytes:
        return self._bounded(_last_state(bytes(self._open)))

    def _bounded(self, line: bytes) -> bytes:
        if len(line) <= self._longest:
            return line
        return _CUT + line[len(_CUT) - self._longest :].lstrip(_CONTINUATION)

    def _tidy(self) -> None:
        """Drops what can no longer show. Trailing moves of the cursor still act on what follows."""
        moves = self._open[len(self._open.rstrip(b"\r\b")) :]
        self._open[:] = self.unfinished() + (b"\r" if b"\r" in moves else moves[: self._longest])
        self._tidy_at = max(4096, 2 * len(self._open))
