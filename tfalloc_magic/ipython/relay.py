"""Shows a worker's events through the kernel's own IPython, as if the code had run there."""

import json
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from IPython.core import page

from tfalloc_magic.frontend import LiveDisplay, running_shell, status_line
from tfalloc_magic.ipython.gauge import Gauge
from tfalloc_magic.ipython.transfer_clock import TransferClock, lost_time
from tfalloc_magic.ipython_compat.names import show_traceback
from tfalloc_magic.settings import Settings
from tfalloc_magic.transfer.wire.payload import Payload
from tfalloc_magic.workers import protocol
from tfalloc_magic.workers.console import Console
from tfalloc_magic.workers.handle import Handle
from tfalloc_magic.workers.interrupts import Interrupts

_TAIL_PERIOD = 0.3
_GAUGE_PERIOD = 0.5
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Relay(Console):
    """Also shows displays and widgets. `to_worker` takes what the browser sends to those."""

    def __init__(
        self,
        settings: Settings,
        interrupts: Interrupts,
        to_worker: Callable[[protocol.CommEvent], None] = lambda event: None,
    ) -> None:
        super().__init__(settings, interrupts)
        self._shell, self._to_worker = running_shell(), to_worker
        self._status, self._tail = LiveDisplay(), LiveDisplay()
        self._status_shown = self._cleared = False
        self._next_tail = 0.0
        self._clock = TransferClock(self._show_transfer)
        self._progress = LiveDisplay()
        self.showed_result = False
        self.supply: Callable[[str], tuple[Payload, list[str]] | None] = lambda name: None
        """Packs a variable that the worker asks for, and returns it with its notices."""
        self.postponed_magics: list[str] = []
        """The cell's `%tfalloc` lines. They wait for its end, as they may end the worker."""

    def on_wait(self, what: str) -> None:
        if self._in_jupyter:
            self._show_status(status_line([what]))
        else:
            super().on_wait(what)

    def _show_status(self, bundle: dict[str, str]) -> None:
        self._status_shown = True
        self._status.show(bundle)

    def on_ready(self, handle: Handle) -> None:
        self._status.erase()

    def on_transfer(self, describe: Callable[[], str] | None) -> None:
        self._clock.stop()
        self._progress.erase()
        self._progress.detach()
        if describe:
            self._clock.start(describe)

    def _show_transfer(self, parts: list[str]) -> None:
        self._progress.show(status_line(parts))

    def on_tick(self, handle: Handle) -> None:
        if self._output.tail_changed and time.monotonic() > self._next_tail:
            self._next_tail = time.monotonic() + _TAIL_PERIOD
            self._tail.show({"text/plain": self._output.read_tail()})

    def on_event(self, event: protocol.Message, handle: Handle) -> None:
        if isinstance(event, protocol.Published):
            self._flush()
            self._publish(event)
        elif isinstance(event, protocol.RunMagic):
            self._flush()
            self._run_magic(event.name, event.line)
            handle.post(protocol.Reply(event.id))
        elif isinstance(event, protocol.WantVariable):
            if sent := self.supply(event.name):
                handle.post(protocol.MoreInputs(sent[0]))
                for text in sent[1]:
                    self.notice(text)
            handle.post(protocol.Reply(event.id))
        else:
            super().on_event(event, handle)

    def _publish(self, event: protocol.Published) -> None:
        """Does in the kernel what made the worker's IPython send this message."""
        shell, content = self._shell, json.loads(event.content)
        match event.kind:
            case "display_data" | "update_display_data":
                shell.display_pub.publish(
                    content["data"],
                    content.get("metadata"),
                    transient=content.get("transient"),
                    update=event.kind != "display_data",
                )
            case "execute_result":
                self._print_tail()
                self._show_result(content["data"], content.get("metadata") or {})
            case "clear_output":
                self._cleared = True
                self._tail.detach()
                shell.display_pub.clear_output(wait=content["wait"])
            case "error":
                show_traceback(shell, content["ename"], content["evalue"], content["traceback"])
            case "comm_open" | "comm_msg" | "comm_close" if hasattr(shell, "kernel"):
                from tfalloc_magic.ipython import comms  # ipywidgets is slow to import.

                comms.relay(event, self._to_worker)

    def _show_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Shows the cell's last expression, which the worker has already formatted."""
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

    def _run_magic(self, name: str, line: str) -> None:
        if name == "tfalloc":
            self.postponed_magics.append(line)
            return
        try:
            if not self._shell.find_line_magic(name):
                self._shell.extension_manager.load_extension(name)
            self._shell.find_line_magic(name)(line)
        except Exception as error:
            self.notice(f"%{name} failed in the kernel: {error}")

    def perform(self, actions: list[dict[str, Any]]) -> None:
        """Asks of the frontend what the cell asked: a page of help, a new cell, or an exit."""
        for action in actions:
            if action["source"] == "page":
                page.page(action["data"], start=action["start"])
            elif action["source"] == "set_next_input":
                self._shell.set_next_input(action["text"], replace=action["replace"])
            elif action["source"] == "ask_exit":
                self._shell.ask_exit()

    def log(self, traceback: list[str]) -> None:
        """Writes the cell's error to its log file. IPython shows it in the cell."""
        self._output.log(_COLOURS.sub("", "\n".join([*traceback, ""])).encode(errors="replace"))

    def _print_tail(self) -> None:
        """Turns the live tail into ordinary output."""
        self._tail.erase()
        self._tail.detach()
        super()._print_tail()

    def close(self) -> None:
        self.on_transfer(None)
        super().close()
        self._status.erase()


class GaugeRelay(Relay):
    """Adds the line of `%%tf_isolated`: above the output while it runs, and below at its end."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._gauge = Gauge()
        self._next_sample = time.monotonic() + _GAUGE_PERIOD

    def on_ready(self, handle: Handle) -> None:
        self._gauge.sample(handle)

    on_finished = on_ready  # TensorFlow never gives memory back, so the last sample is its peak.

    def on_tick(self, handle: Handle) -> None:
        # Once the cell has cleared its output, our line would fight with its redrawing.
        if not self._cleared and time.monotonic() >= self._next_sample:
            self._show_status(self._gauge.live(handle))
            self._next_sample = time.monotonic() + _GAUGE_PERIOD
        super().on_tick(handle)

    def on_event(self, event: protocol.Message, handle: Handle) -> None:
        if not self._status_shown:  # Placed any later, it would split a progress bar's output.
            self._show_status(self._gauge.summary(""))
        super().on_event(event, handle)

    def show_summary(self, outcome: str, tracing: float, costliest: tuple[float, str]) -> None:
        """Shows the last line, after `close`. `costliest` is as `lost_time` takes it."""
        times = self._gauge.elapsed(), self._clock.seconds, tracing
        summary = self._gauge.summary(outcome, lost_time(*times, costliest, outcome == "kept"))
        if self._in_jupyter:
            self._shell.display_pub.publish(summary)
        else:
            self._print_line(f"[{summary['text/plain']}]")
