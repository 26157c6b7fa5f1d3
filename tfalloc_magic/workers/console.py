"""Shows a worker's events on this process's standard streams."""

from __future__ import annotations

import builtins
import getpass
import re
import sys

from tfalloc_magic.settings import Settings
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.output import Output
from tfalloc_magic.workers.request import Audience

_FLUSH_AFTER = 1 << 20
IMPORTING = "Importing TensorFlow, once for all workers"


class Console(Audience):
    batches = False
    """Whether the streams flush by themselves, as a Jupyter kernel's do."""

    def __init__(self, settings: Settings, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._output = Output(self._write, self.notice, settings.logfile, settings.tail)
        self._last_stream = "stdout"
        self._unflushed = 0
        self._at_line_start = True
        self._waiting_for = IMPORTING  # An ordinary import says nothing either.

    def waiting(self, what: str) -> None:
        gist = re.sub(r"[\d.]+ (s|min|h)\b", "", what)
        if gist not in (self._waiting_for, IMPORTING):
            self._waiting_for = gist
            self.notice(what)

    def notice(self, text: str) -> None:
        self._say(f"tfalloc: {text}")

    def _say(self, line: str) -> None:
        self._write("stderr", ("" if self._at_line_start else "\n") + f"{line}\n")
        self._flush()

    def hear(self, event: Message, handle: Handle) -> None:
        if event.kind == "output":
            self._output.write(event.data["stream"], event.blobs[0])
        elif event.kind == "input":
            self._flush()
            self._answer(event, handle)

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
        if not self.batches:
            self._flush()

    def _flush(self) -> None:
        if self._unflushed:
            self._unflushed = 0
            getattr(sys, self._last_stream).flush()

    def _answer(self, question: Message, handle: Handle) -> None:
        ask = getpass.getpass if question.data["password"] else builtins.input
        try:
            with self._interrupts.raising(only_new=True):
                answer = {"value": ask(question.data["prompt"])}
        except KeyboardInterrupt:
            return  # It has been counted, and goes to the worker like any other.
        except Exception as error:
            answer = {"error": type(error).__name__}
        handle.post(Message("reply", {"id": question.data["id"], **answer}))

    def _settle_tail(self) -> None:
        if text := self._output.take_latest():
            self._write("stdout", text)
            self._flush()

    def close(self, fate: str | None = None) -> None:
        self._settle_tail()
        self._output.close()
        self._flush()
