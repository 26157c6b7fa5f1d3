"""Shows a worker's events through the kernel's own IPython, as if the cell had run there."""

from __future__ import annotations

import json
import re
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from IPython.core import page

from tfalloc_magic.ipython.status_line import Gauge, line
from tfalloc_magic.settings import Settings
from tfalloc_magic.workers.channel import Message
from tfalloc_magic.workers.console import Console
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts
from tfalloc_magic.workers.launchers.templates import this_front

_TAIL_PERIOD = 0.3
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Slot:
    """A display that is updated in place. A terminal has none, and shows nothing."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._enabled = this_front() == "jupyter" and hasattr(shell.display_pub, "session")
        self._id: str | None = None
        self._data: dict[str, str] = {}

    def show(self, data: dict[str, str]) -> None:
        if self._enabled and (self._id is None or data != self._data):
            update, self._id = self._id is not None, self._id or uuid.uuid4().hex
            self._data = data
            self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=update)

    def forget(self) -> None:
        """The cell's output was cleared, so there is nothing left to update."""
        self._id = None

    def erase(self) -> None:
        if self._id:
            self.show({})


class Relay(Console):
    def __init__(
        self,
        shell: Any,
        settings: Settings,
        interrupts: Interrupts,
        to_worker: Callable[[Message], None] | None = None,
        with_line: bool = False,
    ) -> None:
        """`to_worker` takes what the browser sends to the worker's widgets."""
        self._shell, self._to_worker = shell, to_worker
        self.batches = self._in_jupyter = this_front() == "jupyter"
        super().__init__(settings, interrupts)
        self._line, self._tail = Slot(shell), Slot(shell)
        self._gauge = Gauge(self._line.show) if with_line else None
        self._line_placed = False
        self._cleared = False
        self._next_tail = 0.0
        self.showed_result = False
        self.postponed_magics: list[str] = []

    def waiting(self, what: str) -> None:
        if self._in_jupyter:
            self._line.show(line([what]))
            self._line_placed = True
        else:
            super().waiting(what)

    def begin(self, handle: Handle) -> None:
        if self._gauge:
            self._gauge.sample(handle)
        else:
            self._line.erase()

    def tick(self, handle: Handle) -> None:
        if self._gauge and not self._cleared:
            self._gauge.tick(handle)
        if self._output.changed and time.monotonic() > self._next_tail:
            self._next_tail = time.monotonic() + _TAIL_PERIOD
            self._tail.show({"text/plain": self._output.latest()})

    def hear(self, event: Message, handle: Handle) -> None:
        if self._gauge and not self._line_placed:
            # Placed any later, it would split the output, and with it a progress bar.
            self._line_placed = True
            self._line.show(self._gauge.summary(""))
        if event.kind in ("output", "input"):
            super().hear(event, handle)
            return
        self._flush()
        if event.kind == "jupyter":
            content, metadata = json.loads(event.blobs[0]), json.loads(event.blobs[1])
            self._publish(event.data["type"], content, metadata, event.blobs[2:])
        elif event.kind == "magic":
            self._run_magic(event.data["name"], event.data["line"])
            handle.post(Message("reply", {"id": event.data["id"]}))

    def _publish(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: list[bytes]
    ) -> None:
        shell = self._shell
        if kind in ("display_data", "update_display_data"):
            shell.display_pub.publish(
                content["data"],
                content.get("metadata"),
                transient=content.get("transient"),
                update=kind != "display_data",
            )
        elif kind == "execute_result":
            self._settle_tail()
            self._show_result(content["data"], content.get("metadata") or {})
        elif kind == "clear_output":
            self._cleared = True  # Our line would fight with the cell's own redrawing.
            self._tail.forget()
            shell.display_pub.clear_output(wait=content["wait"])
        elif kind == "error":
            named = type(content["ename"], (Exception,), {})
            shell._showtraceback(named, content["evalue"], content["traceback"])
        elif kind.startswith("comm_") and hasattr(shell, "kernel"):
            from tfalloc_magic.ipython import comms

            comms.relay(kind, content, metadata, buffers, self._to_worker)

    def _show_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if hasattr(sys.displayhook, "outputs"):  # Under %%capture.
            sys.displayhook.outputs.append({"data": data, "metadata": metadata})
            return
        self.showed_result = True
        hook = self._shell.displayhook
        hook.start_displayhook()
        hook.write_output_prompt()
        hook.write_format_data(data, metadata)
        hook.log_output(data)
        hook.finish_displayhook()

    def _run_magic(self, name: str, words: str) -> None:
        if name == "tfalloc":  # It may end this very worker.
            self.postponed_magics.append(words)
            return
        try:
            if not self._shell.find_line_magic(name):
                self._shell.extension_manager.load_extension(name)
            self._shell.find_line_magic(name)(words)
        except Exception as error:
            self.notice(f"%{name} failed in the kernel: {error}")

    def deliver(self, payloads: list[dict[str, Any]]) -> None:
        for payload in payloads:
            if payload["source"] == "page":
                page.page(payload["data"], start=payload["start"])
            elif payload["source"] == "set_next_input":
                self._shell.set_next_input(payload["text"], replace=payload["replace"])
            elif payload["source"] == "ask_exit":
                self._shell.ask_exit()

    def log(self, traceback: list[str]) -> None:
        self._output.log_only(_COLOURS.sub("", "\n".join(traceback)) + "\n")

    def measure(self, handle: Handle) -> None:
        """TensorFlow never gives memory back, so the last sample is its peak."""
        if self._gauge:
            self._gauge.sample(handle)

    def _settle_tail(self) -> None:
        """The live tail becomes ordinary output."""
        self._tail.erase()
        self._tail.forget()
        super()._settle_tail()

    def close(self, fate: str | None = None) -> None:
        """Ends the cell's output, with its one line if the worker had a `fate`."""
        super().close()
        self._line.erase()
        if self._gauge and fate:
            summary = self._gauge.summary(fate)
            if self._in_jupyter:
                self._shell.display_pub.publish(summary)
            else:
                self._say(f"[{summary['text/plain']}]")
