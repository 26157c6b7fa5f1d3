"""Shows a worker's events on this process's standard streams, in a log file, or as a tail."""

import builtins
import codecs
import getpass
import re
import sys

from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.handle import IMPORTING, Handle, Listener
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.frontend import current_frontend
from tfalloc_magic.system.logs import LogFile, Tail

_FLUSH_AFTER = 1 << 20


def text_of(tail: Tail) -> str:
    """Returns the latest lines, after the number of those that were dropped."""
    return (f"[{tail.dropped:,} earlier lines dropped]\n" if tail.dropped else "") + tail.text()


class Console(Listener):
    """Prints a worker's output and our notices, and answers its `input()`."""

    def __init__(self, settings: Settings, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._in_jupyter = current_frontend() == "jupyter"
        self._last_stream = "stdout"
        self._unflushed = 0
        self._at_line_start = True
        self._waiting_for = ""
        # One for each stream, since a read may end in the middle of a character.
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
        self._tail_lines = lines = settings.tail
        self._tail, self._tail_changed = Tail(lines) if lines else None, False
        # Last, since a full disk gets its notice at once.
        self._log = LogFile(settings.logfile, lines, self.notice) if settings.logfile else None

    def on_wait(self, what: str) -> None:
        """Prints each reason once. The import is not one, as an ordinary import is silent too."""
        without_times = re.sub(r"[\d.]+ (s|min|h)\b", "", what)
        if without_times not in (self._waiting_for, IMPORTING):
            self._waiting_for = without_times
            self.notice(what)

    def notice(self, text: str) -> None:
        self._print_line(f"tfalloc: {text}")

    def on_event(self, event: protocol.Message, handle: Handle) -> None:
        if isinstance(event, protocol.Printed):
            if self._log:
                self._log.write(event.data)
            if self._tail:
                self._tail.write(event.data)
                self._tail_changed = True
            elif text := self._decoders[event.stream].decode(event.data):
                self._write(event.stream, text)
        elif isinstance(event, protocol.Prompt):
            self._flush()
            self._answer(event, handle)

    def close(self) -> None:
        """Shows the tail, and closes the log file."""
        self._print_tail()
        if self._log:
            self._log.close()
        self._flush()

    def _print_line(self, line: str) -> None:
        self._write("stderr", ("" if self._at_line_start else "\n") + f"{line}\n")
        self._flush()

    def _print_tail(self) -> None:
        """Prints the tail, if there is one, and starts a new one."""
        if self._tail and self._tail_lines and (text := text_of(self._tail)):
            self._tail, self._tail_changed = Tail(self._tail_lines), False
            self._write("stdout", text)
            self._flush()

    def _write(self, stream: str, text: str) -> None:
        if stream != self._last_stream or self._unflushed > _FLUSH_AFTER:
            self._flush()  # This waits for a kernel's sender, so a flood cannot pile up there.
        self._last_stream, self._at_line_start = stream, text.endswith("\n")
        self._unflushed += len(text)
        target = getattr(sys, stream)
        try:
            target.write(text)
        except UnicodeEncodeError:
            target.write(text.encode("ascii", "backslashreplace").decode())
        if not self._in_jupyter:  # A kernel's streams flush by themselves, in batches.
            self._flush()

    def _flush(self) -> None:
        if self._unflushed:
            self._unflushed = 0
            getattr(sys, self._last_stream).flush()

    def _answer(self, prompt: protocol.Prompt, handle: Handle) -> None:
        try:
            with self._interrupts.raising():
                value = (getpass.getpass if prompt.password else builtins.input)(prompt.text)
        except KeyboardInterrupt:
            return  # The interrupt has been counted, and goes to the worker like any other.
        except Exception:  # There is no stdin, or the frontend does not support it.
            value = None
        handle.post(protocol.Reply(prompt.id, value))
