"""Shows a worker's events on this process's standard streams."""

import builtins
import getpass
import re
import sys

from tfalloc_magic.frontend import current_frontend
from tfalloc_magic.settings import Settings
from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.handle import IMPORTING, Handle, Listener
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.output import Output

_FLUSH_AFTER = 1 << 20


class Console(Listener):
    """Prints a worker's output and our notices, and answers its `input()`."""

    def __init__(self, settings: Settings, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._in_jupyter = current_frontend() == "jupyter"
        self._output = Output(self._write, self.notice, settings.logfile, settings.tail)
        self._last_stream = "stdout"
        self._unflushed = 0
        self._at_line_start = True
        self._waiting_for = ""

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
            self._output.write(event.stream, event.data)
        elif isinstance(event, protocol.Prompt):
            self._flush()
            self._answer(event, handle)

    def close(self) -> None:
        """Shows the output that was held back, and closes the log file."""
        self._print_tail()
        self._output.close()
        self._flush()

    def _print_line(self, line: str) -> None:
        self._write("stderr", ("" if self._at_line_start else "\n") + f"{line}\n")
        self._flush()

    def _print_tail(self) -> None:
        if text := self._output.take_tail():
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
            return  # It has been counted, and goes to the worker like any other.
        except Exception:  # There is no stdin, or the frontend does not support it.
            value = None
        handle.post(protocol.Reply(prompt.id, value))
