"""Turns a stream of output into the lines that a terminal would end up showing."""

import re

MAX_LINE = 16 * 1024
"""The most bytes of one line that a bounded log keeps. It keeps the end."""

_CUT = b"[...] "
# Nested progress bars go up with an escape, and come down again with a newline.
_UP_AND_DOWN = re.compile(rb"\x1b\[A(?:\x1b\[A(?:\x1b\[A\n)?\n)?\n")
_CONTINUATION = bytes(range(0x80, 0xC0))
"""The bytes that follow the first of a character in UTF-8."""


def _last_state(line: bytes) -> bytes:
    """Returns what is left of a line after its carriage returns and backspaces."""
    state = line.rstrip(b"\r\b").rpartition(b"\r")[2]
    if b"\b" not in state:
        return state
    shown = bytearray()
    for piece in re.findall(rb"\x08+|[^\x08]+", state):
        if piece[0] != 8:
            shown += piece
            continue
        for _ in range(min(len(piece), len(shown))):  # A backspace removes a whole character.
            while shown and shown.pop() in _CONTINUATION:
                pass
    return bytes(shown)


class LineSplitter:
    """A splitter of bytes into lines, each in its final state and at most `longest` bytes."""

    def __init__(self, longest: int = MAX_LINE) -> None:
        self._longest = longest
        self._partial = bytearray()
        """What has come since the last newline."""
        self._compact_at = 4096

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that this data completes, without their newlines."""
        if b"\n" not in data:
            self._partial += data
            self._compact()
            return []
        if self._partial:
            data = bytes(self._partial) + data
        if b"\x1b[A" in data:
            data = _UP_AND_DOWN.sub(b"\r", data)
        lines = data.split(b"\n")
        self._partial[:] = lines.pop()
        self._compact()
        # Each pass over the lines is skipped if it can be, to keep up with a flood of plain output.
        if b"\r" in data or b"\b" in data:
            lines = [_last_state(line) for line in lines]
        if len(data) > self._longest and max(map(len, lines), default=0) > self._longest:
            lines = [self._bounded(line) for line in lines]
        return lines

    def unfinished(self) -> bytes:
        """Returns the present state of the line that has no newline yet."""
        return self._bounded(_last_state(bytes(self._partial)))

    def _bounded(self, line: bytes) -> bytes:
        """Cuts the start off a line that is too long, between two characters."""
        if len(line) <= self._longest:
            return line
        return _CUT + line[len(_CUT) - self._longest :].lstrip(_CONTINUATION)

    def _compact(self) -> None:
        """Drops what can no longer show from the unfinished line, whenever that has doubled."""
        if len(self._partial) <= self._compact_at:
            return
        # Trailing moves of the cursor are kept, since they still act on what follows.
        moves = self._partial[len(self._partial.rstrip(b"\r\b")) :]
        moves = bytearray(b"\r") if b"\r" in moves else moves[: self._longest]
        self._partial[:] = self.unfinished() + moves
        self._compact_at = max(4096, 2 * len(self._partial))
