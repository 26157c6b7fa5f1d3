"""Shows a worker's events through the kernel's own IPython, as if the code had run there.

An isolated cell also gets a status line: where it runs, for how long, and with how much memory.
"""

import json
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from IPython.core import page

from tfalloc_magic.isolation.ipython_compat import show_traceback
from tfalloc_magic.isolation.values.payload import Payload
from tfalloc_magic.isolation.workers import protocol
from tfalloc_magic.isolation.workers.console import Console, text_of
from tfalloc_magic.isolation.workers.handle import Handle
from tfalloc_magic.isolation.workers.interrupts import Interrupts
from tfalloc_magic.settings import Settings
from tfalloc_magic.system.frontend import LiveDisplay, running_shell, status_line
from tfalloc_magic.system.units import format_duration, format_size


class Gauge:
    """Follows a worker's GPU memory or, where the driver does not tell that, its host memory."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._handle: Handle | None = None
        self._on_gpu = False
        self._peak: int | None = None

    def sample(self, handle: Handle) -> int | None:
        """Returns the bytes in use now, and notes the peak."""
        self._handle = handle
        memory = handle.memory()
        if memory.gpu is not None and not self._on_gpu:
            self._on_gpu, self._peak = True, None
        used = memory.gpu if self._on_gpu else memory.host
        if used is not None:
            self._peak = max(self._peak or 0, used)
        return used

    def live(self, handle: Handle) -> dict[str, str]:
        """Returns the line for a cell that is running."""
        used = self.sample(handle)
        share = handle.plan.total_share if self._on_gpu else None
        filled = min(1.0, used / share) if used is not None and share else None
        elapsed = format_duration(round(self.elapsed()))
        return status_line([self._where(), elapsed, self._amount(used)], filled)

    def elapsed(self) -> float:
        """Returns the seconds since the cell began."""
        return time.monotonic() - self._began

    def summary(self, outcome: str, remark: str = "") -> dict[str, str]:
        """Returns the line for an ended cell. `outcome` is "kept", "held" or "released"."""
        elapsed = format_duration(self.elapsed())
        peak = "" if self._peak is None else f"peak {self._amount(self._peak)}"
        return status_line([self._where(), elapsed, peak, outcome, remark])

    def _where(self) -> str:
        if self._handle is None:
            return ""
        grants = self._handle.plan.grants
        gpus = ", ".join(f"{grant.label} as /GPU:{at}" for at, grant in enumerate(grants))
        return f"{gpus or 'CPU'} {self._handle.place}".strip()

    def _amount(self, used: int | None) -> str:
        if used is None or self._handle is None:
            return ""
        if not self._on_gpu:
            return f"{format_size(used)} of host memory"
        share = self._handle.plan.total_share
        return format_size(used) + (f" of {format_size(share)}" if share else "")


_TRANSFER_PERIOD = 1.0
"""Seconds until a transfer is shown, and between two updates."""
_WORTH_SAYING = 2.0
_CULPRITS_PART = 0.05
"""Below this part of the transfers, a variable is not the cause: an import usually is. It is low
because a variable's seconds count only one sending, and no rebuilding."""


class TransferClock:
    """The transfers of one cell. `show` gets a line about the one under way, on another thread."""

    def __init__(self, show: Callable[[list[str]], None]) -> None:
        self.seconds = 0.0
        self._show = show
        self._began: float | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()

    def start(self, describe: Callable[[], str]) -> None:
        """Notes that a transfer begins. A thread shows it, as the kernel's own is busy with it."""
        self.stop()
        self._began, self._ended = time.monotonic(), threading.Event()
        arguments = describe, self._began, self._ended
        thread = threading.Thread(None, self._follow, "tfalloc-transfer", arguments, daemon=True)
        with suppress(RuntimeError):  # The user is out of threads.
            thread.start()
            self._thread = thread

    def _follow(self, describe: Callable[[], str], began: float, ended: threading.Event) -> None:
        while not ended.wait(_TRANSFER_PERIOD):
            self._show([describe(), format_duration(round(time.monotonic() - began))])

    def stop(self) -> None:
        """Notes that the transfer has ended, if there is one."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        if self._began is not None:
            self.seconds += time.monotonic() - self._began
        self._began = self._thread = None


def lost_time(total: float, transfer: float, costliest: tuple[float, str], is_kept: bool) -> str:
    """Returns the remark for a cell that spent most of its time on transfer, or else "".

    `costliest` has the seconds that the slowest variable took to send, and its name.
    """
    if transfer <= max(_WORTH_SAYING, total / 2):
        return ""
    seconds, variable = costliest
    mostly = f" (mostly {variable})" if seconds > transfer * _CULPRITS_PART else ""
    if is_kept:
        remedy = "a kept worker needs each value only once, and out= limits what comes back"
    else:
        remedy = "keep avoids that, and so does an ordinary cell with suspend"
    return f"{format_duration(transfer)} went to transfer{mostly}: {remedy}"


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
        self._status, self._live_tail = LiveDisplay(), LiveDisplay()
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
        if self._tail and self._tail_changed and time.monotonic() > self._next_tail:
            self._tail_changed, self._next_tail = False, time.monotonic() + _TAIL_PERIOD
            self._live_tail.show({"text/plain": text_of(self._tail)})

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
                self._live_tail.detach()
                shell.display_pub.clear_output(wait=content["wait"])
            case "error":
                show_traceback(shell, content["ename"], content["evalue"], content["traceback"])
            case "comm_open" | "comm_msg" | "comm_close" if hasattr(shell, "kernel"):
                from tfalloc_magic.isolation.workers import widgets  # Slow to import.

                widgets.relay(event, self._to_worker)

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
        if self._log:
            self._log.write(_COLOURS.sub("", "\n".join([*traceback, ""])).encode(errors="replace"))

    def _print_tail(self) -> None:
        """Turns the live tail into ordinary output."""
        self._live_tail.erase()
        self._live_tail.detach()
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
        if not self._status_shown:  # A later line would split a progress bar's output.
            self._show_status(self._gauge.summary(""))
        super().on_event(event, handle)

    def show_summary(self, outcome: str, costliest: tuple[float, str]) -> None:
        """Shows the last line, after `close`. `costliest` is as `lost_time` takes it."""
        times = self._gauge.elapsed(), self._clock.seconds
        summary = self._gauge.summary(outcome, lost_time(*times, costliest, outcome == "kept"))
        if self._in_jupyter:
            self._shell.display_pub.publish(summary)
        else:
            self._print_line(f"[{summary['text/plain']}]")
